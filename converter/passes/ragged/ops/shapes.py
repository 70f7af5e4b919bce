"""Operators that make a tensor of a given shape, or lay its elements out anew."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor

from ....ir.graph import Size, statically_known, val
from ..call import PaddedCall, form
from ..lengths import expression
from ..padded import (
    Padded,
    along,
    fit,
    is_compact,
    is_one,
    least,
    most,
    product,
    ravel,
    replaced,
    require,
    set_positions,
    take,
)

aten = torch.ops.aten


@form("zeros ones empty full new_zeros new_ones new_empty new_full rand randn randint")
def filled(call: PaddedCall) -> Tensor:
    return call.run(size=call.shape)


@form("rand_like randn_like randint_like")
def random_like(call: PaddedCall) -> Tensor:
    return call.run()


@form("bernoulli multinomial")
def drawn(call: PaddedCall) -> Tensor:
    """A random operator. Its padding must hold valid probabilities, as PyTorch checks all elements."""
    require(len(call.operands) == 1 and not torch.is_tensor(call.given.get("num_samples")))
    weights = call.x.with_data(call.x.filled(0, [-1]))
    return call.run(weights.filled(1, range(call.x.ndim - 1)))


@form("scalar_tensor")
def scalar_tensor(call: PaddedCall) -> Tensor:
    return call["s"].to(call.result.dtype)


@form("arange")
def arange(call: PaddedCall) -> Tensor:
    dtype, start, step = call.result.dtype, call.given.get("start", 0), call.given.get("step", 1)
    values = torch.arange(call.shape[0])
    values = values if is_one(step) else values * step
    return (values if isinstance(start, int) and start == 0 else values + start).to(dtype)


@form("eye")
def eye(call: PaddedCall) -> Tensor:
    rows, columns = map(torch.arange, call.shape)
    return (rows.unsqueeze(1) == columns).to(call.result.dtype)


@form("triu tril diagonal diag_embed")
def from_the_corner(call: PaddedCall) -> Tensor:
    """For operators that place elements counting from the start of each axis, so lengths play no part."""
    return call.run()


@form("expand expand_as broadcast_to")
def expand(call: PaddedCall) -> Tensor:
    return call.aligned(call.x).data.expand(call.shape)


@form("broadcast_tensors")
def broadcast_tensors(call: PaddedCall) -> list[Tensor]:
    return [call.aligned(x).data.expand(call.shape) for x in call["tensors"]]


@form("reshape reshape_as ravel flatten unflatten squeeze unsqueeze")
def reshape(call: PaddedCall) -> Tensor | Padded:
    x, before, after = call.x, val(call.node.args[0]).shape, call.result.shape
    if call.name == "unsqueeze":
        axis = call["dim"] % (x.ndim + 1)
        return Padded(x.data.unsqueeze(axis), (*x.lengths[:axis], 1, *x.lengths[axis:]))
    if call.name == "squeeze":
        for axis in x.ragged(call.axes()):
            call.check(
                x.lengths[axis] != 1, "squeeze would drop an axis that it otherwise keeps. Name the axis"
            )
    lengths, shape = call.lengths, call.shape
    result = Padded(x.data, tuple(lengths))
    if _layout(before, x) == _layout(after, result) and statically_known(x.data.numel() == product(shape)):
        return x.data.reshape(shape)
    # Only the axes between those that stay as they are have to be taken apart.
    head = _common(before, after)
    tail = _common(before[head:][::-1], after[head:][::-1])
    if head + tail in (len(before), len(after)):  # the others have one element
        return fit(
            x.data, [n if i < head or i >= x.ndim - tail else 1 for i, n in enumerate(x.data.shape)]
        ).reshape(shape)
    flat = x.flat(head, x.ndim - tail - 1).data
    lengths, sizes = lengths[head : len(after) - tail], shape[head : len(after) - tail]
    if is_compact(lengths):
        return fit(flat, replaced(flat.shape, head, product(sizes))).reshape(shape)
    places = [along(torch.arange(size), axis, len(sizes)) for axis, size in enumerate(sizes)]
    return take(flat, head, ravel(places, lengths).reshape(product(sizes))).reshape(shape)


def _layout(shape: Sequence[Size], x: Padded) -> list[tuple[sympy.Basic, ...]]:
    """For each ragged axis, its length and how many elements the axes before it have."""
    sizes = list(map(expression, shape))
    return [(sympy.expand(math.prod(sizes[:axis])), sizes[axis]) for axis in x.ragged()]


def _common(a: Sequence[Size], b: Sequence[Size]) -> int:
    return next(
        (i for i, (m, n) in enumerate(zip(a, b)) if expression(m) != expression(n)), min(len(a), len(b))
    )


@form("cat concat concatenate")
def cat(call: PaddedCall) -> Tensor | Padded:
    rank = call.result.ndim
    axis, shape = call["dim"] % rank, call.shape
    parts = [x for x in call["tensors"] if x.ndim == rank and not statically_known(x.data.shape[axis] == 0)]
    joined = torch.cat([fit(x.data, replaced(shape, axis, x.data.shape[axis])) for x in parts], axis)
    joined = joined.to(call.result.dtype)
    if not any(x.ragged([axis]) for x in parts[:-1]):
        return joined
    real = torch.cat([torch.arange(x.data.shape[axis]) < x.lengths[axis] for x in parts])
    return joined.index_select(axis, set_positions(real)[0])


@form("stack")
def stack(call: PaddedCall) -> Tensor:
    return call.run([fit(x.data, replaced(call.shape, call["dim"])) for x in call["tensors"]])


@form("repeat tile")
def repeat(call: PaddedCall) -> Tensor:
    shape, x = call.shape, call.x
    x = Padded(
        x.data.reshape(*[1] * (len(shape) - x.ndim), *x.data.shape), (1,) * (len(shape) - x.ndim) + x.lengths
    )
    counts, data = call["repeats" if call.name == "repeat" else "dims"], x.data
    for axis, times in enumerate([*[1] * (len(shape) - len(counts)), *counts]):
        if not is_one(times):
            data = take(data, axis, torch.arange(shape[axis]) % most(x.lengths[axis], 1))
    return data


@form("flip")
def flip(call: PaddedCall) -> Padded:
    x, data = call.x, call.x.data
    for axis in call.axes() if call["dims"] else ():
        data = take(data, axis, x.lengths[axis] - 1 - torch.arange(data.shape[axis]))
    return x.with_data(data)


@form("roll")
def roll(call: PaddedCall) -> Padded | None:
    x, data = call.x, call.x.data
    require(call["dims"] or x.ndim == 1)
    for shift, axis in zip(call["shifts"], call.axes()):
        data = take(data, axis, (torch.arange(data.shape[axis]) - shift) % most(x.lengths[axis], 1))
    return x.with_data(data)


@form("pad constant_pad_nd")
def pad(call: PaddedCall) -> Tensor:
    x, amounts, mode = call.x, list(call["pad"]), call.given.get("mode", "constant")
    data, shape = x.data, call.shape
    for at in range(0, len(amounts), 2):
        axis, (left, right) = x.ndim - 1 - at // 2, amounts[at : at + 2]
        unchanged = all(isinstance(n, int) and n == 0 for n in (left, right))
        if unchanged or not any(map(torch.is_tensor, (length := x.lengths[axis], left, right))):
            continue
        amounts[at : at + 2] = 0, 0
        index = torch.arange(shape[axis]) - left
        if mode == "constant":
            inside = along((index >= 0) & (index < length), axis, x.ndim)
            value = torch.scalar_tensor(call["value"] or 0, dtype=data.dtype)
            data = torch.where(inside, take(data, axis, index), value)
            continue
        reach = {"reflect": most(left, right) + 1, "replicate": 1, "circular": most(left, right)}[mode]
        call.check(length >= reach, "an axis is too short for its padding, which PyTorch refuses too")
        if mode == "reflect":
            index = least(index.abs(), 2 * (length - 1) - index)
        data = take(data, axis, index % most(length, 1) if mode == "circular" else least(index, length - 1))
    return data if all(isinstance(n, int) and n == 0 for n in amounts) else call.run(data, pad=amounts)


@form("unfold")
def unfold(call: PaddedCall) -> Tensor | None:
    require(not torch.is_tensor(call["size"]) and not torch.is_tensor(call["step"]))
    return call.run()
