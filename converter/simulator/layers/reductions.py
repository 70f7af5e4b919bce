"""Layers that combine values along axes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...network import Layer
from .kernel import axes_of, check_broadcast, computes, require, setting

_LARGEST_K = 3840


def _only_axis(layer: Layer, x: Tensor) -> int:
    axes = axes_of(layer["axes"], x.ndim)
    require(len(axes) == 1, f"it needs exactly one axis, not {axes}.")
    return axes[0]


@computes("REDUCE")
def reduce(layer: Layer, x: Tensor) -> Tensor:
    axes, op = axes_of(layer["axes"], x.ndim), layer["op"]
    if not axes or op == "NONE":
        return x
    count = math.prod(x.shape[axis] for axis in axes)
    if op == "PROD":
        for axis in axes:
            x = x.prod(axis, keepdim=True)
    elif op in ("SUM", "AVG"):
        x = x.sum(axes, keepdim=True)
        if op == "AVG":
            x = x / count if x.is_floating_point() else x.div(max(count, 1), rounding_mode="trunc")
    elif count == 0:
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        x = torch.full(sizes, -math.inf if op == "MAX" else math.inf)  # Integer types saturate.
    else:
        x = _extreme(x, axes, op == "MAX")
    return x if layer["keep_dims"] else x.squeeze(axes)


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    """Like the elementwise MAX and MIN, this skips NaN unless there is nothing else."""
    pick = torch.amax if largest else torch.amin
    result = pick(x, axes, keepdim=True)
    if not result.isnan().any():
        return result
    result = pick(x.masked_fill(x.isnan(), -math.inf if largest else math.inf), axes, keepdim=True)
    return result.masked_fill(x.isnan().all(axes, keepdim=True), math.nan)


@computes("CUMULATIVE")
def cumulative(layer: Layer, x: Tensor, axis: Tensor) -> Tensor:
    x = x.movedim(int(axis), 0)
    sums = (x.flip(0) if layer["reverse"] else x).cumsum(0)
    if layer["exclusive"]:
        sums = torch.cat([torch.zeros_like(sums[:1]), sums[:-1]])
    return (sums.flip(0) if layer["reverse"] else sums).movedim(0, int(axis))


@computes("TOPK")
def topk(layer: Layer, x: Tensor, count: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis, k = _only_axis(layer, x), setting(layer, "k", None if count is None else count.reshape(()))
    require(0 <= k <= min(x.shape[axis], _LARGEST_K), f"k is {k}, on an axis of length {x.shape[axis]}.")
    values, indices = x.sort(dim=axis, descending=layer["op"] == "MAX", stable=True)
    return values.narrow(axis, 0, k).clone(), indices.narrow(axis, 0, k).clone()


@computes("SOFTMAX")
def softmax(layer: Layer, x: Tensor) -> Tensor:
    return x.softmax(_only_axis(layer, x))


@computes("RAGGED_SOFTMAX")
def ragged_softmax(layer: Layer, x: Tensor, bounds: Tensor) -> Tensor:
    beyond = torch.arange(x.shape[-1]) >= bounds
    return x.masked_fill(beyond, -math.inf).softmax(-1).masked_fill(beyond, 0)


@computes("NORMALIZATION")
def normalization(layer: Layer, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    axes, groups, shape = axes_of(layer["axes"], x.ndim), layer["num_groups"], x.shape
    check_broadcast(scale.shape, bias.shape)
    if groups != 1:
        require(shape[1] % groups == 0, f"{groups} groups do not divide {shape[1]} channels.")
        # NVIDIA's parser also sets the channel bit, which NvInfer.h says to leave clear.
        require(set(axes) - {1} == set(range(2, x.ndim)), f"with groups, it cannot normalize axes {axes}.")
        x, axes = x.unflatten(1, (groups, shape[1] // groups)), list(range(2, x.ndim + 1))
        if not layer["is_v2"]:  # The first version has one scale and bias for each group.
            require(scale.shape[1] in (1, groups), f"its scale needs {groups} entries, one for each group.")
            scale, bias = (
                t.expand(-1, groups, *t.shape[2:]).repeat_interleave(shape[1] // groups, 1)
                for t in (scale, bias)
            )
    check_broadcast(shape, scale.shape)
    require(axes, "it has no axes to normalize.")
    centred = x - x.mean(axes, keepdim=True)
    normal = centred / (centred.square().mean(axes, keepdim=True) + layer["epsilon"]).sqrt()
    return normal.reshape(shape) * scale + bias


@computes("MATRIX_MULTIPLY")
def matrix_multiply(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    vectors = []
    operands = []
    for x, op, axis in ((a, layer["op0"], -2), (b, layer["op1"], -1)):
        if op == "VECTOR":
            vectors.append(axis)
        operands.append(x.unsqueeze(axis) if op == "VECTOR" else x.mT if op == "TRANSPOSE" else x)
    a, b = operands
    check_broadcast(a.shape[:-2], b.shape[:-2])
    if b.ndim > 2 and math.prod(b.shape[:-2]) == 1:  # Else torch copies the weights for each batch item.
        b = b.reshape(b.shape[-2:])
    return (a @ b).squeeze(vectors)


@computes("EINSUM")
def einsum(layer: Layer, *operands: Tensor) -> Tensor:
    return torch.einsum(layer["equation"], *operands)
