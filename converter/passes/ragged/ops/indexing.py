"""Operators that read or write at positions held in a tensor. An index's padding must touch nothing real."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....ir.graph import Size, statically_known
from ..call import PaddedCall, form
from ..finding import is_mask
from ..padded import (
    Count,
    Padded,
    along,
    as_tensor,
    extreme,
    fit,
    from_front,
    is_one,
    least,
    replaced,
    require,
    take,
    within,
)
from .sources import coordinates, selected

aten = torch.ops.aten


def _places(call: PaddedCall, x: Padded, axis: int, index: Padded, wrap: bool = True) -> Tensor:
    """Positions in `x.data` along an axis, also for the padding of `index`."""
    places = index.with_data(index.data.long()).filled(0)
    places = as_tensor(from_front(places, x.lengths[axis])) if wrap else places
    if not x.ragged([axis]):
        return places
    if not index.ragged():
        call.check((places < x.lengths[axis]).all(), "an index is out of range, which PyTorch refuses too")
    return within(places, x.data.shape[axis])


def _by_axis(call: PaddedCall) -> dict[int, Padded]:
    """The integer index of each axis that has one, with padding that lets them broadcast."""
    found: list[Padded | None] = []
    for node, index in zip(call.node.args[1], call["indices"]):
        found += coordinates(call, index, node) if is_mask(node) else [index]
    picks = {axis: index for axis, index in enumerate(found) if index is not None}
    axes = _broadcast(list(picks.values()))
    return {axis: call.aligned(index, axes) for axis, index in picks.items()}


def _broadcast(parts: Sequence[Padded]) -> list[tuple[Size, Count]]:
    """The size and length of each axis that these tensors broadcast to."""
    axes: list[tuple[Size, Count]] = [(1, 1)] * max(part.ndim for part in parts)
    for part in parts:
        for axis, pair in enumerate(zip(part.data.shape, part.lengths), -part.ndim):
            if is_one(axes[axis][1]) or (not is_one(pair[1]) and not torch.is_tensor(pair[1])):
                axes[axis] = pair
    return axes


def _picked(x: Padded, picks: dict[int, Padded]) -> list[tuple[Size, Count]]:
    """The size and length of each axis of `x[picks]`."""
    axes = list(picks)
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = [pair for axis, pair in enumerate(zip(x.data.shape, x.lengths)) if axis not in picks]
    return [*rest[:first], *_broadcast(list(picks.values())), *rest[first:]]


def _lone_mask(call: PaddedCall) -> tuple[int, Padded] | None:
    given = [(axis, node) for axis, node in enumerate(call.node.args[1]) if node is not None]
    if len(given) > 1 or not is_mask(given[0][1]):
        return None
    axis = given[0][0]
    mask = call["indices"][axis]
    require(mask.ndim)
    return axis, mask.fitted(call.x.data.shape[axis : axis + mask.ndim])


@form("index")
def index(call: PaddedCall) -> Padded:
    x = call.x
    if lone := _lone_mask(call):
        axis, mask = lone
        found, end = selected(call, mask, call.node.args[1][axis]), axis + mask.ndim
        data = x.data.flatten(axis, end - 1).index_select(axis, found.data)
        return Padded(data, (*x.lengths[:axis], *found.lengths, *x.lengths[end:]))
    picks = _by_axis(call)
    lengths = tuple(length for _, length in _picked(x, picks))
    if len(picks) == 1 and (pair := next(iter(picks.items())))[1].ndim == 1:
        return Padded(x.data.index_select(pair[0], _places(call, x, *pair)), lengths)
    places = {axis: _places(call, x, axis, pick, wrap=bool(x.ragged([axis]))) for axis, pick in picks.items()}
    return Padded(aten.index.Tensor(x.data, [places.get(axis) for axis in range(max(picks) + 1)]), lengths)


@form("index_select")
def index_select(call: PaddedCall) -> Tensor:
    return call.run(index=_places(call, call.x, call.axes()[0], call["index"], wrap=False))


@form("take")
def take_flat(call: PaddedCall) -> Tensor:
    return call.run((x := call.x.flat()).data, index=_places(call, x, 0, call["index"]))


@form("embedding")
def embedding(call: PaddedCall) -> Tensor:
    return call.run(indices=_places(call, call.x, 0, call["indices"], wrap=False))


@form("one_hot")
def one_hot(call: PaddedCall) -> Padded:
    x, classes = call.x, call["num_classes"]
    if isinstance(classes, int) and classes < 0:
        classes = x.filled(0).amax() + 1
    flags = x.data.unsqueeze(-1) == torch.arange(call.new_length(-1, classes))
    return Padded(flags.long(), (*x.lengths, classes))


def _no_wider(index: Padded, x: Tensor, axis: int) -> Padded:
    """Check that an index is no larger than the tensor along the other axes, as PyTorch requires."""
    return index.fitted([n if i == axis else least(n, x.shape[i]) for i, n in enumerate(index.data.shape)])


@form("gather")
def gather(call: PaddedCall) -> Padded:
    x, (axis,) = call.x, call.axes()
    index = _no_wider(call["index"], x.data, axis)
    return index.with_data(call.run(index=_places(call, x, axis, index, wrap=False)))


def _with_spare(x: Padded, axis: int) -> Tensor:
    """A tensor with one spare element along an axis, to which the padding of an index can write
    harmlessly.
    """
    return torch.cat([x.data, x.data.new_zeros(replaced(x.data.shape, axis, 1))], axis)


def _targets(call: PaddedCall, x: Padded, axis: int, index: Padded, wrap: bool) -> Tensor:
    return index.with_data(_places(call, x, axis, index, wrap)).filled(x.data.shape[axis])


@form("index_add index_copy index_fill index_reduce")
def index_write(call: PaddedCall) -> Padded:
    x, index, (axis,) = call.x, call["index"].flat(), call.axes()
    if index.distinct and call.name in ("index_add", "index_copy") and is_one(call.given.get("alpha", 1)):
        return _put_distinct(x, axis, index, call["source"], accumulate=call.name == "index_add")
    changed = {"index": _targets(call, x, axis, index, wrap=call.name == "index_fill")}
    spare = _with_spare(x, axis)
    if "source" in call.given:
        changed["source"] = fit(call["source"].data, replaced(x.data.shape, axis, index.data.shape[0]))
    return x.with_data(fit(call.run(spare, **changed), x.data.shape))


@form("scatter scatter_add scatter_reduce")
def scatter(call: PaddedCall) -> Padded:
    x, (axis,) = call.x, call.axes()
    index = _no_wider(call["index"], x.data, axis)
    changed = {"index": _targets(call, x, axis, index, wrap=False)}
    if "src" in call.given:
        changed["src"] = fit(call["src"].data, index.data.shape)
    return x.with_data(fit(call.run(_with_spare(x, axis), **changed), x.data.shape))


@form("index_put _unsafe_index_put")
def index_put(call: PaddedCall) -> Padded:
    x, values = call.x, call["values"]
    if lone := _lone_mask(call):
        axis, mask = lone
        if (own := values.ndim - (x.ndim - mask.ndim + 1 - axis)) >= 0 and not is_one(values.lengths[own]):
            call.rewriter.check_equal(values.lengths[own], selected(call, mask).lengths[0])
        return _put_masked(x, axis, mask, values, call["accumulate"])
    picks = _by_axis(call)
    values = call.aligned(values, _picked(x, picks))
    first, axes = next(iter(picks)), _broadcast(list(picks.values()))
    if len(picks) == 1 and (index := call["indices"][first]).distinct:
        return _put_distinct(x, first, index, values, call["accumulate"])
    places = {axis: _places(call, x, axis, pick) for axis, pick in picks.items()}
    sizes, lengths = zip(*axes) if axes else ((), ())
    places[first] = Padded(places[first].expand(sizes), lengths).filled(x.data.shape[first])
    indices = [places.get(axis) for axis in range(max(picks) + 1)]
    written = aten.index_put.default(_with_spare(x, first), indices, values.data, call["accumulate"])
    return x.with_data(fit(written, x.data.shape))


def _put_distinct(x: Padded, axis: int, index: Padded, values: Padded, accumulate: bool) -> Padded:
    """All of the padding writes zeros to the spare element, so the order of the writes does not matter."""
    spare, places = _with_spare(x, axis), index.filled(x.data.shape[axis])
    shape = replaced(x.data.shape, axis, places.shape[0])
    new = values.broadcast(shape).data.to(x.data.dtype).expand(shape)
    new = Padded(new, replaced(x.lengths, axis, *index.lengths)).filled(0, [axis])
    new = spare.index_select(axis, places) + new if accumulate else new
    return x.with_data(
        fit(aten._unsafe_index_put.default(spare, [*[None] * axis, places], new), x.data.shape)
    )


def _put_masked(x: Padded, axis: int, mask: Padded, values: Padded, accumulate: bool = False) -> Padded:
    """`x[mask] = values`. Each selected element finds its value by counting the selected ones before it."""
    old = x.data.flatten(axis, axis + mask.ndim - 1)
    flags = mask.with_data(mask.data.bool()).filled(False).flatten()
    own = values.ndim - (old.ndim - axis)
    new = values.broadcast(replaced(old.shape, axis, values.data.shape[own] if own >= 0 else 1)).data
    if own >= 0 and not is_one(values.lengths[own]):
        new = take(new, own, flags.cumsum(0) - 1)
    new = new.to(old.dtype)
    merged = torch.where(along(flags, axis, old.ndim), old + new if accumulate else new, old)
    return x.with_data(merged.reshape(x.data.shape))


@form("masked_scatter")
def masked_scatter(call: PaddedCall) -> Padded:
    x, mask = (
        Padded(call.aligned(call[name]).data.expand(call.shape), tuple(call.lengths))
        for name in ("self", "mask")
    )
    source = call["source"].flat()
    call.check(
        mask.filled(False).sum() <= source.lengths[0], "too few values are given, which PyTorch refuses too"
    )
    return x if statically_known(source.data.numel() == 0) else _put_masked(x, 0, mask, source)


@form("searchsorted bucketize")
def searchsorted(call: PaddedCall) -> Tensor:
    name = "sorted_sequence" if call.name == "searchsorted" else "boundaries"
    ordered = call[name]
    if not ordered.ragged([-1]):
        return call.run()
    require(call.given.get("sorter") is None)
    found = call.run(**{name: ordered.filled(extreme(ordered.data.dtype, True), [-1])})
    return torch.minimum(found, as_tensor(ordered.lengths[-1])).to(found.dtype)


@form("isin")
def isin(call: PaddedCall) -> Tensor:
    candidates = call.given.get("test_elements")
    if candidates is None or not candidates.ragged():
        return call.run()
    candidates = candidates.flat()
    found = call.run(test_elements=candidates.filled(candidates.data[0]), assume_unique=False, invert=False)
    found = found & (candidates.lengths[0] > 0)
    return ~found if call["invert"] else found
