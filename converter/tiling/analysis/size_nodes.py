"""Nodes for dynamic sizes, computed from the shapes of the inputs alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import sympy
import torch
from torch import fx

from ...core.errors import FormatError
from ...core.sizes import parse
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Size, statically_known, val
from ...ir.meta import Origin
from ...ir.symbolic.printer import as_python

#: The longest range of an axis whose sizes are tried one by one.
_MAX_POINTS = 200_000


def _as_node(function: Callable[[float], int]) -> Callable[..., fx.Proxy]:
    return staticmethod(lambda x, dtype: x.tracer.create_proxy("call_function", function, (x,), {}))


class _Arithmetic(private.PythonReferenceAnalysis):
    """With the roundings that a proxy has no methods for."""

    trunc_to_int = _as_node(math.trunc)
    floor_to_int = _as_node(math.floor)
    ceil_to_int = _as_node(math.ceil)
    round_to_int = _as_node(round)


class Symbols:
    """Makes the node for a dynamic size from the shapes of the graph's inputs.

    Reading it from an inner tensor's shape would keep that tensor whole.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.tracer = fx.proxy.GraphAppendingTracer(graph)
        self.made: dict[sympy.Expr, fx.Proxy] = {}
        self.homes = {
            size.node.expr: (node, axis)
            for node in reversed(graph.find_nodes(op="placeholder"))
            for axis, size in enumerate(getattr(val(node), "shape", ()))
            if isinstance(size, torch.SymInt) and size.node.has_hint()
        }

    def knows(self, size: Size) -> bool:
        return not isinstance(size, SYMBOLIC) or size.node.expr.free_symbols <= self.homes.keys()

    def knows_all(self, node: fx.Node) -> bool:
        """Whether every size of a node's arguments and result follows from the inputs' shapes."""
        return all(
            self.knows(size) for x in (node, *node.all_input_nodes) for size in getattr(val(x), "shape", ())
        )

    def __call__(self, size: Size) -> float | fx.Node:
        """A number, or a node at or before the graph's insertion point."""
        if not isinstance(size, SYMBOLIC):
            return size
        if (expression := size.node.expr).is_number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self.made:
            start = self.graph.call_function(int)
            for symbol in sorted(expression.free_symbols - self.made.keys(), key=str):
                node = self.graph.call_function(torch.ops.aten.sym_size.int, self.homes[symbol])
                meta.reset(node, Origin(), val(node.args[0]).shape[node.args[1]])
                self.made[symbol] = fx.Proxy(node, self.tracer)
            self.made[expression] = private.sympy_interp(_Arithmetic, self.made, expression)
            node = start.next
            while node.op == "call_function" and node is not self.made[expression].node.next:
                if not meta.VAL.on(node):
                    meta.reset(node, Origin(), node.target(*val(node.args)))
                node = node.next
            self.graph.erase_node(start)
        return self.made[expression].node


def every_value(*sizes: Size) -> np.ndarray | None:
    """A row for each size, and a column for each length of the one dynamic axis that they follow."""
    dynamic = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = {symbol for node in dynamic for symbol in node.expr.free_symbols}
    if not symbols:
        return np.array([[int(size)] for size in sizes])
    symbol = symbols.pop()
    span = dynamic[0].shape_env.var_to_range[symbol]
    texts = [as_python(s.node.expr, {symbol: "n"}) if isinstance(s, torch.SymInt) else str(s) for s in sizes]
    if None in texts or span.lower < 0 or span.upper > _MAX_POINTS:
        return None
    least = 1 if span.lower <= 2 else int(span.lower)  # PyTorch's range leaves out 1
    try:
        return np.array([_values(text, least, int(span.upper)) for text in texts])
    except (ArithmeticError, ValueError, FormatError):
        return None


@functools.lru_cache(maxsize=64)
def _values(text: str, least: int, most: int) -> np.ndarray:
    function = parse(text)
    return np.array([function({"n": n}) for n in range(least, most + 1)])


def quotient(size: Size, other: Size) -> sympy.Expr:
    """With each division taken as exact that the trace has found to leave no remainder."""

    def exact(size: Size) -> sympy.Expr:
        if not isinstance(size, torch.SymInt):
            return sympy.Integer(size)
        even = {remainder.args for remainder in size.node.shape_env.divisible}
        return size.node.expr.replace(
            lambda e: isinstance(e, private.FloorDiv) and e.args in even, lambda e: e.args[0] / e.args[1]
        )

    return exact(size) / exact(other)


def same(size: Size, other: Size) -> bool:
    if isinstance(size, int) or isinstance(other, int):
        return statically_known(size == other)
    return quotient(size, other) == 1 or statically_known(size == other)
