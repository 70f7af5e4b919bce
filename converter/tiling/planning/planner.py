"""Choose the stages and tiles that keep one engine's estimated memory under a limit at the least cost."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from ...core.spec import MAX_RANK
from ...ir.graph import largest, val
from ...ir.traits import total_flops
from ..analysis.dependencies import SUMMED
from ..schedule import Schedule, Stage
from .cost_model import Estimator, Stages

#: Each further node costs a kernel launch. It is weighed as this fraction of the model's arithmetic.
NODE_COST = 6e-5
#: The builder's time grows faster than the network, so the nodes that tiles add are capped: at this many, or
#: for a deep network at a multiple of its own.
MAX_NODES, MAX_GROWTH = 1000, 3.5
#: Beyond this many in one stage, a loop is better even at some more FLOPs.
_MANY_NODES = 300
#: The numbers of strips that all stages may have in common.
_STRIPS = (2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64)
#: The builder packs a tile's tensors about this much less tightly than their lifetimes allow.
_TILE_FACTOR = 1.4
#: A node of a tile whose length is dynamic takes the builder as long as this many others.
_DYNAMIC_NODE = 4
#: A loop is worth this fraction of the model's arithmetic, as CUDA graphs may not hold one.
_LOOP_COST = 0.02
#: Each end of a stage copies its tiles, and is a place where the estimate errs.
_STAGE_COST = 0.002


@dataclass(frozen=True)
class Tiling:
    stages: tuple[Stage, ...]
    #: The estimate of the most bytes alive at once.
    peak: float
    #: The extra FLOPs and launches, as a fraction of the model's FLOPs.
    cost: float = 0.0
    #: How many nodes the tiles add to the network.
    nodes: float = 0.0
    #: The estimate for its last stage if the results are joined. Their whole tensor is then there from the
    #: first strip on, and cannot take the place of the strips that the stage reads.
    joined: float = 0.0


@dataclass
class _StageChoices:
    """Every way to end a stage at one boundary: a row for each start, a column for each kind of tiles."""

    starts: np.ndarray
    grids: list[tuple[tuple[int, int], ...]]
    loop: np.ndarray
    #: How many strips along the outermost axis the tiles are, or 0.
    strips: np.ndarray
    #: The estimate where the stage reads whole tensors, and where it reads tiles.
    peaks: np.ndarray
    cost: np.ndarray
    nodes: np.ndarray
    #: By start, the bytes of the results.
    results: np.ndarray
    #: By start, whether a large tensor from before the stage is still needed after it.
    passed: np.ndarray

    def only(self, columns: np.ndarray) -> _StageChoices | None:
        grids = list(itertools.compress(self.grids, columns))
        kept = {name: getattr(self, name)[..., columns] for name in _BY_COLUMN}
        return dataclasses.replace(self, grids=grids, **kept) if grids else None

    def after(self, tiling: Tiling, stop: int, at: tuple[int, int], peak: float) -> Tiling:
        stage = Stage(int(self.starts[at[0]]), stop, self.grids[at[1]], bool(self.loop[at[1]]))
        cost, nodes = tiling.cost + float(self.cost[at]), tiling.nodes + float(self.nodes[at])
        peak, joined = max(tiling.peak, float(peak)), float(self.peaks[0][at])
        return Tiling((*tiling.stages, stage), peak, cost, nodes, joined)


def _least(prices: np.ndarray) -> tuple[int, int] | None:
    at = divmod(int(prices.argmin()), prices.shape[1])
    return at if prices[at] < np.inf else None


_BY_COLUMN = ("loop", "strips", "peaks", "cost", "nodes")


class Planner:
    """Finds the cheapest stages that keep the estimated memory within a limit.

    The cost and memory of every possible stage are worked out once. A plan is then a shortest path from the
    first step to the last, whose edges are the stages that fit.
    """

    def __init__(self, schedule: Schedule, measured: int | None = None) -> None:
        self.schedule, self.estimate = schedule, Estimator(schedule, measured)
        self.whole, self.scratch = self.estimate.whole, self.estimate.scratch
        self.total_flops = max(total_flops(schedule.module.graph), 1)
        self.max_nodes = max(MAX_NODES, MAX_GROWTH * len(schedule.steps))
        #: Whether a tiling may be a loop.
        self.loops = True
        self._hopeful = False
        self._floors: dict[tuple[bool, bool], float] = {}
        self._by_strips: dict[int, dict[int, _StageChoices | None]] = {}
        self._node_cost = NODE_COST * min(1, 200 / max(len(schedule.steps), 1))

    def plan(self, limit: float, strips: bool = False) -> Tiling | None:
        """The cheapest tiling whose estimate is within `limit`.

        With `strips`, all stages have equally many. The builder then puts those of one stage in place of
        those of the stage before, which it does not do for tiles of different sizes.
        """
        if strips:
            found = [*itertools.islice(filter(None, (self._within_nodes(limit, n) for n in self._counts)), 2)]
        else:
            found = [
                *filter(None, (self._within_nodes(limit, 0), (self.loops and self._one_loop(limit)) or None))
            ]
        return min(found, key=lambda tiling: tiling.cost, default=None)

    @functools.cached_property
    def cautious(self) -> Tiling | None:
        """The leanest strips, if the builder packs whole tensors as loosely as a tile's.

        With dynamic sizes it may, and then a step that seems to fit whole is what holds the memory up.
        """
        other, held = copy.copy(self), self.estimate.held[:-1] + self.scratch
        other.whole = held + _TILE_FACTOR * (self.whole - held)
        other._floors = {}
        return other.plan(1.05 * other.floor(strips=True), strips=True)

    @functools.cached_property
    def hopeful(self) -> Planner:
        """A planner that counts on each stage's strips taking the place of those before them.

        The builder does that for certain only where no strip has a halo and no whole tensor waits beside
        them. In a long chain of equal blocks it mostly does so anyway.
        """
        other = copy.copy(self)
        other._hopeful, other._floors, other._by_strips = True, {}, {}
        return other

    def _within_nodes(self, limit: float, strips: int) -> Tiling | None:
        for price in (0, 4 * self._node_cost, 1):
            if (tiling := self._shortest(limit, strips, price)) is None or tiling.nodes <= self.max_nodes:
                return tiling
        return None

    def unsplit(self) -> Tiling:
        return Tiling((), float(self.whole.max(initial=0)))

    def floor(self, strips: bool = False) -> float:
        """The lowest limit for which there is a plan, to within 2%."""
        if (known := self._floors.get((strips, self.loops))) is not None:
            return known
        high = self.unsplit().peak
        low = max(self.scratch, high / 2**16)
        while high > 1.02 * low:
            middle = (low * high) ** 0.5
            found = self.plan(middle, strips)
            low, high = (low, min(found.peak, middle)) if found else (middle, high)
        return self._floors.setdefault((strips, self.loops), high)

    def profile(self, stages: tuple[Stage, ...] = ()) -> np.ndarray:
        """The estimated bytes alive at each step."""
        profile, even = self.whole.copy(), len({stage.tiles for stage in stages}) == 1
        for stage in stages:
            earliest, counts = {d: stage.start for d, _ in stage.cuts}, np.array([[n for _, n in stage.cuts]])
            ways = self._priced([stage.start], stage.stop, earliest, counts, stage.loop, check=False)
            profile[stage.start : stage.stop] = ways.peaks[int(even and stage is not stages[0])].item()
        return profile

    def _one_loop(self, limit: float) -> Tiling | None:
        """A loop is the only stage of its tiling.

        TensorRT-RTX 1.7 never uses the memory of a loop's results again, and can crash on a loop beside
        tiles that are written out.
        """
        found, before = [], np.maximum.accumulate([0, *self.whole])
        for stop, ways in self._ways.items():
            if ways is not None and ways.loop.any() and (after := self.whole[stop:].max(initial=0)) <= limit:
                around = np.maximum(before[ways.starts], after and after + ways.results)
                peaks = np.maximum(ways.peaks[0], around[:, None])
                if at := _least(np.where(ways.loop & (peaks <= limit), ways.cost, np.inf)):
                    found.append(ways.after(Tiling((), 0), stop, at, peaks[at]))
        return min(found, key=lambda tiling: tiling.cost, default=None)

    def _shortest(self, limit: float, strips: int, price: float) -> Tiling | None:
        """The cheapest plan within `limit`, where each node that tiles add to the network costs `price`.

        Two best plans are kept for each step: one that leaves its tensors in strips, and one that leaves them
        whole. The next stage can reuse the memory of strips, so it is cheaper after the first.
        """
        best: list[dict[int, Tiling]] = [{0: Tiling((), 0)}, {}]

        def priced(tiling: Tiling | None) -> float:
            return tiling.cost + price * tiling.nodes if tiling else np.inf

        def offer(in_strips: bool, stop: int, tiling: Tiling) -> None:
            best[in_strips][stop] = min(best[in_strips].get(stop, tiling), tiling, key=priced)

        for before, stop in itertools.pairwise(self.estimate.boundaries):
            ways, whole = self._choices(strips)[stop], self.whole[before:stop].max()
            for in_strips, found in enumerate(best):
                if old := found.get(before):
                    stays = bool(in_strips) and before in self._small
                    if (peak := max(old.peak, whole, 0 if stays or self._hopeful else old.joined)) <= limit:
                        offer(stays, stop, dataclasses.replace(old, peak=peak))
                if ways and found:
                    so_far = np.array([priced(found.get(start)) for start in ways.starts.tolist()])
                    total, peaks = so_far[:, None] + ways.cost + price * ways.nodes, ways.peaks[in_strips]
                    # A whole tensor that outlasts the stage cannot give way to strips later on.
                    leaves_strips = (strips > 0) & (bool(in_strips or self._hopeful) | ~ways.passed)
                    for kind in {*leaves_strips.tolist()}:
                        fits = (peaks <= limit) & (leaves_strips == kind)[:, None]
                        if at := _least(np.where(fits, total, np.inf)):
                            offer(kind, stop, ways.after(found[ways.starts[at[0]]], stop, at, peaks[at]))
        ends = [found[end] for found in best if (end := self.estimate.boundaries[-1]) in found]
        return min(ends, key=priced, default=None)

    @functools.cached_property
    def _counts(self) -> list[int]:
        """The numbers of strips to try. Those that divide the axis come first, as equal strips can share
        memory.
        """
        schedule = self.schedule
        axes = [(node, schedule.axes[node]) for node in schedule.steps]
        node, own = max(
            axes, key=lambda pair: self.estimate.bytes[schedule.place[pair[0]]], default=(None, {})
        )
        sizes = [
            largest(schedule.size(node, a))
            for d, a in sorted(own.items(), key=lambda item: item[1])
            if a >= 0 and d not in schedule.channels
        ]
        equal = [count for count in _STRIPS if sizes and sizes[0] % count == 0]
        return [*equal, *(count for count in _STRIPS if count > equal[-1])] if equal[3:] else list(_STRIPS)

    @functools.cached_property
    def _small(self) -> set[int]:
        return set(filter(self.estimate.is_small, self.estimate.boundaries[:-1]))

    def _choices(self, strips: int) -> dict[int, _StageChoices | None]:
        """For each step, the stages that can end there with this many strips. With 0, any tiles but loops."""
        if strips not in self._by_strips:
            self._by_strips[strips] = found = {}
            for stop, ways in self._ways.items():
                # Nothing takes the place of the last stage's tiles, so those may be any.
                free = not strips or stop == len(self.schedule.steps)
                found[stop] = ways and ways.only(~ways.loop if free else ways.strips == strips)
                if strips and (own := found[stop]):
                    own.peaks[1] = np.where(own.strips == strips, own.peaks[1], own.peaks[0])
        return self._by_strips[strips]

    @functools.cached_property
    def _ways(self) -> dict[int, _StageChoices | None]:
        return {stop: self._ending_at(stop) for stop in self.estimate.boundaries[1:]}

    def _ending_at(self, stop: int) -> _StageChoices | None:
        estimate, schedule = self.estimate, self.schedule
        starts, earliest = estimate.endings(stop)
        alone = [d for d in earliest if d in schedule.channels]
        rest = sorted(
            (d for d in earliest if d not in alone), key=lambda d: (earliest[d], -estimate.size(stop, d))
        )[:4]
        found = []
        for dimensions in filter(
            None,
            [
                sorted(rest, key=lambda d: abs(schedule.axes[schedule.steps[stop - 1]][d])),
                *([d] for d in alone),
            ],
        ):
            own = {dimension: earliest[dimension] for dimension in dimensions}
            if (counts := estimate.every_grid(stop, dimensions)).size:
                found.append(self._priced(starts, stop, own, counts, loop=False))
                if dimensions[0] not in alone:
                    found.append(self._priced(starts, stop, own, estimate.even_grids(stop, own), loop=True))
        if not found:
            return None
        columns = {name: np.concatenate([getattr(ways, name) for ways in found], -1) for name in _BY_COLUMN}
        every = dataclasses.replace(
            found[0], grids=[grid for ways in found for grid in ways.grids], **columns
        )
        # Only ways that no other beats in both memory and cost are kept, and strips.
        useful = every.strips > 0
        unrolled = np.where(every.loop, np.inf, 0)
        for cost in (
            every.cost + np.where(every.loop, 0, np.inf),
            every.cost + unrolled,
            every.nodes + unrolled,
        ):
            order = np.argsort(every.peaks[0], kind="stable")
            ranked = np.take_along_axis(np.where(np.isfinite(every.peaks[0]), cost, np.inf), order, 1)
            before = np.minimum.accumulate(np.pad(ranked, ((0, 0), (1, 0)), constant_values=np.inf), 1)[
                :, :-1
            ]
            useful[order[ranked < before]] = True
        return every.only(useful & np.isfinite(every.peaks[1]).any(0))

    def _priced(
        self,
        starts: list[int],
        stop: int,
        earliest: dict[int, int],
        counts: np.ndarray,
        loop: bool,
        check: bool = True,
    ) -> _StageChoices:
        estimate, schedule = self.estimate, self.schedule
        dynamic = (counts[:, [dimension in schedule.dynamic for dimension in earliest]] > 1).any(1)
        uniform, cuts = np.asarray(dynamic | loop), (counts > 1).sum(1)
        stages: Stages = estimate.stages(starts, stop, earliest, counts, uniform)

        # Whole tensors: those from before the stage, and those that it makes.
        held, leaving = estimate.held[starts, None], schedule.last_use[:stop] >= stop
        kept, own, results = (
            np.cumsum((leaving * sizes[:stop])[::-1])[::-1][starts, None]
            for sizes in (estimate.kept, estimate.own, estimate.bytes)
        )
        # Joined in one step, tiles are written to their final place. In two, they wait for the second.
        nested = (
            uniform
            | (cuts > 1)
            | ((counts[:, 0] == 1) & (schedule.axes[schedule.steps[stop - 1]][next(iter(earliest))] != 0))
        )
        made = np.where(uniform, stages.leaving * stages.tiles, np.where(nested, own, kept))
        if SUMMED in (schedule.axes[schedule.steps[stop - 1]][dimension] for dimension in earliest):
            made = own + estimate.bytes[stop - 1]
        joining = estimate.held[stop] - kept + nested * (made + np.where(uniform, own, kept))
        # Strips that are read in the order in which they were made are freed as their successors come.
        outermost = (cuts == 1) & (counts[:, 0] > 1) & (next(iter(earliest)) not in schedule.channels)
        strips = outermost & ~nested
        peak = held + made + _TILE_FACTOR * stages.tile + self.scratch
        freed = (
            strips * np.minimum(stages.dying, made) * (self._hopeful or self._exact(starts, stop, earliest))
        )
        peaks = np.maximum(np.stack([peak, peak - freed]), joining)

        length = stop - np.array(starts)[:, None]
        nodes = length * np.where(loop, 1, stages.tiles * np.where(dynamic, _DYNAMIC_NODE, 1) - 1)
        cost = np.maximum(stages.extra, 0) / self.total_flops + length * stages.tiles * self._node_cost
        # A fixed number of tiles repeats more at small sizes, where a loop makes fewer trips.
        cost += _LOOP_COST * (dynamic != loop) + _STAGE_COST * np.where(strips | (cuts > 1), 1, 3)
        cost += 4 * self._node_cost * np.maximum(nodes - _MANY_NODES, 0)
        allowed = stages.allowed & (nodes <= self.max_nodes)
        if loop:
            rank = max(
                val(node).ndim + (min(schedule.axes[node].values()) < 0)
                for node in schedule.results(min(earliest.values()), stop)
            )
            allowed &= rank + cuts <= MAX_RANK
        peaks = np.where(allowed | (not check), peaks, np.inf)
        return _StageChoices(
            np.array(starts),
            stages.grids,
            np.full(len(counts), loop),
            (outermost & (not loop)) * counts[:, 0],
            peaks,
            cost,
            nodes,
            results[:, 0],
            (estimate.held[stop] - kept[:, 0]) > schedule.small,
        )

    def _exact(self, starts: list[int], stop: int, earliest: dict[int, int]) -> np.ndarray:
        """For each start of a stage, whether its results are free of halos.

        A strip with a halo is larger than one without, and so cannot reuse its memory.
        """
        schedule, (dimension, first) = self.schedule, next(iter(earliest.items()))
        margins = schedule.margins(first, stop, dimension)
        wider = [schedule.place[node] for node in schedule.results(first, stop) if margins[node] != (0, 0)]
        return np.array(starts)[:, None] > max(wider, default=-1)
