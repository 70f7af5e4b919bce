"""Attention for a block of queries at a time, where TensorRT would hold all its scores or all its mask."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.node import Argument

from ...ir import meta
from ...ir.analysis.axis_independence import keeps_apart, permutation
from ...ir.graph import (
    HALF_DTYPES,
    Size,
    arguments,
    at_most,
    called,
    compute_dtype,
    emit,
    fake_mode,
    faking,
    readers,
    same_shape,
    statically_known,
    val,
)
from ...ir.traits import Access, contraction, is_pointwise, is_random, is_softmax, traits
from .dispatch import run_graph
from .layers import elementwise, iota, take_clamped
from .tensor import BYTES, Net, Tensor, Value, current

#: Beyond this many scores, attention that is not fused takes this many queries at a time.
_MOST_SCORES, _BLOCK = 2**26, 256
#: The builder fuses half-precision attention whose heads have this many features.
_FUSED_WIDTHS = range(9, 257)
#: Smaller tensors are computed whole, once, and each block takes its rows.
_LARGE = 512 * 512
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")


def is_long(scores: Sequence[Size]) -> bool:
    """Whether blocks are worth it, and there is always a query to fill one with."""
    many = at_most(math.prod(scores), 0) > _MOST_SCORES and at_most(scores[-2], 0) >= 4 * _BLOCK
    return many and statically_known(scores[-2] > 0)


def for_loop(x: Value) -> Value:
    """The builder fails where a layer in a loop reads the very output of another loop or of a conditional."""
    if not isinstance(x, Tensor) or x.value is not None or x.dtype in BYTES:
        return x
    return x.net.output(x.net.layer("identity", x), x.shape)


def is_fused(dtype: torch.dtype, *widths: float) -> bool:
    return dtype in HALF_DTYPES and all(width in _FUSED_WIDTHS for width in widths)


def in_blocks(net: Net, length: Size, axis: int, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute` gives these rows of the result along a negative axis. The last block repeats a row."""
    count, size = (length + _BLOCK - 1) // _BLOCK, torch.sym_min(length, _BLOCK)  # one token takes one row
    trips = net.constant(count, torch.int32)
    loop = net.layer("loop")
    loop.add_trip_limit(trips.trt, net.trt.TripLimit.COUNT)
    blocks = elementwise("MIN", iota(count * size), length - 1).reshape(count, size)
    y = compute(net.output(loop.add_iterator(blocks.trt, 0, False), [size]))
    every = loop.add_loop_output(y.trt, net.trt.LoopOutput.CONCATENATE, y.ndim + axis)
    every.set_input(1, trips.trt)
    before, after = y.shape[:axis], y.shape[axis:][1:]
    whole = net.output(every, [*before, count, size, *after])
    return whole.reshape(*before, count * size, *after).narrow(axis, 0, length)


@dataclass(frozen=True)
class RowsOf:
    """Computes some rows of a node, without all the rows of the large tensors that lead to it."""

    node: fx.Node
    #: What the graph's nodes are in the network.
    values: Mapping[fx.Node, Value]
    axis: int = -2

    @property
    def is_looked_up(self) -> bool:
        return _Block(self.node, self.axis, 2).is_looked_up

    def __call__(self, rows: Tensor) -> Tensor:
        def part(node: fx.Node, axis: int | None) -> Value:
            whole = for_loop(self.values[node])
            return whole if axis is None else take_clamped(whole, rows, axis)

        block = _Block(self.node, self.axis, rows.shape[0])
        return run_graph(block.graph, [part(*source) for source in block.sources])


@dataclass(frozen=True)
class WrittenOut:
    """Attention that the model computes itself. Each block takes the model's own steps, masks and all."""

    #: The product with the values, and the axis of the queries in it.
    result: fx.Node
    axis: int

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor:
        length = val(self.result).shape[self.axis]
        return in_blocks(current(), length, self.axis, RowsOf(self.result, values, self.axis))


def written_out(graph: fx.Graph) -> dict[fx.Node, WrittenOut]:
    """Those to take in blocks, by their results."""
    found = {}
    for softmax in (node for node in graph.nodes if is_softmax(node) and val(node).ndim > 1):
        if not is_long(val(softmax).shape) or (result := _next_product(softmax)) is None:
            continue
        for axis in range(-2, -val(result).ndim - 1, -1):
            block = _Block(result, axis, 2)
            if (softmax, -2) in block.steps:
                scores = [node for node, _ in block.steps if node is not result and called(node) in _PRODUCTS]
                widths = [*map(contraction, scores), at_most(val(result).shape[-1])]
                fused = all(is_fused(compute_dtype(node), *widths) for node in (*scores, result))
                if scores and (block.is_looked_up or not fused):
                    found[result] = WrittenOut(result, axis)
                break
    return found


def _next_product(node: fx.Node) -> fx.Node | None:
    """The one that a node goes into, if nothing else needs it whole."""
    while len(users := readers(node)) == 1:
        if called(node := users[0]) in _PRODUCTS:
            return node
        if not (is_pointwise(node) or traits(node).access is Access.RESHAPE):
            break
    return None


class _Block:
    """The graph of the large steps up to `root`, on `length` of its rows."""

    def __init__(self, root: fx.Node, axis: int, length: int) -> None:
        self.graph, self._root, self._length = fx.Graph(), root, length
        #: For each input, the node that it is of, and the axis to take the rows from, counted from the end.
        self.sources: list[tuple[fx.Node, int | None]] = []
        #: Likewise for each call.
        self.steps: list[tuple[fx.Node, int]] = []
        self._part: Callable[[fx.Node, int | None], fx.Node] = functools.cache(self._new_part)
        self.graph.output(self._part(root, axis))

    @property
    def is_looked_up(self) -> bool:
        """Whether it reads a table, as T5's bias does. The builder computes no such mask in a kernel."""
        return any(traits(node).access is Access.LOOKUP for node, _ in self.steps)

    def _new_part(self, node: fx.Node, axis: int | None) -> fx.Node:
        whole = val(node)
        if axis is None or not torch.is_tensor(whole) or whole.ndim < -axis:
            return self._input(node, None)
        if statically_known(whole.shape[axis] == 1):
            return self._input(node, None)
        small = at_most(whole.numel()) < _LARGE and not (node is self._root and called(node) in _PRODUCTS)
        if small or (args := self._arguments(node, axis)) is None:
            return self._input(node, axis)
        self.steps.append((node, axis))
        return emit(
            self.graph, node, node.target, *args, **fx.map_arg(node.kwargs, lambda x: self._part(x, axis))
        )

    def _arguments(self, node: fx.Node, axis: int) -> tuple[Argument, ...] | None:
        """Those that give a block of the node, or None if its rows do not each come from one row."""
        access, rank = traits(node).access, val(node).ndim
        if access is Access.POINTWISE and not is_random(node):
            return fx.map_arg(node.args, lambda source: self._part(source, axis))
        if access is Access.LOOKUP and axis < -1 and len(node.args) > 1:
            return self._part(node.args[0], None), self._part(node.args[1], axis + 1), *node.args[2:]
        if access is Access.FILL:
            args = [self._shape(arg, axis) if isinstance(arg, list) else arg for arg in node.args]
            return tuple(fx.map_arg(args, lambda size: self._part(size, None)))
        if called(node) in _PRODUCTS:
            return self._factors(node, axis)
        if is_softmax(node) and keeps_apart(node, node.args[0], rank + axis):
            return self._part(node.args[0], axis), *node.args[1:]
        if node.kwargs or not node.args:
            return None
        source, *rest = node.args
        if access is Access.PERMUTE:
            axis = permutation(node.target, rank, rest)[axis] - rank
        elif called(node) == "unsqueeze":
            axis += rest[0] % rank - rank > axis
        elif called(node) == "expand" or (
            called(node) == "reshape" and same_shape(val(node).shape[axis:], val(source).shape[axis:])
        ):
            rest[0] = self._shape(rest[0], axis)
        elif access is not Access.SLICE or arguments(node)["dim"] % rank - rank == axis:
            return None
        return self._part(source, axis), *fx.map_arg(rest, lambda size: self._part(size, None))

    def _factors(self, node: fx.Node, axis: int) -> tuple[Argument, ...] | None:
        """The queries are as small as the result, so the walk ends at them."""
        rows = self._part if node is self._root else self._input
        if called(node) != "einsum":
            *bias, left, right = node.args
            if axis != -2 or min(val(left).ndim, val(right).ndim) < 2:
                return None
            return *(self._part(x, axis) for x in bias), rows(left, axis), self._part(right, None)
        terms, _, result = node.args[0].replace(" ", "").partition("->")
        if len(ends := result.rpartition(".")[2]) < -axis:
            return None
        operands = []
        for term, operand in zip(terms.split(","), node.args[1]):
            if (
                term.count(label := ends[axis]) != term.rpartition(".")[2].count(label)
                or term.count(label) > 1
            ):
                return None
            own = term.find(label) - len(term) if label in term else None
            broadcast = own is None or statically_known(val(operand).shape[own] == 1)
            operands.append(self._part(operand, None) if broadcast else rows(operand, own))
        return node.args[0], operands

    def _shape(self, sizes: list[Argument], axis: int) -> list[Argument]:
        return [self._length if i - len(sizes) == axis else size for i, size in enumerate(sizes)]

    def _input(self, node: fx.Node, axis: int | None) -> fx.Node:
        value, made = val(node), self.graph.placeholder(f"part_{len(self.sources)}")
        if axis is not None:
            with faking(fake_mode(node.graph)):
                value = value.new_empty((*value.shape[:axis], self._length, *value.shape[axis:][1:]))
        meta.inherit(made, node, value)
        self.sources.append((node, axis))
        return made
