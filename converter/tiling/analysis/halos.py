"""Along one axis: which interval of its input an operator needs for an interval of its result.

Intervals are half-open. `needs` takes arrays of them, so that all tiles are followed at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

import numpy as np
import torch
from torch import fx
from torch.fx.node import Argument

from ...ir.graph import Size

#: One position, or an array of them.
Position: TypeAlias = Size | np.ndarray
Interval: TypeAlias = tuple[Size, Size]


@dataclass
class TileCall:
    """An operator's call on one tile, for each axis to adapt."""

    given: dict[str, Argument]
    #: By axis, the zeros to put before and after the input.
    zeros: dict[int, tuple[int, int]] = field(default_factory=dict)
    #: By axis, rows of positions and of weights: the input is first replaced by their weighted sum.
    taps: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    #: The axes along which a resize has been written out.
    resampled: set[int] = field(default_factory=set)
    #: For causal attention, the positions of the tile's queries.
    queries: fx.Node | None = None


class Span:
    """How an interval of a result depends on an input, along one axis. Here each position needs
    only itself.
    """

    #: Results gained for each further input.
    ratio = Fraction(1)

    def reach(self, lo: int, hi: int) -> tuple[int, int]:
        """As `needs`, but for an axis without ends, so nothing is clipped.

        Moving the result's interval by whole strides then moves the answer and keeps its length.
        """
        return lo, hi

    def needs(self, lo: Position, hi: Position) -> Interval:
        return lo, hi

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        """Fit `call` to the input that `needs` asks for. Returns what it then computes, which may be more."""
        return lo, hi

    def period(self, source: int) -> int | None:
        """If the input repeats with this period and any interval of it will do, the result's period."""
        return source if type(self) is Span else None

    @property
    def wraps(self) -> bool:
        """Whether it reads beyond the ends, where positions stand for those at the other end."""
        return False


class CausalQueries(Span):
    """The queries of causal attention. A tile of them starts further down, so it needs a mask and not the
    flag.
    """


@dataclass
class Crop(Span):
    start: Size
    step: int
    #: The least and the most that `start` can be.
    starts: tuple[int, int]

    def __post_init__(self) -> None:
        self.ratio = Fraction(1, self.step)

    def reach(self, lo: int, hi: int) -> tuple[int, int]:
        return lo * self.step + self.starts[0], (hi - 1) * self.step + self.starts[1] + 1

    def needs(self, lo: Position, hi: Position) -> Interval:
        return lo * self.step + self.start, (hi - 1) * self.step + self.start + 1

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        call.given.update(start=0, end=None)
        return lo, hi


@dataclass
class Blocks(Span):
    """A reshape: each block of `before` inputs becomes one of `after` results."""

    before: int
    after: int

    def __post_init__(self) -> None:
        self.ratio = Fraction(self.after, self.before)

    def needs(self, lo: Position, hi: Position) -> Interval:
        return lo // self.after * self.before, -(-hi // self.after) * self.before

    reach = needs

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        return lo // self.after * self.after, -(-hi // self.after) * self.after

    def period(self, source: int) -> int | None:
        return None if source % self.before else source // self.before * self.after


@dataclass
class Roll(Span):
    size: int
    shift: int
    #: Where the shift stands in the operator's list.
    index: int

    def needs(self, lo: Position, hi: Position) -> Interval:
        return lo - self.shift, hi - self.shift

    reach = needs

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        call.given["shifts"][self.index] = 0
        return lo, hi

    def period(self, source: int) -> int | None:
        return source

    @property
    def wraps(self) -> bool:
        return True


@dataclass
class SlidingWindow(Span):
    """A sliding window, called as it is on an input that starts at a whole stride."""

    size: int
    #: The kernel's extent, with dilation.
    kernel: int
    stride: int
    padding: int
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        self.ratio = Fraction(1, self.stride)

    def touches(self, lo: Position, hi: Position) -> Interval:
        return lo * self.stride - self.padding, (hi - 1) * self.stride - self.padding + self.kernel

    def reach(self, lo: int, hi: int) -> tuple[int, int]:
        first, last = self.touches(lo, hi)
        return first // self.stride * self.stride, last

    def needs(self, lo: Position, hi: Position) -> Interval:
        first, last = self.touches(lo, hi)
        first = np.maximum(np.minimum(first, self.size - self.kernel), 0) // self.stride * self.stride
        return first, np.minimum(np.maximum(last, first + self.kernel), self.size)

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        return self.gives(*self.needs(lo, hi))

    def gives(self, first: int, last: int) -> tuple[int, int]:
        slack = last - first + 2 * self.padding - self.kernel
        count = (slack + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if self.ceil_mode and (count - 1) * self.stride >= last - first + self.padding:
            count -= 1
        return first // self.stride, first // self.stride + count


@dataclass
class Convolution(SlidingWindow):
    """A window that is padded only at the real border, so it computes nothing that is thrown away."""

    axis: int = 2

    def reach(self, lo: int, hi: int) -> tuple[int, int]:
        return self.touches(lo, hi)

    def needs(self, lo: Position, hi: Position) -> Interval:
        first, last = self.touches(lo, hi)
        return (np.maximum(first, 0), np.minimum(last, self.size)) if self.padding else (first, last)

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        (first, last), (start, stop) = self.touches(lo, hi), self.needs(lo, hi)
        before, after = int(start - first), int(last - stop)
        # Zeros after the last window are harmless as long as they do not make room for another.
        even = before - self.stride < after <= before
        call.given["padding"][self.axis - 2] = before if even else 0
        if not even:
            call.zeros[self.axis] = before, after
        return lo, hi

    def period(self, source: int) -> int | None:
        return None if self.padding or source % self.stride else source // self.stride


@dataclass
class Spread(Span):
    """Each input reaches `kernel` results, `stride` apart: a transposed convolution, or an enlargement."""

    size: int
    kernel: int
    stride: int
    padding: int
    #: How much longer the result is than `stride` times the input.
    excess: int = 0

    def __post_init__(self) -> None:
        self.ratio = Fraction(self.stride)

    def reach(self, lo: Position, hi: Position) -> Interval:
        first = np.minimum(-(-(lo + self.padding - self.kernel + 1) // self.stride), lo // self.stride)
        last = np.maximum((hi - 1 + self.padding) // self.stride + 1, -(-(hi - self.excess) // self.stride))
        return first, last

    def needs(self, lo: Position, hi: Position) -> Interval:
        first, last = self.reach(lo, hi)
        first = np.clip(first, 0, self.size - 1)
        return first, np.clip(last, first + 1, self.size)

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        return self.gives(*self.needs(lo, hi))

    def gives(self, first: int, last: int) -> tuple[int, int]:
        return first * self.stride, last * self.stride + self.excess


@dataclass
class Padding(Span):
    size: int
    before: int
    after: int
    mode: str
    #: Where `before` stands in the operator's list.
    index: int
    #: Amounts that follow a dynamic size are given at their largest, and `before` may be less by this.
    slack: int = 0

    @property
    def wraps(self) -> bool:
        return self.mode == "circular"

    def reach(self, lo: int, hi: int) -> tuple[int, int]:
        inward = {"replicate": 1, "reflect": 2}.get(self.mode, 0)
        return lo - self.before - inward * self.after, hi + (inward - 1) * self.before + self.slack

    def _amounts(self, lo: Position, hi: Position) -> Interval:
        return np.maximum(self.before - lo, 0), np.maximum(hi - self.before - self.size, 0)

    def needs(self, lo: Position, hi: Position) -> Interval:
        first, last = lo - self.before, hi - self.before
        if self.mode == "circular":  # positions beyond the ends stand for those at the other end
            return first, last
        if self.mode == "reflect":
            before, after = self._amounts(lo, hi)
            first, last = np.minimum(first, self.size - 1 - after), np.maximum(last, before + 1)
        first = np.clip(first, 0, self.size - 1)
        return first, np.clip(last, first + 1, self.size)

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        before, after = (0, 0) if self.mode == "circular" else map(int, self._amounts(lo, hi))
        call.given["pad"][self.index : self.index + 2] = before, after
        first, last = self.needs(lo, hi)
        return first + self.before - before, last + self.before + after

    def period(self, source: int) -> int | None:
        return source if self.mode == "circular" else None


@dataclass
class Resampling(Span):
    """A resize whose weights differ from tile to tile, as with `align_corners`. It is written out."""

    op: Callable[..., torch.Tensor]
    given: dict[str, Argument]
    rank: int
    axis: int
    size: int
    #: How many neighbouring inputs each result is made from.
    count: int
    #: How far before and after the place that the ratio gives a result may lie in the input.
    drift: tuple[float, float]
    ratio: Fraction

    def reach(self, lo: int, hi: int) -> tuple[int, int]:
        side = self.count // 2 + 1  # one of them allows for rounding
        first, last = math.floor(lo / self.ratio), math.ceil((hi - 1) / self.ratio)
        return first + math.floor(self.drift[0]) - side, last + math.ceil(self.drift[1]) + side + 1

    @functools.cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and weights with which each result is made from the input.

        They are measured, to match PyTorch exactly: it resizes combs, which are 1 at every `count`th position
        and 0 elsewhere.
        """
        shape = [1, self.count] + [self.size if axis == self.axis else 1 for axis in range(2, self.rank)]
        settings = {name: value for name, value in self.given.items() if name != "input"}
        for name in ("output_size", "scale_factors"):
            if settings[name] is not None:
                settings[name] = [n if i + 2 == self.axis else 1 for i, n in enumerate(settings[name])]
        positions = torch.arange(self.size, dtype=torch.float32)
        combs = (positions % self.count == torch.arange(self.count)[:, None]).float()
        weights, moments = (
            self.op(x.reshape(shape), **settings).reshape(self.count, -1) for x in (combs, combs * positions)
        )
        found = moments / weights
        found = torch.where(weights.abs() > 1e-12, found, found.gather(0, weights.argmax(0, keepdim=True)))
        return found.round().long().numpy(), weights.numpy()

    def needs(self, lo: Position, hi: Position) -> Interval:
        positions = self.table[0]
        first = np.minimum.accumulate(positions.min(0)[::-1])[::-1]
        return first[lo], np.maximum.accumulate(positions.max(0))[hi - 1] + 1

    def adapt(self, call: TileCall, lo: int, hi: int) -> Interval:
        positions, weights = self.table
        call.taps[self.axis] = positions[:, lo:hi] - self.needs(lo, hi)[0], weights[:, lo:hi]
        return lo, hi
