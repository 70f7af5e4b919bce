"""Give each common operation one form, and drop those that only concern memory layout.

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
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...core.errors import CaptureError
from ..graph import arguments, emit, op_name, origin, prune, statically_known, val
from .masked_assignment import assign_densely

aten = torch.ops.aten

_Rewrite = Callable[[fx.Node], fx.Node | None]
_REWRITES: dict[Any, _Rewrite] = {}


def canonicalize(graph: fx.Graph) -> None:
    """Rewrite a functional graph in place."""
    prune(graph)
    for node in list(graph.nodes):
        if node.op == "call_function" and (rewrite := _REWRITES.get(node.target)):
            try:
                with graph.inserting_before(node):
                    replacement = rewrite(node)
            except GuardOnDataDependentSymNode:
                raise CaptureError(
                    f"PyTorch cannot work out the shape of {op_name(node)} for a length that depends on data "
                    f"{origin(node)}\nA later release of PyTorch may."
                ) from None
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


@_rewrites(aten.copy)
def _copy(node: fx.Node) -> fx.Node | None:
    old, new = map(val, node.args[:2])
    if isinstance(new, torch.Tensor) and (old.dtype, old.ndim) == (new.dtype, new.ndim):
        return node.args[1] if all(statically_known(a == b) for a, b in zip(old.shape, new.shape)) else None
    return None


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


@_rewrites(aten._is_all_true, aten._is_any_true)
def _truth(node: fx.Node) -> None:
    node.target = aten.all.default if node.target is aten._is_all_true.default else aten.any.default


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


@_rewrites(aten.index_put)
def _index_put(node: fx.Node) -> fx.Node | None:
    return assign_densely(node)


@_rewrites(aten.scatter_add, aten.scatter_reduce)
def _scatter_slices(node: fx.Node) -> fx.Node | None:
    """An index expanded from a vector, as graph networks make, need be sorted only once."""
    given, add = arguments(node), functools.partial(emit, node.graph, node)
    x, index, source = (val(given[name]) for name in ("self", "index", "src"))
    if given["index"].target not in (aten.expand.default, aten.expand_as.default) or index.ndim < 2:
        return None
    axis, vector = given["dim"] % index.ndim, given["index"].args[0]
    narrow = (1,) * (index.ndim - val(vector).ndim) + val(vector).shape
    others = [a for a in range(index.ndim) if a != axis]
    pairs = [*zip(index.shape, source.shape), (narrow[axis], index.shape[axis])]
    pairs += [(x.shape[a], index.shape[a]) for a in others] + [(narrow[a], 1) for a in others]
    if not all(statically_known(a == b) for a, b in pairs):
        return None
    args = (given["self"], axis, add(aten.reshape.default, vector, [-1]), given["src"])
    if (reduce := given.get("reduce", "sum")) != "sum":
        return add(aten.index_reduce.default, *args, reduce, include_self=given["include_self"])
    return add(aten.index_add.default, *args) if given.get("include_self", True) else None
