"""Layers in which the values of one tensor pick positions in another."""

from __future__ import annotations

import torch
from torch import Tensor

from ...network import Layer
from .kernel import along, check_broadcast, computes, moves, require


def _resolve(layer: Layer, index: Tensor, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Indices into one axis of the layer's first input, made safe, and which of them were in bounds."""
    length, declared = x.shape[axis], layer.sources[0].shape
    index = index.long()
    if (index < 0).any():
        static = declared is not None and declared[axis] != -1
        require(static, f"a negative index is undefined on axis {axis}, whose length is dynamic.")
        index = torch.where(index < 0, index + length, index)
    inside = (index >= 0) & (index < length)
    return index * inside, inside


def _coordinates(layer: Layer, x: Tensor, index: Tensor, batch: int = 0) -> tuple[list[Tensor], Tensor]:
    """For the ELEMENT and ND modes: an index tensor for each leading axis of `x`, and where all are valid."""
    if layer["mode"] == "ELEMENT":
        axis = layer["axis"] % x.ndim
        fits = index.ndim == x.ndim and all(index.shape[i] <= x.shape[i] for i in range(x.ndim) if i != axis)
        require(fits, f"indices of shape {tuple(index.shape)} do not fit data of shape {tuple(x.shape)}.")
        grid = [along(torch.arange(size), i, x.ndim) for i, size in enumerate(index.shape)]
        grid[axis], inside = _resolve(layer, index, x, axis)
        return grid, inside
    require(index.shape[:batch] == x.shape[:batch], f"data and indices differ in their first {batch} sizes.")
    grid = [along(torch.arange(index.shape[i]), i, index.ndim - 1) for i in range(batch)]
    inside = torch.ones(index.shape[:-1], dtype=torch.bool)
    for axis, column in enumerate(index.unbind(-1), batch):
        column, valid = _resolve(layer, column, x, axis)
        grid.append(column)
        inside = inside & valid
    return grid, inside


def _take(x: Tensor, grid: list[Tensor], inside: Tensor) -> Tensor:
    """Index the leading axes. What is out of bounds reads as zero."""
    rest = x.shape[len(grid) :]
    if x.numel() == 0:
        return x.new_zeros((*inside.shape, *rest))
    result = x[tuple(grid)].expand((*inside.shape, *rest))
    return result if inside.all() else result.masked_fill(~inside[(..., *[None] * len(rest))], 0)


@moves("GATHER")
def gather(layer: Layer, x: Tensor, index: Tensor) -> Tensor:
    batch = layer["num_elementwise_dims"]
    if layer["mode"] != "DEFAULT":
        return _take(x, *_coordinates(layer, x, index, batch))
    axis = layer["axis"] % x.ndim
    check_broadcast(x.shape[:batch], index.shape[:batch])
    index, inside = _resolve(layer, index, x, axis)
    grid = [along(torch.arange(len(x)), 0, index.ndim), index] if batch else [index]
    result = _take(x.movedim(axis, batch), grid, torch.broadcast_tensors(inside, *grid)[0])
    picked = range(batch, index.ndim)
    return result.movedim(list(picked), [i + axis - batch for i in picked])


@moves("SCATTER")
def scatter(layer: Layer, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    grid, inside = _coordinates(layer, x, index)
    expected = (*inside.shape, *x.shape[len(grid) :])
    require(updates.shape == expected, f"updates have shape {tuple(updates.shape)}, not {expected}.")
    require(inside.all(), f"an index is out of bounds for data of shape {tuple(x.shape)}.")
    result = x.clone()
    result[tuple(grid)] = updates
    written = result[tuple(grid)]
    agree = (written == updates) | (written.isnan() & updates.isnan())
    require(agree.all(), "different values are written to one element, which is undefined.")
    return result


@moves("ONE_HOT")
def one_hot(layer: Layer, index: Tensor, values: Tensor, depth: Tensor) -> Tensor:
    classes = int(depth)
    require(classes > 0, f"the depth is {classes}.")
    hot = torch.where(index < 0, index + classes, index).unsqueeze(-1) == torch.arange(classes)
    return torch.where(hot, values[1], values[0]).movedim(-1, layer["axis"])


@moves("REVERSE_SEQUENCE")
def reverse_sequence(layer: Layer, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = layer["batch_axis"], layer["sequence_axis"]
    require(lengths.shape == (x.shape[batch],), f"it needs {x.shape[batch]} lengths.")
    require(((lengths >= 0) & (lengths <= x.shape[time])).all(), f"a length is not in 0..{x.shape[time]}.")
    steps, ends = along(torch.arange(x.shape[time]), time, x.ndim), along(lengths.long(), batch, x.ndim)
    return x.gather(time, torch.where(steps < ends, ends - 1 - steps, steps).expand_as(x))


@moves("NON_ZERO")
def non_zero(layer: Layer, x: Tensor) -> Tensor:
    return x.nonzero().T


@computes("NMS")
def nms(
    layer: Layer,
    boxes: Tensor,
    scores: Tensor,
    per_class: Tensor,
    max_overlap: Tensor | None = None,
    min_score: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if layer["bounding_box_format"] == "CENTER_SIZES":
        first, second = first - second / 2, first + second / 2
    corners = torch.stack([torch.minimum(first, second), torch.maximum(first, second)], -2)
    corners = (corners if boxes.ndim == 4 else corners.unsqueeze(2)).expand(*scores.shape, 2, 2)
    overlap, floor = (0.0 if limit is None else float(limit) for limit in (max_overlap, min_score))
    rows = []
    for item, table in enumerate(scores):
        ranked, order = table.flatten().sort(descending=True, stable=True)
        kept: dict[int, list[int]] = {}
        for position in order[ranked > floor][: layer["topk_box_limit"]].tolist():
            box, label = divmod(position, table.shape[1])
            rivals, shapes = kept.setdefault(label, []), corners[item, :, label]
            if len(rivals) < int(per_class) and not (_iou(shapes[box], shapes[rivals]) > overlap).any():
                rivals.append(box)
                rows.append((item, label, box))
    return torch.tensor(rows, dtype=torch.int64).reshape(len(rows), 3), torch.tensor(len(rows))


def _iou(box: Tensor, others: Tensor) -> Tensor:
    """Intersection over union. A box is its lower corner above its upper one."""
    shared = (torch.minimum(box[1], others[:, 1]) - torch.maximum(box[0], others[:, 0])).clamp(min=0).prod(-1)
    return shared / ((box[1] - box[0]).prod() + (others[:, 1] - others[:, 0]).prod(-1) - shared)
