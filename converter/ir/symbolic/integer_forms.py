"""Conditions, ratios and choices between sizes, written with the integer arithmetic that shapes can use."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np
import sympy

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ..compat import private
from .arithmetic import from_the_left, literal, operation_of, translate
from .range_solver import Region

Ratio = tuple[sympy.Expr, sympy.Expr]


def as_number(expression: sympy.Basic, known: Mapping[sympy.Basic, Raw]) -> Raw:
    """An expression worked out on these values of its symbols, which may be symbolic themselves."""
    return translate(
        expression,
        lambda part: known[part] if part in known else literal(part),
        lambda operation, operands: from_the_left(operation.python, operands),
    )


def ratio(number: sympy.Expr) -> Ratio:
    """A float made from sizes as a numerator and a denominator, before Python has rounded it."""
    kind, one = operation_of(number).name, sympy.Integer(1)
    if number.is_integer:
        return number, one
    if number.is_Number and number.is_finite:
        exact = Fraction(float(number)).limit_denominator(10**6)
        return sympy.Integer(exact.numerator), sympy.Integer(exact.denominator)
    if kind in ("float", "identity"):
        return ratio(number.args[0])
    if kind not in ("add", "mul", "min", "max", "div"):
        raise Unsupported(f"the number {number} is no ratio of sizes")

    def combine(first: Ratio, second: Ratio) -> Ratio:
        (a, b), (c, d) = first, second
        if kind in ("min", "max") and a == c and a.is_Number and a > 0:
            return a, (private.Max if kind == "min" else private.Min)(b, d)
        if kind in ("mul", "div"):
            return (a * c, b * d) if kind == "mul" else (a * d, b * c)
        return (number.func(a, c), b) if b == d else (number.func(a * d, c * b), b * d)

    return functools.reduce(combine, map(ratio, number.args))


def rounded(number: sympy.Expr) -> sympy.Expr:
    """A rounded float such as `floor(1.7 * height)` in integers, as if Python's floats were exact."""
    kind, (top, bottom) = operation_of(number).name, ratio(number.args[0])
    if bottom.is_negative:  # as in the length of `arange(n, -n, -1.0)`
        top, bottom = -top, -bottom
    if kind == "round":  # a half goes to the even side
        odd = private.FloorDiv(top, bottom) - 2 * private.FloorDiv(top, 2 * bottom)
        return private.FloorDiv(2 * top + bottom - 1 + odd, 2 * bottom)
    return private.FloorDiv(top + (bottom - 1 if kind == "ceil" else 0), bottom)


def is_rounded(number: sympy.Basic) -> bool:
    return operation_of(number).rounds


def integers_in(number: sympy.Expr) -> set[sympy.Expr]:
    """The dynamic sizes that a float is made from."""
    if number.is_integer:
        return {number} if number.free_symbols else set()
    return set().union(*map(integers_in, number.args))


def in_integers(condition: sympy.Basic, region: Region) -> sympy.Basic:
    """`condition` with no float in it. An engine has only float32, which would put some sizes wrong."""

    def compared(relation: sympy.Basic) -> sympy.Basic:
        (a, b), (c, d) = map(ratio, relation.args)
        return relation.func(a * d, c * b)

    made = condition.replace(lambda e: e.is_Relational and not all(a.is_integer for a in e.args), compared)
    if made != condition and region.decide((made & condition) | (~made & ~condition)) is not True:
        raise Unsupported(f"Python's rounding in {condition} cannot be matched")
    return made


def indicator(condition: sympy.Basic) -> sympy.Expr:
    """1 where a condition on integers holds, and 0 elsewhere."""
    if isinstance(condition, (sympy.And, sympy.Or)):
        return (private.Min if isinstance(condition, sympy.And) else private.Max)(
            *map(indicator, condition.args)
        )
    if isinstance(condition, (sympy.Not, sympy.Eq)):
        return 1 - indicator(sympy.Not(condition))
    if not condition.is_Relational or not all(side.is_integer for side in condition.args):
        raise Unsupported(f"a size would depend on the condition {condition}")
    gap = condition.lhs - condition.rhs
    above = {">": gap, ">=": gap + 1, "<": -gap, "<=": 1 - gap}.get(condition.rel_op)
    return private.Min(1, private.Max(gap, -gap, 0) if above is None else private.Max(above, 0))


def choice(region: Region, condition: sympy.Basic, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """The integer `a if condition else b`, as short as it can be. Later sizes are all built on it."""
    if a == b:
        return a
    yes, no = region.given(condition), region.given(sympy.Not(condition))

    def candidates() -> Iterator[sympy.Expr]:
        yield from (b, a)
        yield from _steps(region, condition, a, b)
        yield from (private.Max(a, b), private.Min(a, b))

    for candidate in candidates():
        if yes.equal(candidate, a) and no.equal(candidate, b):
            return candidate
    chosen, tables = indicator(in_integers(condition, region)), (yes.table(a), no.table(b))
    least = min(int(t.columns[0].min()) if t.complete and len(t.columns[0]) else -1 for t in tables)
    # The builder bounds each term on its own, and this form keeps those bounds tight.
    return private.Max(a * chosen, b * (1 - chosen), least) if least >= 0 else b + (a - b) * chosen


def _steps(region: Region, condition: sympy.Basic, a: sympy.Expr, b: sympy.Expr) -> Iterator[sympy.Expr]:
    """The form `height * ((n + shift) // width) + base`, which padding to a multiple gives."""
    if len(symbols := condition.free_symbols | a.free_symbols | b.free_symbols) != 1:
        return
    sizes, holds, first, second = region.table(symbol := symbols.pop(), condition, a, b).columns
    sizes, rows = np.unique(sizes, return_index=True)
    values = np.where(holds, first, second)[rows]
    if len(jumps := np.flatnonzero(np.diff(values)) + 1):
        start, height = int(sizes[jumps[0]]), int(values[jumps[0]] - values[0])
        width = int(
            sizes[jumps[1]] - start if len(jumps) > 1 else max(start - sizes[0], sizes[-1] - start + 1)
        )
        steps = private.FloorDiv(symbol + -start % width, width)
        yield height * steps + int(values[0]) - height * steps.subs(symbol, int(sizes[0]))
