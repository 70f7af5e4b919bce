"""Reductions: sums, moments, extremes and their positions, and norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ....ir.graph import Size
from ..layers import elementwise, iota, reduce, unary, where
from ..numerics import isinf, isnan, widened
from ..registry import rule
from ..tensor import Scalar, Tensor, Value

aten, prims = torch.ops.aten, torch.ops.prims

#: One axis or several. None, or no axes at all, means every axis.
Dims = Sequence[int] | int | None


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted({x.axis(dim) for dim in listed}) if x.ndim else []


def count_of(x: Tensor, dims: Dims) -> Size:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


def summed_type(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


def accumulator(x: Tensor) -> Tensor:
    """`x` in the type in which to add up many of them."""
    return x.to(torch.float32 if x.is_floating_point() else torch.int64)


def _dropped(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    """A result that kept its reduced axes, without them if the caller does not want them."""
    axes = axes_of(x, dims)
    return x if keepdim else x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def _accumulate(
    op: str, x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = summed_type(x, dtype)
    return reduce(op, accumulator(x.to(dtype)), dims, keepdim).to(dtype)


total = rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_accumulate, "SUM"))
mean = rule(aten.mean.default, aten.mean.dim)(functools.partial(_accumulate, "AVG"))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_accumulate, "PROD"))


@rule(aten.var_mean.correction)
@widened
def var_mean(
    x: Tensor, dims: Dims = None, *, correction: Scalar = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    centre = reduce("AVG", x, dims, True)
    deviation = x - centre
    freedom = elementwise("MAX", count_of(x, dims) - (1 if correction is None else correction), 0, x.dtype)
    return reduce("SUM", deviation * deviation, dims, keepdim) / freedom, _dropped(centre, dims, keepdim)


@rule(aten.std_mean.correction)
@widened
def std_mean(x: Tensor, dims: Dims = None, **options: Value) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(x, dims, **options)
    return unary("SQRT", variance), centre


@rule(aten.var.correction)
def var(x: Tensor, dims: Dims = None, **options: Value) -> Tensor:
    return var_mean(x, dims, **options)[0]


@rule(aten.std.correction)
def std(x: Tensor, dims: Dims = None, **options: Value) -> Tensor:
    return std_mean(x, dims, **options)[0]


def _truth(op: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    dtype, flags = torch.uint8 if x.dtype == torch.uint8 else torch.bool, x.to(torch.bool)
    if dims is not None and not isinstance(dims, int) and not dims:  # here no axes does mean none
        return flags.to(dtype)
    return (reduce(op, flags.to(torch.int32), dims, keepdim) > 0).to(dtype)


any_of = rule(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, "MAX"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, "MIN"))


def _extreme(op: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if not x.is_floating_point():
        return reduce(op, x if x.dtype == torch.int64 else x.to(torch.int32), dims, keepdim).to(x.dtype)
    # TensorRT may skip a NaN.
    spoiled = any_of(isnan(x), axes_of(x, dims), keepdim)
    return where(spoiled, math.nan, reduce(op, x, dims, keepdim))


amax = rule(aten.amax.default, aten.max.default)(functools.partial(_extreme, "MAX"))
amin = rule(aten.amin.default, aten.min.default)(functools.partial(_extreme, "MIN"))


@rule(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def position(op: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Of the first extreme value, or the first NaN. TensorRT's TopK promises neither."""
    if dim is None or x.ndim == 0:
        return position(op, x.reshape(x.numel()), 0).reshape([1] * x.ndim if keepdim else [])
    # A fused kernel may hold an fp16 tensor unrounded, and it would then not equal its rounded extreme.
    x, axis = (
        x.to(torch.float32 if x.is_floating_point() else torch.promote_types(x.dtype, torch.int32)),
        x.axis(dim),
    )
    length = x.shape[axis]
    index = iota(length).to(torch.int32).reshape([length] + [1] * (x.ndim - axis - 1))
    rank = where(x == reduce(op, x, axis, True), index, length)
    if not x.is_floating_point():
        return reduce("MIN", rank, axis, keepdim).to(torch.int64)
    first = reduce("MIN", where(isnan(x), index - length, rank), axis, keepdim)
    return where(first < 0, first + length, first).to(torch.int64)


def _extreme_and_position(op: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extreme(op, x, dim, keepdim), position(op, x, dim, keepdim)


rule(aten.argmax.default)(functools.partial(position, "MAX"))
rule(aten.argmin.default)(functools.partial(position, "MIN"))
rule(aten.max.dim)(functools.partial(_extreme_and_position, "MAX"))
rule(aten.min.dim)(functools.partial(_extreme_and_position, "MIN"))


@rule(aten.logsumexp.default)
@widened
def logsumexp(x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    peak = reduce("MAX", x, dims, True)
    peak = where(isinf(peak), 0.0, peak)
    return _dropped(unary("LOG", reduce("SUM", unary("EXP", x - peak), dims, True)) + peak, dims, keepdim)


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor,
    order: Scalar = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype, x = dtype or x.dtype, x.to(torch.float32)
    if order == 0:
        return total(x != 0, dims, keepdim).to(dtype)
    if math.isinf(order):
        return (amax if order > 0 else amin)(abs(x), dims, keepdim).to(dtype)
    return (total((x if order == 2 else abs(x)) ** order, dims, keepdim) ** (1 / order)).to(dtype)


def _primitive(
    reduction: Callable[..., Tensor], x: Tensor, dims: Dims, *, output_dtype: torch.dtype | None = None
) -> Tensor:
    """For these, no axes means none, and the type stays."""
    return (reduction(x, dims) if dims else x).to(output_dtype or x.dtype)


for _name, _op in {"sum": "SUM", "prod": "PROD"}.items():
    rule(getattr(prims, _name))(functools.partial(_primitive, functools.partial(_accumulate, _op)))
rule(prims.amax)(functools.partial(_primitive, amax))
rule(prims.amin)(functools.partial(_primitive, amin))
