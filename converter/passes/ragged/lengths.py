"""For each size that depends on data: its value as a tensor, and the bound that it is padded to."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...core.aliases import Raw
from ...ir.graph import SYMBOLIC, Size, at_most, origin, smallest, statically_known, upper_bound, val
from ...ir.symbolic.arithmetic import operation_of
from ...ir.symbolic.integer_forms import as_number, integers_in, is_rounded, rounded
from ...ir.transforms.emit_scalar import emit_number
from .finding import symbols
from .padded import Count, Unpaddable, least, most, require, take
from .recorder import Recorder

#: The least and the most that a number can be, in terms of the inputs' shapes. None where it has no bound.
Span = tuple[Size | None, Size | None]

#: PyTorch's own bound for a size of which it knows nothing is near the largest int64.
_HUGE = 2**31
_MAX_TABLE = 2**20


def expression(number: Raw) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


class Lengths:
    def __init__(
        self, recorder: Recorder, max_length: int | None, check: Callable[[Tensor, str], None]
    ) -> None:
        self._recorder, self._max_length, self._check = recorder, max_length, check
        self._env = recorder.mode.shape_env
        self._exact: dict[sympy.Basic, Size] = {symbol: size for symbol, (size, *_) in recorder.axes.items()}
        self._values: dict[sympy.Basic, Tensor] = {}
        #: The tensors that the model reads numbers from.
        self._items: dict[sympy.Basic, fx.Node] = {}
        self._limits: dict[sympy.Basic, Size] = {}
        self._capacities: dict[sympy.Basic, Size] = {}
        #: What the model or the tracer has asserted, by the symbols in it. Capture has made each a check.
        self._asserted = collections.defaultdict(list)
        for checks in self._env.deferred_runtime_asserts.values():
            for condition in (self._env.replace(check.expr) for check in checks):
                if isinstance(condition, (sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt, sympy.Eq)):
                    self._asserted[frozenset(free_unbacked_symbols(condition))].append(condition)

    def knows(self, number: Raw) -> bool:
        symbols = free_unbacked_symbols(expression(number))
        return all(s in self._values or s in self._exact or s in self._items for s in symbols)

    def read_from(self, symbol: sympy.Symbol, source: fx.Node) -> None:
        self._items.setdefault(symbol, source)

    def define(self, symbol: sympy.Basic, count: Count, capacity: Size | None = None) -> None:
        require(symbol.is_Symbol)
        if not isinstance(count, Tensor) or statically_known(capacity == 0):
            self._exact[symbol] = 0 if isinstance(count, Tensor) else count
            return
        self._values[symbol] = count
        if capacity is not None:
            self._limits[symbol] = capacity
        # Bounds also follow from the range that PyTorch has for a symbol, which no assertion need back.
        high, backed = self._computed_span(symbol)[1], [capacity, *self._asserted_bounds(symbol)]
        if high is not None and not any(n is not None and at_most(n) <= high for n in backed):
            problem = f"On these inputs a length exceeds {high}, which tracing took for its bound"
            self._check(count <= high, f"{problem}, {origin(self._recorder.like)}")

    def value(self, number: Raw) -> Count:
        """The value of a symbolic number: a tensor if it depends on data, and otherwise a size."""
        if not isinstance(number, SYMBOLIC):
            return number
        require(self.knows(number))
        if not self._varies(wanted := number.node.expr):
            return self._evaluate(wanted)
        return self._tensor(wanted)

    def truth(self, condition: sympy.Basic) -> Tensor | None:
        """A condition as a bool tensor. None if it has a number from data that has not been computed yet."""
        condition = self._env.replace(condition)
        for node in self._recorder.graph.find_nodes(op="call_function", target=torch.ops.aten.item.default):
            symbol = expression(val(node))
            if symbol in condition.free_symbols and not self.knows(symbol) and not symbols(val(node.args[0])):
                self.read_from(symbol, node.args[0])
        return self._tensor(condition) if self.knows(condition) else None

    def capacity(self, size: Size) -> Size:
        """The size of an axis with its padding."""
        if not isinstance(size, torch.SymInt):
            return size
        require(self.knows(size))
        if not self._varies(wanted := size.node.expr):
            return self._evaluate(wanted)
        if wanted not in self._capacities:
            if self._span(wanted)[1] is None:
                self._impose_limit(wanted)
            self._capacities[wanted] = most(self._span(wanted)[1], 0)
        return self._capacities[wanted]

    def bound(self, number: Raw) -> Size | None:
        """The most that a number can be, if that is known."""
        return self._span(expression(number))[1]

    def _impose_limit(self, length: sympy.Basic) -> None:
        if self._max_length is None:
            raise Unpaddable(
                "has no known bound. Give one with max_length=, or with torch._check in the model"
            )
        # The limit is for the number that the model found, and lengths such as `256 * n` follow from it.
        free = [s for s in free_unbacked_symbols(length) if self._span(s)[1] is None]
        limited = free[0] if len(free) == 1 and free[0].is_integer else length
        self._limits[limited] = self._max_length
        if self._span(length)[1] is None:
            del self._limits[limited]
            self._limits[limited := length] = self._max_length
        self._check(
            self._tensor(limited) <= self._max_length,
            f"On these inputs a length exceeds max_length={self._max_length}, {origin(self._recorder.like)}\n"
            "Convert again with a larger max_length.",
        )

    def _varies(self, part: sympy.Basic) -> bool:
        return not part.free_symbols <= self._exact.keys()

    def _evaluate(self, part: sympy.Basic) -> Size:
        return as_number(part, self._exact)

    def _tensor(self, wanted: sympy.Basic) -> Tensor:
        recorder = self._recorder

        def known(part: sympy.Basic) -> fx.Node | None:
            if part in self._items and part not in self._values:
                dtype = torch.int64 if part.is_integer else torch.float32
                self._values[part] = recorder.value(self._items[part]).reshape(()).to(dtype)
            elif part.is_Symbol and part not in self._values:
                self._values[part] = torch.scalar_tensor(self._exact[part], dtype=torch.int64)
            return recorder.node(self._values[part]) if part in self._values else None

        if wanted not in self._values:
            for symbol in sorted(wanted.free_symbols, key=str):
                known(symbol)
            for part in sympy.postorder_traversal(wanted):
                if (
                    is_rounded(part)
                    and part not in self._values
                    and all(s.is_integer for s in part.free_symbols)
                ):
                    self._values[part] = self._rounded(part)
            with recorder.paused():
                self._values[wanted] = recorder.value(
                    emit_number(recorder.graph, recorder.like, wanted, known)
                )
        return self._values[wanted]

    def _rounded(self, part: sympy.Basic) -> Tensor:
        """A rounded float such as `int(0.3 * n)`, exactly as Python gives it.

        float32 would be wrong for some `n`, so the result is computed in integers or looked up in a table.
        """
        floats = (float(number).as_integer_ratio()[1] for number in part.atoms(sympy.Float))
        divides = any(operation_of(term).name == "div" for term in sympy.preorder_traversal(part))
        if not divides and max(floats, default=1) <= 2**16:  # Python's own arithmetic is exact
            return self._tensor(rounded(part))
        key, *others = integers_in(part.args[0])
        if self._span(key)[1] is None:
            self._impose_limit(key)
        low, high = self._span(key)
        require(not others and low is not None and high is not None)
        first, last = smallest(low), upper_bound(high)
        require(last - first <= _MAX_TABLE)
        with self._recorder.paused():
            table = torch.tensor([_worked_out(part, key, n) for n in range(first, last + 1)])
        table = self._recorder.value(self._recorder.node(table))
        return take(table, 0, (self._tensor(key) - first).reshape(1)).reshape(())

    def _span(self, part: sympy.Basic) -> Span:
        if not self._varies(part):
            return (exact := self._evaluate(part)), exact
        low, high = self._computed_span(part)
        return low, _tightest(least, [high, self._limits.get(part), *self._asserted_bounds(part)])

    def _asserted_bounds(self, part: sympy.Basic) -> list[Size]:
        found = []
        for condition in self._asserted.get(frozenset(free_unbacked_symbols(part)), ()):
            gap = condition.rhs - condition.lhs
            gaps = [gap, -gap] if condition.rel_op == "==" else [gap if "<" in condition.rel_op else -gap]
            for bound in (sympy.expand(part + gap) for gap in gaps):
                if bound.is_integer and not self._varies(bound):
                    found.append(self._evaluate(bound) - int(condition.rel_op in "<>"))
        return found

    def _computed_span(self, part: sympy.Basic) -> Span:
        operation = operation_of(part)
        kind, function = operation.name, operation.python
        if part.is_Symbol:
            known = self._env.var_to_range[part]
            low, high = (
                int(n) if n.is_Integer and abs(n) < _HUGE else None for n in (known.lower, known.upper)
            )
            return (0 if low is None and part in self._values and part not in self._items else low), high
        if kind == "mul" and (factor := part.as_coeff_Mul()[0]) != 1:
            ends = [
                None if n is None else n * self._evaluate(factor) for n in self._span(part.as_coeff_Mul()[1])
            ]
            return (ends[0], ends[1]) if factor > 0 else (ends[1], ends[0])
        lows, highs = zip(*map(self._span, part.args))
        natural = all(low is not None and statically_known(low >= 0) for low in lows)
        if function is None:
            return None, None
        if kind == "add" or (kind == "mul" and natural):
            return _all_of(function, lows), _all_of(function, highs)
        if kind == "min":
            return _all_of(least, lows), _tightest(least, highs)
        if kind == "max":
            return _tightest(most, lows), _all_of(most, highs)
        if operation.rounds or kind in ("identity", "float"):
            return _rising(function, lows[0], highs[0])
        divides = (
            kind in ("floordiv", "div") and not self._varies(part.args[1]) and statically_known(lows[1] > 0)
        )
        if divides or (kind == "pow" and natural and part.args[1].is_Integer):
            return _rising(lambda n: function(n, lows[1]), lows[0], highs[0])
        if kind == "floordiv" and natural:
            return 0, highs[0]
        if kind == "mod" and highs[1] is not None and lows[1] is not None:
            return (0, highs[1] - 1) if statically_known(lows[1] >= 0) else (None, None)
        return None, None


def _worked_out(part: sympy.Basic, key: sympy.Basic, value: int) -> int:
    try:
        return as_number(part, {key: value})
    except ZeroDivisionError:
        return 0


def _rising(function: Callable[[Size], Size], low: Size | None, high: Size | None) -> Span:
    return None if low is None else function(low), None if high is None else function(high)


def _all_of(combine: Callable[[Size, Size], Size], ends: Sequence[Size | None]) -> Size | None:
    return None if any(end is None for end in ends) else functools.reduce(combine, ends)


def _tightest(choose: Callable[[Size, Size], Size], ends: Sequence[Size | None]) -> Size | None:
    known = [end for end in ends if end is not None]
    return functools.reduce(choose, known) if known else None
