"""Sets of dynamic sizes, and what holds on all of one.

Sympy proves little about quotients and remainders. Ranges are finite, so a condition is computed at every
size at once. Where there are too many for that, it is computed at some, and that is not called a proof.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy

from ..compat import private
from .arithmetic import NotComputable, from_the_left, literal, translate

Bounds = tuple[float, float]
Point = dict[sympy.Symbol, int]

MAX_POINTS = 1 << 22
#: Above this, sizes that a condition cannot tell apart are tried once.
_FEW_POINTS = 1 << 14


@dataclass(frozen=True)
class Table:
    """Some expressions at the points of a region, from the smallest sizes up."""

    columns: tuple[np.ndarray, ...]
    #: Whether it has every combination of values that they take there.
    complete: bool

    def only_value(self) -> int | float | None:
        """The value of the first expression, if that is proven to be the same at every point."""
        values = self.columns[0]
        return values[0].item() if self.complete and len(values) and values.min() == values.max() else None


@dataclass(frozen=True)
class Region:
    """The values of some symbols that lie within their bounds and meet some conditions. It is not empty."""

    bounds: Callable[[sympy.Symbol], Bounds]
    conditions: tuple[sympy.Basic, ...] = ()

    @classmethod
    def within(cls, ranges: Mapping[sympy.Symbol, private.ValueRanges]) -> Region:
        """All that PyTorch's ranges allow."""

        return cls(lambda symbol: _bounds(ranges.get(symbol) if symbol.is_integer else None))

    def given(self, *conditions: sympy.Basic) -> Region:
        return Region(self.bounds, self.conditions + conditions)

    def table(self, *expressions: sympy.Basic) -> Table:
        return _table(expressions, *self._about(expressions))

    def decide(self, condition: sympy.Basic) -> bool | None:
        """The condition's value, if that is proven to be the same all over the region."""
        if condition in (sympy.true, sympy.false):
            return bool(condition)
        # Conditions that tie it to other symbols are slow to try, and can hide what its own ranges prove.
        symbols = symbols_in(condition)
        own = Region(self.bounds, tuple(c for c in self.conditions if symbols_in(c) <= symbols))
        known = _decide(condition, *own._about([condition]))
        return _decide(condition, *self._about([condition])) if known is None else known

    def refutes(self, condition: sympy.Basic) -> bool:
        """Whether a point is known at which the condition does not hold."""
        return not self.table(condition).columns[0].all()

    def equal(self, a: sympy.Basic | int, b: sympy.Basic | int) -> bool:
        return a == b or self.decide(sympy.Eq(a, b, evaluate=False)) is True

    def point(self, *symbols: sympy.Symbol) -> Point | None:
        """The first known values of these symbols, and of those that the conditions tie to them."""
        tied = [symbol for symbol, _ in self._about(symbols)[1]]
        columns = self.table(*tied).columns
        return {s: int(column[0]) for s, column in zip(tied, columns)} if tied and len(columns[0]) else None

    def _about(
        self, expressions: Sequence[sympy.Basic]
    ) -> tuple[tuple[sympy.Basic, ...], tuple[tuple[sympy.Symbol, Bounds], ...]]:
        """The conditions that bear on these expressions, and the bounds of all symbols in either."""
        symbols, count = set[sympy.Symbol]().union(*map(symbols_in, expressions)), -1
        while count != (count := len(symbols)):
            related = tuple(c for c in self.conditions if not symbols.isdisjoint(symbols_in(c)))
            symbols.update(*map(symbols_in, related))
        return related, tuple((s, _narrowed(s, self.bounds(s), related)) for s in sorted(symbols, key=str))


@functools.lru_cache(maxsize=1 << 10)
def _bounds(known: private.ValueRanges | None) -> Bounds:
    ends = (sympy.oo, sympy.oo) if known is None else (known.lower, known.upper)
    low, high = (int(end) if end.is_Integer and abs(end) < 2**31 else None for end in ends)
    return -math.inf if low is None else low, math.inf if high is None else high


@functools.lru_cache(maxsize=1 << 14)
def symbols_in(expression: sympy.Basic) -> frozenset[sympy.Symbol]:
    if expression.is_Symbol:
        return frozenset([expression])
    return frozenset().union(*map(symbols_in, expression.args))


@functools.lru_cache(maxsize=1 << 10)
def _narrowed(symbol: sympy.Symbol, bounds: Bounds, conditions: tuple[sympy.Basic, ...]) -> Bounds:
    """Conditions such as `4 * n <= 0` can make an endless range a short one."""
    low, high = bounds
    for condition in conditions if symbol.is_integer and high - low > _FEW_POINTS else ():
        solved = private.try_solve(condition, symbol) if symbols_in(condition) == {symbol} else None
        if solved is not None and solved[1].is_Rational:
            sign, value = solved[0].rel_op, solved[1]
            above, below = int(sympy.floor(value)) + 1, int(sympy.ceiling(value)) - 1
            if sign in (">", ">=", "==") or (sign == "!=" and value == low):
                low = max(low, above if sign in (">", "!=") else below + 1)
            if sign in ("<", "<=", "=="):
                high = min(high, below if sign == "<" else above - 1)
    return low, high


@functools.lru_cache(maxsize=1 << 12)
def _decide(
    condition: sympy.Basic,
    conditions: tuple[sympy.Basic, ...],
    bounds: tuple[tuple[sympy.Symbol, Bounds], ...],
) -> bool | None:
    table = _table((condition,), conditions, bounds)
    found = set(table.columns[0].tolist())
    if table.complete or len(found) == 2:
        return None if len(found) == 2 else all(found)
    known = dict.fromkeys(conditions, sympy.true) | {sympy.Not(c): sympy.false for c in conditions}
    ranges = {
        symbol: private.ValueRanges(max(low, -(2**62)), min(high, 2**62))
        for symbol, (low, high) in bounds
        if symbol.is_integer and low <= high
    }
    try:
        values = private.bound_sympy(condition.xreplace(known), ranges)
    except (AssertionError, KeyError, NotImplementedError, TypeError):
        return None
    return bool(values.lower) if values.lower is values.upper else None


@functools.lru_cache(maxsize=64)
def _table(
    expressions: tuple[sympy.Basic, ...],
    conditions: tuple[sympy.Basic, ...],
    bounds: tuple[tuple[sympy.Symbol, Bounds], ...],
) -> Table:
    try:
        with np.errstate(all="ignore"):
            axes, complete = _axes((*expressions, *conditions), dict(bounds))
            known = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij", sparse=True)))
            inside = np.ones([len(axis) for axis in axes.values()], bool)
            for condition in conditions:
                inside &= _compute(condition, known)
            columns = [np.broadcast_to(_compute(e, known), inside.shape)[inside] for e in expressions]
    except NotComputable:
        return Table(tuple(np.empty(0, bool) for _ in expressions), False)
    if len(columns) == 1 and columns[0].dtype == bool:
        columns = [np.array([value for value in (False, True) if (columns[0] == value).any()], bool)]
    return Table(tuple(columns), complete)


def _axes(
    expressions: Sequence[sympy.Basic], bounds: Mapping[sympy.Symbol, Bounds]
) -> tuple[dict[sympy.Symbol, np.ndarray], bool]:
    """The values to try for each symbol, and whether no others would show anything new."""
    if not all(symbol.is_integer for symbol in bounds):
        raise NotComputable
    complete = all(high - low < MAX_POINTS for low, high in bounds.values())
    axes = {symbol: _span(*ends) for symbol, ends in bounds.items()}
    if len(axes) > 1 and math.prod(map(len, axes.values())) > _FEW_POINTS:
        parts = {part for expression in expressions for part in _of_one_symbol(expression)}
        for symbol, values in axes.items():
            if symbol not in parts:
                rows = [_compute(part, {symbol: values}) for part in parts if symbol in symbols_in(part)]
                axes[symbol] = values[np.sort(np.unique(np.stack(rows), axis=1, return_index=True)[1])]
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        each = max(int((MAX_POINTS >> 4) ** (1 / len(axes))), 2)
        axes, complete = {symbol: _some(values, each) for symbol, values in axes.items()}, False
    return axes, complete


def _span(low: float, high: float) -> np.ndarray:
    if high - low < MAX_POINTS:
        return np.arange(int(low), int(high) + 1, dtype=np.int64)
    near = int(min(max(low, 0), high))
    ends = [int(end) for end in (low, high) if math.isfinite(end)]
    return np.unique(np.array([*range(int(max(low, near - 64)), int(min(high, near + 64))), *ends], np.int64))


def _some(values: np.ndarray, count: int) -> np.ndarray:
    """Both ends, a run from the start for the remainders, and others from all over."""
    spread = np.linspace(0, len(values) - 1, count - count // 3).astype(np.int64)
    return values if len(values) <= count else np.union1d(values[: count // 3], values[spread])


def _of_one_symbol(expression: sympy.Basic) -> Iterator[sympy.Basic]:
    if len(symbols_in(expression)) == 1:
        yield expression
    else:
        for part in expression.args:
            yield from _of_one_symbol(part)


def _compute(expression: sympy.Basic, known: dict[sympy.Basic, np.ndarray]) -> np.ndarray:
    """As Python would, at many points. `known` has the symbols' values, and gains those of the parts."""
    return translate(
        expression, _constant, lambda operation, parts: from_the_left(operation.numpy, parts), known
    )


def _constant(part: sympy.Basic) -> np.ndarray | None:
    if part.args or (value := literal(part)) is None:
        return None
    return np.asarray(value if abs(value) < 2**63 else float(value))
