"""From a trace to a functional graph of canonical operators."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from ...ir import meta
from ...ir.graph import attribute, floats, new_module, origin, val, with_graph
from ...ir.transforms.canonicalize import canonicalize
from ...ir.transforms.functionalize import functionalize
from ..loops.extraction import extract_loops
from ..make_fx.fake_trace import innermost_module
from ..make_fx.shadow_ops import ORIGINALS
from ..overrides.autograd import expand_gradients
from .explicit_fp32 import mark_widened


def normalize(module: fx.GraphModule, within: fx.Node | None = None) -> tuple[fx.GraphModule, list[int]]:
    """The graph as passes expect it, and which inputs it wrote. `within` is the call of a branch."""
    casts_back = set(filter(meta.CAST_BACK.get, module.graph.nodes))
    for node in module.graph.nodes:
        place = origin(node) if meta.ORIGIN.on(node) or within is None else origin(within)
        if not place.module and (stack := node.meta.get("nn_module_stack")) and within is None:
            place = dataclasses.replace(place, module=innermost_module(stack))
        without_autocast, recorded = meta.WIDENED.get(node), meta.RECORDED.get(node)
        view, taken = meta.VIEW.get(node), meta.TAKEN.get(node)
        meta.reset(node, place, val(node))
        if recorded:
            meta.RECORDED.set(node, True)
        if without_autocast and all(tensor.dtype is torch.float32 for tensor in floats(val(node))):
            meta.WIDENED.set(node, True)
        if taken is not None:
            meta.TAKEN.set(node, taken)
        if view is not None:
            meta.VIEW.set(node, view)
        if node.target in ORIGINALS:
            node.target = ORIGINALS[node.target]
    mark_widened(module.graph, casts_back)
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(val(node), torch.Tensor):
            continue
        if isinstance(branch := attribute(node), fx.GraphModule) and node.users:
            setattr(module, node.target, normalize(branch, next(iter(node.users)))[0])
            meta.VAL.pop(node)
    graph, written = functionalize(module.graph)
    expand_gradients(graph)
    canonicalize(graph)
    whole = not extract_loops(graph) and len(graph.find_nodes(op="get_attr")) == len(
        module.graph.find_nodes(op="get_attr")
    )
    return (with_graph if whole else new_module)(module, graph), written
