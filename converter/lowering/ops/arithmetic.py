"""Arithmetic, comparisons and casts."""

from __future__ import annotations

import torch

from ..layers import elementwise, floating, result_type, unary, where
from ..registry import rule
from ..tensor import Scalar, Tensor

aten = torch.ops.aten


def _scaled(x: Tensor | Scalar, alpha: Scalar) -> Tensor | Scalar:
    return x if isinstance(alpha, (int, float)) and alpha == 1 else x * alpha


@rule(aten.add.Tensor, aten.add.Scalar)
def add(x: Tensor, y: Tensor | Scalar, alpha: Scalar = 1) -> Tensor:
    return elementwise("SUM", x, _scaled(y, alpha), result_type(x, y))


@rule(aten.sub.Tensor, aten.sub.Scalar)
def sub(x: Tensor, y: Tensor | Scalar, alpha: Scalar = 1) -> Tensor:
    return elementwise("SUB", x, _scaled(y, alpha), result_type(x, y))


@rule(aten.mul.Tensor, aten.mul.Scalar)
def mul(x: Tensor, y: Tensor | Scalar) -> Tensor:
    return elementwise("PROD", x, y)


@rule(aten.div.Tensor, aten.div.Scalar)
def div(x: Tensor, y: Tensor | Scalar) -> Tensor:
    return elementwise("DIV", x, y, floating(result_type(x, y)))


@rule(aten.lt.Tensor, aten.lt.Scalar)
def lt(x: Tensor, y: Tensor | Scalar) -> Tensor:
    return elementwise("LESS", x, y)


@rule(aten.gt.Tensor, aten.gt.Scalar)
def gt(x: Tensor, y: Tensor | Scalar) -> Tensor:
    return elementwise("GREATER", x, y)


@rule(aten.eq.Tensor, aten.eq.Scalar)
def eq(x: Tensor, y: Tensor | Scalar) -> Tensor:
    return elementwise("EQUAL", x, y)


@rule(aten.ne.Tensor, aten.ne.Scalar)
def ne(x: Tensor, y: Tensor | Scalar) -> Tensor:
    return unary("NOT", x == y)


@rule(aten._to_copy.default)
def cast(x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return x.to(dtype or x.dtype)


rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)(where)
