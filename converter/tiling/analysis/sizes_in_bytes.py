"""What a node costs in bytes, with every dynamic axis at its largest."""

from __future__ import annotations

import math

import torch
from torch import fx

from ...ir import meta
from ...ir.compat import private
from ...ir.graph import Size, at_most, floats, val


def most(size: Size) -> int:
    """A size at its largest. One that depends on data and has no bound counts as 1."""
    return int(at_most(size, 1))


def elements(node: fx.Node) -> int:
    return math.prod(map(most, val(node).shape))


def tensor_bytes(node: fx.Node) -> int:
    """The size of a node's results, in the dtype that they are computed in."""
    total = 0
    for value in private.tree_leaves(val(node)):
        if isinstance(value, torch.Tensor):
            dtype = (meta.COMPUTE.get(node) or value.dtype) if value.is_floating_point() else value.dtype
            total += math.prod(map(most, value.shape)) * dtype.itemsize
    return total


def stored_dtype(node: fx.Node) -> torch.dtype:
    """That of a tensor in the engine."""
    return (meta.COMPUTE.get(node) if floats(val(node)) else None) or val(node).dtype
