"""Turns torch calls on fake tensors into nodes of a graph, at its insertion point."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import sympy
import torch
from torch import fx

from ...core.aliases import Raw
from ...core.sizes import evaluate
from ...ir import meta
from ...ir.analysis.values import call_key
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, emit, emit_constant, fake_mode, faking, val
from ...ir.symbolic.printer import as_python
from ...ir.traits import may_draw
from ...ir.transforms.subgraph import splice, trace_function
from .padded import require

aten = torch.ops.aten


class Recorder(private.TorchDispatchMode):
    """Unlike a trace, it adds to a graph that exists, and gives equal calls one node."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.graph, self.mode = graph, fake_mode(graph)
        #: The node whose origin new nodes get.
        self.like: fx.Node = graph.output_node()
        #: The dynamic axes of the inputs: each one's size, and where it can be read.
        self.axes: dict[sympy.Basic, tuple[torch.SymInt, fx.Node, int]] = {
            size.node.expr: (size, node, axis)
            for node in graph.find_nodes(op="placeholder")
            for axis, size in enumerate(val(node).shape)
            if isinstance(size, torch.SymInt)
        }
        self._values: dict[fx.Node, Raw] = {}
        self._nodes: dict[object, fx.Node] = {}
        self._calls: dict[object, fx.Node] = {}

    @contextlib.contextmanager
    def before(self, node: fx.Node) -> Iterator[None]:
        """Record. Below autograd, operators such as `linear` arrive whole."""
        self.like = node
        unreported = self.mode.shape_env.ignore_fresh_unbacked_symbols()
        with self.graph.inserting_before(node), unreported, faking(self.mode), private.BelowAutograd(), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with private.disable_current_modes(), torch.inference_mode(False):
            yield

    def value(self, node: fx.Node) -> Raw:
        """What stands for `node` in recorded calls."""
        if node not in self._values:
            found = val(node)
            if isinstance(found, (list, tuple)):
                parts = [emit(self.graph, node, operator.getitem, node, i) for i in range(len(found))]
                found = list(map(self.value, parts))
            elif isinstance(found, torch.Tensor):  # a tensor of its own, as nodes may share their values
                with self.paused(), faking(self.mode):
                    found = torch.empty(found.shape, dtype=found.dtype)
                self._nodes[id(found)] = node
            elif isinstance(found, SYMBOLIC):
                self._nodes.setdefault(found.node.expr, node)
            self._values[node] = found
        return self._values[node]

    def node(self, value: Raw) -> Raw:
        """`value` as an argument of a node."""
        if isinstance(value, (list, tuple)):
            return [self.node(item) for item in value]
        if isinstance(value, torch.Tensor):
            if id(value) in self._nodes:
                return self._nodes[id(value)]
            require(not isinstance(value, private.FakeTensor))
            with self.paused():
                return emit_constant(self.graph, "constant", value)
        if not isinstance(value, SYMBOLIC):
            return value
        if (expression := value.node.expr).is_number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._nodes:
            self._nodes[expression] = self._size(value)
        return self._nodes[expression]

    def _size(self, size: torch.SymInt | torch.SymFloat | torch.SymBool) -> fx.Node:
        expression = size.node.expr
        if expression in self.axes:
            made = self.graph.call_function(aten.sym_size.int, self.axes[expression][1:])
        else:
            names = {symbol: str(symbol) for symbol in expression.free_symbols}
            require((text := as_python(expression, names)) is not None and names.keys() <= self.axes.keys())
            sizes = {name: self.node(self.axes[symbol][0]) for symbol, name in sorted(names.items(), key=str)}
            made = self.graph.call_function(evaluate, (text, sizes))
        meta.inherit(made, self.like, size)
        return made

    def traced(self, function: Callable[..., Raw], *args: Raw) -> Raw:
        """`function(*args)` for a function that is not ours, and so may write in place."""
        leaves, layout = private.tree_flatten(args)
        given = [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]

        def flat(*fakes: Raw) -> Raw:
            rest = iter(fakes)
            filled = [next(rest) if isinstance(leaf, (torch.Tensor, *SYMBOLIC)) else leaf for leaf in leaves]
            return function(*layout.unflatten(filled))

        with self.paused():
            results = splice(self.graph, trace_function(flat, given, self.mode), self.node(given), self.like)
        return fx.map_arg(results, self.value)

    def __torch_dispatch__(
        self,
        op: private.OpOverload,
        types: object,
        args: Sequence[Raw] = (),
        kwargs: Mapping[str, Raw] | None = None,
    ) -> Raw:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.name().startswith(("aten::sym_", "aten::is_contiguous")):
            return op(*args, **kwargs)
        with self.paused():
            args, kwargs = self.node(args), {name: self.node(value) for name, value in kwargs.items()}
            key = call_key(op, args, kwargs)
            if key not in self._calls or may_draw(op):
                self._calls[key] = emit(self.graph, self.like, op, *args, **kwargs)
            made = self.value(self._calls[key])
        return tuple(made) if len(private.schema(op).returns) > 1 else made
