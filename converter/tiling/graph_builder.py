"""Adds nodes to a new graph, told their shapes: working those out for thousands of nodes takes too long."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import fx
from torch.fx.node import Argument

from ..ir import meta
from ..ir.compat import private
from ..ir.graph import SYMBOLIC, Operator, Size, attribute, emit_constant, faking, origin, val
from ..ir.transforms.subgraph import splice, trace_function
from .analysis.halos import Interval
from .analysis.size_nodes import Symbols

aten = torch.ops.aten

_INDEX = {"dtype": torch.int32, "device": torch.device("cpu")}


def keys(sizes: Sequence[Size]) -> tuple[Hashable, ...]:
    """Sizes in a form that can be compared without recording a guard."""
    return tuple(size.node.expr if isinstance(size, SYMBOLIC) else size for size in sizes)


def resized(shape: Sequence[Size], axis: int, size: Size) -> list[Size]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


class GraphBuilder:
    def __init__(
        self, graph: fx.Graph, mode: private.FakeTensorMode, traces: dict[Hashable, fx.Graph] | None = None
    ) -> None:
        """`traces` keeps what `apply` has traced, for other graphs of the same mode."""
        self.graph, self.mode = graph, mode
        #: Gives an argument for a size.
        self.symbols: Callable[[Size], Argument] = Symbols(graph)
        self._traces: dict[Hashable, fx.Graph] = {} if traces is None else traces
        self._values: dict[Hashable, torch.Tensor] = {}
        self._constants: dict[Hashable, fx.Node] = {}

    def add(
        self, like: fx.Node, shape: Sequence[Size], op: Operator, *args: Argument, **kwargs: Argument
    ) -> fx.Node:
        """A call with the metadata of `like`, and its dtype unless the call names one."""
        node = self.graph.call_function(op, args, kwargs)
        meta.inherit(node, like, self.fake(shape, kwargs.get("dtype") or val(like).dtype))
        return node

    def fake(self, shape: Sequence[Size], dtype: torch.dtype) -> torch.Tensor:
        if (key := (keys(shape), dtype)) not in self._values:
            with faking(self.mode):
                self._values[key] = torch.empty(shape, dtype=dtype)
        return self._values[key]

    def placeholder(self, value: Argument) -> fx.Node:
        """A further input of the graph."""
        first = next((node for node in self.graph.nodes if node.op != "placeholder"), None)
        with self.graph.inserting_before(first) if first else contextlib.nullcontext():
            node = self.graph.placeholder(f"operand_{len(self.graph.nodes)}")
        meta.VAL.set(node, value)
        return node

    def apply(self, like: fx.Node, function: Callable[..., torch.Tensor], *args: Argument) -> fx.Node:
        """Trace `function`, which takes tensors and plain values, and add its nodes. Its dtypes are kept as
        written.
        """
        nodes = [arg for arg in args if isinstance(arg, fx.Node)]
        key = (
            function,
            *((keys(val(a).shape), val(a).dtype) if isinstance(a, fx.Node) else repr(a) for a in args),
        )

        def traced(*tensors: torch.Tensor) -> torch.Tensor:
            given = iter(tensors)
            return function(*(next(given) if isinstance(arg, fx.Node) else arg for arg in args))

        if key not in self._traces:
            with faking(self.mode):
                fakes = [torch.empty(x.shape, dtype=x.dtype) for x in val(nodes)]
            self._traces[key] = trace_function(traced, fakes, self.mode)
        return splice(self.graph, self._traces[key], nodes, like)

    @staticmethod
    def last(node: fx.Node, count: int) -> list[fx.Node]:
        """This many nodes that end with `node`."""
        return list(itertools.accumulate(range(count - 1), lambda x, _: x.prev, initial=node))[:count]

    def never(self, x: fx.Node) -> fx.Node:
        """A flag that is always false, but that the builder cannot compute before it has `x`.

        Making the next tile depend on it forces the tiles to run in turn.
        """
        for axis, size in enumerate(val(x).shape):
            x = self.add(
                x, resized(val(x).shape, axis, torch.sym_min(size, 1)), aten.slice.Tensor, x, axis, 0, 1
            )
        return self.apply(x, _below_itself, x)

    def after(self, x: fx.Node, never: fx.Node | None) -> fx.Node:
        """`x` unchanged, but available only after the flag `never` is.

        Without that, the builder would start all tiles together in one kernel, and save no memory.
        """
        return x if never is None else self.add(x, val(x).shape, aten.masked_fill.Scalar, x, never, 0)

    def number(self, like: fx.Node, size: Size) -> fx.Node:
        return self.add(like, [], aten.scalar_tensor.default, self.symbols(size), **_INDEX)

    def range(self, like: fx.Node, size: Size) -> fx.Node:
        return self.add(like, [size], aten.arange.default, self.symbols(size), **_INDEX)

    def cast(self, like: fx.Node, x: fx.Node, dtype: torch.dtype, compute: torch.dtype) -> fx.Node:
        if val(x).dtype is dtype:
            return x
        made = self.add(like, val(x).shape, aten._to_copy.default, x, dtype=dtype)
        meta.reset(made, origin(like), val(made))
        meta.COMPUTE.set(made, compute)
        return made

    def narrow(self, x: fx.Node, axis: int, start: int, length: Size) -> fx.Node:
        if start == 0 and keys([length]) == keys([val(x).shape[axis]]):
            return x
        shape = resized(val(x).shape, axis, length)
        if isinstance(length, int) and isinstance(val(x).shape[axis], int):
            return self.add(x, shape, aten.slice.Tensor, x, axis, start, start + length)
        return self.add(x, shape, aten.narrow.default, x, axis, start, self.symbols(length))

    def reshape(self, x: fx.Node, shape: Sequence[Size]) -> fx.Node:
        return self.add(x, shape, aten.reshape.default, x, list(map(self.symbols, shape)))

    def cat(self, like: fx.Node, parts: list[fx.Node], axis: int) -> fx.Node:
        if len(parts) == 1:
            return parts[0]
        shape = resized(val(parts[0]).shape, axis, sum(val(part).shape[axis] for part in parts))
        made = self.add(like, shape, aten.cat.default, parts, axis)
        meta.VAL.set(made, self.fake(shape, val(parts[0]).dtype))
        return made

    def constant(self, name: str, tensor: torch.Tensor) -> fx.Node:
        key = name, tensor.shape, tensor.dtype, tuple(tensor.flatten().tolist())
        if key not in self._constants:
            self._constants[key] = emit_constant(self.graph, name, tensor)
        return self._constants[key]

    def part_of_constant(self, source: fx.Node, box: dict[int, Interval]) -> fx.Node:
        key = source, *box.items()
        if key not in self._constants:
            tensor = attribute(source).detach()
            for axis, (lo, hi) in box.items():
                tensor = tensor.index_select(axis, torch.arange(lo, hi) % tensor.shape[axis])
            self._constants[key] = made = emit_constant(self.graph, f"{source.target}_part", tensor)
            made.meta = {**source.meta, **made.meta}
        return self._constants[key]

    def gather(self, like: fx.Node, x: fx.Node, axis: int, positions: np.ndarray | fx.Node) -> fx.Node:
        if not isinstance(positions, fx.Node):
            positions = self.constant("tile_positions", torch.tensor(positions, dtype=torch.int32))
        shape = resized(val(x).shape, axis, val(positions).shape[0])
        return self.add(like, shape, aten.index_select.default, x, axis, positions)

    def pad(self, like: fx.Node, x: fx.Node, zeros: dict[int, tuple[int, int]]) -> fx.Node:
        shape = [size + sum(zeros.get(axis, ())) for axis, size in enumerate(val(x).shape)]
        amounts = [n for axis in reversed(range(min(zeros), len(shape))) for n in zeros.get(axis, (0, 0))]
        return self.add(like, shape, aten.constant_pad_nd.default, x, amounts)

    def resample(
        self, like: fx.Node, x: fx.Node, axis: int, positions: np.ndarray, weights: np.ndarray
    ) -> fx.Node:
        """The sum over the rows of `positions` of the elements there, times their `weights`."""
        terms = [self.gather(like, x, axis, row) for row in positions]
        if len(terms) == 1:
            return terms[0]
        shape, total = val(terms[0]).shape, None
        for term, row in zip(terms, weights):
            factor = torch.tensor(row, dtype=val(x).dtype).reshape(-1, *[1] * (len(shape) - axis - 1))
            term = self.add(like, shape, aten.mul.Tensor, term, self.constant("resize_weights", factor))
            total = term if total is None else self.add(like, shape, aten.add.Tensor, total, term)
        return total


def _below_itself(x: torch.Tensor) -> torch.Tensor:
    total = x.float().sum()
    return total < total
