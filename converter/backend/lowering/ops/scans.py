"""Running sums, products and extremes along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ....ir.graph import upper_bound
from ..layers import elementwise, full, iota, take, where
from ..numerics import isnan, widened
from ..registry import rule
from ..tensor import Tensor
from .reductions import accumulator, summed_type
from .unary import logaddexp

aten = torch.ops.aten


def _scan(tensors: Sequence[Tensor], dim: int, combine: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
    """Fold with `combine(*earlier, *later)`, in as many steps as the length has bits."""
    x = tensors[0]
    if x.ndim == 0:
        return tensors
    index, distance = iota(x.shape[dim]), 1
    while distance < upper_bound(x.shape[dim]):
        back = elementwise("MAX", index - distance, 0)
        joined = combine(*(take(t, back, dim) for t in tensors), *tensors)
        tensors = [where(_along(index < distance, x, dim), *pair) for pair in zip(tensors, joined)]
        distance *= 2
    return tensors


def _along(vector: Tensor, x: Tensor, dim: int) -> Tensor:
    return vector.reshape([*vector.shape, *[1] * (x.ndim - 1 - x.axis(dim))])


@rule(aten.cumsum.default)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    net, dtype = x.net, summed_type(x, dtype)
    x = accumulator(x.to(dtype))
    if x.ndim == 0 or not net.backend.has_layer("cumulative"):
        return _scan([x], dim, lambda a, b: [a + b])[0].to(dtype)
    # TensorRT from 10.8 takes two such layers on one tensor for the same, whatever their axes. So each has
    # its own view of the tensor, and the same axis.
    axis = x.axis(dim)
    view = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    middle = net.constant(1, torch.int32)
    layer = net.layer("cumulative", view, middle, net.trt.CumulativeOperation.SUM, False, False)
    return net.output(layer, view.shape).reshape(x.shape).to(dtype)


@rule(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = summed_type(x, dtype)
    return _scan([accumulator(x.to(dtype))], dim, lambda a, b: [a * b])[0].to(dtype)


@rule(aten.logcumsumexp.default)
@widened
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan([x], dim, lambda a, b: [logaddexp(a, b)])[0]


def _running(x: Tensor, dim: int, beats: Callable[[Tensor, Tensor], Tensor]) -> Sequence[Tensor]:
    def combine(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        later = beats(b, a) | isnan(b) if b.is_floating_point() else beats(b, a)
        return [where(later, b, a), where(later, j, i)]

    if x.ndim == 0:
        return x, full([], 0, torch.int64)
    return tuple(_scan([x, _along(iota(x.shape[dim]), x, dim).expand(x.shape)], dim, combine))


@rule(aten.cummax.default)
def cummax(x: Tensor, dim: int) -> Sequence[Tensor]:
    return _running(x, dim, lambda a, b: a >= b)


@rule(aten.cummin.default)
def cummin(x: Tensor, dim: int) -> Sequence[Tensor]:
    return _running(x, dim, lambda a, b: a <= b)
