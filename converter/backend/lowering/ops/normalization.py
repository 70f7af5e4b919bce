"""Normalizations, softmax among them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ....core.errors import Unsupported
from ....ir.graph import Size, statically_known
from ..layers import mask, reduce, unary, where
from ..registry import rule
from ..tensor import Tensor
from .spatial import per_channel

aten = torch.ops.aten


def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale.to(x.dtype)
    return x if shift is None else x + shift.to(x.dtype)


def standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    """Mean 0 and variance 1 over any axes, from plain layers."""
    wide = x.to(torch.float32)
    centred = wide - reduce("AVG", wide, axes, True)
    return (centred / unary("SQRT", reduce("AVG", centred * centred, axes, True) + eps)).to(x.dtype)


def _normalize(
    x: Tensor,
    first: int,
    shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    groups: int = 1,
) -> Tensor:
    """Over the axes from `first` on, with a weight and a bias that take this shape."""
    net, axes = x.net, range(first, x.ndim)
    if statically_known(x.numel() == 0):
        return x
    scale, shift = (None if t is None else t.to(x.dtype).reshape(shape) for t in (weight, bias))
    if not net.sizes.fixed(shape):
        return affine(standardize(x, axes, eps), scale, shift)
    scale, shift = (
        net.constant(torch.full(shape, default), x.dtype) if t is None else t
        for t, default in ((scale, 1), (shift, 0))
    )
    kind = "normalization_v2" if net.backend.has_layer("normalization_v2") else "normalization"
    return net.output(net.layer(kind, x, scale, shift, mask(axes), epsilon=eps, num_groups=groups), x.shape)


@rule(aten.layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    first = x.ndim - len(shape)
    return _normalize(x, first, (*[1] * first, *x.shape[first:]), weight, bias, eps)


@rule(aten.native_layer_norm.default)
def _layer_norm_with_moments(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    """The builder drops the moments if nothing reads them."""
    axes, wide = range(-len(shape), 0), x.to(torch.float32)
    mean = reduce("AVG", wide, axes, True)
    spread = unary("SQRT", reduce("AVG", (wide - mean) ** 2, axes, True) + eps)
    y = layer_norm(x, shape, weight, bias, eps, False)
    return [y, mean.to(x.dtype), unary("RECIP", spread).to(x.dtype)]


@rule(aten.group_norm.default)
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    net, shape = x.net, (1, x.shape[1], *[1] * (x.ndim - 2))
    if groups > 1 and x.ndim > 2 and net.sizes.fixed(shape) and net.backend.has_layer("normalization_v2"):
        return _normalize(x, 2, shape, weight, bias, eps, groups)
    # The first version of the layer has one weight per group, and in both one group means none.
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y = _normalize(grouped, 2, (1, groups, 1), None, None, eps).reshape(x.shape)
    return affine(y, *(None if t is None else t.reshape(shape) for t in (weight, bias)))


@rule(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    if not own_statistics:
        return batch_norm(x, weight, bias, mean, variance, False, momentum, eps, cudnn)
    _refuse_updates(mean, momentum)
    return _normalize(x, 2, (1, x.shape[1], *[1] * (x.ndim - 2)), weight, bias, eps)


def _refuse_updates(running_mean: Tensor | None, momentum: float) -> None:
    if running_mean is not None and momentum:
        raise Unsupported("it updates its running statistics, as in training")


@rule(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    if statically_known(x.numel() == 0):
        return x
    if training or mean is None or variance is None:
        _refuse_updates(mean, momentum)
        y = standardize(x, [0, *range(2, x.ndim)], eps)
    elif all(t is None or t.value is not None for t in (weight, bias, mean, variance)):
        gamma, beta, centre, spread = (
            torch.tensor(default) if t is None else t.unrounded.double()
            for t, default in ((weight, 1), (bias, 0), (mean, 0), (variance, 1))
        )
        scale = gamma * (spread + eps).rsqrt()
        factors = (x.net.constant(t, x.dtype) for t in (scale, beta - centre * scale))
        return affine(x, *(per_channel(t, x.ndim) for t in factors))
    else:
        deviation = unary("SQRT", per_channel(variance, x.ndim).to(torch.float32) + eps)
        y = ((x - per_channel(mean, x.ndim)) / deviation).to(x.dtype)
    return affine(y, *(None if t is None else per_channel(t, x.ndim) for t in (weight, bias)))


@rule(aten.rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: float | None) -> Tensor:
    wide, eps = x.to(torch.float32), torch.finfo(torch.float32).eps if eps is None else eps
    root = unary("SQRT", reduce("AVG", wide * wide, range(-len(shape), 0), True) + eps)
    return affine((wide * unary("RECIP", root)).to(x.dtype), weight, None)


@rule(aten.softmax.int, aten.special_softmax.default)
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    if statically_known(x.numel() == 0):
        return x
    y = x.reshape(x.numel(), 1) if x.ndim < 2 else x  # TensorRT's softmax needs two axes
    return x.net.output(x.net.layer("softmax", y, axes=1 << x.axis(dim)), y.shape).reshape(x.shape)


@rule(aten.log_softmax.int, aten.special_log_softmax.default)
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Not the logarithm of a softmax, which underflows."""
    x = x.to(dtype or x.dtype)
    if statically_known(x.numel() == 0):
        return x
    shifted = x.to(torch.float32) - reduce("MAX", x, dim, True)
    return (shifted - unary("LOG", reduce("SUM", unary("EXP", shifted), dim, True))).to(x.dtype)


@rule(aten._softmax.default)
def _softmax(x: Tensor, dim: int, widen: bool) -> Tensor:
    return softmax(x, dim, torch.float32 if widen else None)


@rule(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, widen: bool) -> Tensor:
    return log_softmax(x, dim, torch.float32 if widen else None)


@rule(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """Zeros where a whole row is minus infinity."""
    hidden = reduce("MIN", (x == -math.inf).to(torch.int32), dim, True) > 0
    return where(hidden, 0.0, softmax(x, dim, dtype))
