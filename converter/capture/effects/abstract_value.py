"""A value that stands for whatever earlier calls may have left, to learn whether a call reads it."""

from __future__ import annotations

import contextvars
import numbers
import operator
import re
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ...ir.compat import private
from ..make_fx.source_location import asked_by_model

#: Where a condition is tested: a function's file, and the instruction in it.
Site = tuple[str, int, int]
_WRITES = re.compile(r"[a-z]_$|^__(i[a-z]+|setitem)__$")
_UNIT_DRAWS = ("random", "rand", "random_sample", "sample", "ranf")


class Read(Exception):
    """Raised where Python needs the actual value of an abstract one, as for `int(x)` or `range(x)`."""


class Reader:
    """Answers conditions on abstract values. It also keeps each `Read`, since the model may catch that."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        #: The conditions that are taken to hold in this call.
        self.holding: frozenset[Site] = frozenset()
        self.asked: set[Site] = set()
        self.reads: list[Read] = []


#: Within a trace, the `TextWatcher` that follows the text which the model makes of abstract values.
WATCHER: contextvars.ContextVar[Any] = contextvars.ContextVar("watcher", default=None)


class AbstractValue:
    """Stands for any value that earlier calls may have left. Whatever is computed from it is abstract too.

    For a draw from a generator, `bounds` says between which numbers it lies.
    """

    __array_ufunc__ = None

    def __init__(
        self, name: str, reader: Reader, real: Any = None, bounds: tuple[float, float] | None = None
    ) -> None:
        vars(self).update(_name=name, _reader=reader, _real=real, _bounds=bounds)

    def _derived(self, *args: Any, **kwargs: Any) -> AbstractValue:
        return AbstractValue(self._name, self._reader)

    def _read(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._reader.reads.append(error := Read(self._name))
        raise error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("append", "extend") and (self._real is None or type(self._real) is list):
            return lambda item: None  # A hook that returned anything else would replace the module's result.
        return AbstractValue(self._name, self._reader, getattr(self._real, name, None))

    def __setattr__(self, name: str, value: object) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._reader.thread and self._real is not None:
            return self._real(*args, **kwargs)
        method, bounds = getattr(self._real, "__name__", ""), None
        if method in _UNIT_DRAWS and not args and not kwargs:
            bounds = (0.0, 1 - sys.float_info.epsilon / 2)
        elif method == "uniform" and not kwargs and [type(n) in (int, float) for n in args] == [True] * 2:
            bounds = (min(args), max(args))
        return AbstractValue(self._name, self._reader, bounds=bounds)

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        self._reader.asked.add(site := (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
        return site in self._reader.holding

    def __format__(self, spec: str) -> str:
        return _text_of(self, sys._getframe(1))

    def __repr__(self) -> str:
        return _text_of(self, sys._getframe(1))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> AbstractValue:
        own = next(leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, AbstractValue))
        if _WRITES.search(func.__name__) or "out" in (kwargs or {}):
            own._read()
        return own._derived()


def _text_of(value: AbstractValue, frame: types.FrameType) -> str:
    watcher = WATCHER.get() if asked_by_model(frame) else None
    return watcher.mark("?", value._name, value._reader, frame) if watcher else "?"


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[AbstractValue, object], object]:
    def method(self: AbstractValue, other: object) -> object:
        if self._bounds and isinstance(other, numbers.Real):
            low, high = (compare(end, other) for end in self._bounds)
            if low == high:
                return low
        return self._derived()

    return method


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
for _methods, _method in {
    f"{_BINARY} r{_BINARY.replace(' ', ' r')}": AbstractValue._derived,
    "neg pos abs invert round eq ne getitem setitem delitem next": AbstractValue._derived,
    "int float index complex len iter contains hash array": AbstractValue._read,
}.items():
    for _name in _methods.split():
        setattr(AbstractValue, f"__{_name}__", _method)
for _name in ("lt", "le", "gt", "ge"):
    setattr(AbstractValue, f"__{_name}__", _comparison(getattr(operator, _name)))
