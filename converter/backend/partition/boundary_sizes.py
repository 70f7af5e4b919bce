"""Sizes that cross from piece to piece.

Every size is an expression over named axes: the user's, and one for each size that an operator such as
`nonzero` finds in the data. PyTorch pieces pass these as integers. An engine can only read a size from the
shape of an input, so each axis also has a carrier: a tensor that has it as a dimension.
"""

from __future__ import annotations

import copy
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import sympy
import torch
from torch import fx
from torch.fx.node import Argument

from ...core._trt import DTYPES
from ...core.errors import FormatError
from ...core.sizes import Range, evaluate
from ...core.spec import MAX_RANK
from ...core.text import dtype_name, unique
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Size, Symbolic, arguments, emit, fake_mode, op_name, val
from ...ir.guards import Guards

aten = torch.ops.aten

_SHAPE_READERS = (aten.sym_size.int, aten.sym_numel.default)
#: An engine reserves memory for the largest size, so a very loose bound is as bad as none.
_MAX_BYTES = 2**30
_MAX_POINTS = 4096


def tensors(value: Argument) -> list[torch.Tensor]:
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def sizes(value: Argument) -> Iterator[Symbolic]:
    """The symbolic numbers in a fake value, and in the shapes of its tensors."""
    for leaf in private.tree_leaves(value):
        yield from (n for n in getattr(leaf, "shape", [leaf]) if isinstance(n, SYMBOLIC))


def symbols(value: Argument) -> list[sympy.Symbol]:
    return sorted({s for number in sizes(value) for s in number.node.expr.free_symbols}, key=str)


def axis_of(value: Argument, symbol: sympy.Symbol) -> int | None:
    """The dimension of a tensor whose size is just `symbol`."""
    shape = value.shape if isinstance(value, torch.Tensor) else ()
    return next((i for i, n in enumerate(shape) if isinstance(n, SYMBOLIC) and n.node.expr == symbol), None)


class Axes:
    """Rewrites a graph so that it reads each axis at one node, and computes other sizes from those."""

    def __init__(self, graph: fx.Graph, guards: Guards, taken: set[str]) -> None:
        self._graph, self._env = graph, fake_mode(graph).shape_env
        #: As the capture's, plus the sizes from data. Only those with a bound are in `guards.axes`.
        self.guards = copy.copy(guards)
        self.guards.env, self.guards.axes, self.guards.names = self._env, {**guards.axes}, {**guards.names}
        #: For each symbol, the node that is its value, and a tensor that has it as a dimension.
        self.value: dict[sympy.Symbol, fx.Node] = {}
        self.carrier: dict[sympy.Symbol, fx.Node] = {}
        #: The symbols from data, with the node that first has each.
        self.found: dict[sympy.Symbol, fx.Node] = {}
        #: The calls added to pass sizes on, which only PyTorch can make.
        self.added: set[fx.Node] = set()
        self._covered: dict[int | str, bool] = {}

        nodes = list(graph.nodes)
        in_shapes = set(symbols(tensors(val(nodes))))
        for node in nodes:
            for symbol in symbols(val(node)):
                if symbol not in self.value and (symbol in in_shapes or symbol in guards.names):
                    self._define(symbol, node, taken)
            if node.target in _SHAPE_READERS and node not in self.value.values():
                self._compute_from_axes(node)

    def _define(self, symbol: sympy.Symbol, node: fx.Node, taken: set[str]) -> None:
        value, graph = val(node), self._graph
        axis = axis_of(value, symbol)
        if axis is None and not (isinstance(value, torch.SymInt) and value.node.expr == symbol):
            return
        if symbol not in self.guards.names:
            self.found[symbol] = node
            self.guards.names[symbol] = name = unique("count", taken)
            taken.add(name)
            self._bound(symbol, node.args[0] if op_name(node) == "getitem" else node, axis)
        after = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
        with graph.inserting_before(after.next):
            self.value[symbol] = size = (
                node if axis is None else emit(graph, node, aten.sym_size.int, node, axis)
            )
            self.added.update([] if axis is None else [size])
            if node.op == "placeholder" and not self._wrong_type(value):
                self.carrier[symbol] = node
            elif self.guards.names[symbol] in self.guards.axes:
                self.carrier[symbol] = emit(graph, node, aten.zeros.default, [size, 0], dtype=torch.float32)
                self.added.add(self.carrier[symbol])

    def _bound(self, symbol: sympy.Symbol, call: fx.Node, axis: int | None) -> None:
        """Note the range of a size from data. PyTorch knows some, such as those given to `torch._check`."""
        known, name = self._env.var_to_range[symbol], op_name(call)
        limits = [known.upper]
        if name in ("torchvision.nms", "aten.slice") and axis is not None:
            limits.append(self.most(val(call.args[0]).shape[axis]))
        if name == "aten.slice":
            start, end = (arguments(call)[key] for key in ("start", "end"))
            if isinstance(end, int) and end >= 0:
                limits.append(max(end - start, 0) if isinstance(start, int) and start >= 0 else end)
        if name.startswith(("aten.nonzero", "aten.argwhere", "aten.where", "aten.unique", "aten._unique")):
            limits.append(self.most(val(call.args[0]).numel()))
        lower, upper = int(max(known.lower, 0)), min(limits)
        if max(lower, 1) < upper < 2**31:
            self._env.constrain_symbol_range(symbol, lower, int(upper))
            self.guards.axes[self.guards.names[symbol]] = Range(lower, int(upper), int(upper))

    def most(self, size: Size) -> int | sympy.Expr:
        return (
            size
            if isinstance(size, int)
            else private.bound_sympy(size.node.expr, self._env.var_to_range).upper
        )

    def _compute_from_axes(self, node: fx.Node) -> None:
        """Then no tensor is passed between pieces only for its shape."""
        size, used = self.guards.stored_size(val(node)), symbols(val(node))
        if size != "?" and all(symbol in self.value for symbol in used):
            node.target, node.args = evaluate, (size, {self.guards.names[s]: self.value[s] for s in used})

    def why_no_input(self, value: Argument) -> str | None:
        """Why an engine cannot be given this value, or None if it can."""
        for tensor in tensors(value):
            if reason := self._wrong_type(tensor):
                return reason
            if any(symbol not in self.carrier for symbol in symbols(tensor)):
                return "a size depends on the data, and has no known bound (torch._check can give one)"
            if not all(self._covers(self.guards.stored_size(size), symbols(size)) for size in tensor.shape):
                return "a size of its input does not grow with the dynamic axes, as TensorRT's ranges need"
            if self.from_data(tensor) and self.most(tensor.numel()) * tensor.itemsize > _MAX_BYTES:
                return "a size depends on the data, and its bound is too large (torch._check can lower it)"
        return None

    def from_data(self, value: Argument) -> bool:
        return any(map(self._env.is_unbacked_symint, symbols(tensors(value))))

    @staticmethod
    def _wrong_type(tensor: torch.Tensor) -> str | None:
        if dtype_name(tensor.dtype) not in DTYPES:
            return f"TensorRT has no {dtype_name(tensor.dtype)}"
        if tensor.ndim > MAX_RANK or tensor.layout != torch.strided:
            return f"TensorRT has only dense tensors of up to {MAX_RANK} axes"
        return None

    def _covers(self, size: int | str, used: list[sympy.Symbol]) -> bool:
        """Whether a size stays between its values at the two ends of the axes' ranges."""
        if size not in self._covered:
            ranges = {self.guards.names[s]: self.guards.axes[self.guards.names[s]] for s in used}
            spans = [range(extent.min, extent.max + 1) for extent in ranges.values()]
            points: Iterable[Sequence[int]] = itertools.product(*spans)
            if math.prod(map(len, spans)) > _MAX_POINTS:
                rng = random.Random(0)
                corners = itertools.product(*((span[0], span[-1]) for span in spans))
                points = [*corners, *([rng.choice(span) for span in spans] for _ in range(_MAX_POINTS))]
            ends = [[getattr(extent, end) for extent in ranges.values()] for end in ("min", "max", "opt")]
            try:
                low, high, *rest = (evaluate(size, dict(zip(ranges, p))) for p in (*ends, *points))
                self._covered[size] = 0 <= low <= min(rest) and max(rest) <= high
            except (ArithmeticError, FormatError):
                self._covered[size] = False
        return self._covered[size]
