"""Symbolic numbers that depend on data, computed as tensors of rank 0."""

from __future__ import annotations

import functools
from collections.abc import Callable

import sympy
import torch
from torch import fx

from ..graph import emit
from ..symbolic.arithmetic import Operation, from_the_left, literal, translate

aten = torch.ops.aten

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


def emit_number(
    graph: fx.Graph,
    like: fx.Node,
    expression: sympy.Basic,
    known: Callable[[sympy.Basic], fx.Node | None],
) -> fx.Node:
    """Add the nodes for `expression`. `known` gives the tensor of each symbol, and of any other part."""
    add = functools.partial(emit, graph, like)

    def given(part: sympy.Basic) -> fx.Node | None:
        if (found := known(part)) is not None or (value := literal(part)) is None:
            return found
        return add(aten.scalar_tensor.default, value, dtype=_DTYPES[type(value)])

    def apply(operation: Operation, operands: list[fx.Node]) -> fx.Node | None:
        if operation.name == "identity":
            return operands[0]
        if operation.name == "float":
            return add(aten._to_copy.default, *operands, dtype=torch.float32)
        made = from_the_left(operation.aten and functools.partial(add, operation.aten), operands)
        return add(aten._to_copy.default, made, dtype=torch.int64) if operation.rounds else made

    return translate(expression, given, apply)
