"""Puts the masks of attention in the form that TensorRT computes inside its fused kernel.

Where half-precision attention is written out as two products and a softmax, the builder fuses them with any
pointwise arithmetic on vectors along the queries or the keys, and memory is linear in the tokens. Causal,
padding, window and segment masks are all such arithmetic, so what a mask means need not be known.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools

import torch
from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...ir import meta
from ...ir.graph import (
    at_most,
    attribute,
    called,
    copy_module,
    emit,
    finish,
    is_constant,
    statically_known,
    val,
)
from ...ir.traits import (
    Access,
    Cost,
    attention_mask,
    has_many_scores,
    is_pointwise,
    is_softmax,
    moves,
    traits,
)
from ..precision import resolve
from .visibility import hides_no_row, is_all_true

aten = torch.ops.aten

_COUNTING = [
    "arange",
    "add",
    "sub",
    "rsub",
    "neg",
    "abs",
    "cumsum",
    "sum",
    "floor_divide",
    "remainder",
    "clamp",
    "minimum",
    "maximum",
]


def unfold_masks(captured: Capture, options: Options) -> Capture:
    if not any(attention_mask(node) or _is_long_softmax(node) for node in captured.graph.graph.nodes):
        return captured
    module, masks = copy_module(captured.graph), _Masks()
    in_half = resolve(options, captured.model).precision != "fp32"
    for node in list(module.graph.nodes):
        if mask := attention_mask(node):
            if hides_no_row(node, mask):
                meta.HIDES_NO_ROW.set(node, True)
            node.replace_input_with(mask, masks.thin(mask))
        elif in_half and _is_long_softmax(node):
            masks.thin_within(node)
    return dataclasses.replace(captured, graph=finish(module))


def _is_long_softmax(node: fx.Node) -> bool:
    return is_softmax(node) and val(node).ndim >= 3 and has_many_scores(*val(node).shape[-2:])


class _Masks:
    """Rebuilds masks from vectors, with no expansion. Layers that share a mask share what it becomes."""

    def __init__(self) -> None:
        self.thin, self._fits_int32 = functools.cache(self._thin), functools.cache(self._is_position)

    def thin_within(self, softmax: fx.Node) -> None:
        """The masks of attention that the model wrote out: what joins the scores before `softmax`."""
        steps, node = [], softmax.args[0]
        while is_pointwise(node) and (scores := [x for x in node.all_input_nodes if _from_product(x)]):
            steps.append((node, scores[0]))
            node = scores[0]
        for step, scores in steps:
            if statically_known(val(step).numel() == val(scores).numel()):
                for mask in step.all_input_nodes:
                    if torch.is_tensor(val(mask)) and not _from_product(mask):
                        step.replace_input_with(mask, self.thin(mask))

    def _thin(self, node: fx.Node) -> fx.Node:
        """A node of the same rank that broadcasts to `node`. It may hold int64 values in int32."""
        if not torch.is_tensor(value := val(node)):
            return node
        like = node if node.op == "call_function" else min(node.users)
        add, access = functools.partial(emit, node.graph, like), traits(node).access
        square = value.ndim >= 2 and not any(statically_known(size == 1) for size in value.shape[-2:])
        whole = access is Access.SLICE and statically_known(value.numel() == val(node.args[0]).numel())

        def operand(source: fx.Node) -> fx.Node:
            made = self.thin(source)
            exact = _small_numbers(node) and (value.dtype != torch.int64 or self._fits_int32(node))
            # Beside int32, an int64 of rank 0 would be narrowed too.
            exact &= all(self._fits_int32(x) for x in node.all_input_nodes if _is_long_scalar(val(x)))
            if exact or not torch.is_tensor(val(made)) or val(made).dtype == val(source).dtype:
                return made
            return add(aten._to_copy.default, made, dtype=val(source).dtype)

        with node.graph.inserting_before(node.next if like is node else like):
            if not square:
                # The builder does not fuse attention with a read of int64.
                narrows = value.dtype == torch.int64 and self._fits_int32(node)
                return add(aten._to_copy.default, node, dtype=torch.int32) if narrows else node
            if access is Access.FILL:
                args = ([1] * value.ndim if isinstance(arg, list) else arg for arg in node.args)
                return add(node.target, *args, **node.kwargs)
            same = (
                node.args[0]
                if whole or called(node) in ("expand", "expand_as", "broadcast_to")
                else _unmasked(node)
            )
            if same is not None:
                made = self.thin(same)
                for _ in range(value.ndim - val(made).ndim):
                    made = add(aten.unsqueeze.default, made, 0)
                return made
            if called(node) == "unsqueeze" or (
                is_pointwise(node) and called(node) not in ("copy", "dropout")
            ):
                args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
                return add(node.target, *args, **kwargs)
        return node

    def _is_position(self, node: fx.Node) -> bool:
        """Whether integers come from counting, and so stay far below 2**31."""
        value = val(node)
        if not torch.is_tensor(value):
            return isinstance(value, (int, torch.SymInt)) and at_most(value) < 2**24
        if value.is_floating_point():
            return False
        if value.dtype == torch.bool or is_constant(node):
            return value.dtype == torch.bool or bool((attribute(node).abs() < 2**24).all())
        counts = called(node) in _COUNTING or moves(node)
        return counts and _small_numbers(node) and all(map(self._fits_int32, node.all_input_nodes))


def _unmasked(node: fx.Node) -> fx.Node | None:
    """Of `a & b` where one is all true, the other. That shows a padding mask to be one for all queries."""
    if called(node) not in ("__and__", "bitwise_and", "logical_and") or val(node).dtype is not torch.bool:
        return None
    sides = [side for side in node.args if torch.is_tensor(val(side)) and val(side).dtype is torch.bool]
    return next((a for a, b in itertools.permutations(sides, 2) if is_all_true(b)), None)


def _is_long_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 and value.dtype == torch.int64
    return isinstance(value, torch.SymInt)


def _small_numbers(node: fx.Node) -> bool:
    """Of a slice, they are positions that say nothing of its values."""
    return moves(node) or all(
        abs(n) < 2**24 for n in (*node.args, *node.kwargs.values()) if isinstance(n, int)
    )


def _from_product(node: fx.Node, depth: int = 8) -> bool:
    """Whether a node is a matrix product, or comes from one by a few pointwise steps."""
    if traits(node).cost is Cost.MATRIX:
        return True
    return depth > 0 and is_pointwise(node) and any(_from_product(x, depth - 1) for x in node.all_input_nodes)
