"""Normalizations, softmax among them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...errors import Unsupported
from ...graph import Size, surely
from ..layers import elementwise, full, mask, reduce, unary
from ..registry import rule
from ..tensor import Tensor
from .convolution import per_channel

aten = torch.ops.aten


def _normalize(x: Tensor, first: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """TensorRT's normalization over the axes from `first` on."""
    net = x.net
    shape = [1] * first + list(x.shape[first:])
    scale, shift = (
        full(shape, default, x.dtype) if t is None else t.to(x.dtype).reshape(shape)
        for t, default in ((weight, 1), (bias, 0))
    )
    kind = "normalization_v2" if net.backend.has_layer("normalization_v2") else "normalization"
    return net.output(net.layer(kind, x, scale, shift, mask(range(first, x.ndim)), epsilon=eps), x.shape)


@rule(aten.layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    return _normalize(x, x.ndim - len(shape), weight, bias, eps)


@rule(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    if training or any(t is not None and t.value is None for t in (weight, bias, mean, variance)):
        raise Unsupported("its statistics are not constants")
    scale = (variance.value.double() + eps).rsqrt() * (1 if weight is None else weight.value.double())
    shift = (0 if bias is None else bias.value.double()) - mean.value.double() * scale
    scale, shift = (per_channel(x.net.constant(t, x.dtype), x.ndim) for t in (scale, shift))
    return x * scale + shift


@rule(aten.softmax.int, aten.special_softmax.default)
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    if surely(x.numel() == 0):
        return x
    y = x.with_rank(max(x.ndim, 1))
    return x.net.output(x.net.layer("softmax", y, axes=1 << y.axis(dim)), y.shape).reshape(x.shape)


@rule(aten.log_softmax.int, aten.special_log_softmax.default)
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Not the logarithm of a softmax, which underflows."""
    x = x.to(dtype or x.dtype)
    shifted = elementwise("SUB", x, reduce("MAX", x, dim, True), torch.float32)
    return (shifted - unary("LOG", reduce("SUM", unary("EXP", shifted), dim, True))).to(x.dtype)
