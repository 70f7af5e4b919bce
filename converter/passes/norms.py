"""Moves a layer norm behind the steps that only rearrange its rows, as where Swin cuts an image into windows.

    windows(layer_norm(x))    becomes    layer_norm(windows(x))

The builder fuses such steps into a norm that follows them. After a norm, they make it split the norm in two
kernels, with an fp32 tensor in memory between them.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from ..capture import Capture
from ..core.options import Options
from ..ir import meta
from ..ir.analysis.axis_independence import permutation
from ..ir.graph import arguments, called, copy_module, finish, statically_known, val
from ..ir.traits import Access, traits


def delay_norms(captured: Capture, options: Options) -> Capture:
    if not any(map(_row_moves, captured.graph.graph.nodes)):
        return captured
    module = copy_module(captured.graph)
    for norm in list(module.graph.nodes):
        if moves := _row_moves(norm):
            norm.replace_all_uses_with(norm.args[0])
            moves[-1].replace_all_uses_with(norm)
            moves[-1].append(norm)
            norm.update_arg(0, moves[-1])
            meta.VAL.set(norm, val(moves[-1]))
    return dataclasses.replace(captured, graph=finish(module))


def _row_moves(norm: fx.Node) -> list[fx.Node]:
    """The steps after a layer norm that keep its rows whole, if any of them reorders those."""
    if norm.target is not torch.ops.aten.layer_norm.default or len(arguments(norm)["normalized_shape"]) != 1:
        return []
    steps = [norm]
    while len(steps[-1].users) == 1 and _keeps_rows(user := next(iter(steps[-1].users)), steps[-1]):
        steps.append(user)
    reorders = any(traits(step).access is Access.PERMUTE or called(step) == "roll" for step in steps)
    return steps[1:] if reorders and val(norm).dtype is val(norm.args[0]).dtype else []


def _keeps_rows(node: fx.Node, source: fx.Node) -> bool:
    if node.op != "call_function" or node.args[0] is not source:
        return False
    access, rank = traits(node).access, val(source).ndim
    if access is Access.RESHAPE:
        return val(node).ndim > 0 and statically_known(val(node).shape[-1] == val(source).shape[-1])
    if access is Access.PERMUTE:
        return permutation(node.target, rank, node.args[1:])[-1] == rank - 1
    if access is Access.PAD:
        return all(statically_known(val(amount) == 0) for amount in arguments(node)["pad"])
    dims = arguments(node)["dims"] if called(node) == "roll" else ()
    return bool(dims) and all(dim % rank != rank - 1 for dim in dims)
