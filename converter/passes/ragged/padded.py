"""A tensor at its largest shape with the length of each axis, and what is often done to one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from ...ir.graph import Size, statically_known

#: A tensor of rank 0 where it depends on data.
Count: TypeAlias = Tensor | Size


class Unpaddable(Exception):
    """An operator has no padded form for these arguments. The text, if any, says why."""


def require(condition: object) -> None:
    if not condition:
        raise Unpaddable


@dataclass(frozen=True, eq=False)
class Padded:
    """A tensor at its capacity, with the length of each axis.

    Along each axis the real elements come first. The rest may hold anything, NaN included.
    """

    data: Tensor
    lengths: tuple[Count, ...]
    #: Known to hold no position twice, so that writing through it needs no sort.
    distinct: bool = False

    @classmethod
    def dense(cls, data: Tensor) -> Padded:
        return cls(data, tuple(data.shape))

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    def ragged(self, among: Iterable[int] | None = None) -> list[int]:
        """The axes whose length depends on data."""
        axes = range(self.ndim) if among is None else [axis % self.ndim for axis in among if self.ndim]
        return [axis for axis in axes if isinstance(self.lengths[axis], Tensor)]

    def real(self, among: Iterable[int] | None = None) -> Tensor | None:
        """A mask that is true at the real elements and broadcasts against `data`. None if there is no
        padding.
        """
        masks = [
            along(torch.arange(self.data.shape[axis]) < self.lengths[axis], axis, self.ndim)
            for axis in self.ragged(among)
        ]
        return functools.reduce(operator.and_, masks) if masks else None

    def filled(self, value: float | Tensor | Size, among: Iterable[int] | None = None) -> Tensor:
        """`data` with this value in the padding."""
        if (real := self.real(among)) is None:
            return self.data
        if not isinstance(value, Tensor):
            value = torch.scalar_tensor(value, dtype=self.data.dtype)
        return torch.where(real, self.data, value)

    def with_data(self, data: Tensor) -> Padded:
        return Padded(data, self.lengths)

    def resized(self, axis: int, data: Tensor, length: Count) -> Padded:
        """With other data, which has this length along one axis."""
        return Padded(data, replaced(self.lengths, axis, length))

    def fitted(self, shape: Sequence[Size]) -> Padded:
        """The same tensor, with its padding cut or extended to these capacities."""
        kept = [statically_known(new <= old) for new, old in zip(shape, self.data.shape)]
        lengths = (length if same else as_tensor(length) for length, same in zip(self.lengths, kept))
        return Padded(fit(self.data, shape), tuple(lengths))

    def broadcast(self, shape: Sequence[Size]) -> Padded:
        """With as much padding as lets it broadcast to `shape`."""
        if self.ndim > len(shape):
            shape = [*self.data.shape[: self.ndim - len(shape)], *shape]
        wanted = zip(self.lengths, shape[len(shape) - self.ndim :])
        return self.fitted([1 if is_one(length) else size for length, size in wanted])

    def flat(self, first: int = 0, last: int = -1) -> Padded:
        """The same tensor, with these axes flattened into one."""
        if not self.ndim:
            return Padded.dense(self.data.reshape(1))
        first, last = first % self.ndim, last % self.ndim
        if first == last:
            return self
        lengths, sizes = self.lengths[first : last + 1], self.data.shape[first : last + 1]
        data = self.data.reshape(*self.data.shape[:first], product(sizes), *self.data.shape[last + 1 :])
        if not is_compact(lengths):
            places = unravel(torch.arange(data.shape[first]), lengths)
            data = take(data, first, ravel(places, sizes))
        return Padded(data, (*self.lengths[:first], product(lengths), *self.lengths[last + 1 :]))


def is_one(length: Count) -> bool:
    return not isinstance(length, Tensor) and statically_known(length == 1)


def is_compact(lengths: Sequence[Count]) -> bool:
    """Whether axes of these lengths, flattened, have all their real elements first."""
    return not any(isinstance(n, Tensor) for n in [n for n in lengths if not is_one(n)][1:])


def replaced(items: Sequence[Count], axis: int, *new: Count) -> tuple[Count, ...]:
    axis %= len(items)
    return (*items[:axis], *new, *items[axis + 1 :])


def product(counts: Iterable[Count]) -> Count:
    return functools.reduce(operator.mul, [count for count in counts if not is_one(count)] or [1])


def least(a: Count, b: Count) -> Count:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.minimum(as_tensor(a), as_tensor(b))
    return a if statically_known(a <= b) else b if statically_known(b <= a) else torch.sym_min(a, b)


def most(a: Count, b: Count) -> Count:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.maximum(as_tensor(a), as_tensor(b))
    return a if statically_known(a >= b) else b if statically_known(b >= a) else torch.sym_max(a, b)


def as_tensor(count: Count) -> Tensor:
    return count if isinstance(count, Tensor) else torch.scalar_tensor(count, dtype=torch.int64)


def from_front(index: Count, length: Count) -> Count:
    """An index that may be negative, as one that counts from the start of the axis."""
    if not isinstance(index, Tensor) and statically_known(index >= 0):
        return index
    if not isinstance(index, Tensor) and statically_known(index < 0):
        return length + index
    index = as_tensor(index)
    return torch.where(index < 0, index + length, index)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, reshaped so that it broadcasts along one axis."""
    after = rank - 1 - axis % rank
    return vector.reshape(vector.shape[0], *[1] * after) if after else vector


def within(index: Tensor, length: Count) -> Tensor:
    """Positions clamped to an axis of this length."""
    return torch.maximum(torch.minimum(index, as_tensor(length - 1)), as_tensor(0))


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`index_select` for positions that may be out of range where they are padding."""
    if not statically_known(x.shape[axis] > 0):
        x = torch.cat([x, x.new_zeros(replaced(x.shape, axis, 1))], axis)
    return x.index_select(axis, within(index, x.shape[axis]))


def fit(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` cut or extended to `shape`."""
    require(x.ndim == len(shape))
    for axis, (size, wanted) in enumerate(zip(x.shape, shape)):
        if not statically_known(size == wanted):
            longer = statically_known(size >= wanted)
            x = x.narrow(axis, 0, wanted) if longer else take(x, axis, torch.arange(wanted))
    return x


def unravel(flat: Tensor, lengths: Sequence[Count]) -> list[Tensor]:
    places = []
    for length in reversed(lengths[1:]):
        ahead = flat // most(length, 1)
        places.append(flat - ahead * length)
        flat = ahead
    return [flat, *reversed(places)]


def ravel(places: Sequence[Tensor], lengths: Sequence[Count]) -> Tensor:
    flat = places[0]
    for place, length in zip(places[1:], lengths[1:]):
        flat = flat * length + place
    return flat


def set_positions(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Every position of a vector of bools, with those that are set first, and how many are."""
    flags = mask.to(torch.int32)
    every, upto = torch.arange(mask.shape[0], dtype=torch.int32), flags.cumsum(0, dtype=torch.int32)
    total = flags.sum(dtype=torch.int32)
    places = torch.where(mask, upto - 1, total + every - upto)
    # This form promises distinct places, which spares the engine a sort.
    return torch.ops.aten._unsafe_index_put.default(every, [places], every).long(), total.long()


def extreme(dtype: torch.dtype, highest: bool) -> float:
    if dtype.is_floating_point:
        return torch.inf if highest else -torch.inf
    return highest if dtype is torch.bool else torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min
