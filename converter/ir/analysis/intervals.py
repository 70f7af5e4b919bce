"""Interval analysis: the least and the greatest value that a tensor can hold, whatever the inputs are.

    x.argmax(1)        lies in [0, x.shape[1] - 1]
    ids.clamp(0, 9)    lies in [0, 9]

An end is a number, or a dynamic size. NaN is not considered. An operator without a rule gives the whole range
of its dtype, which errs towards checking too much.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..graph import arguments, attribute, called, is_constant, smallest, statically_known, val
from ..symbolic.shape_env import from_data
from ..traits import Family, in_family, is_matrix, moves
from .values import ancestors

#: A Python number, or a `torch.SymInt`.
End = Any


@dataclass(frozen=True)
class Interval:
    low: End = -math.inf
    high: End = math.inf

    def within(self, low: End, high: End) -> bool:
        return _at_most(low, self.low) and _at_most(self.high, high)

    def excludes_zero(self) -> bool:
        return self.numbers.low > 0 or self.numbers.high < 0

    @property
    def numbers(self) -> Interval:
        """With the extremes of dynamic sizes in their place."""
        return Interval(_number(self.low, -math.inf), _number(self.high, math.inf))

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __add__(self, other: Interval) -> Interval:
        a, b = _alike(self, other)
        return Interval(a.low + b.low, a.high + b.high)

    def __mul__(self, other: Interval) -> Interval:
        a, b = _alike(self, other)
        if a.within(0, math.inf) and b.within(0, math.inf):
            return Interval(_times(a.low, b.low), _times(a.high, b.high))
        a, b = a.numbers, b.numbers
        products = [_times(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return Interval(min(products), max(products))

    def __truediv__(self, other: Interval) -> Interval:
        ends = other.numbers
        return self.numbers * Interval(1 / ends.high, 1 / ends.low) if other.excludes_zero() else Interval()

    def __or__(self, other: Interval) -> Interval:
        return Interval(_least(self.low, other.low), _greatest(self.high, other.high))

    def at_least(self, other: Interval) -> Interval:
        return Interval(_greatest(self.low, other.low), _greatest(self.high, other.high))

    def at_most(self, other: Interval) -> Interval:
        return -(-self).at_least(-other)

    def whole(self) -> Interval:
        """After rounding in either direction."""
        low, high = self.low, self.high
        return Interval(
            math.floor(low) if isinstance(low, float) and math.isfinite(low) else low,
            math.ceil(high) if isinstance(high, float) and math.isfinite(high) else high,
        )


def _number(end: End, extreme: float) -> float:
    if not isinstance(end, torch.SymInt):
        return end
    found = end.node.shape_env.bound_sympy(end.node.expr)
    bound = found.upper if extreme > 0 else found.lower
    return int(bound) if bound.is_Integer else extreme


def _alike(a: Interval, b: Interval) -> tuple[Interval, Interval]:
    """Sizes stay symbolic only beside integers."""
    whole = not any(isinstance(end, float) for end in (a.low, a.high, b.low, b.high))
    return (a, b) if whole else (a.numbers, b.numbers)


def _times(a: End, b: End) -> End:
    return 0 if any(not isinstance(end, torch.SymInt) and end == 0 for end in (a, b)) else a * b


def _at_most(a: End, b: End) -> bool:
    if _number(a, math.inf) <= _number(b, -math.inf):
        return True
    return not isinstance(a, float) and not isinstance(b, float) and statically_known(a <= b)


def _greatest(a: End, b: End) -> End:
    if _at_most(a, b) or _at_most(b, a):
        return b if _at_most(a, b) else a
    if isinstance(a, float) or isinstance(b, float):
        a, b = Interval(a, b).whole().low, Interval(a, b).whole().high
    return torch.sym_max(a, b)


def _least(a: End, b: End) -> End:
    return -_greatest(-a, -b)


def of_dtype(dtype: torch.dtype) -> Interval:
    if dtype is torch.bool:
        return Interval(0, 1)
    if dtype is torch.float16:
        return Interval(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.int64:
        return Interval()
    return Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


class Intervals:
    """For the nodes of one graph, each worked out when it is first asked for."""

    def __init__(self, read: Callable[[fx.Node], torch.Tensor] = attribute) -> None:
        """`read` gives the tensor of a constant."""
        self._read = read
        self._known: dict[fx.Node, Interval] = {}

    def __call__(self, value: Any) -> Interval:
        """Of a node, a number, or a list of these."""
        if isinstance(value, (list, tuple)):
            return functools.reduce(operator.or_, map(self, value))
        if not isinstance(value, fx.Node):
            return Interval(value, value) if _is_end(value) else Interval()
        if value not in self._known:
            for node in ancestors([value], lambda node: node in self._known or _is_opaque(node)):
                self._known[node] = self._known.get(node) or self._compute(node)
        return self._known[value]

    def _compute(self, node: fx.Node) -> Interval:
        result = val(node)
        if not isinstance(result, torch.Tensor):
            return self(result) if isinstance(result, (int, float, torch.SymInt)) else Interval()
        limits = of_dtype(result.dtype)
        if is_constant(node):
            tensor = self._read(node)
            usable = tensor.numel() and tensor.layout == torch.strided and not tensor.is_complex()
            return self([tensor.min().item(), tensor.max().item()]) if usable else limits
        if node.op != "call_function" or result.dtype is torch.bool or is_matrix(node):
            return limits
        found = self._rule(node) or limits
        if result.is_floating_point():
            return found
        # An integer that may overflow can be anything.
        found, wide = found.whole(), Interval(-(2**63), 2**63 - 1)
        fits = wide if limits == Interval() else limits
        return found if found.within(fits.low, fits.high) else limits

    def _rule(self, node: fx.Node) -> Interval | None:
        name, args = called(node), node.args
        if node.target is operator.getitem:
            return self._part(args[0], args[1])
        if name in ("argmax", "argmin", "argsort"):
            return _positions(node)
        if name in ("add", "sub", "rsub"):
            a, b = map(self, args[1::-1] if name == "rsub" else args[:2])
            b = b * self(arguments(node).get("alpha", 1))
            return a + (b if name == "add" else -b)
        if name in _RULES:
            return _RULES[name](self, node)
        if name.endswith("nms"):  # the numbers of the boxes that are kept
            return _below(val(args[0]).shape[0])
        if name == "select" and called(args[0]) == "nonzero" and args[1] in (1, -1):
            return _below(val(args[0].args[0]).shape[args[2]])
        if moves(node) or name in _WITHIN_OPERAND:
            return self([args[0], *(args[1:2] if name in _TWO_SOURCES else ())])
        return Interval(-1, 1) if in_family(node, Family.SQUASHING) else None

    def _part(self, source: fx.Node, index: int) -> Interval | None:
        if in_family(source, Family.TIES) and "pool" not in called(source):
            return _positions(source) if index else self(source.args[0])
        if (
            called(source) == "unbind"
            and called(source.args[0]) == "nonzero"
            and source.args[1:] in ((1,), (-1,))
        ):
            source = source.args[0]
        if called(source) in ("nonzero", "nonzero_numpy", "where"):
            return _below(val(source.args[0]).shape[index]) if val(source.args[0]).ndim else None
        return self(source.args[0]) if moves(source) else None


def _is_end(value: object) -> bool:
    if isinstance(value, torch.SymInt):
        return not from_data(value.node.expr)
    return isinstance(value, (int, float)) and not math.isnan(value)


def _is_opaque(node: fx.Node) -> bool:
    return is_matrix(node) or getattr(val(node), "dtype", None) is torch.bool


def _below(size: End) -> Interval:
    return Interval(0, size - 1)


def _positions(node: fx.Node) -> Interval:
    x, dim = val(node.args[0]), arguments(node).get("dim")
    return _below(x.numel() if dim is None or not x.ndim else x.shape[dim])


def _arange(of: Intervals, node: fx.Node) -> Interval | None:
    given = arguments(node)
    start, end, step = (of(given.get(name, default)) for name, default in _ARANGE)
    last = end + Interval(-1, -1) if not val(node).is_floating_point() else end
    return Interval(start.low, last.high) if step.numbers.low > 0 else start | end


def _clamp(of: Intervals, node: fx.Node) -> Interval:
    given, found = arguments(node), of(node.args[0])
    low, high = given.get("min", given.get("min_val")), given.get("max", given.get("max_val"))
    found = found if low is None else found.at_least(of(low))
    return found if high is None else found.at_most(of(high))


def _quotient(of: Intervals, node: fx.Node) -> Interval:
    a, b = map(of, node.args[:2])
    if val(node).is_floating_point():
        return (a / b).whole() if node.kwargs.get("rounding_mode") or called(node) != "div" else a / b
    exact = _alike(a, b)[0] is a and a.within(0, math.inf) and b.numbers.low > 0
    return Interval(0, a.high // b.low) if exact else a / b


def _remainder(of: Intervals, node: fx.Node) -> Interval | None:
    divisor, whole = of(node.args[1]), not val(node).is_floating_point()
    signed = called(node) == "fmod" and not of(node.args[0]).within(0, math.inf)
    return Interval(0, divisor.high - whole) if divisor.numbers.low > 0 and not signed else None


def _sum(of: Intervals, node: fx.Node) -> Interval:
    x, dims = val(node.args[0]), arguments(node).get("dim")
    dims = range(x.ndim) if dims in (None, []) else [dims] if isinstance(dims, int) else dims
    terms = math.prod(x.shape[dim] for dim in dims if x.ndim)
    return of(node.args[0]) * (Interval(min(smallest(terms), 1), terms) if _is_end(terms) else _COUNT)


def _product(of: Intervals, node: fx.Node) -> Interval:
    return _square(of, node) if node.args[0] is node.args[1] else of(node.args[0]) * of(node.args[1])


def _square(of: Intervals, node: fx.Node) -> Interval:
    return (of(node.args[0]) * of(node.args[0])).at_least(Interval(0, 0))


def _power(of: Intervals, node: fx.Node) -> Interval | None:
    return _square(of, node) if node.args[1] == 2 else _COUNT if of(node.args[0]).numbers.low >= 0 else None


def _operands(*names: str) -> Callable[[Intervals, fx.Node], Interval]:
    """For an operator whose result is made of these arguments."""
    return lambda of, node: of([value for name, value in arguments(node).items() if name in names])


def _rules(*rows: tuple[str, Callable[[Intervals, fx.Node], Interval | None]]) -> Iterable[tuple[str, Any]]:
    return ((name, rule) for names, rule in rows for name in names.split())


_COUNT = Interval(0, math.inf)
_ARANGE = (("start", 0), ("end", 0), ("step", 1))
_WITHIN_OPERAND = {"clone", "amax", "amin", "mean", "masked_select", "dropout", "upsample_nearest2d"}
_WITHIN_OPERAND |= {"lift_fresh_copy", "detach_"}  # a literal, in a trace
_TWO_SOURCES = {"copy", "slice_scatter", "select_scatter"}
_RULES = dict(
    _rules(
        ("arange", _arange),
        ("clamp clip clamp_min clamp_max hardtanh", _clamp),
        ("div floor_divide", _quotient),
        ("remainder fmod", _remainder),
        ("sum cumsum", _sum),
        ("mul", _product),
        ("square", _square),
        ("pow", _power),
        ("neg", lambda of, node: -of(node.args[0])),
        ("abs", lambda of, node: (of(node.args[0]) | -of(node.args[0])).at_least(Interval(0, 0))),
        ("relu", lambda of, node: of(node.args[0]).at_least(Interval(0, 0))),
        ("maximum", lambda of, node: of(node.args[0]).at_least(of(node.args[1]))),
        ("minimum", lambda of, node: of(node.args[0]).at_most(of(node.args[1]))),
        ("floor ceil round trunc", lambda of, node: of(node.args[0]).whole()),
        ("where", lambda of, node: of(node.args[1:]) if node.args[1:] else None),
        ("masked_fill", _operands("self", "value")),
        ("full full_like new_full scalar_tensor", _operands("fill_value", "s")),
        ("constant_pad_nd pad", lambda of, node: of([node.args[0], arguments(node)["value"] or 0])),
        ("zeros zeros_like new_zeros", lambda of, node: Interval(0, 0)),
        ("ones ones_like new_ones", lambda of, node: Interval(1, 1)),
        ("softmax _softmax _safe_softmax sigmoid one_hot rand rand_like", lambda of, node: Interval(0, 1)),
        ("exp exp2 sqrt rsqrt var std linalg_vector_norm softplus", lambda of, node: _COUNT),
        (
            "nonzero",
            lambda of, node: functools.reduce(operator.or_, map(_below, val(node.args[0]).shape or [1])),
        ),
        ("searchsorted", lambda of, node: _below(val(node.args[0]).shape[-1] + 1)),
        ("bucketize", lambda of, node: _below(val(node.args[1]).shape[-1] + 1)),
    )
)
