"""Singular values and eigenvalues by Jacobi's method, and the functions of a matrix that need them.

The method rotates pairs of columns until all are orthogonal. Their lengths are then the singular values, and
the product of the rotations is V. It divides by no gap between two values, so equal ones do no harm.
"""

from __future__ import annotations

import math

import torch

from ..layers import concat, full, iota, reduce, take, unary, where
from ..numerics import repeat
from ..registry import rule
from ..tensor import Tensor
from .matrix_steps import diagonal, grid, identity, sizes
from .orthogonal import qr

aten = torch.ops.aten

_EPSILON = torch.finfo(torch.float32).eps


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Of each pair of columns."""
    return reduce("SUM", a * b, -2, True)


def _largest(a: Tensor) -> Tensor:
    """Of each matrix, or 1 if it is all zeros."""
    found = reduce("MAX", abs(a), [-2, -1], True)
    return where(found == 0, 1, found)


def _with_orthogonal_columns(a: Tensor) -> tuple[Tensor, Tensor]:
    """`a @ v` and `v`.

    Each trip rotates the columns of the left half against those of the right. All but one then move on by a
    place, like the players of a round robin, so that each pair has met after a sweep of `2 * half - 1` trips.
    """
    (height, width), batch = sizes(a), a.shape[:-2]
    half, eye = (width + 1) // 2, a.net.constant(torch.eye(width)).expand(*batch, width, width)
    both = concat([concat([a, eye], -2), *[full([*batch, height + width, 1], 0, a.dtype)] * (width % 2)], -1)
    ring, order = [*range(1, half), *range(2 * half - 1, half - 1, -1)], torch.arange(2 * half)
    order[ring] = torch.tensor(ring).roll(1)

    def trip(both: Tensor) -> list[Tensor]:
        left, right = both.narrow(-1, 0, half), both.narrow(-1, half, half)
        p, q = left.narrow(-2, 0, height), right.narrow(-2, 0, height)
        alpha, beta, gamma = _dot(p, p), _dot(q, q), _dot(p, q)
        done = abs(gamma) <= _EPSILON / 2 * unary("SQRT", alpha) * unary("SQRT", beta) + 1e-30
        zeta = (beta - alpha) / where(done, 1, 2 * gamma)
        tangent = where(done, 0, where(zeta < 0, -1.0, 1.0) / (abs(zeta) + unary("SQRT", 1 + zeta * zeta)))
        cosine = 1 / unary("SQRT", 1 + tangent * tangent)
        # As corrections, which keep the columns' lengths better than a rounded cosine does.
        sine = cosine * tangent
        tau = sine / (1 + cosine)
        turned = [left - sine * (right + tau * left), right + sine * (left - tau * right)]
        return [take(concat(turned, -1), a.net.constant(order), both.ndim - 1)]

    sweeps = 4 + 2 * math.ceil(math.log2(2 * half))  # The error is squared by each of the last few.
    both = repeat(sweeps * (2 * half - 1), trip, both)[0].narrow(-1, 0, width)
    return both.narrow(-2, 0, height), both.narrow(-2, height, width)


def _sorted(values: Tensor, *matrices: Tensor, descending: bool) -> list[Tensor]:
    """The values, a row for each matrix, and the columns in the same order."""
    values, order = torch.sort(values, -1, descending)
    columns = [torch.gather(x, -1, order.expand(*x.shape)) for x in matrices]
    return [values.reshape(*values.shape[:-2], values.shape[-1]), *columns]


@rule(aten._linalg_svd.default)
def svd(
    a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> list[Tensor]:
    (height, width), batch, nothing = sizes(a), a.shape[:-2], full([0], 0, a.dtype)
    if height < width:
        u, s, vh = svd(a.transpose(-1, -2), full_matrices, compute_uv)
        return [vh.transpose(-1, -2), s, u.transpose(-1, -2)] if compute_uv else [u, s, vh]
    if not width:
        u, s, vh = (
            identity(a, height * full_matrices),
            full([*batch, 0], 0, a.dtype),
            full([*batch, 0, 0], 0, a.dtype),
        )
        return [u, s, vh] if compute_uv else [nothing, s, nothing]
    scale = _largest(a.to(torch.float32))
    product, v = _with_orthogonal_columns(a.to(torch.float32) / scale)
    s, product, v = _sorted(unary("SQRT", _dot(product, product)) * scale, product, v, descending=True)
    if not compute_uv:
        return [nothing, s.to(a.dtype), nothing]
    # Dividing each column by its length would fail for a singular value of zero.
    u, r = qr(product, "complete" if full_matrices else "reduced")
    signs = concat([where(diagonal(r) < 0, -1.0, 1.0), full([*batch, u.shape[-1] - width], 1, u.dtype)], -1)
    return [x.to(a.dtype) for x in (u * signs.unsqueeze(-2), s, v.transpose(-1, -2))]


def _symmetric(a: Tensor, triangle: str = "L") -> Tensor:
    rows, columns = grid(a)
    return where(rows >= columns if triangle.upper() == "L" else rows <= columns, a, a.transpose(-1, -2))


@rule(aten._linalg_eigh.default)
def eigh(a: Tensor, triangle: str = "L", compute_v: bool = True) -> list[Tensor]:
    """Shifted until no eigenvalue is negative, the matrix has its eigenvectors as singular vectors."""
    if not sizes(a)[0]:
        return [full(a.shape[:-1], 0, a.dtype), a if compute_v else full([0], 0, a.dtype)]
    x = _symmetric(a.to(torch.float32), triangle)
    x = x / (scale := _largest(x))
    bound = _largest(reduce("SUM", abs(x), -1, True))
    frobenius = unary("SQRT", reduce("SUM", x * x, [-2, -1], True))
    v = _with_orthogonal_columns(x + identity(x) * where(frobenius < bound, frobenius, bound))[1]
    values, v = _sorted(_dot(v, x @ v) * scale, v, descending=False)
    return [values.to(a.dtype), v.to(a.dtype) if compute_v else full([0], 0, a.dtype)]


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if not min(sizes(a)):
        return a.transpose(-1, -2)
    u, s, vh = svd(_symmetric(a.to(torch.float32)) if hermitian else a.to(torch.float32))
    absolute, usual = (
        a.net.constant(0.0) if atol is None else atol.to(torch.float32),
        _EPSILON * max(sizes(a)),
    )
    relative = where(absolute > 0, 0.0, usual) if rtol is None else rtol.to(torch.float32)
    kept = (s > absolute.unsqueeze(-1)) & (s > relative.unsqueeze(-1) * s.narrow(-1, 0, 1))
    inverse = vh.transpose(-1, -2) * where(kept, 1 / s, 0).unsqueeze(-2) @ u.transpose(-1, -2)
    return inverse.to(a.dtype)


@rule(aten.linalg_matrix_exp.default)
def matrix_exp(a: Tensor) -> Tensor:
    """Halved until its norm is below 1, summed as a series, and squared once for each halving."""
    if sizes(a)[0] <= 1:
        return torch.exp(a)
    x, eye = a.to(torch.float32), identity(a).to(torch.float32)
    norm = reduce("MAX", reduce("SUM", abs(x), -2, True), -1, True)
    halvings = where((norm > 1) & (norm < math.inf), torch.log2(norm).ceil(), 0)
    x, total = x * torch.exp2(-halvings), eye
    for term in range(10, 0, -1):
        total = eye + x @ total / term

    def square(done: Tensor, total: Tensor) -> list[Tensor]:
        return [done + 1, where(done < halvings, total @ total, total)]

    most = reduce("MAX", concat([halvings.reshape(-1), iota(1).to(torch.float32)]), None)
    return repeat(most, square, a.net.constant(0.0), total)[1].to(a.dtype)
