"""Finds the arithmetic on a model's inputs, whose range no example can vouch for.

Boxes may come as fractions in the example and as pixels later, and `400 * 300` is beyond fp16. So what is
computed from the inputs stays in fp32 up to the first matrix product, where it must have been scaled for the
weights anyway. That costs little, as such steps are fused into one kernel.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from ...core.ports import Role
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, floats, val
from ...ir.signature import Signature
from ...ir.traits import Family, in_family, is_matrix, is_softmax
from .ops import FAKE_QUANTIZE


class UnknownRange:
    """The nodes whose results may be as large as the inputs make them."""

    def __init__(self, graph: fx.Graph, signature: Signature, state: Collection[str]) -> None:
        given = zip(signature.inputs, graph.find_nodes(op="placeholder"))
        self._nodes = {n for port, n in given if port.role is Role.ARGUMENT and port.name not in state}
        #: The nodes that combine such a result with one of a layer.
        self.mixing: set[fx.Node] = set()
        learned, lasting = set[fx.Node](), _before_no_layer(graph)
        for node in graph.nodes:
            if node.op != "call_function" or not _has_magnitude(node):
                continue
            if _is_layer(node) or (in_family(node, Family.NORM) and node not in lasting):
                learned.add(node)
                continue
            from_layers = any(source in learned for source in node.all_input_nodes)
            # Integers that only pick a layer's values, as indices do, bring no magnitude with them.
            sources = [n for n in node.all_input_nodes if floats(val(n)) or not from_layers]
            from_inputs = any(source in self._nodes for source in sources)
            if from_inputs and from_layers:
                self.mixing.add(node)
            if (
                from_inputs
                and (not from_layers or node in lasting)
                and not (is_softmax(node) and from_layers)
            ):
                self._nodes.add(node)
            if from_layers:
                learned.add(node)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes


def _is_layer(node: fx.Node) -> bool:
    """A library's own operator is taken for one, as it may be as costly."""
    foreign = getattr(node.target, "namespace", "aten") not in (
        "aten",
        "prims",
        "trt_converter",
        "higher_order",
    )
    return is_matrix(node) or node.target is FAKE_QUANTIZE or foreign


def _has_magnitude(node: fx.Node) -> bool:
    """Not a size, and not a mask of bools."""
    results = private.tree_leaves(val(node))
    return any(
        not isinstance(r, SYMBOLIC) and getattr(r, "dtype", torch.bool) is not torch.bool for r in results
    )


def _before_no_layer(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that reach no layer, but through a softmax. Scores with a mask added are such nodes.

    Elsewhere a mixed result goes on in half precision, or a whole residual stream would stay in fp32.
    """
    feeding: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if any(_is_layer(user) or (user in feeding and not is_softmax(user)) for user in node.users):
            feeding.add(node)
    return set(graph.nodes) - feeding
