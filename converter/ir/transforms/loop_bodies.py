"""For passes that also work within a `while_loop`, whose test and body are graphs of their own."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import fx

from ...core.text import unique
from .. import meta
from ..graph import attribute, copy_module, emit, val

aten = torch.ops.aten


def loops_in(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop))


def nodes_within(node: fx.Node) -> list[fx.Node]:
    """The node, and if it is a loop also all that its body holds."""
    body = attribute(node.args[1]).graph.nodes if node.target is torch.ops.higher_order.while_loop else ()
    return [node, *(each for inner in body for each in nodes_within(inner))]


def attach(graph: fx.Graph, name: str, part: fx.GraphModule) -> fx.Node:
    """A node for another graph, at the insertion point."""
    root = graph.owning_module
    root.add_module(name := unique(name, dict(root.named_children())), part)
    return graph.get_attr(name)


def own_copy(loop: fx.Node, place: int = 1) -> fx.GraphModule:
    """Give the loop a copy of its body, or with 0 of its test, which the caller may edit."""
    part = copy_module(attribute(loop.args[place]))
    with loop.graph.inserting_before(loop):
        loop.update_arg(place, attach(loop.graph, "loop_part", part))
    return part


def on_any_trip(loop: fx.Node, body: fx.GraphModule, flags: Sequence[fx.Node]) -> list[fx.Node]:
    """For each scalar bool of the loop's own `body`, a node after the loop that says if it was ever true."""
    count, test, output = len(loop.args[2]), own_copy(loop, 0), body.graph.output_node()
    with loop.graph.inserting_before(loop):
        starts = [emit(loop.graph, loop, aten.zeros.default, [], dtype=torch.bool) for _ in flags]
    for part in (test, body):
        last, added = part.graph.find_nodes(op="placeholder")[count - 1], list[fx.Node]()
        for start in starts:
            with part.graph.inserting_after(last):
                added.append(last := part.graph.placeholder(f"so_far_{count + len(added)}"))
            meta.VAL.set(last, val(start))
    with body.graph.inserting_before(output):
        ends = [emit(body.graph, flag, aten.logical_or.default, old, flag) for old, flag in zip(added, flags)]
    output.args = ((*output.args[0], *ends),)
    test.recompile()
    body.recompile()
    loop.update_arg(2, (*loop.args[2], *starts))
    meta.VAL.set(loop, (*val(loop), *val(starts)))
    with loop.graph.inserting_after(loop):
        return [emit(loop.graph, loop, operator.getitem, loop, count + index) for index in range(len(flags))]
