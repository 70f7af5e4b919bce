"""What a saved piece may name besides operators. Saved models depend on these names."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import fx

from ....core.sizes import evaluate
from ....ir.compat import private
from ....ir.graph import on_copies
from ....ir.ops import aten_extras  # noqa: F401 (defines operators that a piece may call)

#: What PyTorch's operators take and give: tensors, numbers, dtypes, lists of these and more.
Operand: TypeAlias = fx.node.Argument
Function = Callable[..., Operand]


def _cond(choice: Operand, if_true: Function, if_false: Function, operands: Sequence[Operand]) -> Operand:
    return (if_true if choice else if_false)(*operands)


def _while_loop(
    holds: Function, body: Function, carried: Sequence[Operand], fixed: Sequence[Operand]
) -> Operand:
    while private.tree_leaves(holds(*carried, *fixed))[0]:
        carried = body(*carried, *fixed)
    return carried


def _map(body: Function, mapped: Sequence[Operand], fixed: Sequence[Operand]) -> Operand:
    return [torch.stack(column) for column in zip(*(body(*row, *fixed) for row in zip(*mapped)))]


_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor lshift rshift"
_SYMBOLIC = "int float not min max ite sum"
_MATH = "floor ceil trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"
FUNCTIONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in (*_OPERATORS.split(), "getitem")},
    **{prefix + name: getattr(math, name) for name in _MATH.split() for prefix in ("", "_sym_", "sym_")},
    **{f"sym_{name}": getattr(torch, f"sym_{name}") for name in _SYMBOLIC.split()},
    "round": round,
    "evaluate": evaluate,
    "on_copies": on_copies,
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
}
#: Values of these types are saved as their names in `torch`.
NAMED = (torch.dtype, torch.layout, torch.memory_format)
