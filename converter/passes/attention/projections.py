"""Arranges the linear layers that give attention its queries, keys and values.

The builder's attention kernel reads heads straight from the result of a matrix product only if the batch is
1 and nothing is added to the product. Otherwise it first launches a kernel for each of the three, which adds
the bias and moves the heads to the front. `bare_products.py` meets that condition where it can. Elsewhere
the three become one product, from which a single kernel takes all the heads:

    linear(x, cat([wq, wk, wv]), cat([bq, bk, bv])).unflatten(-1, (3 * heads, width)).chunk(3, -2)

The slices must be along that axis of heads. Given any other, the builder takes the product apart again.
This pass comes after the precisions are chosen, so that only layers of one precision are joined.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...ir.graph import (
    arguments,
    compute_dtype,
    copy_module,
    emit,
    finish,
    floats,
    origin,
    prune,
    readers,
    val,
)
from ...ir.traits import Access, Cost, is_softmax, traits
from ..linears import join_linears, kind_of_weights
from ..named import is_named
from ..precision.ops import DEQUANTIZE
from .bare_products import make_bare
from .views import COLUMNS, ROWS, View

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class _Heads:
    """A view of a linear layer's result, with an axis for the heads and one for the features of each."""

    node: fx.Node
    view: View
    count: int
    width: int


def arrange_projections(captured: Capture, options: Options) -> Capture:
    if not any(traits(n).access is Access.ATTENTION or is_softmax(n) for n in captured.graph.graph.nodes):
        return captured
    module = copy_module(captured.graph)

    def is_free(node: fx.Node) -> bool:
        return not is_named(node, captured.model, options.fallback or ())

    for node in list(module.graph.nodes):
        if traits(node).access is Access.ATTENTION:
            make_bare(node, is_free)
    prune(module.graph)
    siblings: dict[object, list[tuple[fx.Node, _Heads]]] = {}
    for linear in filter(is_free, module.graph.find_nodes(op="call_function", target=aten.linear.default)):
        found = (
            _heads_of(linear, View.of_product(linear), is_free)
            if floats(val(linear)) and val(linear).ndim > 1
            else []
        )
        if len(found) == 1 and found[0].count * found[0].width == val(linear).shape[-1]:
            if (kind := kind_of_weights(linear)) is not None:
                parent = origin(linear).module.rpartition(".")[0]
                key = linear.args[0], parent, found[0].width, compute_dtype(linear), kind
                siblings.setdefault(key, []).append((linear, found[0]))
        elif len(found) > 1 and not all(_is_read_in_place(linear, heads) for heads in found):
            _slice_by_heads(linear, found)
    for group in siblings.values():
        if len(group) > 1 and not all(_is_read_in_place(*each) for each in group):
            _join(sorted(linear for linear, _ in group), group[0][1].width)
    return dataclasses.replace(captured, graph=finish(module))


def _heads_of(node: fx.Node, view: View | None, is_free: Callable[[fx.Node], bool]) -> list[_Heads]:
    """The last views of `node` that have heads. Nothing, unless it is read only through such views."""
    if view is None or not is_free(node):
        return []
    later = [_heads_of(user, view.after(user, COLUMNS), is_free) for user in readers(node)]
    if later and all(later):
        return [heads for each in later for heads in each]
    sizes = view.heads()
    return [_Heads(node, view, *sizes)] if sizes and sizes[0] > 1 and torch.is_tensor(val(node)) else []


def _is_read_in_place(linear: fx.Node, heads: _Heads) -> bool:
    """Whether the attention kernel needs no other before it."""
    one_sequence = sum(factor.axis == ROWS for axis in heads.view.axes for factor in axis) <= 1
    bare = (
        arguments(linear)["bias"] is None
        and linear.args[1].target is not DEQUANTIZE
        and heads.view.scale == 1
    )
    return one_sequence and bare and all(traits(user).cost is Cost.MATRIX for user in readers(heads.node))


def _by_heads(product: fx.Node, width: int, start: int, count: int) -> fx.Node:
    """`count` heads, from the column `start` on."""
    add = functools.partial(emit, product.graph, product)
    heads = add(aten.unflatten.int, product, -1, [val(product).shape[-1] // width, width])
    # The builder makes one kernel of the slices only if they share a step, as they do this transpose.
    part = add(
        aten.slice.Tensor, add(aten.transpose.int, heads, -3, -2), -3, start // width, start // width + count
    )
    return add(aten.transpose.int, part, -3, -2)


def _join(linears: Sequence[fx.Node], width: int) -> None:
    product, start = join_linears(linears), 0
    with product.graph.inserting_before(linears[0]):
        for linear in linears:
            heads = _by_heads(product, width, start, val(linear).shape[-1] // width)
            linear.replace_all_uses_with(emit(product.graph, linear, aten.flatten.using_ints, heads, -2))
            start += val(linear).shape[-1]


def _slice_by_heads(linear: fx.Node, found: Sequence[_Heads]) -> None:
    """For a model that has one product already, and cuts it along an axis of its own."""
    width, shape = found[0].width, val(linear).shape
    if shape[-1] % width or any(heads.width != width or heads.view.start % width for heads in found):
        return
    rows = [ROWS] * (len(shape) - 1)
    orders = [
        View.of((*shape[:-1], heads.count, width), [*rows, COLUMNS, COLUMNS]).order_of(heads.view)
        for heads in found
    ]
    for heads, order in zip(found, orders) if None not in orders else ():
        add = functools.partial(emit, linear.graph, heads.node)
        with linear.graph.inserting_before(heads.node):
            made = add(aten.permute.default, _by_heads(linear, width, heads.view.start, heads.count), order)
            scale = heads.view.scale
            heads.node.replace_all_uses_with(made if scale == 1 else add(aten.mul.Tensor, made, scale))
