"""`len`, `int`, `float` and `math.sqrt` for dynamic sizes, which Python itself turns into fixed numbers.

They are patched only in the files where a first trace shows that they fixed a size, and only while the
model is traced again.
"""

from __future__ import annotations

import linecache
import math
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from ...ir.graph import SYMBOLIC
from ...ir.meta import Origin

_CALL = re.compile(r"\b(len|int|float|sqrt)\(")
#: Code that would tell a patched type from the type.
_IDENTITY = re.compile(r"\bis (not )?(int|float)\b")


def files_to_patch(places: Iterable[Origin]) -> set[str]:
    return {place.file for place in places if _CALL.search(place.code)}


def _symbolic_type(real: type, symbolic: Callable[[Any], Any]) -> type:
    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return symbolic(args[0]) if args and isinstance(args[0], SYMBOLIC) else real(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real)

        def __eq__(cls, other: object) -> bool:
            return other is real or other is cls

        def __hash__(cls) -> int:
            return hash(real)

    return Like(real.__name__, (real,), {})


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _sqrt(value: Any) -> Any:
    return torch.sym_sqrt(value) if isinstance(value, SYMBOLIC) else math.sqrt(value)


_TYPES = {"int": _symbolic_type(int, torch.sym_int), "float": _symbolic_type(float, torch.sym_float)}
_MATH = types.SimpleNamespace(**{**vars(math), "sqrt": _sqrt})


def symbolic_globals(files: Collection[str]) -> Iterator[tuple[dict[str, object], str, object]]:
    """The globals to set in the modules of these files, for `patches.tracing`."""
    for module in list(sys.modules.values()) if files else ():
        names = getattr(module, "__dict__", {})
        if not isinstance(file := names.get("__file__"), str) or file not in files:
            continue
        careful = _IDENTITY.search("".join(linecache.getlines(file)))
        builtins = {"len": _len, **({} if careful else _TYPES)}
        yield from ((names, name, value) for name, value in builtins.items() if name not in names)
        for name, value in list(names.items()):
            if value is math or value is math.sqrt:
                yield names, name, _MATH if value is math else _sqrt
