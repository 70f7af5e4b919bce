"""Layers that make tensors, or rearrange them by a fixed pattern."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...network import Layer
from .. import dtypes
from .kernel import along, computes, moves, require, setting


def _fresh(sizes: Sequence[int], normal: bool) -> Tensor:
    generator = torch.Generator()  # Leaves the caller's random state alone.
    generator.seed()
    return (torch.randn if normal else torch.rand)(sizes, generator=generator)


#: Gives the numbers for a random fill of these sizes: standard normal, or uniform from 0 to 1.
DRAW = contextvars.ContextVar[Callable[[Sequence[int], bool], Tensor]]("draw", default=_fresh)


@moves("CONSTANT")
def constant(layer: Layer) -> Tensor:
    return dtypes.decode(layer.weights["weights"]).reshape(layer["shape"])


@moves("IDENTITY", "CAST", "ATTENTION_OUTPUT")
def identity(layer: Layer, x: Tensor) -> Tensor:
    return x


@moves("SHAPE")
def shape(layer: Layer, x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@computes("FILL")
def fill(
    layer: Layer, dims: Tensor | None = None, a: Tensor | None = None, b: Tensor | None = None
) -> Tensor:
    sizes, alpha, beta = setting(layer, "shape", dims), setting(layer, "alpha", a), setting(layer, "beta", b)
    require(min(sizes, default=0) >= 0, f"the output shape {sizes} has a negative size.")
    if layer["operation"] != "LINSPACE":
        normal = layer["operation"] == "RANDOM_NORMAL"
        return alpha + (beta if normal else beta - alpha) * DRAW.get()(sizes, normal)
    steps = beta if isinstance(beta, list) else [beta]
    require(len(steps) == len(sizes) or not sizes, f"{len(steps)} steps were given for {len(sizes)} axes.")
    exact = torch.float64 if any(isinstance(value, float) for value in (alpha, *steps)) else torch.int64
    result = torch.tensor(alpha, dtype=exact)
    for axis, (size, step) in enumerate(zip(sizes, steps)):
        result = result + along(torch.arange(size, dtype=exact) * step, axis, len(sizes))
    return result


@moves("SHUFFLE")
def shuffle(layer: Layer, x: Tensor, dims: Tensor | None = None) -> Tensor:
    x = x.permute(layer["first_transpose"][: x.ndim])
    sizes = setting(layer, "reshape_dims", dims)
    if sizes is not None:
        if layer["zero_is_placeholder"]:
            require(0 not in sizes[x.ndim :], f"a 0 in {sizes} copies an axis that the input lacks.")
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        x = x.reshape(sizes)
    return x.permute(layer["second_transpose"][: x.ndim])


@moves("SQUEEZE")
def squeeze(layer: Layer, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:  # Only the C++ API can leave them out, and NVIDIA's parser does.
        return x.squeeze()
    chosen = axes.flatten().tolist()
    require(all(x.shape[axis] == 1 for axis in chosen), f"axes {chosen} of {tuple(x.shape)} are not all 1.")
    return x.squeeze(chosen)


@moves("UNSQUEEZE")
def unsqueeze(layer: Layer, x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis + rank if axis < 0 else axis for axis in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


@moves("CONCATENATION")
def concatenation(layer: Layer, *parts: Tensor) -> Tensor:
    return torch.cat(parts, layer["axis"])


@moves("PADDING")
def padding(layer: Layer, x: Tensor) -> Tensor:
    for axis, before, after in zip((-2, -1), layer["pre_padding_nd"], layer["post_padding_nd"]):
        x = _slice_axis(x, axis % x.ndim, -before, x.shape[axis] + before + after, 1, "FILL", x.new_zeros(()))
    return x


@moves("SLICE")
def slice_(
    layer: Layer,
    x: Tensor,
    start: Tensor | None = None,
    size: Tensor | None = None,
    stride: Tensor | None = None,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    starts, sizes = setting(layer, "start", start), setting(layer, "shape", size)
    strides, chosen = setting(layer, "stride", stride), setting(layer, "axes", axes) or range(x.ndim)
    require(
        len(starts) == len(sizes) == len(strides) == len(chosen),
        f"start {starts}, size {sizes} and stride {strides} must each have {len(chosen)} entries.",
    )
    require(min(sizes, default=0) >= 0, f"the size {sizes} is negative.")
    final = list(x.shape)
    for axis, count in zip(chosen, sizes):
        final[axis] = count
    if math.prod(final) == 0:  # Nothing is read, so nothing is out of bounds.
        return x.new_empty(final)
    value = x.new_zeros(()) if filler is None else filler.reshape(()).to(x.dtype)
    for axis, first, count, step in zip(chosen, starts, sizes, strides):
        x = _slice_axis(x, axis % x.ndim, first, count, step, layer["mode"], value)
    return x


def _slice_axis(x: Tensor, axis: int, first: int, count: int, step: int, mode: str, filler: Tensor) -> Tensor:
    length, last = x.shape[axis], first + (count - 1) * step
    sizes = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if 0 <= first < length and 0 <= last < length:
        if first == last:  # A stride of 0 is how TensorRT broadcasts.
            return x.narrow(axis, first, 1).expand(sizes)
        forward = x[(slice(None),) * axis + (slice(min(first, last), max(first, last) + 1, abs(step)),)]
        return forward if step > 0 else forward.flip(axis)
    require(
        mode != "STRICT_BOUNDS" and (length > 0 or mode == "FILL"),
        f"it reads from {first} to {last} on axis {axis}, whose length is {length}.",
    )
    if length == 0:
        return filler.expand(sizes)
    index = first + step * torch.arange(count)
    if mode == "WRAP":
        return x.index_select(axis, index % length)
    if mode == "REFLECT" and length > 1:
        return x.index_select(axis, length - 1 - (index % (2 * length - 2) - (length - 1)).abs())
    clamped = index.clamp(0, length - 1)
    result = x.index_select(axis, clamped)
    return torch.where(along(index == clamped, axis, x.ndim), result, filler) if mode == "FILL" else result
