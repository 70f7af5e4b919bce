"""Proves that what one arm of a branch computes would also serve on the other.

Many branches only skip a step that would change nothing, such as padding by 0.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import sympy
import torch

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.graph import bind_schema
from ...ir.symbolic.range_solver import Region
from .terms import Arm, Term, Terms

aten = torch.ops.aten

_T = TypeVar("_T")
#: A recursive function that yields its inner calls, as graphs are deeper than Python's stack.
Steps = Generator[Raw, Raw, _T]


def finished(steps: Steps[_T]) -> _T:
    """Run a recursion that is written with `yield`, on a stack of its own, and return its result."""
    stack: list[Steps[Raw]] = [steps]
    result: Raw = None
    error: Exception | None = None
    while stack:
        try:
            inner = stack[-1].send(result) if error is None else stack[-1].throw(error)
            stack.append(inner)
            result = error = None
        except StopIteration as done:
            stack.pop()
            result, error = done.value, None
        except Exception as raised:
            stack.pop()
            error = raised
    if error is not None:
        raise error
    return result


def paired(a: Term, b: Term, ignored: str = "") -> Iterator[tuple[Raw, Raw]] | None:
    """The arguments of two calls arm by arm, if they are calls of one form."""
    if a.target is None or a.target != b.target:
        return None
    given = [(t.args, t.kwargs) if not ignored else {**_named(t), ignored: None} for t in (a, b)]
    (first, layout), (second, other) = map(private.tree_flatten, given)
    return zip(first, second) if layout == other else None


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, sympy.Expr) and bool(value.is_integer))


class Equivalence:
    """Compares terms for the calls that take `arm`, which are those whose sizes lie in `region`."""

    def __init__(self, terms: Terms, arm: Arm, region: Region) -> None:
        self.terms, self.arm, self.region = terms, arm, region
        self._known: dict[tuple[Term, Term], bool] = {}

    def serves(self, own: Term, other: Term) -> Steps[bool]:
        """Whether the other arm's term `other` would compute the same value as `own`, where this arm is
        taken.
        """
        if own is not other and (own, other) not in self._known:
            self._known[own, other] = yield self._compare(own, other)
        return own is other or self._known[own, other]

    def _compare(self, own: Term, other: Term) -> Steps[bool]:
        if (pairs := paired(own, other, self._without_effect(own))) is not None:
            for a, b in sorted(pairs, key=lambda pair: isinstance(pair[0], Term)):
                both = isinstance(a, Term) and isinstance(b, Term)
                if not ((yield self.serves(a, b)) if both else self._equal(a, b)):
                    break
            else:
                return True
        if self._changes_nothing(other, own) and (yield self.serves(own, other.args[0])):
            return True
        source: Raw = own.args[0] if own.args else None
        return self._changes_nothing(own, source) and (yield self.serves(source, other))

    def _equal(self, a: Raw, b: Raw) -> bool:
        if is_integer(a) and is_integer(b):
            return self.region.equal(self._comparable(a), self._comparable(b))
        return type(a) is type(b) and (a == b or repr(a) == repr(b)) and not isinstance(a, Term)

    def _comparable(self, number: Raw) -> sympy.Expr:
        return sympy.sympify(number).xreplace(self.terms.renamed)

    def _shape(self, term: Term) -> list[sympy.Expr]:
        return list(map(self.terms.expression, term.values[self.arm].shape))

    def _without_effect(self, own: Term) -> str:
        """The name of an argument that makes no difference here."""
        attends = own.target is aten.scaled_dot_product_attention.default
        return "is_causal" if attends and self._equal(self._shape(own.args[1])[-2], 1) else ""

    def _changes_nothing(self, call: Term, operand: Raw) -> bool:
        """Whether `call` would give back its first argument, if that were like `operand`."""
        if not isinstance(call.target, private.OpOverload) or not isinstance(operand, Term):
            return False
        value, first = operand.values.get(self.arm), call.args[0] if call.args else None
        if not isinstance(value, torch.Tensor) or not isinstance(first, Term):
            return False
        given, shape, name = _named(call), self._shape(operand), call.target.overloadpacket.__name__

        def all_equal(sizes: Raw, wanted: Raw, free: Callable[[Raw], bool] = lambda size: False) -> bool:
            return len(sizes) == len(wanted) and all(
                free(a) or self._equal(a, b) for a, b in zip(sizes, wanted)
            )

        if name in ("to", "_to_copy", "type_as"):
            return all(v.dtype == value.dtype for term in (call, first) for v in term.values.values())
        if name in ("reshape", "expand"):
            return all_equal(call.args[1], shape, lambda size: size == -1)
        if name in ("pad", "constant_pad_nd", "roll"):
            amounts = private.tree_leaves(call.args[1])
            return all_equal(amounts, [0] * len(amounts))
        if name == "slice" and -len(shape) <= given["dim"] < len(shape):
            end, size = given["end"], shape[given["dim"]]
            whole = end is None or self.region.decide(sympy.Ge(self._comparable(end), size))
            return bool(whole) and all_equal([given["start"] or 0, given["step"]], [0, 1])
        if "upsample" in name and given.get("output_size"):
            scaled = any(given[key] for key in given if key.startswith("scale"))
            return not scaled and all_equal(given["output_size"], shape[2:])
        return False


def _named(call: Term) -> dict[str, Raw]:
    return bind_schema(call.target, call.args, call.kwargs)
