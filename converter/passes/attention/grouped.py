"""Gives grouped-query attention its keys and values once, where the model repeats them for each head.

    sdpa(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1))    becomes    sdpa(q, k, v, enable_gqa=True)

Transformers repeats them, by `k[:, :, None].expand(...).reshape(...)`, whenever there is a mask.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...ir.graph import arguments, called, copy_module, finish, same_shape, val
from ...ir.traits import Access, traits

aten = torch.ops.aten


def share_grouped_heads(captured: Capture, options: Options) -> Capture:
    if not any(map(_shared_heads, captured.graph.graph.nodes)):
        return captured
    module = copy_module(captured.graph)
    for node in module.graph.nodes:
        if shared := _shared_heads(node):
            node.args = (node.args[0], *shared, *node.args[3:])
            node.update_kwarg("enable_gqa", True)
    return dataclasses.replace(captured, graph=finish(module))


def _shared_heads(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The keys and values before they were repeated, if this is attention and both were."""
    if traits(node).access is not Access.ATTENTION or any(val(x).ndim != 4 for x in node.args[:3]):
        return None
    keys, values = map(_before_repeating, node.args[1:3])
    if keys is None or values is None:
        return None
    heads = [val(x).shape[1] for x in (*node.args[:3], keys, values)]
    fixed = all(isinstance(count, int) and count > 0 for count in heads)
    return (keys, values) if fixed and heads[0] == heads[1] == heads[2] and heads[3] == heads[4] else None


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """The tensor of which `node` has each head several times in a row."""
    if node.target is aten.repeat_interleave.self_int:
        return node.args[0] if arguments(node)["dim"] in (1, -3) else None
    if called(node) != "reshape" or called(expanded := node.args[0]) != "expand":
        return None
    source = thin = expanded.args[0]
    while traits(source).access is Access.RESHAPE and val(source).ndim == 5:
        source = source.args[0]
    if val(source).ndim != 4 or val(expanded).ndim != 5:
        return None
    (batch, heads, tokens, width), copies = val(source).shape, val(expanded).shape[2]
    shapes = {
        thin: (batch, heads, 1, tokens, width),
        expanded: (batch, heads, copies, tokens, width),
        node: (batch, heads * copies, tokens, width),
    }
    return source if all(same_shape(val(step).shape, shape) for step, shape in shapes.items()) else None
