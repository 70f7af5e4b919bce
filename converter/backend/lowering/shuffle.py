"""Reshapes and permutations that wait for a reader, so that a run of them becomes one layer or none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ...ir.graph import Size, same_shape

_T = TypeVar("_T")


def long_axes(shape: Sequence[Size]) -> list[int]:
    """The axes whose size is not fixed at 1. Only their order matters to the order of the elements."""
    return [axis for axis, size in enumerate(shape) if not (isinstance(size, int) and size == 1)]


def _picked(items: Sequence[_T], order: Sequence[int] | None) -> list[_T]:
    return list(items) if order is None else [items[axis] for axis in order]


def _then(before: Sequence[int] | None, order: Sequence[int]) -> list[int] | None:
    both = list(order) if before is None else _picked(before, order)
    return None if both == sorted(both) else both


@dataclass(frozen=True, eq=False)
class Shuffle:
    """TensorRT's shuffle layer: a permutation, a reshape and a second permutation, each of them optional."""

    first: Sequence[int] | None = None
    sizes: Sequence[Size] | None = None
    second: Sequence[int] | None = None

    @property
    def does_nothing(self) -> bool:
        return self.first is None and self.sizes is None

    def permuted(self, order: Sequence[int]) -> Shuffle:
        if self.sizes is None:
            return replace(self, first=_then(self.first, order))
        return replace(self, second=_then(self.second, order))

    def reshaped(self, source: Sequence[Size], shape: Sequence[Size]) -> Shuffle | None:
        """`source` is the shape that the layer reads. None if that takes a second layer."""
        if self.sizes is None or self.second is None:
            undone = same_shape(shape, _picked(source, self.first))
            return replace(self, sizes=None if undone else shape)
        # After the second permutation, axes of size 1 can still come and go.
        inner, slots = long_axes(self.sizes), long_axes(shape)
        moved = [axis for axis in self.second if axis in inner]
        if not same_shape(_picked(self.sizes, moved), _picked(shape, slots)):
            return None
        sizes, order = list(shape), list(range(len(shape)))
        for slot, before, after in zip(slots, inner, moved):
            sizes[slot], order[slot] = self.sizes[before], slots[inner.index(after)]
        return replace(self, sizes=sizes, second=_then(None, order))
