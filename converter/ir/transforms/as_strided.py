"""Operators that address memory by strides, as gathers and scatters. Later passes keep no layouts."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from ...core.errors import CaptureError
from ..graph import emit, emit_shape, largest, op_name, origin, statically_known, val

aten = torch.ops.aten

CPU = torch.device("cpu")


class Storage:
    """The storage of `owner`, a tensor of the traced graph, for the strided operator `node`."""

    def __init__(self, graph: fx.Graph, node: fx.Node, owner: fx.Node) -> None:
        order = _memory_order(val(owner))
        if order is None or val(owner).dtype != val(node).dtype:
            raise CaptureError(f"{op_name(node)} uses memory whose layout is not known, {origin(node)}")
        self.graph, self.order, self.add = graph, order, functools.partial(emit, graph, node)

    def positions(self, sizes: Any, strides: Any, offset: Any) -> fx.Node:
        add = self.add
        index = add(aten.full.default, [], offset, dtype=torch.int64, device=CPU)
        for size, stride in zip(sizes, strides):
            steps = add(aten.mul.Tensor, add(aten.arange.default, size, device=CPU), stride)
            index = add(aten.add.Tensor, add(aten.unsqueeze.default, index, -1), steps)
        return index

    def read(self, contents: fx.Node, positions: fx.Node) -> fx.Node:
        flat = self.add(aten.reshape.default, self.add(aten.permute.default, contents, self.order), [-1])
        return self.add(aten.index.Tensor, flat, [positions])

    def write(self, contents: fx.Node, positions: fx.Node, value: fx.Node) -> fx.Node:
        add, ordered = self.add, self.add(aten.permute.default, contents, self.order)
        flat = add(aten.index_put.default, add(aten.reshape.default, ordered, [-1]), [positions], value)
        ordered = add(aten.reshape.default, flat, emit_shape(self.graph, ordered))
        return add(aten.permute.default, ordered, inverse(self.order))


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _memory_order(value: Any) -> list[int] | None:
    """The axes from outermost to innermost, if `value` fills its storage with no gaps or repeats."""
    if not isinstance(value, torch.Tensor) or not statically_known(value.storage_offset() == 0):
        return None
    if statically_known(value.numel() == 0):
        return list(range(value.ndim))
    order = [axis for axis in range(value.ndim) if statically_known(value.shape[axis] == 1)]
    step = 1
    while len(order) < value.ndim:
        axis = next(
            (a for a in range(value.ndim) if a not in order and statically_known(value.stride(a) == step)),
            None,
        )
        if axis is None:
            return None
        order.insert(0, axis)
        step = step * value.shape[axis]
    return (
        order if statically_known(step * value.element_size() == value.untyped_storage().nbytes()) else None
    )


def may_overlap(value: torch.Tensor) -> bool:
    """Whether two elements of a view could lie at one address."""
    reach = 0
    for stride, size in sorted(zip(map(largest, value.stride()), map(largest, value.shape))):
        if size > 1 and stride <= reach:
            return largest(value.numel()) > 0
        reach += stride * (size - 1)
    return False
