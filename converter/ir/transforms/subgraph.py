"""Trace a plain function of torch operators into a small graph, and splice such a graph into another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from ...core.errors import Unsupported
from .. import meta
from ..compat import private
from ..graph import attribute, emit_constant, faking, is_constant, origin, val
from ..symbolic.shape_env import for_all_sizes, outline
from .canonicalize import canonicalize
from .checkpoint import calls_in
from .functionalize import functionalize


def trace_function(
    function: Callable[..., Any], values: Sequence[Any], mode: private.FakeTensorMode, whole_ops: bool = True
) -> fx.Graph:
    """The functional, canonical graph of `function(*values)`, for fake tensors and symbolic numbers.

    With `whole_ops`, composite operators such as `linear` stay as they were called. Without it, tracing
    also sees the operators that PyTorch's C++ calls.
    """
    with faking(mode):
        traced = make_fx(function, pre_dispatch=whole_ops, _allow_non_fake_inputs=True)
        return for_all_sizes(mode.shape_env, lambda: _canonical(traced(*values).graph), _outline)


def _canonical(traced: fx.Graph) -> fx.Graph:
    with private.disable_current_modes():
        graph, written = functionalize(traced)
        if written:
            raise Unsupported("it writes to its own argument")
        canonicalize(graph)
    return graph


def _outline(graph: fx.Graph) -> list[object]:
    return [*calls_in(list(graph.nodes)), *outline(val(graph.output_node().args[0]))]


def splice(graph: fx.Graph, part: fx.Graph, inputs: Sequence[Any], like: fx.Node | None = None) -> Any:
    """Copy `part` to the graph's insertion point, reading `inputs`, and return its output.

    Nodes that have no origin of their own get that of `like`.
    """
    copies: dict[fx.Node, Any] = dict(zip(part.find_nodes(op="placeholder"), inputs))
    for node in part.nodes:
        if is_constant(node) and isinstance(attribute(node), torch.Tensor):
            copies[node] = emit_constant(graph, node.target, attribute(node))
        elif node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if like is not None:
                meta.ORIGIN.set(copies[node], meta.ORIGIN.get(node) or origin(like))
    return fx.map_arg(part.output_node().args[0], copies.__getitem__)
