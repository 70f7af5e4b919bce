"""Matrix products."""

from __future__ import annotations

import torch

from ...graph import surely
from ..layers import broadcast_shape, elementwise, full, reduce
from ..registry import rule
from ..tensor import Scalar, Tensor

aten = torch.ops.aten


def product(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    """`a @ b`, or `a @ b.mT`, for operands of two or more axes."""
    net, rank = a.net, max(a.ndim, b.ndim)
    a, b = a.with_rank(rank), b.with_rank(rank)
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2 if transposed else -1])
    if surely(a.numel() == 0) or surely(b.numel() == 0):
        return full(shape, 0, a.dtype)
    if not a.is_floating_point():  # TensorRT multiplies only float matrices, which would round
        work = torch.int64 if a.dtype == torch.int64 else torch.int32
        columns = b if transposed else b.transpose(-1, -2)
        return reduce("SUM", elementwise("PROD", a.unsqueeze(-2), columns.unsqueeze(-3), work), -1).to(
            a.dtype
        )
    ops = net.trt.MatrixOperation
    layer = net.layer("matrix_multiply", a, ops.NONE, b, ops.TRANSPOSE if transposed else ops.NONE)
    return net.output(layer, shape)


@rule(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default)
@rule(aten.dot.default, aten.vdot.default, aten.linalg_matmul.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    y = product(a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b)
    rows, columns = (y.shape[-2:-1] if a.ndim > 1 else ()), (y.shape[-1:] if b.ndim > 1 else ())
    return y.reshape((*y.shape[:-2], *rows, *columns))


@rule(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = product(x.with_rank(max(x.ndim, 2)), weight.with_rank(2), transposed=True)
    y = y.reshape((*x.shape[:-1], *weight.shape[:-1]))
    return y if bias is None else y + bias


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _blend(x, matmul(a, b), beta, alpha)


def _blend(x: Tensor, y: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """`beta * x + alpha * y`, where a `beta` of 0 also ignores NaN in `x`."""
    y = y if alpha == 1 else elementwise("PROD", y, alpha, y.dtype)
    return y if beta == 0 else y + (x if beta == 1 else elementwise("PROD", x, beta, y.dtype))
