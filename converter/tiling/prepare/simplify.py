"""Rewrites that leave a graph's results as they are, and let tiles pass through more of it."""

from __future__ import annotations

import operator

import torch
from torch import fx

from ...ir.graph import SYMBOLIC, arguments, called, emit, prune, val
from ...ir.traits import Access, traits
from ..analysis.dependencies import SUMMED, along_keys, dependencies
from ..analysis.size_nodes import Symbols

aten = torch.ops.aten

_SHAPED_AS = {aten.reshape_as.default: aten.reshape.default, aten.expand_as.default: aten.expand.default}


def simplify(graph: fx.Graph, symbols: Symbols) -> None:
    """Take sizes from the inputs, and write the items of a split as slices."""
    prune(graph)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if called(node) in ("sym_size", "sym_numel") and symbols.knows(val(node)):
                if isinstance(size := symbols(val(node)), fx.Node):
                    node.replace_all_uses_with(size)
            elif node.target in _SHAPED_AS and symbols.knows_all(node):
                node.target, node.args = (
                    _SHAPED_AS[node.target],
                    (node.args[0], [*map(symbols, val(node).shape)]),
                )
            elif node.target is operator.getitem and traits(node.args[0]).access is Access.SPLIT:
                node.replace_all_uses_with(_item(node) or node)
    prune(graph)


def _item(node: fx.Node) -> fx.Node | None:
    split, index = node.args
    x, axis = split.args[0], arguments(split)["dim"]
    if val(node).ndim < val(x).ndim:
        return emit(node.graph, node, aten.select.int, x, axis, index)
    sizes = [item.shape[axis] for item in val(split)]
    if any(isinstance(size, SYMBOLIC) for size in sizes) or sum(sizes) != val(x).shape[axis]:
        return None
    start = sum(sizes[:index])
    return emit(node.graph, node, aten.slice.Tensor, x, axis, start, start + sizes[index])


def own_outputs(graph: fx.Graph) -> None:
    """Give each output a call of its own, if it is an input, a constant, another output or a reduction."""
    output, results = graph.output_node(), []
    with graph.inserting_before(output):
        for node in output.args[0]:
            shared = (
                node.op != "call_function"
                or node in results
                or min(dependencies(node) | along_keys(node), default=0) < SUMMED
            )
            results.append(emit(graph, node, aten.clone.default, node) if shared else node)
    output.args = (tuple(results),)
