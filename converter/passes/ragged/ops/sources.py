"""Operators whose operands' values decide a length."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from ....ir.compat import private
from ....ir.graph import arguments, attribute, called, is_constant, statically_known, val
from ....ir.traits import Access, traits
from ..call import PaddedCall, form
from ..padded import (
    Padded,
    as_tensor,
    fit,
    most,
    product,
    replaced,
    require,
    set_positions,
    take,
    unravel,
    within,
)
from .reductions import sort_real

aten = torch.ops.aten

_SAME_ELEMENTS = ("select", "squeeze", "unsqueeze", "_to_copy")


def selected(call: PaddedCall, mask: Padded, source: fx.Node | None = None) -> Padded:
    """The flat positions in `mask.data` that are set. `source` is the node that the mask came from."""
    recorder = call.rewriter.recorder
    if source is not None and (known := call.rewriter.constant(source)) is not None:
        with recorder.paused():
            known = known.reshape(-1).nonzero()[:, 0]
        return Padded.dense(recorder.value(recorder.node(known)))
    flags = mask.with_data(mask.data.bool()).filled(False)
    positions, count = set_positions(flags if mask.ndim == 1 else flags.reshape(flags.numel()))
    if source is None or (routing := _routing(source)) is None:
        return Padded(positions, (count,), distinct=True)
    axis, share = routing
    call.check((flags.sum(axis) <= 1).all(), "a row chooses one expert twice")
    call.rewriter.spare[recorder.node(count)] = 1 - share
    return Padded(fit(positions, [product(replaced(flags.shape, axis))]), (count,), distinct=True)


def _routing(mask: fx.Node) -> tuple[int, float] | None:
    """For a mask that finds one expert among the indices of a `topk`: its axis of choices, of which at most
    one is set, and the share of the rows that an expert gets on average."""
    node, compared = mask, False
    while node.op == "call_function":
        if node.target is operator.getitem and node.args[1] == 1 and called(node.args[0]) == "topk":
            given = arguments(node.args[0])
            k, experts = given["k"], val(given["self"]).shape[given["dim"]]
            if not (compared and isinstance(k, int) and isinstance(experts, int)):
                return None
            axes = [axis for axis, size in enumerate(val(mask).shape) if statically_known(size == k)]
            whole = statically_known(val(node).numel() == val(mask).numel())
            return (axes[0], k / experts) if whole and len(axes) == 1 else None
        if not compared and (node.target is aten.eq.Scalar or called(node) == "one_hot"):
            compared = True
        elif traits(node).access is not Access.PERMUTE and called(node) not in _SAME_ELEMENTS:
            break
        node = node.args[0]
    return None


def coordinates(call: PaddedCall, mask: Padded, source: fx.Node | None = None) -> list[Padded]:
    found = selected(call, mask, source)
    choices = routing[0] if source is not None and (routing := _routing(source)) else None
    others = [axis for axis in range(mask.ndim) if axis != choices]
    places = enumerate(unravel(found.data, mask.data.shape))
    return [Padded(place, found.lengths, distinct=others == [axis]) for axis, place in places]


@form("nonzero argwhere nonzero_numpy where")
def nonzero(call: PaddedCall) -> Padded | list[Padded] | None:
    if call.name == "where" and call.node.target is not aten.where.default:
        return None
    require(call.x.ndim)
    places = coordinates(call, call.x, call.node.args[0])
    if call.name in ("nonzero_numpy", "where"):
        return places
    return Padded(torch.stack([place.data for place in places], 1), (places[0].lengths[0], call.x.ndim))


@form("masked_select")
def masked_select(call: PaddedCall) -> Padded:
    x, mask = call.x, call["mask"]
    shape = torch.broadcast_shapes(x.data.shape, mask.data.shape)
    flags, source = mask.with_data(mask.data.bool()).filled(False), call.node.args[1]
    if (real := x.real()) is not None or not statically_known(flags.numel() == product(shape)):
        flags, source = (flags if real is None else flags & real).expand(shape), None
    found = selected(call, Padded.dense(flags), source)
    return found.with_data(x.data.expand(shape).reshape(product(shape)).index_select(0, found.data))


@form("repeat_interleave")
def repeat_interleave(call: PaddedCall) -> Padded | None:
    repeats = call["repeats"]
    if call.node.target is aten.repeat_interleave.Tensor:
        x, axis = repeats.with_data(torch.arange(repeats.data.shape[0], dtype=repeats.data.dtype)), 0
    else:
        x, axis = (call.x.flat(), 0) if call["dim"] is None else (call.x, call["dim"] % call.x.ndim)
    if not isinstance(repeats, Padded) or statically_known(repeats.data.numel() == 1):
        times = repeats.data.reshape(()).long() if isinstance(repeats, Padded) else repeats
        total, valid = x.lengths[axis] * times, times >= 0
        size = call.new_length(axis, total)
        index = torch.arange(size) // most(times, 1)
    else:
        times = Padded(fit(repeats.data, [x.data.shape[axis]]).long(), (x.lengths[axis],)).filled(0)
        total, valid = times.sum(), (times >= 0).all()
        if is_constant(given := arguments(call.node)["repeats"]):
            with private.disable_current_modes():
                total = int(attribute(given).sum())
        index = torch.searchsorted(times.cumsum(0), torch.arange(call.new_length(axis, total)), right=True)
    call.check(valid, "a number of repeats is negative, which PyTorch refuses too")
    return x.resized(axis, take(x.data, axis, index), total)


@form("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive")
def unique(call: PaddedCall) -> list[Padded]:
    dim = call.given.get("dim")
    x, axis = (call.x.flat(), 0) if dim is None else (call.x, dim % call.x.ndim)
    require(x.ragged() in ([], [axis]))
    size, length = x.data.shape[axis], x.lengths[axis]
    every, rows = torch.arange(size), x.data.movedim(axis, 0).reshape(size, -1)
    order = every
    if "consecutive" not in call.name:
        require(isinstance(rows.shape[1], int))
        for column in reversed(range(rows.shape[1])):
            keys = Padded(rows[:, column].index_select(0, order), (length,))
            order = order.index_select(0, sort_real(keys, 0, False)[1])
        rows = rows.index_select(0, order)
    first = ((rows != take(rows, 0, every - 1)).any(1) | (every == 0)) & (every < length)
    starts, count = set_positions(first)
    values = x.resized(axis, x.data.index_select(axis, order.index_select(0, starts)), count)
    results = [values, *[Padded.dense(torch.zeros(0, dtype=torch.int64))] * (len(val(call.node)) - 1)]
    wanted = [not statically_known(result.numel() == 0) for result in val(call.node)]
    if wanted[1]:
        inverse = aten._unsafe_index_put.default(every, [order], first.cumsum(0) - 1)
        if dim is None:
            require(not call.x.ragged(range(1, call.x.ndim)))
            results[1] = call.x.with_data(inverse.reshape(call.x.data.shape))
        else:
            results[1] = Padded(inverse, (length,))
    if wanted[2:] == [True]:
        ends = torch.where(every + 1 < count, take(starts, 0, every + 1), as_tensor(length))
        results[2] = Padded(ends - starts, (count,))
    return results


@form("bincount")
def bincount(call: PaddedCall) -> Padded:
    x, weights = call.x, call["weights"]
    index = x.with_data(x.data.long())
    call.check((index.filled(0) >= 0).all(), "bincount is given a negative number, which PyTorch refuses too")
    length: Tensor = most(index.filled(-1).amax() + 1, call["minlength"])
    size, dtype = call.new_length(0, length), call.result.dtype
    values = (
        torch.ones_like(x.data, dtype=dtype) if weights is None else fit(weights.data, x.data.shape).to(dtype)
    )
    places = within(index.filled(0), size)
    return Padded(
        torch.zeros(size, dtype=dtype).index_add(0, places, x.with_data(values).filled(0)), (length,)
    )
