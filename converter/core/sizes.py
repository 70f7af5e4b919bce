"""Sizes as they are stored and checked: integers, or Python expressions over named dynamic axes."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from .errors import FormatError

#: A fixed size, or an expression such as "batch" or "(height - 1) // 2 + 1".
Size = int | str

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: lambda *values: all(values),
    ast.Or: lambda *values: any(values),
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "float": float,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
}

#: Parts of an expression may give floats. The whole gives a size or a truth value.
_Compiled = Callable[[Mapping[str, int]], float]


@dataclass(frozen=True)
class Range:
    """The sizes a dynamic axis may take. The engine is tuned for `opt`."""

    min: int
    opt: int
    max: int
    #: Each size is a multiple of this.
    step: int = 1


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that the traced graph relies on, with the source line it came from."""

    condition: str
    source: str


def evaluate(size: Size, axes: Mapping[str, int]) -> int:
    """The value of a size or a condition. Expressions come from files, so they are never `eval`ed."""
    return size if isinstance(size, int) else parse(size)(axes)


@functools.lru_cache(maxsize=4096)
def parse(expression: str) -> Callable[[Mapping[str, int]], int]:
    """A function from axis sizes to the expression's value."""
    try:
        return cast(Callable[..., int], _compile(ast.parse(expression, mode="eval").body))
    except (SyntaxError, ValueError, KeyError, RecursionError):
        raise FormatError(f"{expression!r} is not an expression over sizes.") from None


def _compile(node: ast.expr) -> _Compiled:
    match node:
        case ast.Constant(value=int() | float() as value):
            return lambda axes: value
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op=unary, operand=operand):
            function, operands = _OPERATORS[type(unary)], [operand]
        case ast.BinOp(left=left, op=binary, right=right):
            function, operands = _OPERATORS[type(binary)], [left, right]
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            function, operands = _OPERATORS[type(comparison)], [left, right]
        case ast.BoolOp(op=logical, values=operands):
            function = _OPERATORS[type(logical)]
        case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]):
            function = _FUNCTIONS[name]
        case _:
            raise ValueError(ast.dump(node))
    parts = [_compile(operand) for operand in operands]
    return lambda axes: function(*[part(axes) for part in parts])
