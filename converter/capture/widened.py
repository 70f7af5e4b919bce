"""Finds where a model asks for fp32 itself: from `x.float()` up to the cast back.

With fp32 weights neither cast does anything, so both are dropped. In half precision they prevent an overflow.
"""

from __future__ import annotations

import torch
from torch import fx

from ..graph import called, val
from ..passes.evaluate import floats
from ..passes.precision.families import LEARNED


def widened(graph: fx.Graph) -> set[fx.Node]:
    """The nodes between the two casts, in a graph on which `Watch` has marked the first."""
    casts = {node for node in graph.nodes if called(node) in ("to", "type_as") and _stays_fp32(node)}
    after = {cast for cast in casts if cast.meta.get("widens")}
    back = casts - after
    for node in graph.nodes if after else ():
        # Half-precision weights could not take an fp32 input, so no such stretch holds a layer.
        if (
            node not in casts
            and not _is_layer(node)
            and floats(val(node))
            and after & {*node.all_input_nodes}
        ):
            after.add(node)
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in after and node not in casts and any(user in found or user in back for user in node.users):
            found.add(node)
    return found


def _stays_fp32(cast: fx.Node) -> bool:
    return val(cast).dtype is val(cast.args[0]).dtype is torch.float32


def _is_layer(node: fx.Node) -> bool:
    return called(node) in LEARNED or called(node).startswith("conv")
