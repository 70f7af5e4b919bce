"""Pooling: by TensorRT's layer where the windows are regular, else by gathering them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ....core.errors import Unsupported
from ....ir.graph import Size, largest, same_shape, statically_known
from ..layers import full, iota, reduce, take, where
from ..numerics import isnan
from ..registry import rule
from ..tensor import Tensor, Value, current
from .reductions import amax
from .spatial import PerAxis, padded, per_axis, table, weighted_sum

aten = torch.ops.aten

#: TensorRT's pooling windows must hold fewer elements than this.
_MAX_WINDOW = 100_000
_NOWHERE = 2**31 - 1


@dataclass(frozen=True)
class _Axis:
    """How a window slides along one axis."""

    kernel: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    def count(self, size: Size) -> Size:
        return (size + self.before + self.after - self.dilation * (self.kernel - 1) - 1) // self.stride + 1


def _axes(
    x: Tensor, rank: int, kernel: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis, ceil: bool
) -> list[_Axis]:
    settings = [per_axis(values, rank) for values in (kernel, stride or kernel, padding, dilation)]
    axes = []
    for size, k, s, p, d in zip(x.shape[-rank:], *settings):
        # Rounding up is more padding at the end, though never so much that a window starts in it.
        down, up = _Axis(k, s, p, p, d), _Axis(k, s, p, min(p + s - 1, d * (k - 1)), d)
        axes.append(up if ceil and not statically_known(up.count(size) == down.count(size)) else down)
    return axes


def _slide(kind: str, x: Tensor, axes: Sequence[_Axis], count_padding: bool = False) -> Tensor:
    """TensorRT's pooling layer, which takes a batch of images or of volumes."""
    net, rank = x.net, len(axes)
    shape = (*x.shape[:-rank], *(axis.count(size) for axis, size in zip(axes, x.shape[-rank:])))
    if all(axis == _Axis() for axis in axes):
        return x
    if statically_known(x.numel() == 0):
        return full(shape, 0, x.dtype)
    if math.prod(axis.kernel for axis in axes) >= _MAX_WINDOW and sum(a != _Axis() for a in axes) > 1:
        for i, axis in enumerate(axes):
            x = _slide(kind, x, [axis if i == j else _Axis() for j in range(rank)], count_padding)
        return x
    if rank == 1:
        x, axes = x.unsqueeze(-2), [_Axis(), *axes]
    x = x.with_rank(len(axes) + 2)
    layer = net.layer(
        "pooling_nd",
        *(x, getattr(net.trt.PoolingType, kind), [axis.kernel for axis in axes]),
        stride_nd=[axis.stride for axis in axes],
        pre_padding=[axis.before for axis in axes],
        post_padding=[axis.after for axis in axes],
        average_count_excludes_padding=not count_padding,
    )
    return net.output(layer, (*x.shape[:-rank], *shape[-rank:])).reshape(shape)


def _average(
    rank: int,
    x: Tensor,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    if not x.is_floating_point():
        raise Unsupported("TensorRT averages only floats")
    axes = _axes(x, rank, kernel, stride, padding, 1, ceil)
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    if divisor is not None:
        bare = [_Axis(axis.kernel, axis.stride) for axis in axes]
        mean = _slide("AVERAGE", padded(x, before, after), bare)
        return mean * (math.prod(axis.kernel for axis in axes) / divisor)
    if count_padding and before != after:  # the padding counts, but not what reaches beyond it
        x, count_padding = padded(x, before, before), False
        axes = [_Axis(axis.kernel, axis.stride, 0, axis.after - axis.before) for axis in axes]
    return _slide("AVERAGE", x, axes, count_padding)


def _regular_windows(count: Size, kernel: int, stride: int, dilation: int) -> torch.Tensor:
    return (torch.arange(count)[:, None] * stride + torch.arange(kernel) * dilation).int()


def _maximum(
    rank: int,
    indices: bool,
    x: Tensor,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    ceil: bool,
) -> Tensor | tuple[Tensor, Tensor | None]:
    axes = _axes(x, rank, kernel, stride, padding, dilation, ceil)
    has_layer = x.is_floating_point() and all(axis.dilation == 1 for axis in axes)
    if has_layer and not indices:
        return _slide("MAX", x, axes)
    sides = [axis.before for axis in axes], [axis.after for axis in axes]
    windows = [
        table(_regular_windows, axis.count(size), axis.kernel, axis.stride, axis.dilation)
        for axis, size in zip(axes, x.shape[-rank:])
    ]
    wide = x if x.is_floating_point() else x.to(torch.int64)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    places = padded(_places(x, rank), *sides, _NOWHERE) if indices else None
    values, places = _largest(padded(wide, *sides, lowest), windows, places)
    values = _slide("MAX", x, axes) if has_layer else values.to(x.dtype)
    return (values, places) if indices else values


def _places(x: Tensor, rank: int) -> Tensor:
    """Each element's index in its own flattened image."""
    sizes = x.shape[-rank:]
    return iota(math.prod(sizes)).to(torch.int32).reshape(sizes).with_rank(x.ndim)


def _largest(x: Tensor, windows: Sequence[Tensor], places: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The largest value in each window, and its place: the first of equals, but the last of NaNs."""
    dtype = x.dtype
    x = x.to(torch.float32) if x.is_floating_point() and places is not None else x  # see `position`
    for axis, index in zip(reversed(range(x.ndim)), reversed(windows)):
        values = take(x, index, axis)
        x = amax(values, axis + 1)
        if places is not None:
            places = take(places, index, axis)
            order = where(values == x.unsqueeze(axis + 1), places, _NOWHERE)
            first = reduce("MIN", where(isnan(values), -1 - places, order), axis + 1)
            places = where(first < 0, -1 - first, first)
    return x.to(dtype), None if places is None else places.to(torch.int64)


def _adaptive_windows(size: Size, count: Size, width: Size) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements of each window and their shares. A short window repeats its last, with no share."""
    position = torch.arange(count)[:, None]
    start, end = position * size // count, (position * size + size + count - 1) // count
    index = start + torch.arange(width)
    return torch.minimum(index, end - 1).int(), (index < end) / (end - start)


def _adaptive_table(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    if current().sizes.fixed([size, count]):
        width = (size + 2 * count - math.gcd(size, count) - 1) // count
    else:
        width = size if statically_known(count == 1) else (size + 2 * count - 2) // count
    index, weights = table(_adaptive_windows, size, count, width)
    return index, weights


def _evenly(x: Tensor, counts: Sequence[Size]) -> list[_Axis] | None:
    """The regular windows that adaptive pooling comes to, if it does."""
    sizes = x.shape[-len(counts) :]
    kernels = [largest(size) // max(largest(count), 1) for size, count in zip(sizes, counts)]
    if all(
        0 < k < _MAX_WINDOW and statically_known(n == k * count)
        for n, k, count in zip(sizes, kernels, counts)
    ):
        return [_Axis(k, k) for k in kernels]
    return None


def _adaptive_average(rank: int, x: Tensor, counts: Sequence[Size]) -> Tensor:
    counts = x.net.sizes.simplify(per_axis(counts, rank))
    if statically_known(x.numel() * math.prod(counts) == 0):
        return full((*x.shape[:-rank], *counts), math.nan, x.dtype)
    if single := [axis for axis in range(-rank, 0) if statically_known(counts[axis] == 1)]:
        x = reduce("AVG", x, single, True)
    if axes := _evenly(x, counts):
        return _slide("AVERAGE", x, axes)
    for axis, count in enumerate(counts, x.ndim - rank):
        if not statically_known(count == x.shape[axis]):
            x = weighted_sum(x, axis, *_adaptive_table(x.shape[axis], count))
    return x


def _adaptive_maximum(rank: int, x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor | None]:
    """The builder drops the layers behind the indices if nothing reads them."""
    counts = x.net.sizes.simplify(per_axis(counts, rank))
    if statically_known(x.numel() * math.prod(counts) == 0):
        shape = (*x.shape[:-rank], *counts)
        return full(shape, 0, x.dtype), full(shape, 0, torch.int64)
    windows = [_adaptive_table(size, count)[0] for size, count in zip(x.shape[-rank:], counts)]
    values, places = _largest(x, windows, _places(x, rank))
    if axes := _evenly(x, counts):
        values = _slide("MAX", x, axes)
    elif same_shape(counts, [1] * rank):
        values = amax(x, list(range(-rank, 0)), True)
    return values, places


for _rank in (1, 2, 3):
    _rules: dict[str, Callable[..., Value]] = {
        f"avg_pool{_rank}d": functools.partial(_average, _rank),
        f"max_pool{_rank}d": functools.partial(_maximum, _rank, False),
        f"max_pool{_rank}d_with_indices": functools.partial(_maximum, _rank, True),
        f"adaptive_avg_pool{_rank}d": functools.partial(_adaptive_average, _rank),
        f"adaptive_max_pool{_rank}d": functools.partial(_adaptive_maximum, _rank),
    }
    for _name, _function in _rules.items():
        rule(getattr(aten, _name).default)(_function)
rule(aten._adaptive_avg_pool2d.default)(functools.partial(_adaptive_average, 2))
rule(aten._adaptive_avg_pool3d.default)(functools.partial(_adaptive_average, 3))
