"""The axes along which each operator can be computed in parts. One of unknown access needs whole tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import torch
from torch import fx
from torch.fx.node import Argument

from ...ir.analysis.axis_independence import permutation, pooled_axes
from ...ir.graph import Size, arguments, called, floats, largest, statically_known, val
from ...ir.traits import Access, is_pointwise, may_draw, traits
from .halos import (
    Blocks,
    CausalQueries,
    Convolution,
    Crop,
    Padding,
    Resampling,
    Roll,
    SlidingWindow,
    Span,
    Spread,
)
from .size_nodes import every_value, quotient, same

aten = torch.ops.aten

#: Stands for the axis that a convolution sums over. Parts along it are added, not joined.
SUMMED = -1
#: Reductions whose tiles each give a partial result. `reductions.py` writes other statistics with these.
REDUCTIONS = ("sum", "mean", "var", "amax", "amin")
#: A dynamic size may move a tile in its input by up to this many positions.
_MAX_SLACK = 64


def reduced(axis: int) -> int:
    """Stands for an axis of the operand that the result no longer has."""
    return SUMMED - 1 - axis


@dataclass
class Dependency:
    """How one axis of a result depends on the arguments."""

    #: The arguments that have this axis, and where. The others are read whole.
    sources: dict[fx.Node, int]
    span: Span = field(default_factory=Span)
    #: Whether it is a dimension of its own, though its sources' axes belong to another.
    apart: bool = False


_Dependencies = Iterator[tuple[int, Dependency]]
_Rule = Callable[[fx.Node, dict[str, Argument]], _Dependencies]
_RULES: dict[Access, _Rule] = {}


def dependencies(node: fx.Node) -> dict[int, Dependency]:
    """By axis of the node's result, how to compute a part of it."""
    rule = _RULES.get(traits(node).access)
    if rule is None or (may_draw(node.target) and is_pointwise(node)):
        return {}
    if not isinstance(val(node), torch.Tensor) or not largest(val(node).numel()):
        return {}
    found = rule(node, arguments(node))
    return {axis: dependency for axis, dependency in found if axis < 0 or _size(node, axis) > 1}


def along_keys(node: fx.Node) -> dict[int, Dependency]:
    """Attention can also take its keys in tiles, which pays only where those are too large to be whole."""
    if traits(node).access is not Access.ATTENTION:
        return {}
    given, axis = arguments(node), val(node).ndim - 2
    query, key, value = node.args[:3]
    if (
        given["attn_mask"]
        or given["is_causal"]
        or given["dropout_p"]
        or given["enable_gqa"]
        or query in (key, value)
    ):
        return {}
    if (
        {val(x).ndim for x in (query, key, value)} != {axis + 2}
        or _size(key, axis) == 1
        or not _is_fixed(given["scale"])
        or not isinstance(val(query).shape[-1], int)
    ):
        return {}
    return {reduced(axis): Dependency({key: axis, value: axis}, apart=True)}


def _rule(*accesses: Access) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(accesses, rule))
        return rule

    return register


def _size(node: fx.Node, axis: int) -> int:
    return largest(val(node).shape[axis])


def _is_fixed(*values: Argument) -> bool:
    found: list[fx.Node] = []
    fx.map_arg(values, found.append)
    return not found


def _same(x: fx.Node, axes: Iterable[int]) -> _Dependencies:
    return ((axis, Dependency({x: axis})) for axis in axes)


def _broadcast(node: fx.Node, operands: list[fx.Node], axes: Iterable[int]) -> _Dependencies:
    for axis in axes:
        places = {x: axis - val(node).ndim + val(x).ndim for x in operands}
        yield axis, Dependency({x: at for x, at in places.items() if at >= 0 and _size(x, at) > 1})


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if isinstance(val(x), torch.Tensor)]


@_rule(Access.BROADCAST)
def _expand(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    return _broadcast(node, [node.args[0]], range(val(node).ndim))


@_rule(Access.POINTWISE)
def _pointwise(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    return _broadcast(node, _tensors(node), range(val(node).ndim))


@_rule(Access.CONVOLUTION)
def _convolution(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, weight = given["input"], given["weight"]
    if x is weight or not _is_fixed(given["stride"], given["padding"], given["dilation"], given["groups"]):
        return
    yield 0, Dependency({x: 0})
    for axis, (stride, padding, dilation) in enumerate(
        zip(given["stride"], given["padding"], given["dilation"]), start=2
    ):
        if not isinstance(val(weight).shape[axis], int):
            continue
        size, kernel = _size(x, axis), (_size(weight, axis) - 1) * dilation + 1
        span: Span = SlidingWindow(size, kernel, stride, padding)
        if given["transposed"]:
            span = Spread(size, kernel, stride, padding, _size(node, axis) - size * stride)
        elif padding < kernel:
            span = Convolution(size, kernel, stride, padding, axis=axis)
        yield axis, Dependency({x: axis}, span)
    filters = {t: 0 for t in (weight, given["bias"]) if t is not None}
    # Cutting a computed weight would part it from its dequantization.
    if given["transposed"] or any(t.op != "get_attr" for t in filters):
        return
    if given["groups"] == 1:
        yield 1, Dependency(filters)
        yield SUMMED, Dependency({x: 1, weight: 1})
    elif given["groups"] == _size(x, 1) == _size(node, 1):
        yield 1, Dependency({x: 1, **filters})


@_rule(Access.POOL)
def _pool(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, count = given["self"], pooled_axes(node)
    first = val(x).ndim - count
    yield from _same(x, range(first))
    kernel = given["kernel_size"]
    settings = kernel, given["stride"] or kernel, given["padding"], given.get("dilation", 1)
    if _is_fixed(settings):
        lists = [list(s) if isinstance(s, (list, tuple)) else [s] for s in settings]
        for axis, (k, stride, padding, d) in enumerate(zip(*(s * (count // len(s)) for s in lists)), first):
            span = SlidingWindow(_size(x, axis), (k - 1) * d + 1, stride, padding, given["ceil_mode"])
            yield axis, Dependency({x: axis}, span)


@_rule(Access.ADAPTIVE_POOL)
def _adaptive_pool(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    return _same(given["self"], range(val(node).ndim - pooled_axes(node)))


@_rule(Access.RESIZE)
def _resize(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, factors = node.args[0], given.get("scale_factors")
    yield from _same(x, range(2))
    if "scale_factors" not in given or not _is_fixed(factors):
        return
    reach = 0 if "nearest" in called(node) else 2 if "cubic" in called(node) else 1
    for axis in range(2, val(x).ndim):
        before, after = val(x).shape[axis], val(node).shape[axis]
        times = largest(after) // largest(before)
        whole = factors[axis - 2] == times if factors else statically_known(after == before * times)
        # Beyond 16, PyTorch's rounded reciprocal may pick another input, depending on the position.
        if whole and (times <= 16 or times.bit_count() == 1) and not given.get("align_corners"):
            yield (
                axis,
                Dependency({x: axis}, Spread(largest(before), times * (2 * reach + 1), times, times * reach)),
            )
        elif val(x).is_floating_point() and (course := _course(node, before, after, axis)):
            span = Resampling(
                node.target, given, val(x).ndim, axis, largest(before), max(2 * reach, 1), *course
            )
            yield axis, Dependency({x: axis}, span)


def _course(
    node: fx.Node, before: Size, after: Size, axis: int
) -> tuple[tuple[float, float], Fraction] | None:
    """How far a resize's results lie in the input from where a simple ratio puts them, and that ratio."""
    given, sizes = arguments(node), every_value(before, after)
    if sizes is None:
        return None
    old, new = sizes[:, sizes.min(0) > 0]
    factor = given["scale_factors"] and given["scale_factors"][axis - 2]
    if factor and factor not in (1, 2) and ((new == old) | (new == 2 * old)).any():
        return None  # at such sizes PyTorch may ignore the factor
    step = 1 / factor if factor else old / new
    first = 0.5 * step - 0.5 * ("nearest" not in called(node))
    if given.get("align_corners"):
        step, first = (old - 1) / np.maximum(new - 1, 1), 0
    elif called(node).startswith("upsample_nearest"):
        first = 0
    exact = Fraction(int(new[-1]), int(old[-1]))
    for most in range(1, _MAX_SLACK):
        ratio = exact.limit_denominator(most) if exact >= 1 else 1 / (1 / exact).limit_denominator(most)
        ends = np.append(first, first + (new - 1) * (step - 1 / float(ratio)))
        if np.ptp(ends) <= 2:
            break
    return ((ends.min(), ends.max()), ratio) if len(old) == 1 or np.ptp(ends) <= _MAX_SLACK else None


def _range(size: Argument) -> tuple[int, int] | None:
    """The least and the most of a size that varies little."""
    values = every_value(size)
    return None if values is None or np.ptp(values) > _MAX_SLACK else (int(values.min()), int(values.max()))


@_rule(Access.PIXEL_SHUFFLE)
def _shuffle(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    (x, factor), rank = given.values(), val(node).ndim
    yield from _same(x, range(rank - 3))
    for axis in (rank - 2, rank - 1):
        span = Spread if called(node) == "pixel_shuffle" else SlidingWindow
        yield axis, Dependency({x: axis}, span(_size(x, axis), factor, factor, 0))


@_rule(Access.PAD)
def _pad(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, mode = given["self"], given.get("mode", "constant")
    for axis in range(val(x).ndim):
        index = 2 * (val(x).ndim - 1 - axis)
        amounts = given["pad"][index : index + 2]
        if not any(amounts):
            yield axis, Dependency({x: axis})
        elif (before := _range(val(amounts[0]))) and (after := _range(val(amounts[1]))):
            span = Padding(_size(x, axis), before[1], after[1], mode, index, before[1] - before[0])
            if mode == "constant" or (min(before + after) >= 0 and (not span.wraps or _is_fixed(amounts))):
                yield axis, Dependency({x: axis}, span)


@_rule(Access.SLICE)
def _slice(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, along = given["self"], given["dim"] % val(node).ndim
    yield from _same(x, (axis for axis in range(val(x).ndim) if axis != along))
    size, start = val(x).shape[along], val(given["start"] or 0)
    if isinstance(start, int) and start < 0:
        start = torch.sym_max(size + start, 0)
    if _is_fixed(given["step"]) and (starts := _range(start)) and starts[0] >= 0:
        yield along, Dependency({x: along}, Crop(start, given["step"], starts))


@_rule(Access.CONCAT)
def _cat(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    rank = val(node).ndim
    if isinstance(given["dim"], int) and all(val(x).ndim == rank for x in given["tensors"]):
        yield from _broadcast(node, _tensors(node), (a for a in range(rank) if a != given["dim"] % rank))


@_rule(Access.STACK)
def _stack(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    kept = [axis for axis in range(val(node).ndim) if axis != given["dim"] % val(node).ndim]
    return ((axis, Dependency(dict.fromkeys(given["tensors"], at))) for at, axis in enumerate(kept))


@_rule(Access.ALONG_DIM)
def _along(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, dims = node.args[0], given.get("dim", given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    if not val(x).ndim:
        return
    mixed = [dim % val(x).ndim for dim in dims] if dims else range(val(x).ndim)
    for place, axis in enumerate(axis for axis in range(val(x).ndim) if axis not in mixed):
        yield axis if val(node).ndim == val(x).ndim else place, Dependency({x: axis})
    for index, axis in enumerate(mixed):
        if _size(x, axis) > 1 and called(node) in REDUCTIONS and floats(val(node)) and floats(val(x)):
            yield reduced(axis), Dependency({x: axis})
        elif called(node) == "roll" and dims and _is_fixed(given["shifts"]) and list(mixed).count(axis) == 1:
            yield axis, Dependency({x: axis}, Roll(_size(x, axis), given["shifts"][index], index))


@_rule(Access.PERMUTE)
def _permute(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    order = permutation(node.target, val(node).ndim, node.args[1:])
    return ((axis, Dependency({node.args[0]: source})) for axis, source in enumerate(order))


@_rule(Access.RESHAPE)
def _reshape(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    """A result's axis can be cut along the operand's axis that has the same number of elements before it."""
    x = given["self"]
    before, after = val(x).shape, val(node).shape
    for axis, source in itertools.product(range(len(after)), range(len(before))):
        sizes = _size(x, source), _size(node, axis)
        if min(sizes) == 1 or not same(math.prod(after[:axis]), math.prod(before[:source])):
            continue
        if same(after[axis], before[source]):
            yield axis, Dependency({x: source})
        elif (ratio := quotient(after[axis], before[source])).is_Rational and math.gcd(*sizes) > 1:
            yield axis, Dependency({x: source}, Blocks(ratio.q, ratio.p))


@_rule(Access.PER_CHANNEL)
def _per_channel(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x, *others = _tensors(node)
    if not given.get("training") and val(x).ndim > 1:
        yield from _same(x, [0] if given.get("use_input_stats") else [0, *range(2, val(x).ndim)])
        yield 1, Dependency({x: 1, **{t: 0 for t in others if val(t).ndim and _size(t, 0) > 1}})


@_rule(Access.PER_SAMPLE, Access.ALONG_CHANNELS)
def _per_sample(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    return _same(
        node.args[0], [0, *range(2, val(node).ndim)] if traits(node).access is Access.ALONG_CHANNELS else [0]
    )


@_rule(Access.ALONG_LAST)
def _last_axes(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    x = node.args[0]
    if x is not given.get("weight") and x is not given.get("bias"):
        mixed = len(given.get("normalized_shape", [0]))
        if all(val(t).ndim <= mixed for t in _tensors(node) if t is given.get("bias")):
            yield from _same(x, range(val(x).ndim - mixed))


@_rule(Access.MATMUL, Access.ATTENTION)
def _matrices(node: fx.Node, given: dict[str, Argument]) -> _Dependencies:
    operands, rank = _tensors(node), val(node).ndim
    if not all(val(x).ndim > 1 for x in operands) or given.get("dropout_p"):
        return
    yield from _broadcast(node, operands, range(rank - 2 - bool(given.get("enable_gqa"))))
    left, right, mask = node.args[0], node.args[1], given.get("attn_mask")
    if left is right or left is given.get("value") or (given.get("is_causal") and mask):
        return
    for axis, rows in _broadcast(node, [left, *filter(None, [mask])], [rank - 2]):
        yield axis, Dependency(rows.sources, CausalQueries() if given.get("is_causal") else Span())
    # A small product of two long factors is a statistic, as in attention between channels.
    long = _size(left, -1) >= 8 * max(_size(node, -1), _size(node, -2))
    if traits(node).access is Access.MATMUL and long and floats(val(node)):
        yield reduced(val(left).ndim - 1), Dependency({left: val(left).ndim - 1, right: val(right).ndim - 2})
