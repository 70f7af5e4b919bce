"""Sizes and conditions as the text that `core/sizes.py` evaluates."""

from __future__ import annotations

from collections.abc import Mapping

import sympy

from .arithmetic import NotComputable, Operation, literal, operation_of, translate


def as_python(expression: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str | None:
    """`expression` with these names for its symbols, or None if it has a part that cannot be written."""

    def given(part: sympy.Basic) -> str | None:
        if (value := literal(part)) is None:
            return names.get(part)
        return f"({part})" if part.is_Rational and not part.is_Integer else repr(value)

    try:
        text = translate(expression, given, _written)
    except NotComputable:
        return None
    infix = (
        expression.args[1:] and not expression.is_number and "()" not in f"{operation_of(expression).text}"
    )
    return text[1:-1] if infix else text


def _written(operation: Operation, operands: list[str]) -> str | None:
    if operation.text is None:
        return None
    if operation.text.endswith("()"):
        return f"{operation.text[:-2]}({', '.join(operands)})"
    return (
        f"({f' {operation.text} '.join(operands)})" if operands[1:] else f"({operation.text} {operands[0]})"
    )
