"""Distances, and the determinants, inverses, solutions and factors of matrices.

Elimination takes one step for each column, on the whole batch at once. An engine cannot raise, so a singular
matrix gives infinities or NaN, as PyTorch's `_ex` functions do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ....core.errors import Unsupported
from ....ir.graph import same_shape
from ..layers import broadcast_shape, full, iota, reduce, take, unary, where
from ..registry import rule
from ..tensor import Tensor
from .matrix_steps import Index, column, diagonal, each_step, grid, identity, row, sizes
from .reductions import position, vector_norm
from .unary import sign

aten = torch.ops.aten


@rule(aten._cdist_forward.default)
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _length(x.unsqueeze(-2) - y.unsqueeze(-3), p)


@rule(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    if not isinstance(count := x.shape[0], int):
        raise Unsupported("its number of rows must be fixed")
    first, second = (take(x, x.net.constant(rows), 0) for rows in torch.triu_indices(count, count, 1))
    return _length(first - second, p)


def _length(differences: Tensor, p: float) -> Tensor:
    if same_shape(differences.shape[-1:], [0]):
        return full(differences.shape[:-1], 0, differences.dtype)
    return vector_norm(differences, p, -1)


def _first(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first place along the last axis that failed, counted from 1, or else 0."""
    count = failed.shape[-1]
    place = reduce("MIN", where(failed, iota(count) + 1, count + 1), -1)
    return where(place > count, 0, place).to(torch.int32)


def _swap(a: Tensor, k: Index, other: Tensor) -> Tensor:
    """With row `k` and row `other`, which differs from matrix to matrix, exchanged."""
    rows = iota(a.shape[-2]).unsqueeze(1)
    chosen = reduce("SUM", where(rows == other, a, 0), -2, True)
    return where(rows == k, chosen, where(rows == other, row(a, k), a))


def _permute(a: Tensor, pivots: Tensor, inverse: bool = False) -> Tensor:
    count = pivots.shape[-1]

    def step(k: Index, a: Tensor) -> list[Tensor]:
        k = count - 1 - k if inverse else k
        return [_swap(a, k, column(pivots, k).unsqueeze(-1) - 1)]

    return each_step(count, step, a.expand(*broadcast_shape(a.shape[:-2], pivots.shape[:-1]), *a.shape[-2:]))[
        0
    ]


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise Unsupported("it factors without pivoting")
    (rows, columns), count = grid(a), min(sizes(a))
    places = iota(count)

    def step(k: Index, a: Tensor, order: Tensor) -> list[Tensor]:
        best = position("MAX", where(rows >= k, abs(column(a, k)), -1), -2, True)
        a = _swap(a, k, best)
        lead = column(row(a, k), k)
        factors = column(a, k) / where(lead == 0, 1, lead)
        below = where(columns == k, factors, a - factors * row(a, k))
        return [
            where((rows > k) & (columns >= k), below, a),
            where(places == k, best.reshape(*a.shape[:-2], 1) + 1, order),
        ]

    lu, order = each_step(count, step, a.to(torch.float32), full([*a.shape[:-2], count], 0, torch.int64))
    return lu.to(a.dtype), order.to(torch.int32), _first(diagonal(lu) == 0)


@rule(aten.lu_unpack.default)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> Sequence[Tensor]:
    (rows, columns), (height, width), nothing = grid(lu), lu.shape[-2:], full([0], 0, lu.dtype)
    lower = where(rows > columns, lu, (rows == columns).to(lu.dtype))
    upper, rank = where(rows <= columns, lu, 0), min(height, width)
    factors = (lower.narrow(-1, 0, rank), upper.narrow(-2, 0, rank)) if data else (nothing, nothing)
    return _permute(identity(lu), pivots, inverse=True) if order else nothing, *factors


@rule(aten.linalg_lu.default)
def linalg_lu(a: Tensor, *, pivot: bool = True) -> Sequence[Tensor]:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2])


def _parity(pivots: Tensor) -> Tensor:
    return reduce("PROD", where(pivots == iota(pivots.shape[-1]) + 1, 1.0, -1.0), -1)


@rule(aten._linalg_det.default)
def det(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lu, pivots, _ = lu_factor(a.to(torch.float32))
    return (_parity(pivots) * reduce("PROD", diagonal(lu), -1)).to(a.dtype), lu.to(a.dtype), pivots


@rule(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = lu_factor(a.to(torch.float32))
    leads = diagonal(lu)
    signs = _parity(pivots) * reduce("PROD", sign(leads), -1)
    return *(t.to(a.dtype) for t in (signs, reduce("SUM", unary("LOG", abs(leads)), -1), lu)), pivots


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        flipped = (t.transpose(-1, -2) for t in (a, b))
        return solve_triangular(*flipped, upper=not upper, unitriangular=unitriangular).transpose(-1, -2)
    rows, count, a = grid(a)[0], sizes(a)[0], a.to(torch.float32)

    def step(k: Index, x: Tensor) -> list[Tensor]:
        k = count - 1 - k if upper else k
        solved = row(x, k) if unitriangular else row(x, k) / column(row(a, k), k)
        return [
            where(rows < k if upper else rows > k, x - column(a, k) * solved, where(rows == k, solved, x))
        ]

    (x,) = each_step(
        count, step, b.to(torch.float32).expand(*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    )
    return x.to(b.dtype)


@rule(aten.triangular_solve.default)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = solve_triangular(
        a.transpose(-1, -2) if transpose else a, b, upper=upper != transpose, unitriangular=unit
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@rule(aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.transpose(-1, -2), adjoint=not adjoint).transpose(-1, -2)
    if not adjoint:
        x = solve_triangular(lu, _permute(b, pivots), upper=False, unitriangular=True)
        return solve_triangular(lu, x, upper=True)
    lu = lu.transpose(-1, -2)
    x = solve_triangular(lu, solve_triangular(lu, b, upper=False), upper=True, unitriangular=True)
    return _permute(x, pivots, inverse=True)


@rule(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    vectors = b.ndim == 1 or same_shape(b.shape, a.shape[:-1])
    lu, pivots, info = lu_factor(a.to(torch.float32))
    x = lu_solve(lu, pivots, (b.unsqueeze(-1) if vectors else b).to(torch.float32), left=left)
    return (x.reshape(x.shape[:-1]) if vectors else x).to(a.dtype), lu.to(a.dtype), pivots, info


@rule(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    x, *_, info = solve(a, identity(a))
    return x, info


@rule(aten.linalg_cholesky_ex.default)
def cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rows, columns = grid(a)

    def step(k: Index, x: Tensor) -> list[Tensor]:
        lead = column(row(x, k), k)
        part = column(x, k) / unary("SQRT", where(lead > 0, lead, math.nan))
        return [where(columns > k, x - part * part.transpose(-1, -2), where(columns == k, part, x))]

    (x,) = each_step(sizes(a)[0], step, (a.transpose(-1, -2) if upper else a).to(torch.float32))
    x = where(rows >= columns, x, 0)
    return (x.transpose(-1, -2) if upper else x).to(a.dtype), _first(~(diagonal(x) > 0))


@rule(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.transpose(-1, -2) if upper else factor
    return solve_triangular(lower.transpose(-1, -2), solve_triangular(lower, b, upper=False), upper=True)


@rule(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(identity(factor), factor, upper)
