"""A layer norm whose result is then transposed, as ConvNeXt's are between convolutions.

    layer_norm(x).permute(0, 3, 1, 2)    becomes    the norm of x.permute(0, 3, 1, 2) along its axis 1

The builder makes one kernel of the second. It splits the first in two, with an fp32 tensor in memory between.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ....ir.analysis.axis_independence import permutation
from ....ir.graph import HALF_DTYPES, arguments, compute_dtype, readers, statically_known, val
from ....ir.traits import Access, traits
from ..ops.normalization import affine, standardize
from ..tensor import Tensor, Value


@dataclass(frozen=True)
class ChannelNorm:
    norm: fx.Node
    order: list[int]
    dtype: torch.dtype

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor:
        given, dtype = arguments(self.norm), compute_dtype(self.norm)
        x = values[given["input"]].to(dtype).permute(self.order)
        axis = self.order.index(x.ndim - 1)
        shape = (-1, *[1] * (x.ndim - 1 - axis))
        weight, bias = (given[name] and values[given[name]].reshape(shape) for name in ("weight", "bias"))
        return affine(standardize(x, [axis], given["eps"]), weight, bias).to(self.dtype)


def channel_norms(graph: fx.Graph) -> dict[fx.Node, ChannelNorm]:
    """By the node that transposes."""
    found = {}
    for norm in graph.find_nodes(op="call_function", target=torch.ops.aten.layer_norm.default):
        users, rank = readers(norm), val(norm).ndim
        if len(users) != 1 or traits(users[0]).access is not Access.PERMUTE:
            continue
        order = list(permutation(users[0].target, rank, users[0].args[1:]))
        plain = len(arguments(norm)["normalized_shape"]) == 1 and statically_known(val(norm).numel() > 0)
        if plain and order[-1] != rank - 1 and (dtype := compute_dtype(users[0])) in HALF_DTYPES:
            found[users[0]] = ChannelNorm(norm, order, dtype)
    return found
