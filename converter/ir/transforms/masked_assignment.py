"""Rewrites `x[mask] = f(y[mask])`, where a size depends on data, to `where(mask, f(y), x)`."""

from __future__ import annotations

import functools

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..analysis.values import same_value
from ..graph import arguments, emit, emit_shape, statically_known, val
from ..traits import Family, in_family, is_pointwise

aten = torch.ops.aten


class _NotElementwise(Exception):
    pass


def assign_densely(node: fx.Node) -> fx.Node | None:
    """Replace an `index_put` whose values are an elementwise function of what its mask selects."""
    x, indices, values, accumulate = arguments(node).values()
    *skipped, mask = indices
    if any(skipped) or mask is None or val(mask).dtype != torch.bool or not _selected(values):
        return None
    add, axis = functools.partial(emit, node.graph, node), len(skipped)
    rank = val(x).ndim - val(mask).ndim + 1

    def merged(whole: fx.Node) -> fx.Node:
        return add(aten.flatten.using_ints, whole, axis, axis + val(mask).ndim - 1)

    @functools.cache
    def dense(part: fx.Node) -> fx.Node:
        """`part` as if the mask had selected everything."""
        value = val(part)
        if not _selected(part):
            own = getattr(value, "ndim", 0) - (rank - axis)
            if own >= 0 and not statically_known(value.shape[own] == 1):
                raise _NotElementwise
            return part
        if part.target is aten.index.Tensor and value.ndim == rank and same_value(part.args[1], indices):
            return merged(part.args[0])
        if not is_pointwise(part):
            raise _NotElementwise
        divides = in_family(part, Family.DIVIDES) and isinstance(part.args[1], fx.Node)
        if divides and not value.is_floating_point():  # the mask may be there to avoid a zero
            raise _NotElementwise
        args, kwargs = fx.map_arg((part.args, part.kwargs), dense)
        return emit(node.graph, part, part.target, *args, **kwargs)

    try:
        new, old = dense(values), merged(x)
    except _NotElementwise:
        return None
    new = add(aten._to_copy.default, new, dtype=val(x).dtype) if val(new).dtype != val(x).dtype else new
    new = add(aten.add.Tensor, old, new) if accumulate else new
    column = add(aten.reshape.default, mask, [-1, *[1] * (rank - 1 - axis)])
    return add(aten.reshape.default, add(aten.where.self, column, new, old), emit_shape(node.graph, x))


def _selected(node: fx.Node) -> bool:
    return isinstance(val(node), torch.Tensor) and has_free_unbacked_symbols(val(node))
