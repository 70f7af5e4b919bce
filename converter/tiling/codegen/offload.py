"""Stages as engines of their own, whose tiles come from host memory and go back there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from ...core import sizes, sweep
from ...core._trt import DTYPES
from ...core.text import dtype_name
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Size, largest, new_module, origin, val
from ..analysis.size_nodes import Symbols
from ..planning.cost_model import MAX_SCRATCH, Estimator
from ..prepare import reductions
from ..schedule import Schedule, Stage
from .tile_body import Body, IndexOperand, Operand, SizeOperand, TensorOperand, total_units

aten = torch.ops.aten

#: In FLOPs, what it costs to copy a byte to or from the GPU, to launch a tile, and to start a sweep.
_BYTE_COST, _TILE_COST, _SWEEP_COST = 500, 1e9, 1e10
#: The most steps in an engine that is not cut.
_UNCUT_STEPS = 64


def cheaper_than_copying(flops: int, size: int) -> bool:
    return flops < 2 * size * _BYTE_COST / 8  # well below, as the copies overlap with other tiles


@dataclass
class _SweepChoices:
    """Every way to end a sweep at one boundary: a row for each start, a column for each grid of tiles."""

    starts: list[int]
    grids: list[tuple[tuple[int, int], ...]]
    peak: np.ndarray
    cost: np.ndarray


class SweepPlanner:
    """An engine's memory is its activations, and the tiles that are on their way."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.estimate = schedule, Estimator(schedule)
        self.estimate.strips = False
        whole = np.array([_can_leave(schedule, node) for node in schedule.steps], bool)
        self.estimate.boundaries = [
            i
            for i in self.estimate.boundaries
            if i == len(whole) or whole[:i][schedule.last_use[:i] >= i].all()
        ]
        self._ways = {stop: self._ending_at(stop) for stop in self.estimate.boundaries[1:]}

    def plan(self, limit: float) -> list[Stage] | None:
        best: dict[int, tuple[float, list[Stage]]] = {0: (0.0, [])}
        for stop, ways in self._ways.items():
            so_far = np.array([best[start][0] if start in best else np.inf for start in ways.starts])
            total = np.where(ways.peak <= _without_scratch(limit), so_far[:, None] + ways.cost, np.inf)
            row, column = divmod(int(total.argmin()), total.shape[1])
            if total[row, column] < np.inf:
                start = ways.starts[row]
                best[stop] = (
                    total[row, column],
                    [*best[start][1], Stage(start, stop, ways.grids[column], True)],
                )
        return best.get(len(self.schedule.steps), (0, None))[1]

    def peak(self, stage: Stage) -> float:
        ways = self._ways[stage.stop]
        return ways.peak[ways.starts.index(stage.start), ways.grids.index(stage.cuts)]

    def smaller(self, stage: Stage, peak: float) -> Stage | None:
        """The same stage in the cheapest tiles whose estimate is within this limit."""
        ways = self._ways[stage.stop]
        row = ways.starts.index(stage.start)
        costs = np.where(ways.peak[row] <= peak, ways.cost[row], np.inf)
        return (
            Stage(stage.start, stage.stop, ways.grids[costs.argmin()], True) if costs.min() < np.inf else None
        )

    def floor(self) -> tuple[float, Stage]:
        """The least estimate that all sweeps can be within, and one that cannot be in less."""
        least = {0: (0.0, Stage(0, 0, ()))}
        for stop, ways in self._ways.items():
            own = zip(ways.starts, ways.peak.min(1), ways.peak.argmin(1))
            found = (
                max(least[start], (peak, Stage(start, stop, ways.grids[column])), key=lambda pair: pair[0])
                for start, peak, column in reversed(list(own))
            )
            least[stop] = min(found, key=lambda pair: pair[0])
        return least[len(self.schedule.steps)]

    def _ending_at(self, stop: int) -> _SweepChoices:
        estimate = self.estimate
        before = estimate.boundaries[estimate.boundaries.index(stop) - 1]
        starts, earliest = estimate.endings(stop, max(_UNCUT_STEPS, stop - before))
        earliest = {d: first for d, first in earliest.items() if d not in self.schedule.channels}
        counts = np.ones((1, len(earliest)), int)
        if earliest:
            counts = np.vstack([counts, estimate.even_grids(stop, earliest)])
        stages = estimate.stages(starts, stop, earliest, counts, np.ones(len(counts), bool))
        moving, tiles = stages.entering + stages.leaving, stages.tiles
        peak = stages.tile + np.minimum(tiles, 2) * moving + stages.uncut
        cost = np.maximum(stages.extra, 0) + (moving * tiles + stages.uncut) * _BYTE_COST + tiles * _TILE_COST
        return _SweepChoices(starts, stages.grids, np.where(stages.allowed, peak, np.inf), cost + _SWEEP_COST)


def _without_scratch(limit: float) -> float:
    return limit - min(MAX_SCRATCH, limit / 2)


def _can_leave(schedule: Schedule, node: fx.Node) -> bool:
    value = val(node)
    return (
        isinstance(value, torch.Tensor)
        and dtype_name(value.dtype) in DTYPES
        and all(map(schedule.symbols.knows, value.shape))
    )


@dataclass(frozen=True)
class TileGraph:
    module: fx.GraphModule
    inputs: list[str]
    outputs: list[str]
    sweep: sweep.Sweep


def tile_graph(
    schedule: Schedule,
    stage: Stage,
    lengths: list[Size],
    names: Mapping[fx.Node, str],
    stored: Callable[[Size], sizes.Size],
) -> TileGraph:
    """`names` are the program's for the inputs and steps, and `stored` writes a size as it is saved."""
    body, like = Body(schedule, stage, lengths, outside=True), schedule.steps[stage.start]
    builder = schedule.builder(fx.Graph())
    operands = list(body.operands.values())
    numbers = [operand for operand in operands if isinstance(operand, SizeOperand) and operand.as_tensor]
    inputs: dict[str, fx.Node] = {}
    reads: dict[str, sweep.Part] = {}
    supplied: dict[int, fx.Node] = {}

    def described(part: TensorOperand) -> sweep.Part:
        windows = tuple(
            sweep.Window(axis, w.cut, int(w.stride), w.lo, stored(schedule.modulus(part.node, axis)))
            for axis, w in sorted(part.windows.items())
            if axis >= 0
        )
        shape, merge = (
            tuple(map(stored, val(part.node).shape)),
            reductions.merging(part.node) * part.is_partial,
        )
        return sweep.Part(names[part.node], dtype_name(part.dtype), shape, windows, merge)

    for node, operand in body.operands.items():
        if isinstance(operand, TensorOperand):
            reads[name := f"in_{len(reads)}"] = described(operand)
            inputs[name] = supplied[id(operand)] = builder.placeholder(val(node))
    if numbers or any(isinstance(operand, IndexOperand) for operand in operands):
        inputs[sweep.PLACE] = builder.placeholder(builder.fake([len(lengths) + len(numbers)], torch.int32))
    values = [
        value for node in body.graph.nodes if node.op != "output" for value in private.tree_leaves(val(node))
    ]
    used = {
        s
        for value in values
        for n in getattr(value, "shape", [value])
        if isinstance(n, SYMBOLIC)
        for s in n.node.expr.free_symbols
    }
    for symbol, (node, axis) in schedule.symbols.homes.items():
        if symbol in used:  # an empty tensor tells the engine a dynamic size
            inputs[f"size_{len(inputs)}"] = builder.placeholder(
                builder.fake([val(node).shape[axis], 0], torch.float32)
            )
    builder.symbols = Symbols(builder.graph)

    def supply(operand: Operand) -> fx.Node:
        if isinstance(operand, TensorOperand):
            return supplied[id(operand)]
        if isinstance(operand, SizeOperand) and not operand.as_tensor:
            return builder.symbols(operand.size)
        at = (
            operand.cut
            if isinstance(operand, IndexOperand)
            else len(lengths) + [*map(id, numbers)].index(id(operand))
        )
        made = builder.graph.call_function(aten.select.int, (inputs[sweep.PLACE], 0, at))
        meta.reset(made, origin(like), builder.fake([], torch.int32))
        return made

    builder.graph.output(body.inline(builder.graph, supply))
    counts = [(total_units(schedule, stage, d) + n - 1) // n for (d, _), n in zip(stage.cuts, lengths)]
    writes = {f"out_{i}": described(part) for i, part in enumerate(body.results)}
    how = sweep.Sweep(
        tuple(map(stored, counts)), tuple(stored(number.size) for number in numbers), reads, writes
    )
    return TileGraph(new_module(schedule.module, builder.graph), list(inputs), list(writes), how)


def smaller_inputs(schedule: Schedule, tiles: Mapping[Stage, list[Size]]) -> list[tuple[int, ...]]:
    """For each input, a small shape that still has seams between the shortest tiles, and rounds alike."""
    shortest: dict[int, float] = {}
    for stage, lengths in tiles.items():
        last = schedule.steps[stage.stop - 1]
        for (dimension, _), length in zip(stage.cuts, lengths):
            units, rates = (of(stage.start, stage.stop, dimension) for of in (schedule.units, schedule.rates))
            shortest[dimension] = min(
                shortest.get(dimension, math.inf), float(length * units[last] / rates[last])
            )

    def shrunk(node: fx.Node, axis: int) -> int:
        size, dimension = largest(val(node).shape[axis]), schedule.dimension.get((node, axis))
        if dimension is None or dimension not in shortest:
            return size
        own = schedule.rate[node, axis]
        unit = math.lcm(
            *(
                (rate / own).denominator
                for a, rate in schedule.rate.items()
                if schedule.dimension[a] == dimension
            )
        )
        wanted = max(1.15 * shortest[dimension] * own + 1, 32 * (axis > 0))
        return size - max(int((size - wanted) // unit), 0) * unit

    return [tuple(map(functools.partial(shrunk, node), range(val(node).ndim))) for node in schedule.inputs]
