"""The conditions on dynamic sizes that a conversion relied on: proven, or kept for run time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from ..core.errors import CaptureError, FormatError, warn
from ..core.sizes import Guard, Range, Size, evaluate
from .compat import private
from .meta import Origin
from .symbolic.printer import as_python
from .symbolic.range_solver import Region

Sizes = dict[str, int]
TOO_MANY = "it has more than {} paths through one module"


class Guards:
    """Ties the symbols of a trace to the user's axes, and remembers which line caused each guard."""

    def __init__(self, axes: Mapping[str, Range], profiles: Sequence[Mapping[str, Range]] = ()) -> None:
        self.axes = dict(axes)
        #: The parts of those ranges that engines are built for, if there are several.
        self.profiles = profiles
        self.env: Any = None
        self.names: dict[sympy.Symbol, str] = {}
        #: The lines that took a size, or a number made from sizes, to have one value.
        self.fixing: list[Origin] = []
        #: Whether such a number has few enough values to trace each.
        self.countable = False
        self._causes: dict[int, tuple[Origin, str]] = {}

    def bind(self, axis: str, size: torch.SymInt) -> None:
        self.env = size.node.shape_env
        self.names[private.original_expression(size)] = axis

    @contextlib.contextmanager
    def caused_by(self, place: Origin, reason: str = "") -> Iterator[None]:
        """`reason` says why other sizes are refused, where the model itself takes them."""
        before = len(self.env.guards) if self.env else 0
        yield
        for index in range(before, len(self.env.guards) if self.env else 0):
            self._causes.setdefault(index, (place, reason))

    def stored_size(self, size: Any) -> Size:
        """A size as it is stored: an integer, or an expression over the axes' names, or else "?"."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        return int(expression) if expression.is_number else as_python(expression, self.names) or "?"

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

    def hold_at(self, sizes: Sizes) -> bool:
        values = {symbol: sympy.Integer(sizes[axis]) for symbol, axis in self.names.items()}
        return all(guard.xreplace(values) is not sympy.false for guard, _, _ in self._all())

    def left_out(self) -> dict[tuple[str, int], set[str]]:
        """The lines with a branch of which only one side is followed, and the axes in its condition."""
        return {
            (place.file, place.line): {self.names[s] for s in guard.free_symbols & self.names.keys()}
            for guard, place, reason in self._all()
            if reason
        }

    def settle(self) -> tuple[Guard, ...]:
        """The guards that must be checked on every call: all that the ranges and the others do not prove."""
        self.check_still_dynamic()
        ranges = {s: private.ValueRanges(self.axes[a].min, self.axes[a].max) for s, a in self.names.items()}
        region, kept = Region.within(ranges), {}
        first = {axis: symbol for symbol, axis in self.names.items()}
        for axis, symbol in first.items():
            if (step := self.axes[axis].step) > 1:
                region, text = region.given(sympy.Eq(symbol % step, 0)), f"{axis} % {step} == 0"
                kept[text] = Guard(text, "from multiple_of=")
        if self.profiles and not region.decide(union := self._in_a_profile(first)):
            region, text = region.given(union), as_python(union, self.names) or ""
            kept[text] = Guard(text, "from profiles=")
        for expression, place, reason in self._all():
            # Conditions on data are checked elsewhere. Axes of one name are equal.
            if not expression.free_symbols <= ranges.keys():
                continue
            expression = expression.xreplace({symbol: first[axis] for symbol, axis in self.names.items()})
            if region.decide(expression):
                continue
            if (condition := as_python(expression, self.names)) is None:
                raise CaptureError(f"The condition {expression} on a dynamic size cannot be checked, {place}")
            if not reason.startswith(TOO_MANY.partition("{")[0]):
                self._check_ends(condition, place, reason)
            if reason and region.refutes(expression):
                warn(
                    f"The model branches on a size {place}\n"
                    f"The engine refuses calls unless {condition}, as {reason}."
                )
            region, kept[condition] = region.given(expression), Guard(condition, str(place))
        return tuple(kept.values())

    def _in_a_profile(self, symbols: Mapping[str, sympy.Symbol]) -> sympy.Basic:
        def within(axis: str, extent: Range) -> sympy.Basic:
            size, whole = symbols[axis], self.axes[axis]
            ends = [
                (size >= extent.min, extent.min > whole.min),
                (size <= extent.max, extent.max < whole.max),
            ]
            return sympy.And(*(condition for condition, narrows in ends if narrows))

        return sympy.Or(*(sympy.And(*itertools.starmap(within, axes.items())) for axes in self.profiles))

    def _check_ends(self, condition: str, place: Origin, reason: str) -> None:
        for axes, end in itertools.product(self.profiles or [self.axes], ("min", "max")):
            sizes = {name: getattr(extent, end) for name, extent in axes.items()}
            with contextlib.suppress(ZeroDivisionError, ValueError, FormatError):
                if evaluate(condition, sizes):
                    continue
            at = ", ".join(f"{name}={size}" for name, size in sizes.items())
            what = f"takes another path, and {reason}" if reason else "fails in PyTorch or takes another path"
            raise CaptureError(
                f"The traced model holds only where {condition}, because of a line {place}\n"
                f"At {at} it {what}. Choose a range whose ends meet that condition, "
                "or change the line so that it does not depend on the size."
            )

    def _all(self) -> Iterator[tuple[sympy.Basic, Origin, str]]:
        """Each guard, with its line and its reason."""
        if self.env is None:
            return
        for index, guard in enumerate(list(self.env.guards)):
            yield guard.expr, *self._causes.get(index, (Origin(), ""))
        for check in self.env.deferred_runtime_asserts.get(None, ()):
            yield check.expr, Origin(), ""
