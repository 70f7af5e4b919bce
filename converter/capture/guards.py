"""The conditions on dynamic sizes that a conversion relied on: proven, tested or kept for run time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ..errors import CaptureError, FormatError, warn
from ..graph import Origin
from ..sizes import Guard, Range, Size, evaluate, parse

Sizes = dict[str, int]
#: Up to this many shapes are tried one by one against a condition that ranges alone do not prove.
_MAX_POINTS = 20_000

_INFIX = {
    "Add": "+",
    "Mul": "*",
    "And": "and",
    "Or": "or",
    "Mod": "%",
    "PythonMod": "%",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Pow": "**",
    "FloatPow": "**",
    "PowByNatural": "**",
}
_CALLS = {
    "Min": "min",
    "Max": "max",
    "Abs": "abs",
    "ToFloat": "float",
    "TruncToInt": "int",
    "RoundToInt": "round",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "TruncToFloat": "int",
    "Identity": "",
}


class Guards:
    """Ties the symbols of a trace to the user's axes, and remembers which line caused each guard."""

    def __init__(self, axes: Mapping[str, Range]) -> None:
        self.axes = dict(axes)
        self.env: Any = None
        self.names: dict[sympy.Symbol, str] = {}
        self._causes: dict[int, Origin] = {}

    def bind(self, axis: str, size: torch.SymInt) -> None:
        self.env = size.node.shape_env
        self.names[size.node._expr] = axis

    @contextlib.contextmanager
    def caused_by(self, place: Origin) -> Iterator[None]:
        before = len(self.env.guards) if self.env else 0
        yield
        for index in range(before, len(self.env.guards) if self.env else 0):
            self._causes.setdefault(index, place)

    def spell(self, size: Any) -> Size:
        """A size as it is stored: an integer, or an expression over the axes' names, or else "?"."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        return int(expression) if expression.is_number else self._text(expression, top=True) or "?"

    def fixed(self) -> list[str]:
        """The dynamic axes of which the trace has left only one size."""
        return [axis for symbol, axis in self.names.items() if self.env.replace(symbol).is_number]

    def equalities(self) -> list[Origin]:
        """The lines that took a size, or a number made from sizes, to have one value."""
        return [
            place for guard, place, _ in self._all() if isinstance(guard, sympy.Eq) and guard.rhs.is_number
        ]

    def check_still_dynamic(self) -> None:
        """Raise if the model has fixed an axis that the user called dynamic."""
        for symbol, axis in self.names.items():
            if (fixed := self.env.replace(symbol)).is_number:
                causes = [place for guard, place, _ in self._all() if symbol in guard.free_symbols]
                extent = self.axes[axis]
                raise CaptureError(
                    f"The axis {axis!r} is to be dynamic ({extent.min}..{extent.max}), but the model "
                    f"fixes it at {fixed} {causes[-1] if causes else ''}\n"
                    "Change that line to work for any size, or give the axis one size."
                )

    def settle(self, agrees: Callable[[Sizes], bool | None]) -> tuple[Guard, ...]:
        """The guards that must be checked on every call.

        `agrees(sizes)` says whether the converted model matches PyTorch at those sizes, or None where
        PyTorch itself fails. A guard is dropped if it holds for the whole range, or if the results agree
        where it does not hold and it is no branch of the user's that covers more than one size.
        """
        self.check_still_dynamic()
        kept: dict[str, Guard] = {}
        ranges = {s: ValueRanges(self.axes[a].min, self.axes[a].max) for s, a in self.names.items()}
        matches = functools.cache(lambda sizes: agrees(dict(sizes)))
        for expression, place, in_operator in self._all():
            if not expression.free_symbols <= ranges.keys() or _proven(expression, ranges):
                continue  # conditions on data are checked by the operators that stay in PyTorch
            condition = self._text(expression, top=True)
            if condition is None:
                raise CaptureError(f"The condition {expression} on a dynamic size cannot be checked, {place}")
            axes = sorted({self.names[symbol] for symbol in expression.free_symbols})
            failing, exhaustive = self._failing(condition, axes)
            if condition in kept or (not failing and exhaustive):
                continue
            # Axes that the model needs equal have become one symbol, so the engine has only one of them.
            if failing and not isinstance(expression, sympy.Eq):
                witnesses = [failing[0], failing[-1]] if in_operator else failing
                if (in_operator or (exhaustive and len(failing) == 1)) and all(
                    matches(tuple(sizes.items()))
                    and matches(tuple(self._grown(sizes, axes).items())) is not False
                    for sizes in witnesses
                ):
                    continue
            self._object(condition, place, failing, agrees, in_operator)
            kept[condition] = Guard(condition, str(place))
        return tuple(kept.values())

    def _grown(self, sizes: Sizes, held: list[str]) -> Sizes:
        """`sizes` with the other axes above their least, where a mean and a sum, say, no longer agree."""
        texts = {self._text(expression, top=True) for expression, _, _ in self._all()}
        met = [condition for condition in map(parse, filter(None, texts)) if _holds(condition, sizes)]
        for name, extent in self.axes.items():
            larger = {**sizes, name: extent.opt if extent.opt > extent.min else extent.max}
            if name not in held and all(_holds(condition, larger) for condition in met):
                sizes = larger
        return sizes

    def _object(
        self,
        condition: str,
        place: Origin,
        failing: list[Sizes],
        agrees: Callable[[Sizes], bool | None],
        in_operator: bool,
    ) -> None:
        for end in ("min", "max"):
            sizes = {name: getattr(extent, end) for name, extent in self.axes.items()}
            if not evaluate(condition, sizes):
                spelled = ", ".join(f"{name}={size}" for name, size in sizes.items())
                what = "fails in PyTorch" if agrees(sizes) is None else "takes another path"
                raise CaptureError(
                    f"The traced model holds only where {condition}, because of a line {place}\n"
                    f"At {spelled} it {what}. Choose a range whose ends meet that condition, "
                    "or change the line so that it does not depend on the size."
                )
        if failing and not in_operator:
            warn(f"The model branches on a size {place}\nThe engine refuses calls unless {condition}.")

    def _all(self) -> Iterator[tuple[Any, Origin, bool]]:
        """Each guard, its line, and whether it arose inside an operator rather than in the user's Python."""
        if self.env is None:
            return
        for index, guard in enumerate(list(self.env.guards)):
            frame = guard.sloc.framework_loc
            place = Origin("", getattr(frame, "filename", ""), getattr(frame, "lineno", 0))
            yield guard.expr, self._causes.get(index, place), index in self._causes
        for check in self.env.deferred_runtime_asserts.get(None, ()):
            yield check.expr, Origin(), True

    def _failing(self, condition: str, axes: list[str]) -> tuple[list[Sizes], bool]:
        """Shapes that break the condition, smallest first, and whether all values of its axes were tried."""
        spans = [range(self.axes[axis].min, self.axes[axis].max + 1) for axis in axes]
        exhaustive = math.prod(map(len, spans)) <= _MAX_POINTS
        points: Any = itertools.product(*spans)
        if not exhaustive:
            rng = random.Random(0)
            ends = itertools.product(*((span[0], span[-1]) for span in spans))
            points = sorted({*ends, *(tuple(map(rng.choice, spans)) for _ in range(_MAX_POINTS // 10))})
        holds, rest = parse(condition), {name: extent.min for name, extent in self.axes.items()}
        candidates = ({**rest, **dict(zip(axes, point))} for point in points)
        return [sizes for sizes in candidates if not _holds(holds, sizes)], exhaustive

    def _text(self, expression: Any, top: bool = False) -> str | None:
        if expression.is_Symbol:
            return self.names.get(expression)
        if expression in (sympy.true, sympy.false) or expression.is_Integer:
            return str(expression)
        if expression.is_number:
            return f"({expression})" if expression.is_Rational else repr(float(expression))
        parts = [self._text(argument) for argument in expression.args]
        kind, known = type(expression).__name__, [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        if kind in _CALLS:
            return f"{_CALLS[kind]}({', '.join(known)})"
        if kind == "Not":
            return f"(not {known[0]})"
        sign = expression.rel_op if expression.is_Relational else _INFIX.get(kind)
        return sign and (f" {sign} ".join(known) if top else f"({f' {sign} '.join(known)})")


def _holds(condition: Callable[[Sizes], Any], sizes: Sizes) -> bool:
    try:
        return bool(condition(sizes))
    except (ZeroDivisionError, ValueError, FormatError):
        return False


def _proven(expression: Any, ranges: dict[sympy.Symbol, Any]) -> bool:
    try:
        return bound_sympy(expression, ranges).lower is sympy.true
    except (AssertionError, KeyError, NotImplementedError, TypeError):
        return False
