"""How far one result is from another.

An element's error is taken relative to its own size plus the typical size, so that values near zero do not
count for more than they matter. One output may hold channels of very different sizes, as a detector's boxes
in pixels and its scores from 0 to 1 are. Each channel then has a typical size of its own.
"""

from __future__ import annotations

import torch

#: Values from here up may be masks, such as -1e9, and must not set the scale for the rest.
_MASK = 1e4
#: A channel has a scale of its own once its mean is this many times larger or smaller than the whole's.
_APART = 4
#: No scale is below this share of 1 and of the whole's. Less is what is left of a cancellation or a tail.
_FAINT = 2**-6
#: A channel needs so many elements, or each logit would be one. Along a narrow axis, fewer may be asked for.
_CHANNEL, _NARROW = 4, 128


def errors(got: torch.Tensor, want: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """Each element's error, relative to its own size plus `scale`. A wrong integer counts as 1."""
    if not want.is_floating_point():
        return (got != want).float()
    same = (got == want) | (got.isnan() & want.isnan())
    size = want.float().abs().nan_to_num_(0, 0, 0).add_(scales(want) if scale is None else scale)
    found = (got.float() - want.float()).abs_().div_(size)
    return found.nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)


def scales(want: torch.Tensor, fewest: int | None = None) -> torch.Tensor:
    """The typical size: of the whole, or of each channel that has at least `fewest` elements.

    Any axis may be that of the channels. The one along which the means differ most is taken first.
    """
    size = want.float().abs().nan_to_num_(0, 0, 0)
    if size.numel() and size.max() >= _MASK:
        ordinary = size * (size < _MASK)
        size = ordinary if ordinary.count_nonzero() * 100 >= size.count_nonzero() else size
    typical = float(size.sum(dtype=torch.float64) / size.count_nonzero().clamp(min=1)) or 1.0
    scale = torch.tensor(typical)
    axes = [
        axis
        for axis, n in enumerate(size.shape if fewest else ())
        if n > 1 and size.numel() >= n * (fewest if fewest and n <= _NARROW else _CHANNEL)
    ]
    while axes and (factors := {axis: _departure(size, scale, axis) for axis in axes}):
        axis = max(axes, key=lambda axis: float(factors[axis].log().abs().mean()))
        if (factors[axis] == 1).all():
            break
        scale = scale * factors[axis]
        axes.remove(axis)
    return scale.clamp(min=_FAINT * min(typical, 1))


def _departure(size: torch.Tensor, scale: torch.Tensor, axis: int) -> torch.Tensor:
    """For each slice along `axis`, the factor that brings `scale` near enough to the slice's mean."""
    rows = (size / scale).movedim(axis, 0).reshape(size.shape[axis], -1)
    counts = rows.count_nonzero(1)
    means = torch.where(counts > 0, rows.sum(1) / counts, 1).clamp(min=1e-12)
    factor = torch.ones(()).clamp(means / _APART, means * _APART)
    return factor.view([-1 if each == axis else 1 for each in range(size.ndim)])


def distance(got: torch.Tensor, want: torch.Tensor, finite: bool = False) -> float:
    """The root mean square of `errors`, or the share of wrong integers. `finite` leaves out overflows."""
    if got.shape != want.shape:
        return 1.0
    found = errors(got, want).nan_to_num(posinf=0) if finite else errors(got, want)
    return _root_mean_square(found) if want.is_floating_point() else _root_mean_square(found) ** 2


def result_distance(got: torch.Tensor, want: torch.Tensor) -> float:
    """As `distance`, for a model's result: by channel, and mindful of rare large values.

    A detector that has lost its five detections among 700,000 scores is right in nearly every element. So the
    errors are also averaged with their elements' squared sizes as weights, and the larger mean counts.
    """
    if got.shape != want.shape or not want.is_floating_point() or not want.numel():
        return distance(got, want)
    scale = scales(want, _CHANNEL)
    found, sizes = errors(got, want, scale), want.float().abs().nan_to_num_(0, 0, 0)
    weights = sizes.masked_fill_(sizes >= _MASK, 0).div_(scale)
    if not found.isfinite().all() or not weights.any():
        return _root_mean_square(found)
    return max(_root_mean_square(found), _root_mean_square(found * weights) / _root_mean_square(weights))


def _root_mean_square(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) / max(values.numel(), 1) ** 0.5
