"""Scaled dot-product attention."""

from __future__ import annotations

import math

import torch

from ...errors import Unsupported
from ..layers import reduce, where
from ..registry import rule
from ..tensor import Tensor

aten = torch.ops.aten


@rule(aten.scaled_dot_product_attention.default)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout or q.ndim != 4:
        raise Unsupported("dropout is random")
    net = q.net
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    layer = net.layer(
        "attention", q, k, v, net.trt.AttentionNormalizationOp.SOFTMAX, causal, decomposable=True
    )
    if mask is not None:
        mask = mask.with_rank(4)
        layer.mask = mask.expand(*mask.shape[:2], q.shape[2], k.shape[2]).trt
    y = net.output(layer, (*q.shape[:-1], v.shape[-1]))
    if mask is None:
        return y
    seen = mask if mask.dtype == torch.bool else mask != -math.inf
    return where(reduce("MAX", seen.to(torch.int32), -1, True) > 0, y, 0)
