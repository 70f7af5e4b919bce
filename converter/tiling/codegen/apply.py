"""Rewrite stages of a graph as tiles. Each tile gets exactly the inputs it needs, so no seam shows."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from ...ir import meta
from ...ir.graph import finish, val
from ..graph_builder import GraphBuilder
from ..schedule import Schedule, Stage
from . import looped
from .tile_call import copy_call
from .tiled_value import TiledValue
from .unrolled import Unrolled


def split(schedule: Schedule, stages: Sequence[Stage], for_builder: bool = True) -> fx.GraphModule:
    """The graph with these stages in tiles. What is added only `for_builder` makes it harder to read."""
    graph = fx.Graph()
    stored: dict[fx.Node, fx.Node | TiledValue] = {}
    output, starts, done = graph.output(()), {stage.start: stage for stage in stages}, 0
    tiled = {node for stage in stages for node in schedule.steps[stage.start : stage.stop]}
    #: The dimensions along which each step of an unrolled stage is cut.
    cut = {
        node: [dimension for dimension, _ in stage.cuts]
        for stage in stages
        if not schedule.is_uniform(stage)
        for node in schedule.steps[stage.start : stage.stop]
    }

    def read_in_tiles(source: fx.Node, user: fx.Node) -> bool:
        return any(source in schedule.dependency(user, dimension).sources for dimension in cut.get(user, ()))

    with graph.inserting_before(output):
        for node in schedule.module.graph.nodes:
            if node not in schedule.place and node.op != "output":
                stored[node] = graph.node_copy(node, stored.__getitem__)
        module = fx.GraphModule(schedule.module, graph)
        builder = schedule.builder(graph)
        unrolled = Unrolled(schedule, builder, stored, for_builder)
        for place, node in enumerate(schedule.steps):
            if (stage := starts.get(place)) and schedule.is_uniform(stage):
                stored |= (looped.looped if stage.loop else looped.written_out)(
                    schedule, builder, stage, stored
                )
            elif stage:
                for result, tiles in unrolled.stage(stage).items():
                    stays = all(read_in_tiles(result, user) for user in result.users)
                    stored[result] = tiles if stays else _joined(builder, tiles)
            elif (
                place >= done and node in schedule.exposed and tiled.isdisjoint(schedule.exposed[node].nodes)
            ):
                stored[node] = schedule.exposed[node].restored(graph, stored.__getitem__)
            elif place >= done:
                stored[node] = copy_call(builder, node, stored.__getitem__)
            done = stage.stop if stage else done
    output.args = fx.map_arg(schedule.module.graph.output_node().args, stored.__getitem__)
    return finish(module)


def _joined(builder: GraphBuilder, tiles: TiledValue) -> fx.Node:
    before = len(builder.graph.nodes)
    whole = tiles.take(builder, {}, {})
    meta.VAL.set(whole, val(tiles.step))
    if all(user.op == "output" for user in tiles.step.users):
        for join in builder.last(whole, len(builder.graph.nodes) - before):
            meta.COMPUTE.pop(join)  # in the model's dtype, tiles go straight to the caller's memory
    return whole
