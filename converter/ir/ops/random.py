"""Each random operator in terms of uniform and normal draws.

An engine draws other numbers than PyTorch. To compare the two, both follow these definitions on shared draws.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch

from ...core.errors import Unsupported
from ..graph import Operator, Size

aten = torch.ops.aten


class Draw(Protocol):
    def __call__(self, shape: Sequence[Size], normal: bool = False) -> torch.Tensor:
        """Independent float32 numbers: from 0 up to but not including 1, or standard normal."""


Number: TypeAlias = torch.Tensor | float
_Dtype: TypeAlias = torch.dtype | None
#: A uniform draw has this many bits.
_BITS = 24
#: SELU's lower limit, to which alpha dropout sets what it drops.
_SELU_FLOOR = -1.7580993408473766


def _uniform(draw: Draw, shape: Sequence[Size], *, dtype: _Dtype = None) -> torch.Tensor:
    if dtype not in (torch.float16, torch.bfloat16):
        return draw(shape).to(dtype or torch.float32)
    return draw(shape).clamp(max=1 - torch.finfo(dtype).eps / 2).to(dtype)  # or it might round to 1


def _normal(
    draw: Draw, mean: Number, std: Number, shape: Sequence[Size] | None = None, *, dtype: _Dtype = None
) -> torch.Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
    if shape is None:
        shape, dtype = torch.broadcast_shapes(*(x.shape for x in tensors)), tensors[0].dtype
    return (draw(shape, True) * std + mean).to(dtype or torch.float32)


def _integers(
    draw: Draw, low: Size, high: Size, shape: Sequence[Size], *, dtype: _Dtype = None
) -> torch.Tensor:
    if isinstance(high - low, int) and high - low > 2**32:
        raise Unsupported("it draws from more than 2**32 integers")
    bits = (draw([*shape, 2]) * 2**_BITS).long()
    return ((bits[..., 0] * 2**_BITS + bits[..., 1]) % (high - low) + low).to(dtype or torch.int64)


def _bernoulli(draw: Draw, x: torch.Tensor, p: Number | None = None) -> torch.Tensor:
    return (draw(x.shape) < (x if p is None else p)).to(x.dtype)


def _exponential(draw: Draw, shape: Sequence[Size]) -> torch.Tensor:
    """Never zero, as callers take its logarithm or divide by it."""
    return -draw(shape).clamp(min=2.0 ** -(_BITS + 1)).log()


def _multinomial(draw: Draw, weights: torch.Tensor, count: Size, replacement: bool) -> torch.Tensor:
    if replacement:
        ends = weights.float().cumsum(-1)
        # The first end that is reached, by a draw above 0, is never that of a class with no weight.
        return torch.searchsorted(ends, (1 - draw([*weights.shape[:-1], count])) * ends[..., -1:])
    return (weights.float() / _exponential(draw, weights.shape)).topk(count).indices


def _dropout(whole_channels: bool, alpha: bool) -> Callable[..., torch.Tensor]:
    def dropout(draw: Draw, x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        if not train or p in (0, 1):
            return x * 0 if train and p else x
        kept = draw([*x.shape[:2], *[1] * (x.ndim - 2)] if whole_channels else x.shape) < 1 - p
        if not alpha:
            return x * (kept.to(x.dtype) / (1 - p))
        scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
        return (x * kept + (~kept).to(x.dtype) * _SELU_FLOOR - _SELU_FLOOR * p) * scale

    return dropout


#: These take a `Draw`, and then the operator's arguments except its generator and placement. For an operator
#: that works in place, they give the new contents.
DEFINITIONS: dict[Operator, Callable[..., torch.Tensor]] = {
    aten.rand.default: _uniform,
    aten.rand_like.default: lambda draw, x, dtype=None: _uniform(draw, x.shape, dtype=dtype or x.dtype),
    aten.uniform_.default: lambda draw, x, a, b: _uniform(draw, x.shape, dtype=x.dtype) * (b - a) + a,
    aten.randn.default: lambda draw, shape, dtype=None: draw(shape, True).to(dtype or torch.float32),
    aten.randn_like.default: lambda draw, x, dtype=None: draw(x.shape, True).to(dtype or x.dtype),
    aten.normal_.default: lambda draw, x, mean, std: _normal(draw, mean, std, x.shape, dtype=x.dtype),
    **dict.fromkeys((aten.normal.Tensor_Tensor, aten.normal.Tensor_float), _normal),
    **dict.fromkeys((aten.normal.float_Tensor, aten.normal.float_float), _normal),
    aten.log_normal_.default: lambda draw, x, mean, std: _normal(draw, mean, std, x.shape).exp().to(x.dtype),
    aten.exponential_.default: lambda draw, x, rate: (_exponential(draw, x.shape) / rate).to(x.dtype),
    aten.cauchy_.default: lambda draw, x, median, sigma: (
        ((draw(x.shape) - 0.5) * math.pi).tan() * sigma + median
    ).to(x.dtype),
    aten.geometric_.default: lambda draw, x, p: (
        (_exponential(draw, x.shape) / -math.log1p(-p)).ceil().to(x.dtype)
    ),
    **dict.fromkeys((aten.bernoulli.default, aten.bernoulli.p), _bernoulli),
    **dict.fromkeys((aten.bernoulli_.float, aten.bernoulli_.Tensor), _bernoulli),
    aten.randint.default: lambda draw, *args, dtype=None: _integers(draw, 0, *args, dtype=dtype),
    aten.randint.low: _integers,
    aten.randint_like.default: lambda draw, x, high, dtype=None: _integers(
        draw, 0, high, x.shape, dtype=dtype or x.dtype
    ),
    aten.randint_like.low_dtype: lambda draw, x, low, high, dtype=None: _integers(
        draw, low, high, x.shape, dtype=dtype or x.dtype
    ),
    aten.randperm.default: lambda draw, n, dtype=None: (
        draw([n]).argsort(stable=True).to(dtype or torch.int64)
    ),
    aten.multinomial.default: _multinomial,
    aten.dropout.default: _dropout(False, False),
    aten.feature_dropout.default: _dropout(True, False),
    aten.alpha_dropout.default: _dropout(False, True),
    aten.feature_alpha_dropout.default: _dropout(True, True),
}
