"""Layers that slide a window over their last axes. Sizes follow `PaddingMode` in NvInfer.h."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.errors import SimulationError
from ...network import Layer
from .kernel import along, computes, require, weights

Pads = list[tuple[int, int]]


def _pad(x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
    flat = [amount for pair in reversed(pads) for amount in pair]
    return F.pad(x, flat, value=value) if any(flat) else x


def _pads(layer: Layer, same: Sequence[int]) -> Pads:
    """Padding before and after each axis. `same` is the total that the SAME modes share out."""
    if layer["padding_mode"].startswith("EXPLICIT"):
        return list(zip(layer["pre_padding"], layer["post_padding"]))
    pads = [(total // 2, total - total // 2) for total in (max(total, 0) for total in same)]
    return pads if layer["padding_mode"] == "SAME_UPPER" else [(after, before) for before, after in pads]


def _placement(layer: Layer, sizes: Sequence[int], extents: Sequence[int]) -> tuple[Pads, Pads]:
    """The padding, and how far beyond it the last window reaches when the output size rounds up."""
    strides = layer["stride_nd"]
    pads = _pads(layer, [(i - 1) // s * s + k - i for i, s, k in zip(sizes, strides, extents)])
    overhang = []
    for size, pair, stride, extent in zip(sizes, pads, strides, extents):
        slack = size + sum(pair) - extent
        extra = -slack % stride if layer["padding_mode"] == "EXPLICIT_ROUND_UP" else 0
        require(slack + extra >= 0, f"a window of {extent} does not fit a padded size of {size + sum(pair)}.")
        overhang.append((0, extra))
    return pads, overhang


def _extents(layer: Layer) -> list[int]:
    return [1 + d * (k - 1) for k, d in zip(layer["kernel_size_nd"], layer["dilation_nd"])]


def _batched(x: Tensor, rank: int) -> tuple[Tensor, tuple[int, ...]]:
    """`x` with exactly one axis before its channels and `rank` spatial axes, and the axes it had there."""
    batch = x.shape[: -rank - 1]
    return x.reshape(math.prod(batch), *x.shape[-rank - 1 :]), batch


def _parameters(layer: Layer, kernel: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    kernel = weights(layer, "kernel") if kernel is None else kernel
    if kernel is None:
        raise SimulationError("it has no kernel.")
    return kernel, weights(layer, "bias") if bias is None else bias.flatten()


@computes("CONVOLUTION")
def convolution(layer: Layer, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    window, groups = layer["kernel_size_nd"], layer["num_groups"]
    x, batch = _batched(x, len(window))
    kernel, bias = _parameters(layer, kernel, bias)
    kernel = kernel.reshape(layer["num_output_maps"], x.shape[1] // groups, *window)
    pads, overhang = _placement(layer, x.shape[2:], _extents(layer))
    pads = [(before, after + extra) for (before, after), (_, extra) in zip(pads, overhang)]
    even = [max(min(pair), 0) for pair in pads]  # torch pads this much itself, without a copy.
    x = _pad(x, [(before - both, after - both) for (before, after), both in zip(pads, even)])
    convolve = getattr(F, f"conv{len(window)}d")
    y = convolve(x, kernel, bias, layer["stride_nd"], even, layer["dilation_nd"], groups)
    return y.reshape(*batch, *y.shape[1:])


@computes("DECONVOLUTION")
def deconvolution(
    layer: Layer, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    window, groups, strides = layer["kernel_size_nd"], layer["num_groups"], layer["stride_nd"]
    x, batch = _batched(x, len(window))
    kernel, bias = _parameters(layer, kernel, bias)
    kernel = kernel.reshape(x.shape[1], layer["num_output_maps"] // groups, *window)
    convolve = getattr(F, f"conv_transpose{len(window)}d")
    y = convolve(x, kernel, None, strides, groups=groups, dilation=layer["dilation_nd"])
    pads = _pads(layer, [extent - stride for extent, stride in zip(_extents(layer), strides)])
    y = _pad(y, [(-before, -after) for before, after in pads])
    if bias is not None:
        y = y + along(bias, 1, y.ndim)
    return y.reshape(*batch, *y.shape[1:])


@computes("POOLING")
def pooling(layer: Layer, x: Tensor) -> Tensor:
    window, strides = layer["window_size_nd"], layer["stride_nd"]
    rank = len(window)
    x, batch = _batched(x.float(), rank)
    pads, overhang = _placement(layer, x.shape[2:], window)

    def largest() -> Tensor:
        padded = _pad(_pad(x, pads, -math.inf), overhang, -math.inf)
        return getattr(F, f"max_pool{rank}d")(padded, window, strides)

    def total(padded: Tensor) -> Tensor:
        return getattr(F, f"avg_pool{rank}d")(_pad(padded, overhang), window, strides, divisor_override=1)

    def average() -> Tensor:
        counted = _pad(
            torch.ones(1, 1, *x.shape[2:]), pads, float(not layer["average_count_excludes_padding"])
        )
        return total(_pad(x, pads)) / total(counted)

    if layer["type"] == "MAX_AVERAGE_BLEND":
        y = (1 - layer["blend_factor"]) * largest() + layer["blend_factor"] * average()
    else:
        y = largest() if layer["type"] == "MAX" else average()
    return y.reshape(*batch, *y.shape[1:])


@computes("LRN")
def lrn(layer: Layer, x: Tensor) -> Tensor:
    size = layer["window_size"]
    squares = _pad(x.square(), [(size // 2, size // 2), (0, 0), (0, 0)])
    return x / (layer["k"] + layer["alpha"] * squares.unfold(-3, size, 1).mean(-1)) ** layer["beta"]
