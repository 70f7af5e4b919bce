"""Builtins that would answer otherwise for a traced value than for the real one.

A traced tensor is of another class than `torch.Tensor`, a dynamic size is no `int`, and `len` cannot return
one. So `type`, `isinstance` and `len` are replaced in all of the model's files. `int`, `float` and
`math.sqrt` turn a dynamic size into a fixed number. They are replaced only in the files where a first trace
has fixed a size. Each replacement is a global of that file, for as long as the model is traced.
"""

from __future__ import annotations

import contextlib
import math
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import nn

from ...core.errors import Unsupported
from ...ir.compat import private
from ...ir.graph import SYMBOLIC
from ...ir.symbolic.arithmetic import literal, operation_of
from ...ir.symbolic.integer_forms import ratio
from ...ir.symbolic.shape_env import ShapeOracle, expression_of, from_data
from ..loops.sequences import Appended, Collected

_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _like(real: type, call: Callable[..., Any]) -> type:
    """A class that is called as `call`, and otherwise passes for `real`."""

    class Like(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return _isinstance(value, real) if cls is made else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real) if cls is made else super().__subclasscheck__(other)

        def __getitem__(cls, item: Any) -> Any:
            return types.GenericAlias(real, item)

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is made and other is real)

        def __hash__(cls) -> int:
            return hash(real)

    made = Like(real.__name__, (real,), {})
    return made


def _number(real: type, symbolic: Callable[[Any], Any]) -> type:
    def call(*args: Any, **kwargs: Any) -> Any:
        if real is int and len(args) == 1 and type(args[0]) is private.FakeTensor:
            return args[0].long().item()
        return symbolic(args[0]) if args and isinstance(args[0], SYMBOLIC) else real(*args, **kwargs)

    return _like(real, call)


def _real_type(value: Any) -> type:
    if type(value) is private.FakeTensor:
        return nn.Parameter if isinstance(value, nn.Parameter) else torch.Tensor
    return _NUMBERS.get(type(value), type(value))


def _type(replaced: Mapping[type, type]) -> type:
    """In a file where `int` is replaced too, `type(3) is int` must stay true."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        return made if (found := _real_type(args[0])) is type else replaced.get(found, found)

    made = _like(type, call)
    return made


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (type(value) in _NUMBERS and issubclass(_NUMBERS[type(value)], kinds))


def _len(value: Any) -> Any:
    if isinstance(value, (Collected, Appended)):
        return value.symbolic_length()
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _sqrt(value: Any) -> Any:
    return torch.sym_sqrt(value) if isinstance(value, SYMBOLIC) else math.sqrt(value)


def _int(value: Any) -> Any:
    """`int(tokens ** 0.5)` is the side of a square grid. An engine can compute it only as that side."""
    number = expression_of(value)
    name = operation_of(number).name
    if from_data(number) or not (name == "sqrt" or (name == "pow" and literal(number.args[1]) == 0.5)):
        return torch.sym_int(value)
    paths: Any = ShapeOracle.of(value.node.shape_env)
    with contextlib.suppress(Unsupported):
        square, divisor = ratio(number.args[0])
        side = sympy.powdenest(sympy.sqrt(sympy.factor(square / divisor)), force=True)
        if side.is_integer and paths.region().equal(side, expression_of(torch.sym_int(value))):
            return paths.tape.number(side)
    return torch.sym_int(value)


_INT, _FLOAT = _number(int, _int), _number(float, torch.sym_float)
_EVERYWHERE = {"type": _type({}), "isinstance": _isinstance, "len": _len}
_FOR_SIZES = {"int": _INT, "float": _FLOAT, "type": _type({int: _INT, float: _FLOAT})}
_MATH = types.SimpleNamespace(**{**vars(math), "sqrt": _sqrt})


def model_globals(
    functions: Collection[types.FunctionType], files: Collection[str]
) -> Iterator[tuple[dict[str, object], str, object]]:
    """The globals to set for `patches.tracing`: for the model's `functions`, and in `files` for sizes."""
    scopes = {id(function.__globals__): function.__globals__ for function in functions}
    for module in list(sys.modules.values()) if files else ():
        if (
            isinstance(file := (names := getattr(module, "__dict__", {})).get("__file__"), str)
            and file in files
        ):
            scopes[id(names)] = names
    sized = {id(f.__globals__) for f in functions if f.__code__.co_filename in files}
    for names in scopes.values():
        for_sizes = id(names) in sized or names.get("__file__") in files
        builtins = _EVERYWHERE | (_FOR_SIZES if for_sizes else {})
        yield from ((names, name, value) for name, value in builtins.items() if name not in names)
        for name, value in list(names.items()) if for_sizes else ():
            if value is math or value is math.sqrt:
                yield names, name, _MATH if value is math else _sqrt
