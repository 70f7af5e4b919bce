"""Operators that read or replace evenly spaced parts of an axis."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from ....ir.graph import Size, arguments, statically_known, val
from ..call import PaddedCall, form
from ..finding import symbols
from ..padded import Count, Padded, along, fit, from_front, is_one, least, most, replaced, take


def _part(x: Padded, axis: int, start: Count, length: Count, capacity: Size, step: Count = 1) -> Padded:
    size = x.data.shape[axis]
    if not torch.is_tensor(start) and is_one(step) and statically_known(start + capacity <= size):
        data = x.data if statically_known(capacity == size) else x.data.narrow(axis, start, capacity)
    else:
        index = torch.arange(capacity)
        data = take(x.data, axis, (index if is_one(step) else index * step) + start)
    return x.resized(axis, data, length)


def _span(call: PaddedCall, length: Count) -> tuple[Count, Count]:
    """Where a Python slice begins, and how many elements it has."""

    def place(bound: Count | None, default: Count) -> Count:
        if bound is None or (isinstance(bound, int) and bound == sys.maxsize):
            return default if bound is None else length
        natural = not torch.is_tensor(bound) and statically_known(bound >= 0)
        return least(bound if natural else most(from_front(bound, length), 0), length)

    whole = call["start"] is None or (isinstance(call["start"], int) and call["start"] == 0)
    start, end, step = 0 if whole else place(call["start"], 0), place(call["end"], length), call["step"]
    count = end if whole else most(end - start, 0)
    return start, count if is_one(step) else (count + step - 1) // step


def _is_dense(call: PaddedCall, axis: int, *names: str) -> bool:
    return not call.x.ragged([axis]) and not any(torch.is_tensor(call[name]) for name in names)


@form("slice")
def slice_(call: PaddedCall) -> Padded:
    x, (axis,) = call.x, call.axes()
    if _is_dense(call, axis, "start", "end", "step") and not symbols(data := call.run()):
        return x.resized(axis, data, data.shape[axis])
    start, length = _span(call, x.lengths[axis])
    capacity, lengths = x.data.shape[axis], call.rewriter.lengths
    first, last = (val(arguments(call.node)[name]) for name in ("start", "end"))
    if not torch.is_tensor(length):
        capacity = length
    elif lengths.knows(size := call.result.shape[axis]):
        capacity = lengths.capacity(size)
    elif last is None and first is not None and statically_known(first < 0):
        capacity = _within(capacity, lengths.bound(-first))
    elif last is not None and (statically_known(last >= 0) or _is_difference(first, last)):
        capacity = _within(capacity, lengths.bound(last - first if _is_difference(first, last) else last))
    if not torch.is_tensor(call["start"]) and statically_known((call["start"] or 0) >= 0):
        start = call["start"] or 0  # beyond the length nothing is taken, wherever it starts
    return _part(x, axis, start, length, capacity, call["step"])


def _is_difference(first: Size | None, last: Size) -> bool:
    """Whether a slice has at most `last - first` elements, which `x[1:-1]` has not."""
    if first is None:
        return False
    return statically_known(last - first >= 0) or (
        statically_known(first >= 0) and statically_known(last >= 0)
    )


def _within(capacity: Size, bound: Size | None) -> Size:
    return capacity if bound is None else least(capacity, most(bound, 1))


@form("narrow")
def narrow(call: PaddedCall) -> Padded:
    x, (axis,) = call.x, call.axes()
    start = call["start"].data if isinstance(call["start"], Padded) else call["start"]
    start = from_front(start, x.lengths[axis])
    call.check(
        start + call["length"] <= x.lengths[axis], "narrow goes past the end, which PyTorch refuses too"
    )
    return _part(x, axis, start, call["length"], call.shape[axis])


def _position(call: PaddedCall, axis: int) -> Count:
    length = call.x.lengths[axis]
    index = from_front(call["index"], length)
    call.check(least(index, length - 1 - index) >= 0, "an index is out of range, which PyTorch refuses too")
    return index


@form("select")
def select(call: PaddedCall) -> Tensor:
    (axis,) = call.axes()
    if _is_dense(call, axis, "index"):
        return call.run()
    return _part(call.x, axis, _position(call, axis), 1, 1).data.squeeze(axis)


@form("split split_with_sizes unsafe_split_with_sizes")
def split(call: PaddedCall) -> list[Padded] | None:
    x, (axis,), lengths = call.x, call.axes(), call.rewriter.lengths
    sizes = [part.shape[axis] for part in val(call.node)]
    counts = list(map(lengths.value, sizes))
    if not x.ragged([axis]) and not any(map(torch.is_tensor, counts)):
        return None
    parts, start = [], 0
    for size, count in zip(sizes, counts):
        parts.append(_part(x, axis, start, count, lengths.capacity(size)))
        start = start + count
    return parts


def _replace(x: Padded, axis: int, new: Tensor, start: Count, length: Count, step: Count = 1) -> Padded:
    offset = torch.arange(x.data.shape[axis]) - start
    index = offset if is_one(step) else offset // step
    inside = (offset >= 0) & (index < length)
    inside = inside if is_one(step) else inside & (index * step == offset)
    new = fit(new.to(x.data.dtype), replaced(x.data.shape, axis, new.shape[axis]))
    return x.with_data(torch.where(along(inside, axis, x.ndim), take(new, axis, index), x.data))


@form("slice_scatter")
def slice_scatter(call: PaddedCall) -> Padded:
    x, new, (axis,) = call.x, call["src"], call.axes()
    if _is_dense(call, axis, "start", "end", "step") and not new.ragged([axis]):
        return x.with_data(call.run(src=fit(new.data, replaced(x.data.shape, axis, new.data.shape[axis]))))
    start, length = _span(call, x.lengths[axis])
    if length is x.lengths[axis]:
        return x.with_data(fit(new.data.to(x.data.dtype), x.data.shape))
    return _replace(x, axis, new.data, start, length, call["step"])


@form("select_scatter")
def select_scatter(call: PaddedCall) -> Padded:
    x, (axis,) = call.x, call.axes()
    new = fit(call["src"].data, replaced(x.data.shape, axis))
    if _is_dense(call, axis, "index"):
        return x.with_data(call.run(src=new))
    return _replace(x, axis, new.unsqueeze(axis), _position(call, axis), 1)
