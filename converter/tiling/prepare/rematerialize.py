"""Computes a large tensor a second time after a statistic of it, so that it need not wait whole."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from ...ir.graph import prune
from ...ir.traits import flops, may_draw
from ..analysis import sizes_in_bytes
from ..analysis.dependencies import SUMMED, dependencies

#: A tensor that is this many times smaller than the one in question is kept, and not computed again.
_SMALLER = 4
_MAX_STEPS = 16


def recompute(graph: fx.Graph, pays: Callable[[int, int], bool]) -> bool:
    """Rewrite in place wherever it `pays`, given the FLOPs and the bytes. Returns whether it did anywhere."""
    last = {
        node.args[0]: node
        for node in graph.nodes
        if node.op == "call_function"
        and min(dependencies(node), default=0) < SUMMED
        and sizes_in_bytes.elements(node) ** 2 <= sizes_in_bytes.elements(node.args[0])
    }
    changed = False
    for statistic in last.values():
        least = sizes_in_bytes.tensor_bytes(x := statistic.args[0]) / _SMALLER
        chain, pending = set[fx.Node](), [x]
        while pending and len(chain) <= _MAX_STEPS:
            node = pending.pop()
            if node.op == "call_function" and node not in chain and sizes_in_bytes.tensor_bytes(node) > least:
                chain.add(node)
                pending += node.all_input_nodes
        later = sorted({user for node in chain for user in node.users if user > statistic})
        drawn = any(may_draw(node.target) for node in chain)
        if not later or pending or drawn or not all(map(dependencies, chain)):
            continue
        if pays(sum(map(flops, chain)), sizes_in_bytes.tensor_bytes(x)):
            copies: dict[fx.Node, fx.Node] = {}
            with graph.inserting_before(later[0]):
                for node in sorted(chain):
                    copies[node] = graph.node_copy(node, lambda source, made=copies: made.get(source, source))
            for user in later:
                for source in chain.intersection(user.all_input_nodes):
                    user.replace_input_with(source, copies[source])
            changed = True
    prune(graph)
    return changed
