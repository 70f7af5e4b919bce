"""Operators that read at positions held in a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ....core.errors import Unsupported
from ....ir.graph import Size, statically_known
from ..layers import broadcast_shape, concat, full, take, where
from ..registry import rule
from ..tensor import Tensor
from .shapes import flatten, moved, replaced

aten = torch.ops.aten

Indices = Sequence[Tensor | None]


def from_front(index: Tensor, length: Size) -> Tensor:
    """Indices with the negative ones counted from the end, which TensorRT does not promise to do."""
    if index.value is not None and not (index.value < 0).any():
        return index
    if index.value is not None and isinstance(length, int):
        return index.net.constant(index.value.where(index.value >= 0, index.value + length))
    return where(index < 0, index + length, index)


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def take_elements(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """TensorRT's gather of single elements. Off `dim`, `index` has the shape of `x`."""
    layer = x.net.layer("gather", x, index, x.axis(dim), mode=x.net.trt.GatherMode.ELEMENT)
    return x.net.output(layer, index.shape)


def put_elements(x: Tensor, index: Tensor, new: Tensor, dim: int) -> Tensor:
    """The inverse of `take_elements`. Where indices repeat, the values must be equal."""
    axis, length, count = x.axis(dim), x.shape[dim], index.shape[dim]
    if not statically_known(count <= length):  # the builder refuses more indices than elements
        x = x.window([0] * x.ndim, replaced(x.shape, axis, torch.sym_max(count, length)), mode="FILL")
    return _scatter("ELEMENT", x, index, new, axis=axis).narrow(axis, 0, length)


def put_along(x: Tensor, index: Tensor, new: Tensor, dim: int) -> Tensor:
    """The inverse of `take` for a vector of indices. Where they repeat, the values must be equal."""
    return moved(_scatter("ND", moved(x, dim, 0), index.unsqueeze(-1), moved(new, dim, 0)), 0, dim)


def _scatter(mode: str, x: Tensor, index: Tensor, new: Tensor, **attributes: int) -> Tensor:
    held = torch.int32 if x.dtype == torch.bool else x.dtype  # the layer's types do not include bool
    kind = getattr(x.net.trt.ScatterMode, mode)
    layer = x.net.layer("scatter", x.to(held), index, new.to(held), kind, **attributes)
    return x.net.output(layer, x.shape).to(x.dtype)


@rule(aten.embedding.default)
def embedding(weight: Tensor, index: Tensor, *for_gradients: object) -> Tensor:
    return take(weight, index, 0)


@rule(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if (
        x.ndim
        and isinstance(x.shape[dim], torch.SymInt)
        and not statically_known(x.shape[dim] > 0)
        and statically_known(index.numel() > 0)
    ):
        # As in a loop that then makes no trip. The builder would refuse that size.
        x = concat(
            [x, full([1 if axis == x.axis(dim) else n for axis, n in enumerate(x.shape)], 0, x.dtype)], dim
        )
    return x if x.ndim == 0 else take(x, index.with_rank(1), dim)


@rule(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if statically_known(index.numel() == 0):
        return full(index.shape, 0, x.dtype)
    x, picks = x.with_rank(max(x.ndim, 1)), index.with_rank(max(index.ndim, 1))
    shape = [x.shape[axis] if axis == x.axis(dim) else size for axis, size in enumerate(picks.shape)]
    return take_elements(x.window([0] * x.ndim, shape), picks, dim).reshape(index.shape)


@rule(aten.take.default)
def take_flat(x: Tensor, index: Tensor) -> Tensor:
    return take(flatten(x), from_front(index, x.numel()), 0)


def by_axis(indices: Indices) -> dict[int, Tensor]:
    """The integer index for each axis that has one."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            found.append(index)
        elif index.value is None:
            raise Unsupported("how many elements a mask selects depends on its values")
        else:
            found += map(index.net.constant, index.value.nonzero().unbind(1))
    return {axis: index for axis, index in enumerate(found) if index is not None}


def merge_axes(x: Tensor, picks: dict[int, Tensor]) -> tuple[list[int], int, Tensor]:
    """For several indices as one: the order that brings their axes together, the first of them, the index."""
    axes = list(picks)
    # The indices' axes take the place of adjacent ones, and otherwise come first.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(x.ndim) if axis not in picks]
    index, *rest = (from_front(picks[axis], x.shape[axis]) for axis in axes)
    for axis, pick in zip(axes[1:], rest):
        index = index.to(torch.int64) * x.shape[axis] + pick
    shape = broadcast_shape(*(pick.shape for pick in picks.values()))
    return [*others[:first], *axes, *others[first:]], first, index.expand(shape)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index_(x: Tensor, indices: Indices) -> Tensor:
    if not (picks := by_axis(indices)):
        return x
    order, first, index = merge_axes(x, picks)
    return take(flatten(x.permute(order), first, first + len(picks) - 1), index, first)


@rule(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape(x.shape, mask.shape)
    if mask.value is not None and x.net.sizes.fixed(shape):
        mask = x.net.constant(mask.value.expand(shape))
    return index_(flatten(x.expand(shape)), [flatten(mask)])
