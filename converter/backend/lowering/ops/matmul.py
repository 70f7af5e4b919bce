"""Matrix products."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import torch

from ....ir.graph import Size, statically_known
from ..dispatch import call
from ..layers import broadcast_shape, elementwise, full, reduce
from ..registry import rule
from ..shuffle import long_axes
from ..tensor import Scalar, Tensor

aten = torch.ops.aten


def product(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    """`a @ b`, or `a @ b.mT`, for operands of two or more axes."""
    net, rank = a.net, max(a.ndim, b.ndim)
    a, b = a.with_rank(rank), b.with_rank(rank)
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2 if transposed else -1])
    if statically_known(a.numel() == 0) or statically_known(b.numel() == 0):
        return full(shape, 0, a.dtype)
    if not a.is_floating_point():  # TensorRT multiplies only float matrices, which would round
        accumulator = torch.int64 if a.dtype == torch.int64 else torch.int32
        columns = b if transposed else b.transpose(-1, -2)
        return reduce("SUM", elementwise("PROD", a.unsqueeze(-2), columns.unsqueeze(-3), accumulator), -1).to(
            a.dtype
        )
    if net.widens_sums(a):
        # TensorRT fuses these casts into one kernel that reads fp16. A folded one would double a weight.
        a, b = (net.output(net.layer("cast", x, torch.float32), x.shape) for x in (a, b))
        return product(a, b, transposed).to(torch.float16)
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
    # As one matrix, the builder fuses the bias and what follows it into the product more often. But a batch
    # of sequences is better left to it, as it reorders their rows around attention.
    is_matrix = x.ndim > 3 or (x.ndim == 3 and len(long_axes(x.shape[:2])) < 2)
    if is_matrix and bias is not None and weight.ndim == 2 and bias.ndim == 1:
        y = linear(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, bias)
        return y.reshape(*x.shape[:-1], y.shape[1])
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


@rule(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _blend(x, einsum("bij,bjk->ik", [a, b]), beta, alpha)


@rule(aten._int_mm.default)
def _widening_product(a: Tensor, b: Tensor) -> Tensor:
    return product(a.to(torch.int32), b.to(torch.int32))


@rule(aten.bilinear.default)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = einsum("...i,oij,...j->...o", [left, weight, right])
    return y if bias is None else y + bias


#: An axis's letter, or its place from the end in an ellipsis.
_Label = str | int
#: A tensor, and a label for each of its axes.
_Term = tuple[Tensor, list[_Label]]


@rule(aten.einsum.default)
def einsum(equation: str, tensors: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Tensor:
    """As matrix products: TensorRT's own layer takes no ellipsis, diagonal, integer or third operand."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [(x, _labels(text, x.ndim)) for x, text in zip(tensors, inputs.split(","))]
    counts = collections.Counter(label for _, labels in terms for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(c for c, n in counts.items() if isinstance(c, str) and n == 1))
    wanted = _labels(output, len(output) - 3 + sum(isinstance(label, int) for label in counts))
    terms = [_simplified(*term) for term in terms]
    order = list(path or [])
    while len(terms) > 1:
        i, j = sorted(order[:2] or (0, 1))
        second, first = terms.pop(j), terms.pop(i)
        made = _contract(first, second, {*wanted, *(label for _, labels in terms for label in labels)})
        terms.insert(len(terms) if order else 0, made)
        del order[:2]
    y, labels = _summed(terms[0], set(wanted))
    sizes = dict(zip(labels, y.shape))
    y = y.permute([labels.index(label) for label in wanted if label in sizes])
    return y.reshape([sizes.get(label, 1) for label in wanted])


def _labels(text: str, rank: int) -> list[_Label]:
    before, dots, after = text.partition("...")
    return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]


def _simplified(x: Tensor, labels: list[_Label]) -> _Term:
    """With a diagonal for each repeated label, and without the axes of size 1, which only broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        i, j = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = call(aten.diagonal.default, x, 0, i, j)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (i, j)), repeated[0]]
    kept = [axis for axis, size in enumerate(x.shape) if not statically_known(size == 1)]
    return x.reshape([x.shape[axis] for axis in kept]), [labels[axis] for axis in kept]


def _summed(term: _Term, needed: set[_Label]) -> _Term:
    x, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = call(aten.sum.dim_IntList, x, axes).to(x.dtype)
    return x, [label for label in labels if label in needed]


def _contract(first: _Term, second: _Term, needed: set[_Label]) -> _Term:
    (a, left), (b, right) = _summed(first, {*needed, *second[1]}), _summed(second, {*needed, *first[1]})
    sizes: dict[_Label, Size] = dict(zip([*left, *right], [*a.shape, *b.shape]))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label not in needed]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(x: Tensor, labels: list[_Label], *sides: list[_Label]) -> Tensor:
        x = x.permute([labels.index(label) for group in (batch, *sides) for label in group])
        return x.reshape([*x.shape[: len(batch)], *(math.prod(sizes[c] for c in side) for side in sides)])

    if not inner:
        y = matrices(a, left, rows, []) * matrices(b, right, [], columns)
    elif right[-1] in inner:
        y = product(matrices(a, left, rows, inner), matrices(b, right, columns, inner), transposed=True)
    else:
        y = product(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    labels = [*batch, *rows, *columns]
    return y.reshape([sizes[label] for label in labels]), labels
