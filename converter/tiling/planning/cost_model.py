"""What steps and stages cost in memory and arithmetic, from shapes alone."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import fx

from ...ir import meta
from ...ir.graph import called, largest, val
from ...ir.traits import Access, Family, flops, in_family, moves, traits
from ..analysis import sizes_in_bytes
from ..analysis.dependencies import SUMMED
from ..prepare.reductions import is_widened
from ..schedule import Schedule

#: The numbers of parts that a dimension may be cut into where each tile is written out, and of all tiles.
COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 24, 28, 32, 40, 48, 64)
MAX_TILES = 128
#: The most tiles that one body computes.
_MAX_TRIPS = 2**20
#: The builder adds a workspace for convolutions, of up to this size however small the tiles are.
MAX_SCRATCH = 8_200_000
#: The most places at which stages with one end may start.
_MAX_STARTS = 40


@dataclass
class Stages:
    """Stages with one end: a row for each start, and a column for each grid of tiles."""

    grids: list[tuple[tuple[int, int], ...]]
    allowed: np.ndarray
    #: The most bytes alive in a tile, and the FLOPs that tiles repeat.
    tile: np.ndarray
    extra: np.ndarray
    #: The bytes of one tile's parts of what it reads and gives, and of what it reads whole.
    entering: np.ndarray
    leaving: np.ndarray
    uncut: np.ndarray
    #: The bytes of the earlier steps that it is the last to read, and reads in tiles.
    dying: np.ndarray

    @property
    def tiles(self) -> np.ndarray:
        return np.array([math.prod(count for _, count in grid) for grid in self.grids])


class Estimator:
    def __init__(self, schedule: Schedule, measured: int | None = None) -> None:
        """`measured` is the builder's figure for the whole graph, where it is known."""
        self.schedule, steps, count = schedule, schedule.steps, len(schedule.steps)
        #: By step: the bytes of its result where that is stored, and where it is fused into its readers.
        self.bytes = np.array([_bytes(node) for node in steps], float)
        self.fused = self._fused()
        #: The step from which a result takes memory. A tensor that goes into several concatenations, as in a
        #: dense block, is written straight into each, so they are all there from then on.
        self.born = np.arange(count)
        for place, node in enumerate(steps):
            joins = [schedule.place[user] for user in node.users if traits(user).access is Access.CONCAT]
            if len(joins) > 1:
                self.born[joins], self.fused[place] = np.minimum(self.born[joins], place), 0
        self.flops = np.array([flops(node) for node in steps], float)
        self.overwrites = np.array([self._overwritten(node) for node in steps], int)
        self.reads = np.array([sum(_input_copies(node).values()) for node in steps], float)
        # The inputs and outputs are the caller's memory, unless they are converted to another dtype.
        outputs = schedule.last_use >= count
        self.own = np.where(outputs, [_converted(node) for node in steps], 1) * self.bytes
        self.kept = np.where(outputs & np.array([len(node.users) == 1 for node in steps], bool), 0, self.own)
        self.held = np.array([self.kept[:i][schedule.last_use[:i] >= i].sum() for i in range(count + 1)])
        tensors = self._live(np.where(outputs, self.own, self.fused)) + self.reads
        #: Attention keeps its scores unless the builder has a fused kernel, and only its figure tells.
        self.scores = np.array([_scores(node) for node in steps], float)
        if measured and measured < 0.8 * (tensors + self.scores).max(initial=0):
            self.scores[:] = 0
        tensors += self.scores
        self.scratch = float(np.clip((measured or 0) - tensors.max(initial=0), 0, MAX_SCRATCH))
        # What the builder takes beyond the estimate is put down to the steps, and not to what they pass on.
        passing = tensors - self.held[:-1].clip(max=tensors)
        missing = max((measured or 0) - self.scratch - tensors.max(initial=0), 0)
        self.whole = tensors + self.scratch + missing * passing / max(passing.max(initial=0), 1)
        self.boundaries = [0, *(i for i in range(1, count) if not self._inseparable(i)), count][: count + 1]
        #: The longest stage. Deep networks get shorter ones, so that planning stays linear in their depth.
        self.longest = min(count, max(64, 40_000 // max(count, 1)))

    def endings(self, stop: int, least: int = 0) -> tuple[list[int], dict[int, int]]:
        """Where a stage with this end may start, and for each dimension, the earliest such start."""
        earliest = self.schedule.choices(stop, max(stop - self.longest, 0))
        starts = [i for i in self.boundaries if min([stop - least, *earliest.values()]) <= i < stop]
        if len(starts) > _MAX_STARTS:  # the nearest, and of the others those where least is alive
            groups = np.array_split(starts[: -_MAX_STARTS // 4], _MAX_STARTS * 3 // 4)
            starts = [int(min(g, key=self.held.__getitem__)) for g in groups] + starts[-_MAX_STARTS // 4 :]
        usable = {d: next((i for i in starts if i >= first), stop) for d, first in earliest.items()}
        return starts, {dimension: first for dimension, first in usable.items() if first < stop}

    def size(self, stop: int, dimension: int) -> int:
        last = self.schedule.steps[stop - 1]
        return largest(self.schedule.size(last, self.schedule.axes[last][dimension]))

    def every_grid(self, stop: int, dimensions: list[int]) -> np.ndarray:
        """A row of counts for each way to cut these dimensions into few tiles."""
        return _every_grid(tuple(min(self.size(stop, dimension), MAX_TILES) for dimension in dimensions))

    def even_grids(self, stop: int, earliest: dict[int, int]) -> np.ndarray:
        """Rows of counts for ever smaller tiles that are about as long as they are wide."""
        sizes = [self.size(stop, dimension) for dimension in earliest]
        groups: set[tuple[int, ...]] = {(i,) for i in range(len(sizes))}
        for first in earliest.values():
            group = tuple(i for i, own in enumerate(earliest.values()) if own <= first)
            groups |= {group, tuple(sorted(sorted(group, key=lambda i: -sizes[i])[:2]))}
            groups |= {tuple(i for i in group if list(earliest)[i] in self.schedule.dynamic) or group}
        halos = [self.schedule.margins(first, stop, dimension) for dimension, first in earliest.items()]
        free = [all(margin == (0, 0) for margin in found.values()) for found in halos]
        return np.array(sorted({row for group in groups for row in _ever_finer(sizes, free, group)}))

    def stages(
        self, starts: list[int], stop: int, earliest: dict[int, int], counts: np.ndarray, uniform: np.ndarray
    ) -> Stages:
        """For stages that are cut along the keys of `earliest` by each row of `counts`."""
        schedule, first = self.schedule, starts[0]
        steps, at = schedule.steps[first:stop], np.array(starts) - first
        sources = {
            x: None
            for node in steps
            for x in node.all_input_nodes
            if x.op == "placeholder" or schedule.place.get(x, stop) < first
        }
        rows = {node: i for i, node in enumerate([*steps, *sources])}
        share, total, strip, results = np.ones((4, len(rows), len(counts)))
        is_cut = np.zeros(share.shape, bool)
        rounding, allowed = np.ones((len(starts), len(counts))), np.ones((len(starts), len(counts)), bool)
        for (dimension, begin), column in zip(earliest.items(), counts.T):
            nodes, own, summed, units, least = self._shares(begin, stop, dimension, column, uniform, starts)
            where = [rows[node] for node in nodes]
            share[where], total[where] = share[where] * own, total[where] * summed
            strip[where] = np.minimum(strip[where], own)
            results[where] *= np.where(
                [[schedule.axes.get(x, {}).get(dimension, 0) < 0] for x in nodes], 1, own
            )
            is_cut[where] |= column > 1
            rounding *= np.ceil(units[:, None] / column) * column / units[:, None]
            allowed &= column <= np.where(uniform, units[:, None], least[:, None])

        # By row: whether it is read from each start on, and at which steps a tile holds it.
        place = np.array([schedule.place.get(node, -1) for node in rows])
        readers = [
            [i for user in node.users if first <= (i := schedule.place.get(user, stop)) < stop]
            for node in rows
        ]
        last = np.array([max(found, default=-1) for found in readers])
        born = np.array([self.born[i] if i >= first else min(found) for i, found in zip(place, readers)])
        times = np.arange(first, stop)[:, None]
        alive = (born <= times) & (times <= np.maximum(last, place)) & (place >= 0)
        alive &= self.overwrites[first:stop, None] != place
        stored = np.array([_bytes(node) if i < 0 else self.bytes[i] for node, i in zip(rows, place)])
        enters = ((place < at[:, None] + first) & (last >= at[:, None] + first)) * stored
        leaves = ((place >= at[:, None] + first) & (schedule.last_use[place] >= stop)) * stored

        # Where paths fork, one takes a crop. Across rows that is a copy; of whole rows it is not.
        across = np.array(
            [schedule.axes[steps[-1]][dimension] not in (0, 1, 2) for dimension in earliest], bool
        )
        copies = 1 + np.outer([len(found) > 1 for found in readers], ((counts > 1) & across).any(1))
        counted = is_cut | ~(counts > 1).any(1)
        tile = alive @ (counted * results * copies * self.fused[place, None])
        tile += self.scores[first:stop, None] * share[: len(steps)]
        for i, node in enumerate(steps):  # a grid is cut from strips
            for x, size in _input_copies(node).items() if self.reads[first + i] else ():
                part = share[rows[x]] + 2 * strip[rows[x]] * ((counts > 1).sum(1) > 1) * self.strips
                tile[i] += part * size
        work = self.flops[first:stop, None]
        return Stages(
            [tuple((d, n) for d, n in zip(earliest, row) if n > 1) for row in counts.tolist()],
            allowed,
            _from(np.maximum, tile, at) * rounding,
            _from(np.add, work * total[: len(steps)], at) * np.where(uniform, rounding, 1)
            - _from(np.add, work, at),
            enters @ (share * is_cut) * rounding,
            leaves @ results * rounding,
            enters @ ~is_cut,
            enters * ((place >= 0) & (schedule.last_use[place] < stop)) @ is_cut,
        )

    #: Whether tiles are taken from the inputs inside the engine, one axis at a time.
    strips = True

    def _shares(
        self,
        begin: int,
        stop: int,
        dimension: int,
        counts: np.ndarray,
        uniform: np.ndarray,
        starts: list[int],
    ) -> tuple[list[fx.Node], np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Nodes, and by count the fraction of each in the largest tile and in all.

        Then by start, how many units the dimension has, and how long the shortest result is.
        """
        schedule = self.schedule
        margins, rates = schedule.margins(begin, stop, dimension), schedule.rates(begin, stop, dimension)
        sizes: dict[fx.Node, int] = {}
        unit, span, least = Fraction(0), 0.0, math.inf
        units, shortest = np.ones(stop - begin), np.ones(stop - begin)
        for i in reversed(range(begin, stop)):
            node = schedule.steps[i]
            axes = {node: schedule.axes[node][dimension], **schedule.dependency(node, dimension).sources}
            for x in [x for x in axes if x in rates and x not in sizes]:
                sizes[x] = self._length(x, axes[x])
                if (unit * rates[x]).denominator != 1 or not unit:
                    unit = (unit * rates[x]).denominator * unit or 1 / rates[x]
            if schedule.last_use[i] >= stop:
                span, least = max(span, sizes[node] / float(rates[node])), min(least, sizes[node])
            units[i - begin], shortest[i - begin] = math.ceil(span / unit - 1e-9), least
        size = np.array(list(sizes.values()), float)[:, None]
        core = np.array([float(rates[x]) * span for x in sizes])[:, None]
        halo = np.array([max(margins[x][1] - margins[x][0], 0) for x in sizes], float)[:, None]
        own = (core / counts + halo * np.where(uniform | (counts > 2), 1, 0.5)) / size
        own = np.where(counts > 1, np.where(uniform, own, np.minimum(own, 1)), 1)
        summed = np.where(
            uniform, own * counts, np.minimum(own * counts, (core + (counts - 1) * halo) / size)
        )
        at = np.array(starts) - begin
        by_start = (np.where(at >= 0, values[np.maximum(at, 0)], 1) for values in (units, shortest))
        return list(sizes), own, np.where(counts > 1, summed, 1), next(by_start), next(by_start)

    @functools.cached_property
    def _length(self) -> Callable[[fx.Node, int], int]:
        return functools.cache(lambda node, axis: largest(self.schedule.size(node, axis)))

    def _live(self, sizes: np.ndarray) -> np.ndarray:
        """The bytes in memory at each step, if each result takes `sizes`."""
        change = np.bincount(self.born, sizes, len(sizes) + 1).astype(float)
        np.subtract.at(change, np.minimum(self.schedule.last_use + 1, len(sizes)), sizes)
        return np.cumsum(change[:-1]) - np.where(self.overwrites >= 0, sizes[self.overwrites], 0)

    def _fused(self) -> np.ndarray:
        """The share of a step's result that reaches memory once the builder has fused it into its readers.

        A pointwise result is stored only as wide as what follows needs it, and not at all for a reduction.
        """
        schedule, widths = self.schedule, dict[fx.Node, float]()

        def wanted(user: fx.Node) -> float:
            if _passes_through(user):
                return widths.get(user, math.inf)
            if in_family(user, Family.SUM | Family.STATISTIC):
                return 0
            return (meta.COMPUTE.get(user) or torch.float64).itemsize

        for node in reversed(schedule.steps):
            if self.bytes[schedule.place[node]]:
                widths[node] = sizes_in_bytes.stored_dtype(node).itemsize
                if len(node.users) == 1 and (_passes_through(node) or in_family(node, Family.NORM)):
                    widths[node] = min(widths[node], wanted(next(iter(node.users))))
                elif (
                    sum(
                        meta.COMPUTE.get(user) is torch.float32 and not is_widened(user)
                        for user in node.users
                    )
                    > 1
                ):
                    widths[node] = 4  # the builder stores a cast that has several readers
        return np.array(
            [widths[n] * sizes_in_bytes.elements(n) if n in widths else 0 for n in schedule.steps], float
        )

    def _overwritten(self, node: fx.Node) -> int:
        """The step whose memory this one takes over, as TensorRT fuses it into that or only renames it."""
        place, here = self.schedule.place, self.schedule.place[node]
        sources = [x for x in node.all_input_nodes if x in place and _passes_through(node)]
        # What waits for its own statistic is in memory by then, and no kernel works in place.
        dying = [place[x] for x in sources if moves(node) or not any(map(self.schedule.reduces, x.users))]
        fits = (i for i in dying if self.schedule.last_use[i] == here and self.fused[i] >= self.fused[here])
        return max(fits, default=-1)

    def _inseparable(self, place: int) -> bool:
        """Whether a stage should never start at this step, as parting it from the one before gains
        nothing.
        """
        schedule = self.schedule
        before, node = schedule.steps[place - 1], schedule.steps[place]
        if (self.born[place:] < place - 1).any():
            return True  # within a dense block, tiles would be copied into all of its concatenations
        if SUMMED in schedule.dependencies[before] and sizes_in_bytes.elements(
            before.args[0]
        ) > sizes_in_bytes.elements(before):
            return False  # a split by channel may end at a convolution that narrows
        if self.is_small(place) and self.is_small(place - 1):
            return True
        # Where the longest axis cannot be cut on both sides, a stage has to end.
        sizes = {d: self._length(before, axis) for d, axis in schedule.axes[before].items() if axis != SUMMED}
        longest = [d for d in sizes if sizes[d] == max(sizes.values())]
        passing = schedule.choices(place + 1, place - 1)
        if self.is_small(place - 1) or not longest or any(passing.get(d, place) == place for d in longest):
            return False
        if any(
            d in schedule.wrapping and (before, schedule.axes[before][d]) not in schedule.periods
            for d in longest
        ):
            return False
        if schedule.reduces(node) or any(schedule.axes[before][d] < 0 for d in longest):
            return schedule.reduces(node)
        return _passes_through(node) or moves(before) or self.fused[place - 1] < self.bytes[place - 1]

    def is_small(self, place: int) -> bool:
        """Whether a step reads and gives only small tensors, as those between two sweeps do."""
        node = self.schedule.steps[place]
        tensors = [x for x in (node, *node.all_input_nodes) if x not in self.schedule.fixed]
        return max(map(sizes_in_bytes.tensor_bytes, tensors)) <= self.schedule.small / 16


@functools.cache
def _every_grid(sizes: tuple[int, ...]) -> np.ndarray:
    counts = COUNTS if len(sizes) < 4 else (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
    rows = itertools.product(*([count for count in counts if count <= size] for size in sizes))
    return np.array([row for row in rows if 1 < math.prod(row) <= MAX_TILES])


def _ever_finer(sizes: list[int], free: list[bool], group: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Ever finer grids of tiles, each made by cutting the longest side of the last one further.

    A dimension that needs no halo, such as the batch, is cut first.
    """
    counts = [1] * len(sizes)
    while math.prod(counts) < _MAX_TRIPS and (left := [i for i in group if counts[i] < sizes[i]]):
        i = max(left, key=lambda i: (free[i] and not all(free[j] for j in group), sizes[i] / counts[i]))
        side = -(-sizes[i] // counts[i])
        counts[i] = min(max(-(-sizes[i] // max(side - 1, 1)), counts[i] + 1, int(counts[i] * 1.15)), sizes[i])
        yield tuple(counts)


def _from(how: np.ufunc, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each start, the sum or the largest of the rows from there on."""
    return how.accumulate(values[::-1], axis=0)[::-1][starts]


def _passes_through(node: fx.Node) -> bool:
    access = traits(node).access
    if access is Access.PERMUTE or "softmax" in called(node):
        return True
    return access in (Access.POINTWISE, Access.RESHAPE, Access.PER_CHANNEL) and not in_family(
        node, Family.NORM
    )


def _bytes(node: fx.Node) -> int:
    """The bytes of a step's result. A tuple counts as nothing, as its bytes go to the items taken from it."""
    return sizes_in_bytes.tensor_bytes(node) if isinstance(val(node), torch.Tensor) else 0


def _scores(node: fx.Node) -> float:
    if traits(node).access is not Access.ATTENTION:
        return 0
    return (
        sizes_in_bytes.tensor_bytes(node)
        * sizes_in_bytes.most(val(node.args[1]).shape[-2])
        / sizes_in_bytes.most(val(node).shape[-1])
    )


def _converted(node: fx.Node) -> bool:
    return meta.COMPUTE.get(node) not in (None, getattr(meta.VAL.of(node), "dtype", None))


def _input_copies(node: fx.Node) -> dict[fx.Node, float]:
    """A step that reads inputs of the graph has a copy of each in its own dtype or layout, of these bytes."""
    if not (_converted(node) or called(node) == "convolution") or not _bytes(node):
        return {}
    each = sizes_in_bytes.tensor_bytes(node) / sizes_in_bytes.elements(node)
    return {x: sizes_in_bytes.elements(x) * each for x in node.all_input_nodes if x.op == "placeholder"}
