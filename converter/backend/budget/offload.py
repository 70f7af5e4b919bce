"""Builds a model as engines of a tile's size, so that its tensors can stay in host memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...core import progress
from ...core.options import Options
from ...core.program import Engine
from ...core.text import unique
from ...ir.graph import Size, called
from ...ir.guards import Guards
from ...ir.traits import total_flops
from ...runtime.offload.buffers import Buffers, aligned
from ...runtime.offload.tiles import raw_dtype, shape_at
from ...tiling.codegen.offload import SweepPlanner, cheaper_than_copying, tile_graph
from ...tiling.codegen.tile_body import tile_lengths
from ...tiling.schedule import Schedule, Stage
from ..building.engine import Piece, build_engine
from .weight_streaming import streaming_scratch

#: The first plan stays this far under the limit, and each further one this far under the last.
_MARGIN = 0.75
_PLANS, _BUILDS_PER_SWEEP = 4, 4


@dataclass(frozen=True)
class Swept:
    stage: Stage
    #: For each cut, the units in a tile.
    lengths: list[Size]
    engine: Engine
    #: Its activations, the buffers for its tiles, and those for weights that it streams.
    size: int
    flops: int
    streamed: bool
    #: The part of `size` that is for streaming.
    scratch: int


class Sweeps:
    def __init__(self, whole: Piece, options: Options, guards: Guards) -> None:
        self.options, self.guards = options, guards
        self.schedule = schedule = Schedule(whole.graph, on_host=True, recomputing=cheaper_than_copying)
        self.largest = {name: extent.max for name, extent in guards.axes.items()}
        taken = {*whole.inputs, *whole.outputs, *guards.axes}
        self._names = {node: unique(f"tensor_{i}", taken) for i, node in enumerate(schedule.steps)}
        self._names |= zip(schedule.inputs, whole.inputs)
        self._names |= zip(schedule.module.graph.output_node().args[0], whole.outputs)
        self._built: dict[tuple[Stage, bool], Swept] = {}
        self._planner: SweepPlanner | None = None

    @property
    def planner(self) -> SweepPlanner:
        self._planner = self._planner or SweepPlanner(self.schedule)
        return self._planner

    def within(self, limit: int, streamed: bool) -> list[Swept] | None:
        """Engines of which none takes more than `limit`, besides the weights that stay on the GPU."""
        for attempt in range(1, _PLANS + 1):
            stages = self.planner.plan(limit * _MARGIN**attempt) or (
                attempt == 1 and self.planner.plan(limit)
            )
            if not stages:
                return None
            found, trusted = [], math.inf
            for stage in progress.bar("Building engines", stages):
                # Deep networks repeat their blocks, so the estimate that fitted the last one is tried first.
                start = (self.planner.peak(stage) > trusted and self.planner.smaller(stage, trusted)) or stage
                if (swept := self._fit(start, limit, streamed)) is None:
                    break
                trusted = trusted if swept.stage == start else 1.001 * self.planner.peak(swept.stage)
                found.append(swept)
            else:
                return found
        return None

    def _fit(self, stage: Stage | None, limit: int, streamed: bool) -> Swept | None:
        for _ in range(_BUILDS_PER_SWEEP):
            if stage is None:
                break
            if (swept := self.build(stage, tile_lengths(self.schedule, stage), streamed)).size <= limit:
                return swept
            estimate = self.planner.peak(stage)
            stage = self.planner.smaller(stage, 0.85 * estimate * limit / swept.size)
        return None

    def build(self, stage: Stage, lengths: list[Size], streamed: bool) -> Swept:
        if (stage, streamed) not in self._built:
            tile = tile_graph(self.schedule, stage, lengths, self._names, self.guards.stored_size)
            options = dataclasses.replace(self.options, weight_budget=0 if streamed else None)
            piece = Piece(tile.module, tile.inputs, tile.outputs, serial=True)
            engine = dataclasses.replace(build_engine(piece, options, self.guards), sweep=tile.sweep)
            size = aligned(max(engine.activation_bytes, 1)) + Buffers(engine, self.largest).size
            scratch = streamed * min(streaming_scratch(tile.module.graph), engine.weight_bytes)
            flops = total_flops(tile.module.graph) * math.prod(shape_at(tile.sweep.counts, self.largest))
            self._built[stage, streamed] = Swept(
                stage, lengths, engine, size + scratch, flops, streamed, scratch
            )
        return self._built[stage, streamed]

    def like(self, other: Schedule, found: Sequence[Swept]) -> list[Swept] | None:
        """The same tiles as in another trace of the model, if that has the same steps."""
        schedule = self.schedule
        if [*map(called, schedule.steps)] != [*map(called, other.steps)]:
            return None
        stages = []
        for stage in (swept.stage for swept in found):
            ours = {axis: d for d, axis in schedule.axes[schedule.steps[stage.stop - 1]].items()}
            cuts = [(ours.get(other.axes[other.steps[stage.stop - 1]][d], -1), n) for d, n in stage.cuts]
            if any(schedule.choices(stage.stop, stage.start).get(d) != stage.start for d, _ in cuts):
                return None
            stages.append(dataclasses.replace(stage, cuts=tuple(cuts)))
        return [self.build(stage, s.lengths, s.streamed) for stage, s in zip(stages, found)]

    def traffic(self, engines: Sequence[Engine]) -> tuple[int, int]:
        """At the largest shapes: the most host memory that a call takes, and the bytes that it copies."""
        sizes: dict[str, int] = {}
        lives: dict[str, range] = {}
        copied = pinned = 0
        ends = {
            self._names[node]
            for node in self._names
            if node in self.schedule.inputs or self.schedule.is_output(node)
        }
        for i, engine in enumerate(engines):
            assert engine.sweep is not None
            buffers = Buffers(engine, self.largest)
            each = (buffers.size - buffers.shared.stop) // len(buffers.lanes)
            copied += buffers.shared.stop + each * math.prod(shape_at(engine.sweep.counts, self.largest))
            pinned = max(pinned, buffers.size)
            for part in (*engine.sweep.reads.values(), *engine.sweep.writes.values()):
                sizes[part.name] = (
                    math.prod(shape_at(part.shape, self.largest)) * raw_dtype(part.dtype).itemsize
                )
                first = (
                    lives[part.name].start
                    if part.name in lives
                    else i * (part not in engine.sweep.reads.values())
                )
                lives[part.name] = range(first, len(engines) if part.name in ends else i + 1)
        alive = (sum(sizes[name] for name in sizes if i in lives[name]) for i in range(len(engines)))
        return max(alive, default=0) + pinned, copied
