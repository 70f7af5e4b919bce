"""What the factorizations share: work on a batch of matrices, one row or column after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ....core.errors import Unsupported
from ..layers import iota, reduce, take, where
from ..numerics import repeat
from ..tensor import Tensor

#: Up to this many steps are written out, so that the builder can fuse them. More become a loop.
_UNROLLED = 8

#: The number of a row or a column: a scalar tensor within a loop.
Index = int | Tensor


def each_step(count: int, step: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
    """Replace the tensors by `step(k, *tensors)` for each `k` below `count`. Their shapes must stay."""
    if count > _UNROLLED:
        first = state[0].net.constant(0, torch.int64)
        return repeat(count, lambda k, *tensors: (k + 1, *step(k, *tensors)), first, *state)[1:]
    for k in range(count):
        state = tuple(step(k, *state))
    return state


def sizes(a: Tensor) -> tuple[int, int]:
    if not a.net.sizes.fixed(a.shape[-2:]):
        raise Unsupported("its matrices must have a fixed size, though the batch need not")
    return a.shape[-2], a.shape[-1]


def grid(a: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column number of each element."""
    height, width = sizes(a)
    return iota(height).unsqueeze(1), iota(width)


def _line(a: Tensor, k: Index, dim: int) -> Tensor:
    return a.narrow(dim, k, 1) if isinstance(k, int) else take(a, k.reshape(1), a.axis(dim))


def row(a: Tensor, k: Index) -> Tensor:
    return _line(a, k, -2)


def column(a: Tensor, k: Index) -> Tensor:
    return _line(a, k, -1)


def diagonal(a: Tensor) -> Tensor:
    rows, columns = grid(a)
    return reduce("SUM", where(rows == columns, a, 0), -1).narrow(-1, 0, min(sizes(a)))


def identity(a: Tensor, width: int | None = None) -> Tensor:
    """With the batch and the rows of `a`."""
    height = sizes(a)[0]
    width = height if width is None else width
    return a.net.constant(torch.eye(height, width), a.dtype).expand(*a.shape[:-1], width)
