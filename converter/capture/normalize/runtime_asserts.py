"""What the model asserts about values, and what the tracer assumed of them, as outputs that must be true.

PyTorch rewrites its symbols by what it has assumed: after `n == 5` it knows no `n`. So each condition is
computed from the tensor that the number was read from, and never from a symbolic number.
"""

from __future__ import annotations

import dataclasses
import sys
import traceback
from collections.abc import Container, Iterator, Sequence

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import RuntimeAssert, ShapeEnv

from ...core.errors import CaptureError, Unsupported
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, attribute, called, emit, fake_mode, origin, val
from ...ir.guards import Guards
from ...ir.meta import Origin
from ...ir.symbolic.printer import as_python
from ...ir.transforms.emit_scalar import emit_number
from ..loops.extraction import is_trip
from ..make_fx.source_location import user_line

aten = torch.ops.aten

Places = dict[sympy.Basic, Origin]

_ITEMS = (aten.item.default, aten._local_scalar_dense.default)


def assumed_at(tensors: Sequence[torch.Tensor]) -> Places:
    """The user's line behind each condition so far in the trace of these tensors."""
    places, outside = {}, len(list(traceback.walk_stack(sys._getframe(1))))  # the trace's callers
    for check in _deferred(tensors[0].fake_mode.shape_env) if tensors else ():
        frames = reversed(check.stack.summary()[outside:])
        places[check.expr] = user_line((frame.filename, frame.lineno) for frame in frames)
    return places


def _deferred(env: ShapeEnv) -> list[RuntimeAssert]:
    return [check for checks in env.deferred_runtime_asserts.values() for check in checks]


def add_checks(graph: fx.Graph, guards: Guards, places: Places) -> list[str]:
    """Append a bool of rank 0 to the outputs for each condition, and give the error for each."""
    symbolic = fake_mode(graph).shape_env.var_to_range
    checks = [*(_Assumptions(graph, guards, places).checks() if symbolic else ()), *_asserted(graph)]
    output = graph.output_node()
    output.args = ((*output.args[0], *(node for node, _ in checks)),)
    return [message for _, message in checks]


def emit_condition(like: fx.Node, guards: Guards, condition: sympy.Basic) -> fx.Node | None:
    """At the insertion point, a condition on sizes and values as a bool. None if it cannot be computed."""
    known = _Assumptions(like.graph, guards, {})
    if not condition.free_symbols <= known.sources.keys() | guards.names.keys():
        return None
    try:
        return emit_number(like.graph, like, condition, known.tensor)
    except Unsupported:
        return None


def _asserted(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    for node in [node for node in graph.nodes if called(node) == "_assert_async"]:
        with graph.inserting_before(node):
            holds = emit(graph, node, aten.all.default, node.args[0])
            holds = emit(graph, node, aten._to_copy.default, holds, dtype=torch.bool)
        yield holds, "\n".join([f"An assertion fails on these inputs, {origin(node)}", *node.args[1:]])


def _items(graph: fx.Graph) -> Iterator[tuple[sympy.Symbol, fx.Node]]:
    for node in graph.nodes:
        if node.target in _ITEMS and isinstance(val(node), SYMBOLIC):
            yield from ((symbol, node) for symbol in private.original_expression(val(node)).free_symbols)


def _sizes(graph: fx.Graph) -> Iterator[tuple[sympy.Symbol, fx.Node, int]]:
    """Each axis whose length is a symbol from data."""
    for node in graph.nodes:
        for axis, size in enumerate(getattr(val(node), "shape", ())):
            symbol = private.original_expression(size) if isinstance(size, torch.SymInt) else sympy.true
            if symbol.is_Symbol and size.node.shape_env.is_unbacked_symint(symbol):
                yield symbol, node, axis


def _facts(graph: fx.Graph, items: Container[sympy.Symbol]) -> Iterator[sympy.Basic]:
    """What PyTorch asserts of lengths only to tell itself, as it cannot fail."""
    for symbol, node, axis in (found for found in _sizes(graph) if found[0] not in items):
        yield sympy.Ge(symbol, 0, evaluate=False).canonical
        if node.target is aten.slice.Tensor:
            whole = val(node.args[0]).shape[axis]
            yield sympy.Le(
                symbol, whole.node.expr if isinstance(whole, SYMBOLIC) else whole, evaluate=False
            ).canonical


def _is_trivial(condition: sympy.Basic) -> bool:
    """`min(k, n) <= n`, as for a `topk` of at most `k`."""
    return (
        isinstance(condition, sympy.Le)
        and type(condition.lhs).__name__ == "Min"
        and condition.rhs in condition.lhs.args
    )


def _branches(graph: fx.Graph) -> Iterator[fx.Graph]:
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(branch := attribute(node), fx.GraphModule) and node.users:
            yield branch.graph
            yield from _branches(branch.graph)


class _Assumptions:
    def __init__(self, graph: fx.Graph, guards: Guards, places: Places) -> None:
        self.places = places
        self.graph, self.guards, self.env = graph, guards, fake_mode(graph).shape_env
        self.items = dict(reversed(list(_items(graph))))
        self.sizes = {symbol: (node, axis) for symbol, node, axis in reversed(list(_sizes(graph)))}
        self.sources = {symbol: node for symbol, (node, _) in self.sizes.items()} | self.items
        self.tensors: dict[sympy.Basic, fx.Node] = {}

    def checks(self) -> Iterator[tuple[fx.Node, str]]:
        hidden = {found[0] for side in _branches(self.graph) for found in (*_items(side), *_sizes(side))}
        for condition, place in self.conditions():
            symbols = condition.free_symbols - self.guards.names.keys()
            if symbols & (hidden - self.sources.keys()):
                raise CaptureError(
                    f"A condition on a value inside torch.cond or torch.while_loop cannot be checked, {place}"
                    "\nRead the value before the branch or loop."
                )
            if symbols and symbols <= self.sources.keys():
                sources = {symbol: self.sources[symbol] for symbol in sorted(symbols, key=str)}
                like = max(sources.values())
                try:
                    with self.graph.inserting_before(self.graph.output_node()):
                        holds = emit_number(self.graph, like, condition, self.tensor)
                except Unsupported:
                    raise CaptureError(f"The condition {condition} cannot be checked, {place}") from None
                place = dataclasses.replace(place, module=origin(like).module) if place.file else origin(like)
                yield holds, self.message(condition, place, sources)

    def conditions(self) -> Iterator[tuple[sympy.Basic, Origin]]:
        asserts = [check.expr for check in _deferred(self.env)]
        graphs = [self.graph, *_branches(self.graph)]
        facts = {fact for graph in graphs for fact in _facts(graph, self.items)}
        for condition in asserts:
            if getattr(condition, "canonical", condition) not in facts and not _is_trivial(condition):
                yield condition, self.places.get(condition, Origin())
        # Some operators narrow a symbol's range with no assertion.
        stated = {condition.canonical for condition in asserts if condition.is_Relational}
        for symbol, source in self.items.items():
            known = self.env.var_to_range[symbol]
            is_free = isinstance(val(source), torch.SymBool) or is_trip(source.args[0])
            if not is_free and symbol not in self.env.replacements:
                for relation, end in (sympy.Ge, known.lower), (sympy.Le, known.upper):
                    condition = relation(symbol, end, evaluate=False)
                    if end.is_Integer and abs(end) < 2**62 and condition.canonical not in stated:
                        yield condition, Origin()

    def tensor(self, symbol: sympy.Basic) -> fx.Node | None:
        if symbol.is_Symbol and symbol not in self.tensors:
            self.tensors[symbol] = self.item(symbol) if symbol in self.items else self.axis(symbol)
        return self.tensors.get(symbol)

    def item(self, symbol: sympy.Symbol) -> fx.Node:
        """A copy made where the model reads the value, as it may write to the tensor afterwards."""
        node, graph = self.sources[symbol], self.graph
        with graph.inserting_before(node):
            dtype = torch.int64 if symbol.is_integer else torch.float32
            copy = emit(graph, node, aten._to_copy.default, node.args[0], dtype=dtype)
            return emit(graph, node, aten.reshape.default, copy, [])

    def axis(self, symbol: sympy.Symbol) -> fx.Node:
        graph, wanted = self.graph, self.env.replace(symbol)
        like = next(iter(self.sources.values()), None) or next(n for n in graph.nodes if meta.ORIGIN.on(n))
        place = self.sizes.get(symbol) or next(
            (node, axis)
            for node in graph.find_nodes(op="placeholder")
            for axis, size in enumerate(val(node).shape)
            if isinstance(size, torch.SymInt) and size.node.expr == wanted
        )
        size = emit(graph, like, aten.sym_size.int, *place)
        return emit(graph, like, aten.scalar_tensor.default, size, dtype=torch.int64)

    def message(self, condition: sympy.Basic, place: Origin, sources: dict[sympy.Symbol, fx.Node]) -> str:
        names = {symbol: f"value{i + 1}" if len(sources) > 1 else "value" for i, symbol in enumerate(sources)}
        text = as_python(condition, self.guards.names | names) or condition
        lines = [f"The engine is right only where {text}, which these inputs break. That is required {place}"]
        for symbol, node in sources.items():
            lines.append(
                f"{names[symbol]!r} is {'read' if symbol in self.items else 'a length found'} {origin(node)}"
            )
        return "\n".join(lines)
