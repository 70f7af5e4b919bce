"""QR by Householder's reflections, with LAPACK's conventions, so that even the signs are PyTorch's."""

from __future__ import annotations

import torch

from ..layers import broadcast_shape, full, iota, reduce, unary, where
from ..registry import rule
from ..tensor import Tensor
from .matrix_steps import Index, column, each_step, grid, identity, row, sizes

aten = torch.ops.aten


def _reflected(x: Tensor, vector: Tensor, tau: Tensor) -> Tensor:
    return x - tau * vector * reduce("SUM", vector * x, -2, True)


@rule(aten.geqrf.default)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    """R in the upper triangle, with each reflection's vector below it, and their factors."""
    (rows, columns), count = grid(a), min(sizes(a))
    places = iota(count)

    def step(k: Index, a: Tensor, taus: Tensor) -> list[Tensor]:
        part = where(rows >= k, column(a, k), 0)
        size = reduce("MAX", abs(part), -2, True)  # Squares are taken at this scale, so none overflows.
        part = part / where(size == 0, 1, size)
        lead, rest = row(part, k), reduce("SUM", where(rows > k, part * part, 0), -2, True)
        length = unary("SQRT", lead * lead + rest)
        beta = where(rest == 0, lead, where(lead < 0, length, -length))
        tau = where(rest == 0, 0, (beta - lead) / beta)
        vector = where(rows == k, 1, part / where(rest == 0, 1, lead - beta))
        own = where(rows > k, vector, where(rows == k, beta * size, a))
        a = where(columns > k, _reflected(a, vector, tau), where(columns == k, own, a))
        return [a, where(places == k, tau.reshape(*a.shape[:-2], 1), taus)]

    packed, taus = each_step(count, step, a.to(torch.float32), full([*a.shape[:-2], count], 0, torch.float32))
    return packed.to(a.dtype), taus.to(a.dtype)


@rule(aten.ormqr.default)
def ormqr(packed: Tensor, taus: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return ormqr(packed, taus, x.transpose(-1, -2), True, not transpose).transpose(-1, -2)
    rows, count = grid(packed)[0], taus.shape[-1]
    packed, taus = packed.to(torch.float32), taus.to(torch.float32).unsqueeze(-2)

    def step(k: Index, x: Tensor) -> list[Tensor]:
        k = k if transpose else count - 1 - k
        vector = where(rows > k, column(packed, k), (rows == k).to(torch.float32))
        return [_reflected(x, vector, column(taus, k))]

    start = x.to(torch.float32).expand(*broadcast_shape(packed.shape[:-2], x.shape[:-2]), *x.shape[-2:])
    return each_step(count, step, start)[0].to(x.dtype)


@rule(aten.linalg_householder_product.default)
def householder_product(packed: Tensor, taus: Tensor) -> Tensor:
    return ormqr(packed, taus, identity(packed, sizes(packed)[1]))


@rule(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    (packed, taus), (rows, columns) = geqrf(a.to(torch.float32)), grid(a)
    count = sizes(a)[0] if mode == "complete" else min(sizes(a))
    q = full([0], 0, a.dtype) if mode == "r" else ormqr(packed, taus, identity(packed, count))
    return q.to(a.dtype), where(rows <= columns, packed, 0).narrow(-2, 0, count).to(a.dtype)
