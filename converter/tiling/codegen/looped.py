"""A stage whose tiles all have one `Body`: in a loop, or written out where their length follows the input."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

import torch
from torch import fx

from ...ir import meta
from ...ir.graph import Size, emit, new_module, origin, val
from ..graph_builder import GraphBuilder
from ..prepare import reductions
from ..schedule import Schedule, Stage
from . import boundaries
from .tile_body import (
    Body,
    IndexOperand,
    Operand,
    SizeOperand,
    TensorOperand,
    tile_lengths,
    total_units,
    window_positions,
)

aten = torch.ops.aten

Whole = dict[fx.Node, fx.Node]


def written_out(schedule: Schedule, builder: GraphBuilder, stage: Stage, whole: Whole) -> Whole:
    """The stage's results, from a fixed number of tiles."""
    body, like = (
        Body(schedule, stage, tile_lengths(schedule, stage, follow=True)),
        schedule.steps[stage.start],
    )
    tiles, never = {}, None
    for place in itertools.product(*(range(count) for _, count in stage.cuts)):
        indices = [builder.after(builder.number(like, i), never) for i in place]
        tiles[place] = body.inline(
            builder.graph, _Supply(schedule, builder, like, indices, whole.__getitem__), whole
        )
        never = builder.never(tiles[place][-1])

    def joined(item: int, part: TensorOperand) -> fx.Node:
        axes = {window.cut: axis for axis, window in part.windows.items() if axis >= 0}
        groups: dict[tuple[int, ...], list[fx.Node]] = {}
        for place, results in tiles.items():
            groups.setdefault(tuple(place[cut] for cut in axes), []).append(results[item])
        nodes = [
            reductions.merged(builder, part.node, g) if part.is_partial else g[0] for g in groups.values()
        ]
        for cut, axis in reversed(axes.items()):
            count = stage.cuts[cut][1]
            nodes = [builder.cat(nodes[0], nodes[i : i + count], axis) for i in range(0, len(nodes), count)]
        return _cropped(builder, part, nodes[0])

    return {part.node: joined(item, part) for item, part in enumerate(body.results)}


def looped(schedule: Schedule, builder: GraphBuilder, stage: Stage, whole: Whole) -> Whole:
    """The stage's results, from as many tiles of a fixed size as the input needs."""
    lengths, like = tile_lengths(schedule, stage), schedule.steps[stage.start]
    body = Body(schedule, stage, lengths)
    trips = [(total_units(schedule, stage, d) + n - 1) // n for (d, _), n in zip(stage.cuts, lengths)]

    inner = schedule.builder(fx.Graph())
    trip = inner.placeholder(inner.fake([], torch.int32))
    passed: dict[fx.Node, fx.Node] = {}

    def enter(node: fx.Node) -> fx.Node:
        if isinstance(node, fx.Node) and node not in passed:
            passed[node] = inner.placeholder(val(node))
        return passed.get(node, node)

    @functools.cache
    def stored(source: fx.Node) -> fx.Node:
        dtype = next(
            part.dtype
            for part in body.operands.values()
            if isinstance(part, TensorOperand) and part.node is source
        )
        return enter(builder.cast(source, whole[source], dtype, dtype) if dtype else whole[source])

    inner.symbols = lambda size: enter(builder.symbols(size))
    indices = [
        inner.apply(
            like, _digit, trip, inner.number(like, math.prod(trips[cut + 1 :])), inner.number(like, count)
        )
        for cut, count in enumerate(trips)
    ]
    inner.graph.output(list(body.inline(inner.graph, _Supply(schedule, inner, like, indices, stored))))
    name = f"tile_{stage.start}"
    builder.graph.owning_module.add_module(name, new_module(schedule.module, inner.graph))
    count = math.prod(trips)
    arguments = builder.graph.get_attr(name), [builder.range(like, count)], list(passed)
    loop = builder.graph.call_function(torch.ops.higher_order.map_impl, arguments)
    stacks = [builder.fake([count, *x.shape], x.dtype) for x in val(inner.graph.output_node().args[0])]
    meta.reset(loop, origin(like), stacks)
    return {
        part.node: _unstacked(builder, part, emit(loop.graph, loop, operator.getitem, loop, item), trips)
        for item, part in enumerate(body.results)
    }


def _digit(number: torch.Tensor, below: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    return number // below % base


class _Supply:
    """The operands of one tile, from whole tensors."""

    def __init__(
        self,
        schedule: Schedule,
        builder: GraphBuilder,
        like: fx.Node,
        indices: list[fx.Node],
        whole: Callable[[fx.Node], fx.Node],
    ) -> None:
        self.schedule, self.builder, self.like, self.indices, self.whole = (
            schedule,
            builder,
            like,
            indices,
            whole,
        )

    def __call__(self, operand: Operand) -> fx.Node:
        builder = self.builder
        if isinstance(operand, IndexOperand):
            return self.indices[operand.cut]
        if isinstance(operand, SizeOperand):
            return (
                builder.number(self.like, operand.size)
                if operand.as_tensor
                else builder.symbols(operand.size)
            )
        source, node = operand.node, self.whole(operand.node)
        for axis, window in sorted(operand.windows.items()):
            at = window_positions(builder, self.like, window, self.indices[window.cut])
            period = builder.number(self.like, self.schedule.modulus(source, axis))
            node = builder.gather(node, node, axis, builder.apply(self.like, boundaries.wrapped, at, period))
        return builder.cast(source, node, operand.dtype, operand.dtype) if operand.dtype else node


def _unstacked(builder: GraphBuilder, part: TensorOperand, stack: fx.Node, trips: list[Size]) -> fx.Node:
    """The whole result from its tiles, which lie along the first axis."""

    def permuted(x: fx.Node, order: list[int]) -> fx.Node:
        return builder.add(x, [val(x).shape[axis] for axis in order], aten.permute.default, x, order)

    cuts = {axis: window.cut for axis, window in part.windows.items() if axis >= 0}
    kept, tile = sorted(cuts.values()), val(stack).shape[1:]
    node = builder.reshape(stack, [*trips, *tile])
    if part.is_partial:
        summed = [cut for cut in range(len(trips)) if cut not in kept]
        if reductions.merging(part.node) == "moments":
            order = [*summed, len(trips), *kept, *range(len(trips) + 1, val(node).ndim)]
        else:
            order = [*summed, *kept, *range(len(trips), val(node).ndim)]
        node = permuted(node, order)
        node = builder.reshape(
            node, [math.prod(trips[cut] for cut in summed), *val(node).shape[len(summed) :]]
        )
        node = reductions.merged(builder, part.node, node)
    shape, order = list(val(node).shape[len(kept) :]), []
    for axis in range(len(shape)):
        if axis in cuts:
            order.append(kept.index(cuts[axis]))
            shape[axis] *= trips[cuts[axis]]
        order.append(len(kept) + axis)
    return _cropped(builder, part, builder.reshape(permuted(node, order), shape))


def _cropped(builder: GraphBuilder, part: TensorOperand, node: fx.Node) -> fx.Node:
    """A result without the excess of its last tiles, which reach beyond the ends."""
    for axis in (axis for axis in part.windows if axis >= 0):
        node = builder.narrow(node, axis, 0, val(part.node).shape[axis])
    return builder.cast(part.node, node, val(part.node).dtype, val(node).dtype)
