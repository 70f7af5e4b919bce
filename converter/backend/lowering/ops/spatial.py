"""What the rules for images and signals share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ....ir.compat import private
from ....ir.graph import SYMBOLIC, Size, statically_known
from ..dispatch import call
from ..layers import reduce, take, where
from ..tensor import Scalar, Tensor, Value, current

#: An argument that is given once, or once for each spatial axis.
PerAxis = int | Sequence[int]


def per_axis(values: PerAxis, rank: int) -> list[int]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * rank if len(listed) == 1 else listed


def per_channel(values: Tensor, rank: int) -> Tensor:
    """One value per channel, shaped to broadcast along axis 1."""
    return values.reshape(1, values.numel(), *[1] * (rank - 2))


def padded(x: Tensor, before: Sequence[Size], after: Sequence[Size], fill: Scalar = 0) -> Tensor:
    """`x` with its last axes padded, or cropped where an amount is negative."""
    before, after = ([0] * (x.ndim - len(side)) + list(side) for side in (before, after))
    sizes = [size + a + b for size, a, b in zip(x.shape, before, after)]
    crops = all(statically_known(amount <= 0) for amount in (*before, *after))
    return x.window([-amount for amount in before], sizes, mode=None if crops else "FILL", fill=fill)


def table(function: Callable[..., Value], *args: Value) -> Value:
    """What a PyTorch function makes of some sizes: constants if they are fixed, else layers."""
    args = tuple(current().sizes.simplify([a])[0] if isinstance(a, torch.SymInt) else a for a in args)
    if any(isinstance(arg, SYMBOLIC) for arg in args):
        return call(function, *args)
    return private.tree_map_only(torch.Tensor, current().constant, function(*args))


def weighted_sum(x: Tensor, axis: int, index: Tensor, weights: Tensor) -> Tensor:
    """Resample one axis. Row `i` of `index` and `weights` says what element `i` is made of."""
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    terms = take(x, index, axis).to(torch.float32) * weights
    # Short rows are filled with zero weights, which must not turn an infinity into NaN.
    return reduce("SUM", where(weights == 0, 0.0, terms), axis + 1).to(x.dtype)
