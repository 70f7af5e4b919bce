"""Give each common operation one spelling, and drop those that only concern memory layout.

Afterwards every convolution is `aten.convolution` with one stride, padding and dilation per axis, every
batch norm in eval mode is `aten.batch_norm`, every cast is `aten._to_copy`, and `view` is `reshape`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..errors import CaptureError
from ..graph import arguments, emit, origin, prune, surely, val

aten = torch.ops.aten

_Rewrite = Callable[[fx.Node], fx.Node | None]
_REWRITES: dict[Any, _Rewrite] = {}


def canonicalize(graph: fx.Graph) -> None:
    """Rewrite a functional graph in place."""
    prune(graph)
    # as_strided goes first: it is the one operator whose result depends on the layout that is dropped.
    for node in sorted(graph.nodes, key=lambda node: _REWRITES.get(node.target) is not _as_strided):
        if node.op == "call_function" and (rewrite := _REWRITES.get(node.target)):
            with graph.inserting_before(node):
                replacement = rewrite(node)
            if replacement is not None:
                node.replace_all_uses_with(replacement)
    prune(graph)


def _rewrites(*packets: Any) -> Callable[[_Rewrite], _Rewrite]:
    def register(rewrite: _Rewrite) -> _Rewrite:
        _REWRITES.update({getattr(p, overload): rewrite for p in packets for overload in p.overloads()})
        return rewrite

    return register


def _retarget(node: fx.Node, op: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = op, args, kwargs


@_rewrites(aten.alias, aten.detach, aten.clone, aten.contiguous, aten.lift_fresh_copy, aten.lift_fresh)
def _identity(node: fx.Node) -> fx.Node:
    return node.args[0]


@_rewrites(aten.to, aten._to_copy, aten.type_as)
def _cast(node: fx.Node) -> fx.Node | None:
    if val(node).dtype == val(node.args[0]).dtype:
        return node.args[0]
    _retarget(node, aten._to_copy.default, node.args[0], dtype=val(node).dtype)
    return None


@_rewrites(aten.view, aten._unsafe_view)
def _view(node: fx.Node) -> None:
    if node.target is not aten.view.dtype:
        node.target = aten.reshape.default


@_rewrites(aten.view_as)
def _view_as(node: fx.Node) -> None:
    node.target = aten.reshape_as.default


@_rewrites(
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten._convolution),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
def _convolution(node: fx.Node) -> fx.Node:
    given, add = arguments(node), functools.partial(emit, node.graph, node)
    x, weight = given["input"], given["weight"]
    kernel = val(weight).shape[2:]

    def per_axis(values: Any) -> list[Any]:
        values = list(values) if isinstance(values, (list, tuple)) else [values]
        return values * len(kernel) if len(values) == 1 else values

    stride, dilation, padding = per_axis(given["stride"]), per_axis(given["dilation"]), given["padding"]
    unbatched = val(x).ndim == len(kernel) + 1
    if unbatched:
        x = add(aten.unsqueeze.default, x, 0)
    if padding == "same":
        total = [d * (int(k) - 1) for d, k in zip(dilation, kernel)]
        padding = [t // 2 for t in total]
        if any(t % 2 for t in total):
            x = add(aten.constant_pad_nd.default, x, [side for t in total[::-1] for side in (0, t % 2)])
    padding = per_axis(0 if padding == "valid" else padding)
    transposed = given.get("transposed", "output_padding" in given)
    extra = per_axis(given.get("output_padding") or 0)
    args = (x, weight, given["bias"], stride, padding, dilation, transposed, extra, given["groups"])
    if unbatched:
        return add(aten.squeeze.dim, add(aten.convolution.default, *args), 0)
    made = node.graph.create_node("call_function", aten.convolution.default, args, name="convolution")
    made.meta = node.meta
    return made


@_rewrites(aten._native_batch_norm_legit_no_training)
def _batch_norm(node: fx.Node) -> None:
    if all(user.target is operator.getitem and user.args[1] == 0 for user in node.users):
        *tensors, momentum, eps = arguments(node).values()
        made = emit(node.graph, node, aten.batch_norm.default, *tensors, False, momentum, eps, False)
        for user in node.users:
            user.replace_all_uses_with(made)


@_rewrites(aten.as_strided, aten.as_strided_copy)
def _as_strided(node: fx.Node) -> fx.Node:
    """A gather from the tensor that owns the memory, laid out flat in the order it has there."""
    given, add = arguments(node), functools.partial(emit, node.graph, node)
    owner = given["self"]
    offset = val(owner).storage_offset() if given["storage_offset"] is None else given["storage_offset"]
    while (order := _memory_order(val(owner))) is None:
        if owner.op != "call_function" or not getattr(
            owner.target, "is_view", owner.target is operator.getitem
        ):
            raise CaptureError(f"as_strided reads memory whose layout is not known, {origin(node)}")
        owner = owner.args[0]
    index = add(aten.full.default, [], offset, dtype=torch.int64, device=torch.device("cpu"))
    for size, stride in zip(given["size"], given["stride"]):
        steps = add(aten.mul.Tensor, add(aten.arange.default, size, device=torch.device("cpu")), stride)
        index = add(aten.add.Tensor, add(aten.unsqueeze.default, index, -1), steps)
    flat = add(aten.reshape.default, add(aten.permute.default, owner, order), [-1])
    return add(aten.index.Tensor, flat, [index])


def _memory_order(value: Any) -> list[int] | None:
    """The axes from outermost to innermost, if `value` fills its storage with no gaps or repeats."""
    if not isinstance(value, torch.Tensor) or not surely(value.storage_offset() == 0):
        return None
    order = [axis for axis in range(value.ndim) if surely(value.shape[axis] == 1)]
    step = 1
    while len(order) < value.ndim:
        axis = next(
            (a for a in range(value.ndim) if a not in order and surely(value.stride(a) == step)), None
        )
        if axis is None:
            return None
        order.insert(0, axis)
        step = step * value.shape[axis]
    return order if surely(step * value.element_size() == value.untyped_storage().nbytes()) else None
