"""What a tile does at the ends of an axis, where it learns its positions only at run time.

Each function takes `at`, the positions in the whole of the tile's elements along one axis.
"""

from __future__ import annotations

import torch
from torch import Tensor


def along(vector: Tensor, behind: int) -> Tensor:
    """A vector that broadcasts along an axis with this many behind it."""
    for _ in range(behind):
        vector = vector.unsqueeze(-1)
    return vector


def inside(at: Tensor, size: Tensor, ahead: int, behind: int) -> Tensor:
    mask = along((at >= 0) & (at < size), behind)
    for _ in range(ahead):
        mask = mask.unsqueeze(0)
    return mask


def wrapped(at: Tensor, size: Tensor | int) -> Tensor:
    return at % size


def clamped(at: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(at, size - 1).clamp(min=0)


def padding_source(at: Tensor, before: Tensor, size: Tensor, mode: str) -> Tensor:
    at = at - before
    if mode == "reflect":
        return size - 1 - (size - 1 - at.abs()).abs()
    return clamped(at, size) if mode == "replicate" else at


def crop_source(at: Tensor, start: Tensor, step: int) -> Tensor:
    return at * step + start


def within(wanted: Tensor, at: Tensor) -> Tensor:
    """The index within the tile of each of these positions of the whole.

    A position that the tile lacks may get any index, as it affects only results beyond the ends.
    """
    return torch.minimum(wanted.clamp(min=at[:1]), at[-1:]) - at[:1]


def pool_correction(
    at: Tensor, size: Tensor, kernel: int, stride: int, padding: int, counted: int, behind: int
) -> Tensor:
    """The factor that corrects an average near the ends, where PyTorch divides by fewer positions.

    Of those beyond the ends, `counted` are included in the divisor.
    """
    first = at * stride - padding
    terms = torch.minimum(first + kernel, size + counted) - first.clamp(min=-counted)
    return along(kernel / terms.clamp(min=1).float(), behind)


def resize_centres(at: Tensor, old: Tensor, new: Tensor, factor: float | None, how: str) -> Tensor:
    """Where each result lies in the input, rounded as in PyTorch."""
    if how == "corners":
        return at.float() * ((old - 1).float() / (new - 1).clamp(min=1).float())
    step = 1 / factor if factor else old.float() / new.float()
    if how == "nearest":
        return at.float() * step
    return (at.float() + 0.5) * step - (0 if how == "nearest-exact" else 0.5)


def resize_source(centres: Tensor, size: Tensor, offset: int) -> Tensor:
    return clamped(centres.floor().int() + offset, size)


def resize_weights(centres: Tensor, offset: int, cubic: bool, behind: int) -> Tensor:
    distance, a = (centres - centres.floor() - offset).abs(), -0.75
    if not cubic:
        return along(1 - distance, behind)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return along(near if offset in (0, 1) else (((distance - 5) * distance + 8) * distance - 4) * a, behind)
