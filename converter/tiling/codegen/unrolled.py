"""A stage of fixed size as tiles that are each written out, and compute no more than their exact halos."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from ...ir.graph import is_constant, val
from ..analysis.dependencies import SUMMED
from ..analysis.halos import CausalQueries, Interval
from ..graph_builder import GraphBuilder, keys
from ..prepare import reductions
from ..schedule import Schedule, Stage
from .tile_call import call_of, emit_call
from .tiled_value import Box, TiledValue

aten = torch.ops.aten


class Cut:
    """The tiles of a stage along one dimension."""

    def __init__(self, schedule: Schedule, stage: Stage, dimension: int, count: int) -> None:
        self.dimension, self.count = dimension, count
        units = schedule.units(stage.start, stage.stop, dimension)
        #: For each result, where each tile's share of it begins.
        self.edges = {
            node: _edges(schedule.size(node, schedule.axes[node][dimension]), units[node], count)
            for node in schedule.results(stage.start, stage.stop)
        }
        self._needs = schedule.needs(stage.start, stage.stop, dimension, self.edges)

    def hull(self, node: fx.Node, i: int) -> Interval:
        """The smallest box that holds all that tile `i` needs of `node`."""
        return int(np.take(self._needs[node][0], i)), int(np.take(self._needs[node][1], i))


def _edges(size: int, unit: int, count: int) -> list[int]:
    """The edges between tiles. They lie at whole units, so that no window or stride is shared, unless that
    would make the tiles too uneven.
    """
    unit = unit if size // unit >= 4 * count or size % (unit * count) == 0 else 1
    return [*(size // unit * i // count * unit for i in range(count)), size]


@dataclass
class _Held:
    """A node that holds `box` of a step's result."""

    node: fx.Node
    box: Box


class Unrolled:
    def __init__(
        self,
        schedule: Schedule,
        builder: GraphBuilder,
        stored: dict[fx.Node, fx.Node | TiledValue],
        for_builder: bool,
    ) -> None:
        self.schedule, self.builder, self.stored, self.for_builder = schedule, builder, stored, for_builder
        #: What the current tile has computed, and cropped.
        self.parts: dict[fx.Node, _Held] = {}
        self.crops: dict[Hashable, fx.Node] = {}
        #: A flag that waits for the tile before.
        self.never: fx.Node | None = None

    def stage(self, stage: Stage) -> dict[fx.Node, TiledValue]:
        schedule = self.schedule
        # The finest cut comes first, as tiles are cut from its strips.
        cuts = [Cut(schedule, stage, *cut) for cut in sorted(stage.cuts, key=lambda cut: -cut[1])]
        #: For each result and place in it, the tile that is there, or the terms that make it.
        terms: dict[fx.Node, dict[tuple[int, ...], list[fx.Node]]] = {node: {} for node in cuts[0].edges}
        for index in itertools.product(*(range(cut.count) for cut in cuts)):
            self.parts, self.crops = {}, {}
            for node in schedule.steps[stage.start : stage.stop]:
                self.compute(node, cuts, index)
                if node in terms:
                    kept = [
                        (cut, i) for cut, i in zip(cuts, index) if schedule.axes[node][cut.dimension] >= 0
                    ]
                    share = {
                        schedule.axes[node][c.dimension]: (c.edges[node][i], c.edges[node][i + 1])
                        for c, i in kept
                    }
                    terms[node].setdefault(tuple(i for _, i in kept), []).append(self.fetch(node, share))
            self.never = self.builder.never(self.parts[node].node) if self.for_builder else None
        tiles, self.never = {}, self.never if schedule.recomputes else None
        for node, found in terms.items():
            edges = {schedule.axes[node][cut.dimension]: cut.edges[node] for cut in cuts}
            parts = {place: self.total(node, parts, min(edges)) for place, parts in found.items()}
            tiles[node] = TiledValue(node, {axis: own for axis, own in edges.items() if axis >= 0}, parts)
        return tiles

    def total(self, node: fx.Node, parts: list[fx.Node], axis: int) -> fx.Node:
        if axis < SUMMED:
            return reductions.merged(self.builder, node, parts)
        total = parts[0]
        for part in parts[1:]:  # each sum follows its term, which can then be freed
            with self.builder.graph.inserting_after(part):
                total = self.builder.add(node, val(part).shape, aten.add.Tensor, total, part)
        return total

    def compute(self, node: fx.Node, cuts: list[Cut], index: tuple[int, ...]) -> None:
        call, schedule, builder = call_of(node), self.schedule, self.builder
        wanted: dict[fx.Node, Box] = {}
        hulls: dict[fx.Node, Box] = {}
        box: Box = {}
        for cut, i in zip(cuts, index):
            axis, hull = schedule.axes[node][cut.dimension], cut.hull(node, i)
            dependency = schedule.dependencies[node][axis]
            box[axis] = _plain(dependency.span.adapt(call, *hull))
            if isinstance(dependency.span, CausalQueries):
                call.queries = builder.constant("queries", torch.arange(*hull, dtype=torch.int32))
            for source, at in dependency.sources.items():
                wanted.setdefault(source, {})[at] = _plain(dependency.span.needs(*hull))
                if source not in self.parts and (source, at) in schedule.dimension:
                    hulls.setdefault(source, {})[at] = cut.hull(source, i)
        if box.pop(SUMMED, (0, 0))[0]:
            call.given["bias"] = None
        call.given = dict(fx.map_arg(call.given, lambda x: self.fetch(x, wanted.get(x, {}), hulls.get(x))))
        if min(box, default=0) < 0:
            operands = [x for x in call.given.values() if isinstance(x, fx.Node)]
            terms = math.prod(reductions.reduced_sizes(node))
            terms = terms if isinstance(terms, int) else builder.number(node, terms)
            self.parts[node] = _Held(reductions.partial_result(builder, node, operands, None, terms), box)
            return
        for axis, taps in call.taps.items():
            call.given["input"] = builder.resample(node, call.given["input"], axis, *taps)
            call.resampled.add(axis)
        shape = [box[axis][1] - box[axis][0] if axis in box else n for axis, n in enumerate(val(node).shape)]
        self.parts[node] = _Held(emit_call(builder, node, call, shape), box)

    def fetch(self, source: fx.Node, box: Box, hull: Box | None = None) -> fx.Node:
        """A node with just `box` of `source`, from this tile's part of it or else from what is stored.

        The builder copies every slice of a whole tensor at once, so a tile takes only one: the `hull`.
        """
        if box and is_constant(source):
            return self.builder.part_of_constant(source, box)
        if hull:
            node = self.fetch(source, hull)
            # Two tiles that are alike would be merged into one, which would then be kept.
            if (source.op != "placeholder" or self.schedule.recomputes) and (node, "after") not in self.crops:
                self.crops[node, "after"] = self.builder.after(node, self.never)
            part = _Held(self.crops.get((node, "after"), node), hull)
        elif source in self.parts:
            part = self.parts[source]
        elif isinstance(stored := self.stored[source], TiledValue):
            if (whole := (source, *box.items())) not in self.crops:
                periods = {axis: self.schedule.period(source, axis) for axis in box}
                self.crops[whole] = stored.take(self.builder, box, periods)
            return self.crops[whole]
        else:
            part = _Held(stored, {})
        node = part.node
        for axis, want in box.items():
            have = part.box.get(axis, (0, val(source).shape[axis]))
            if keys(want) != keys(have):
                if (key := (node, axis, keys(want))) not in self.crops:
                    self.crops[key] = self.crop(source, node, axis, have, want)
                node = self.crops[key]
        return node

    def crop(self, source: fx.Node, node: fx.Node, axis: int, have: Interval, want: Interval) -> fx.Node:
        (start, stop), (lo, hi), gather = have, want, self.builder.gather
        if lo < start or hi > stop:
            return gather(node, node, axis, np.arange(lo, hi) % self.schedule.period(source, axis))
        # The builder makes all slices of an input before anything else, but a gather when it is needed.
        if source.op == "placeholder" and self.for_builder:
            return gather(node, node, axis, np.arange(lo - start, hi - start))
        return self.builder.narrow(node, axis, lo - start, hi - lo)


def _plain(interval: Interval) -> Interval:
    return int(interval[0]), int(interval[1])
