"""What a node costs in bytes and in arithmetic, with every dynamic axis at its largest."""

from __future__ import annotations

import math

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ...graph import Size, arguments, largest, val
from .links import kind


def most(size: Size) -> int:
    """A size at its largest. One that depends on data and has no bound counts as 1."""
    try:
        return largest(size)
    except (TypeError, AttributeError, OverflowError, KeyError):
        return 1


def elements(node: fx.Node) -> int:
    return math.prod(map(most, val(node).shape))


def tensor_bytes(node: fx.Node) -> int:
    """The size of a node's results, in the dtype that they are computed in."""
    total = 0
    for value in pytree.tree_leaves(val(node)):
        if isinstance(value, torch.Tensor):
            dtype = node.meta.get("compute", value.dtype) if value.is_floating_point() else value.dtype
            total += math.prod(map(most, value.shape)) * dtype.itemsize
    return total


def flops(node: fx.Node) -> int:
    """Two for each multiply-add of a convolution or matrix product. Other operators count as nothing."""
    name = kind(node)
    if name == "convolution":
        given = arguments(node)
        each = math.prod(map(most, val(given["weight"]).shape[1:]))
        return 2 * each * elements(given["input"] if given["transposed"] else node)
    if name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"):
        return 2 * elements(node) * most(val(node.args[int("add" in name)]).shape[-1])
    if name == "scaled_dot_product_attention":
        query, key = node.args[:2]
        return 2 * (elements(query) + elements(node)) * most(val(key).shape[-2])
    return 0


def total_flops(graph: fx.Graph) -> int:
    return sum(map(flops, graph.nodes))
