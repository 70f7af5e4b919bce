"""What a rolled loop runs over, and the lists that it fills."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.graph import Size
from .plans import NotRolled


@dataclass
class Trips:
    """A sequence whose length, and whose index, may be symbolic."""

    length: Size
    at: Callable[[Size], Raw]

    def __iter__(self) -> Iterator[Raw]:
        return map(self.at, range(self.length))


def as_items(value: Raw) -> Raw:
    """`value` itself, unless it is a range, a tensor or a list that a loop has filled."""
    if isinstance(value, range):
        return _range(value.start, value.stop, value.step)
    if isinstance(value, (torch.Tensor, Collected)):
        return _unbind(value.stacked if isinstance(value, Collected) else value)
    return value


def _number(value: Raw) -> Raw:
    return value.long().item() if isinstance(value, torch.Tensor) else value


def _range(*given: Raw) -> Trips:
    start, stop, step = map(_number, (0, *given, 1) if len(given) == 1 else (*given, 1)[:3])
    step = int(step)
    count = (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step
    return Trips(torch.sym_max(count, 0), lambda index: start + index * step)


def _unbind(x: torch.Tensor, dim: int = 0) -> Trips:
    return Trips(x.shape[dim], lambda index: x.select(dim, index))


def call(function: Raw, /, *args: Raw, **kwargs: Raw) -> Raw:
    """A call in a loop's header."""
    if function is range and not kwargs:
        return _range(*args)
    if function is torch.unbind:
        return _unbind(*args, **kwargs)
    if (
        isinstance(owner := getattr(function, "__self__", None), torch.Tensor)
        and function.__name__ == "unbind"
    ):
        return _unbind(owner, *args, **kwargs)
    if any(function is each for each in (reversed, enumerate, zip)):
        parts = [as_items(arg) for arg in (args if function is zip else args[:1])]
        if parts and all(isinstance(part, Trips) for part in parts) and not kwargs.get("strict"):
            length, at = functools.reduce(torch.sym_min, (part.length for part in parts)), parts[0].at
            if function is zip:
                return Trips(length, lambda index: tuple(part.at(index) for part in parts))
            if function is reversed:
                return Trips(length, lambda index: at(length - 1 - index))
            start = (*args[1:], kwargs.get("start", 0))[0]
            return Trips(length, lambda index: (start + index, at(index)))
    return function(*(list(arg) if isinstance(arg, Trips) else arg for arg in args), **kwargs)


class Appended:
    """A list within its loop's body. It can be appended to, and asked for its length and its last item."""

    def __init__(self, length: Size | None, last: torch.Tensor | None) -> None:
        self._length, self._last = length, last
        self.new: list[Raw] = []

    def append(self, item: Raw) -> None:
        self.new.append(item)

    def symbolic_length(self) -> Size:
        if self._length is None:
            raise NotRolled("it asks for the length of a list that not every trip appends to")
        return self._length + len(self.new)

    def __bool__(self) -> bool:
        return bool(self.symbolic_length() > 0)

    def __getitem__(self, index: Raw) -> Raw:
        if type(index) is not int or index != -1 or (self._last is None and not self.new):
            return self._read()
        return self.new[-1] if self.new else self._last

    def _read(self, *args: Raw, **kwargs: Raw) -> Raw:
        raise NotRolled("it reads more of a list that it appends to than the last item")

    __iter__ = __len__ = pop = _read
    __torch_function__: Raw = classmethod(_read)  # type: ignore[arg-type]


class Collected:
    """A list that a loop has filled, as one tensor with a row for each item."""

    def __init__(self, stacked: torch.Tensor) -> None:
        self.stacked = stacked

    def symbolic_length(self) -> Size:
        return self.stacked.shape[0]

    def __len__(self) -> int:
        return int(self.symbolic_length())

    def __bool__(self) -> bool:
        return bool(self.symbolic_length() > 0)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(as_items(self))

    def __reversed__(self) -> Collected:
        return Collected(self.stacked.flip(0))

    def __getitem__(self, index: Raw) -> Raw:
        if not isinstance(index, slice):
            return self.stacked[index]
        return self.__reversed__() if index == slice(None, None, -1) else Collected(self.stacked[index])

    def __add__(self, other: Raw) -> Collected:
        return Collected(torch.cat([self.stacked, *(item[None] for item in other)]))

    def __radd__(self, other: Raw) -> Collected:
        return Collected(torch.cat([*(item[None] for item in other), self.stacked]))

    def append(self, item: torch.Tensor) -> None:
        self.stacked = (self + [item]).stacked  # noqa: RUF005

    def reverse(self) -> None:
        self.stacked = self.stacked.flip(0)

    @classmethod
    def __torch_function__(
        cls, func: Raw, types: Raw, args: Sequence[Raw] = (), kwargs: Mapping[str, Raw] | None = None
    ) -> Raw:
        joins = func in (torch.stack, torch.cat, torch.concat, torch.concatenate)
        if not joins or not args or not isinstance(args[0], cls):
            args, kwargs = private.tree_map_only(cls, list, (args, kwargs or {}))
            return func(*args, **kwargs or {})
        rows, dim = args[0].stacked, next(iter((*args[1:], *(kwargs or {}).values())), 0)
        if func is torch.stack:
            return rows.movedim(0, dim).contiguous()
        dim %= rows.ndim - 1
        return rows.movedim(0, dim).flatten(dim, dim + 1)
