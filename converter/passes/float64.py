"""Decides what becomes of float64, which TensorRT lacks.

fp32 in its place is harmless as long as each error stays small beside the result, which holds for products,
quotients and smooth functions. A difference can cancel all but the error, as in `mean(x * x) - mean(x) ** 2`,
and a comparison can fall the other way. A model that casts to float64 does so for just these steps. So they
are computed in int64 where their operands are integers, such as timestamps. They stay in fp32 where that is
provably harmless. Otherwise they are refused, unless the user accepts fp32 with `truncate_double=True`.
"""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import fx

from ..capture import Capture
from ..core.options import Options
from ..ir import meta
from ..ir.analysis.intervals import Intervals
from ..ir.graph import arguments, attribute, called, copy_module, emit, finish, in_float64, is_constant, val
from ..ir.traits import Access, Family, in_family, is_matrix, moves, traits

aten = torch.ops.aten

_REFUSAL = (
    "it is in float64, and could lose all its digits in fp32, which is the widest that TensorRT has; "
    "truncate_double=True (--truncate-double) accepts that"
)
_DIFFERENCES = ("add", "sub", "rsub")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "isclose", "searchsorted", "bucketize")
_SUMS = ("sum", "mean", "nansum", "nanmean", "cumsum", "trace", "dot", "index_add", "scatter_add")
#: These take the differences of one operand's elements.
_CENTRING = ("diff", "var", "std", "var_mean", "std_mean", "cdist", "pdist", "frac")
#: These give the very values of their operands, or their negatives.
_PICKING = ("neg", "abs", "maximum", "minimum", "amax", "amin", "clamp", "where", "masked_fill", "relu")
_ON_INTEGERS = {
    *_DIFFERENCES,
    *_COMPARISONS[:6],
    *_PICKING,
    "diff",
    "sum",
    "cumsum",
    "remainder",
    "floor_divide",
}


def narrow_float64(captured: Capture, options: Options) -> Capture:
    if not any(map(in_float64, captured.graph.graph.nodes)):
        return captured
    module = copy_module(captured.graph)
    _compute_integers_in_int64(module.graph)
    module = finish(module)
    analysis = _Exactness()
    for node in filter(in_float64, module.graph.nodes):
        if analysis.loses_digits(node) and not options.truncate_double:
            meta.REFUSED.set(node, _REFUSAL)
    return dataclasses.replace(captured, graph=module)


def _is_float64(argument: object) -> bool:
    return isinstance(argument, fx.Node) and getattr(val(argument), "dtype", None) is torch.float64


def _compute_integers_in_int64(graph: fx.Graph) -> None:
    """`t.double().diff()` becomes `t.diff().double()`, which is exact."""
    integers: dict[fx.Node, fx.Node] = {}

    def as_integer(value: object) -> object:
        if isinstance(value, float):
            return int(value) if value.is_integer() and abs(value) < 2**62 else None
        if isinstance(value, (list, tuple)):
            return None if None in (items := [*map(as_integer, value)]) else items
        is_float = isinstance(value, fx.Node) and getattr(val(value), "dtype", torch.int64).is_floating_point
        return integers.get(value) if is_float else value

    for node in [node for node in graph.nodes if node.op == "call_function" and in_float64(node)]:
        with graph.inserting_before(node):
            if called(node) == "_to_copy":
                source = as_integer(node.args[0])
                if source is not None and _is_float64(node):
                    integers[node] = emit(graph, node, aten._to_copy.default, source, dtype=torch.int64)
                elif source is not None and val(node).dtype is not torch.bool:
                    node.update_arg(0, source)
                continue
            given = [arg for arg in node.args if arg is not None]
            exact = called(node) in _ON_INTEGERS or (moves(node) and torch.is_tensor(val(node)))
            plain = not any(isinstance(v, (float, fx.Node, torch.dtype)) for v in node.kwargs.values())
            if not (exact and plain) or None in map(as_integer, given) or _divides_by_a_tensor(node):
                continue
            made = emit(graph, node, node.target, *map(as_integer, node.args), **node.kwargs)
            if _is_float64(node):
                wide = emit(graph, node, aten._to_copy.default, made, dtype=torch.float64)
                integers[wide], made = made, wide
            node.replace_all_uses_with(made)


def _divides_by_a_tensor(node: fx.Node) -> bool:
    """Zero would give NaN in float64, and nothing sensible in int64."""
    return in_family(node, Family.DIVIDES) and (isinstance(node.args[1], fx.Node) or not node.args[1])


class _Exactness:
    """Knows which float64 tensors hold values that fp32 has exactly. It is asked in the graph's order."""

    def __init__(self) -> None:
        self._rounded: set[fx.Node] = set()
        self._intervals = Intervals()

    def loses_digits(self, node: fx.Node) -> bool:
        if _is_float64(node) or isinstance(val(node), (list, tuple)):
            self._rounded |= set() if self._stays_exact(node) else {node}
        if node.op != "call_function":
            return False
        name, operands = called(node), node.args[:2]
        if name in _DIFFERENCES:
            return not (self._all_exact(operands) or self._cannot_cancel(node) or self._is_rotation(node))
        if name in _COMPARISONS:
            return not self._all_exact(operands) and 0 not in [
                n for n in operands if not isinstance(n, fx.Node)
            ]
        if name in _SUMS or traits(node).access in (Access.POOL, Access.ADAPTIVE_POOL) or is_matrix(node):
            terms = [n for n in node.all_input_nodes if _is_float64(n)]
            return "max" not in name and not all(self._intervals(n).within(0, math.inf) for n in terms)
        if (
            name in _CENTRING
            or in_family(node, Family.NORM | Family.STEPPED)
            or self._rounds_to_integers(node)
        ):
            once = name != "diff" or arguments(node)["n"] == 1
            return name != "rms_norm" and not (once and self._all_exact(node.all_input_nodes))
        return name.startswith(("linalg_", "addc", "lerp", "cross")) and "norm" not in name

    def _stays_exact(self, node: fx.Node) -> bool:
        if is_constant(node):
            tensor = attribute(node)
            return bool((tensor.float().double() == tensor).all())
        if node.op != "call_function":
            return False
        if called(node) == "_to_copy" and not val(node.args[0]).is_floating_point():
            return self._intervals(node.args[0]).within(-(2**24), 2**24)
        if called(node) == "arange" and not any(isinstance(val(arg), float) for arg in node.args):
            return self._intervals(node).within(-(2**24), 2**24)
        picks = moves(node) or called(node) in _PICKING or traits(node).access is Access.FILL
        return picks and self._all_exact(node.args)

    def _all_exact(self, operands: object) -> bool:
        if isinstance(operands, (list, tuple)):
            return all(map(self._all_exact, operands))
        if isinstance(operands, float):  # a small constant's rounding is no more than that of a number near 1
            return abs(operands) <= 1 or float(torch.tensor(operands, dtype=torch.float32)) == operands
        if isinstance(operands, int):
            return abs(operands) <= 2**24 or float(torch.tensor(operands, dtype=torch.float32)) == operands
        if isinstance(operands, fx.Node) and getattr(val(operands), "dtype", None) in (
            torch.int64,
            torch.int32,
        ):
            return self._intervals(operands).within(-(2**24), 2**24)
        return operands not in self._rounded

    def _cannot_cancel(self, node: fx.Node) -> bool:
        a, b = map(self._intervals, node.args[:2])
        b = b * self._intervals(arguments(node).get("alpha", 1) * (1 if called(node) == "add" else -1))
        return any(a.within(*side) and b.within(*side) for side in ((0, math.inf), (-math.inf, 0)))

    def _is_rotation(self, node: fx.Node) -> bool:
        """`x * cos - y * sin` errs no more than if `x` and `y`, which were fp32, were rounded again."""

        def is_term(term: object) -> bool:
            if not isinstance(term, fx.Node) or called(term) != "mul":
                return False
            factors = (term.args, term.args[::-1])
            return any(self._all_exact(x) and self._intervals(y).within(-1, 1) for x, y in factors)

        return all(map(is_term, node.args[:2]))

    @staticmethod
    def _rounds_to_integers(node: fx.Node) -> bool:
        return called(node) == "_to_copy" and val(node).dtype in (torch.int64, torch.int32, torch.uint8)
