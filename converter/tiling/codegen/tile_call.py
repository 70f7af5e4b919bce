"""A step's call on one tile."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from ...ir.compat import private
from ...ir.graph import Size, arguments, called, val
from ...ir.traits import Access, traits
from ..analysis.halos import TileCall
from ..graph_builder import GraphBuilder
from ..prepare import reductions

aten = torch.ops.aten


def call_of(node: fx.Node) -> TileCall:
    return TileCall(
        {name: list(v) if isinstance(v, (list, tuple)) else v for name, v in arguments(node).items()}
    )


def copy_call(builder: GraphBuilder, node: fx.Node, operand: Callable[[fx.Node], fx.Node]) -> fx.Node:
    """A step that is not cut."""
    if reductions.is_widened(node):
        return reductions.whole_result(builder, node, operand(node.args[0]))
    return builder.graph.node_copy(node, operand)


def emit_call(builder: GraphBuilder, node: fx.Node, call: TileCall, shape: list[Size]) -> fx.Node:
    """The call, whose arguments are the tile's and whose result has this shape."""
    given, access, symbols = call.given, traits(node).access, builder.symbols
    if access in (Access.RESHAPE, Access.BROADCAST):
        op = aten.reshape.default if access is Access.RESHAPE else aten.expand.default
        return builder.add(node, shape, op, given["self"], list(map(symbols, shape)))
    if reductions.is_widened(node):
        return reductions.whole_result(builder, node, given["self"])
    if access is Access.PAD and not any(given["pad"]):
        return given["self"]
    if called(node) == "roll" and given["dims"] and not any(given["shifts"]):
        return given["self"]
    if call.zeros:
        given["input"] = builder.pad(node, given["input"], call.zeros)
    if access is Access.CONVOLUTION and given["groups"] > 1 and shape[1] != val(node).shape[1]:
        given["groups"] = shape[1]
    if call.queries is not None:
        keys = builder.range(node, val(given["key"]).shape[-2])
        given.update(attn_mask=builder.apply(node, _causal, call.queries, keys), is_causal=False)
    if access is Access.RESIZE:
        if len(call.resampled) == len(shape) - 2:
            return given["input"]
        if given.get("scale_factors") is not None:
            given["scale_factors"] = [
                1.0 if axis in call.resampled else factor
                for axis, factor in enumerate(given["scale_factors"], 2)
            ]
        elif "scale_factors" in given:
            given["output_size"] = list(map(symbols, shape[2:]))
    specs = private.schema(node.target).arguments
    named = {spec.name: given.pop(spec.name) for spec in specs if spec.kwarg_only}
    made = builder.add(node, shape, node.target, *given.values())
    made.kwargs = {name: value for name, value in named.items() if name in node.kwargs}
    return made


def _causal(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return queries[:, None] >= keys
