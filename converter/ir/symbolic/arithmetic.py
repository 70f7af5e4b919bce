"""The operations in PyTorch's symbolic sizes, and the one walk over an expression that translators share.

A dynamic size is a sympy expression, such as `FloorDiv(height + 1, 2)`. It is needed as text for saved
files, as NumPy arrays for proofs, as symbolic numbers for a trace, as tensors where it depends on data, and
as TensorRT's layers. Each operation has one row here, with its form in each of those.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import sympy
import torch

from ...core.aliases import Raw
from ...core.errors import Unsupported

aten = torch.ops.aten

_T = TypeVar("_T")
_Function = Callable[..., Raw]


@dataclass(frozen=True)
class Operation:
    """A form that is missing means that the operation cannot be written that way."""

    name: str
    #: As `core/sizes.py` reads it: an operator, or a function's name with "()".
    text: str | None = None
    #: For plain and symbolic numbers alike.
    python: _Function | None = None
    numpy: _Function | None = None
    #: For tensors of rank 0.
    aten: _Function | None = None
    #: The name of TensorRT's elementwise or unary operation. A leading "!" negates its result.
    tensorrt: str | None = None
    #: Whether it rounds a float to an integer.
    rounds: bool = False


def _rounding(name: str, text: str, python: _Function, numpy: _Function, op: _Function) -> Operation:
    return Operation(name, text, python, lambda x: numpy(x).astype(np.int64), op, rounds=True)


def _comparison(name: str, sign: str, tensorrt: str) -> Operation:
    function = getattr(operator, name)
    return Operation(name, sign, function, function, getattr(aten, name).Tensor, tensorrt)


def _power(x: np.ndarray, n: np.ndarray) -> np.ndarray:
    return x ** (n if np.min(n) >= 0 else n * 1.0)


_TRANSCENDENTAL = ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")

#: By the names of sympy's classes, which PyTorch has several of for some operations.
_ROWS = {
    "Add": Operation("add", "+", operator.add, operator.add, aten.add.Tensor, "SUM"),
    "Mul": Operation("mul", "*", operator.mul, operator.mul, aten.mul.Tensor, "PROD"),
    "FloorDiv CleanDiv": Operation(
        "floordiv", "//", operator.floordiv, operator.floordiv, aten.floor_divide.default, "FLOOR_DIV"
    ),
    "Mod PythonMod": Operation("mod", "%", operator.mod, operator.mod, aten.remainder.Tensor),
    "IntTrueDiv FloatTrueDiv": Operation(
        "div", "/", operator.truediv, operator.truediv, aten.div.Tensor, "DIV"
    ),
    "Pow PowByNatural FloatPow": Operation("pow", "**", operator.pow, _power, aten.pow.Tensor_Tensor, "POW"),
    "Min": Operation("min", "min()", torch.sym_min, np.minimum, aten.minimum.default, "MIN"),
    "Max": Operation("max", "max()", torch.sym_max, np.maximum, aten.maximum.default, "MAX"),
    "Abs": Operation("abs", "abs()", abs, np.abs, aten.abs.default, "ABS"),
    "And": Operation("and", "and", operator.and_, np.logical_and, aten.logical_and.default, "AND"),
    "Or": Operation("or", "or", operator.or_, np.logical_or, aten.logical_or.default, "OR"),
    "Not": Operation("not", "not", torch.sym_not, np.logical_not, aten.logical_not.default, "NOT"),
    "Equality": _comparison("eq", "==", "EQUAL"),
    "Unequality": _comparison("ne", "!=", "!EQUAL"),
    "StrictLessThan": _comparison("lt", "<", "LESS"),
    "LessThan": _comparison("le", "<=", "!GREATER"),
    "StrictGreaterThan": _comparison("gt", ">", "GREATER"),
    "GreaterThan": _comparison("ge", ">=", "!LESS"),
    "BitwiseFn_bitwise_and": Operation("bitwise_and", None, operator.and_, operator.and_),
    "BitwiseFn_bitwise_or": Operation("bitwise_or", None, operator.or_, operator.or_),
    "FloorToInt floor": _rounding("floor", "floor()", math.floor, np.floor, aten.floor.default),
    "CeilToInt ceiling": _rounding("ceil", "ceil()", math.ceil, np.ceil, aten.ceil.default),
    "TruncToInt": _rounding("int", "int()", math.trunc, np.trunc, aten.trunc.default),
    "RoundToInt": _rounding("round", "round()", round, np.rint, aten.round.default),
    "TruncToFloat": Operation("trunc", "int()", None, np.trunc, aten.trunc.default),
    "ToFloat": Operation("float", "float()", torch.sym_float, lambda x: x * 1.0),
    "Identity": Operation("identity", "()", operator.pos, np.asarray),
    "OpaqueUnaryFn_sqrt": Operation("sqrt", "sqrt()", torch.sym_sqrt, np.sqrt, aten.sqrt.default, "SQRT"),
    "OpaqueUnaryFn_log2": Operation("log2", numpy=np.log2, aten=aten.log2.default),
    **{
        f"OpaqueUnaryFn_{name}": Operation(name, aten=getattr(aten, name).default, tensorrt=name.upper())
        for name in _TRANSCENDENTAL
    },
}
_OPERATIONS = {kind: row for kinds, row in _ROWS.items() for kind in kinds.split()}


class NotComputable(Unsupported):
    """An expression has an operation that the form in question lacks."""


def operation_of(expression: sympy.Basic) -> Operation:
    """The outermost operation. For a symbol, a number or an unknown class, it has no name and no form."""
    return _OPERATIONS.get(type(expression).__name__) or Operation("")


def literal(expression: sympy.Basic) -> bool | int | float | None:
    """The value of an expression that has no symbol, else None."""
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if not expression.is_number:
        return None
    return int(expression) if expression.is_integer and math.isfinite(expression) else float(expression)


def translate(
    expression: sympy.Basic,
    given: Callable[[sympy.Basic], _T | None],
    apply: Callable[[Operation, list[_T]], _T | None],
    made: dict[sympy.Basic, _T] | None = None,
) -> _T:
    """Work an expression out from its leaves up.

    `given` is asked first for each part: it answers for symbols and numbers, and for whatever else it has a
    way of its own to make. `apply` makes the rest from their operands, or gives None if it cannot. `made`
    keeps each part's result, so that a part which occurs twice is made once.
    """
    made = {} if made is None else made
    if expression not in made:
        found, operation = given(expression), operation_of(expression)
        if found is None and operation.name:
            found = apply(operation, [translate(part, given, apply, made) for part in expression.args])
        if found is None:
            raise NotComputable(f"the number {expression} cannot be computed in an engine")
        made[expression] = found
    return made[expression]


def from_the_left(function: Callable[..., _T] | None, operands: Sequence[_T]) -> _T | None:
    """Sums and the like have any number of operands, and their functions take two."""
    if function is None:
        return None
    return functools.reduce(function, operands) if operands[1:] else function(*operands)
