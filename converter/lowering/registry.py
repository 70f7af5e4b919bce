"""Which function lowers which operator."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..errors import InputError
from ..graph import written_arguments

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

RULES: dict[Any, Rule] = {}
ENTRY_POINTS = "trt_converter.rules"


def rule(*ops: Any) -> Callable[[_R], _R]:
    """Register the decorated function as the lowering of these operators, in place of any earlier one.

    An operator is an overload (`torch.ops.aten.add.Tensor`), all overloads of a name
    (`torch.ops.mylib.warp`), or the result of `torch.library.custom_op`. The function gets the operator's
    arguments, with a `Tensor` for each tensor, and raises `Unsupported` for those it cannot handle.
    """
    overloads = [overload for op in ops for overload in overloads_of(op)]

    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(overloads, function))
        return function

    return register


def overloads_of(op: Any) -> list[Any]:
    op = getattr(op, "_opoverload", op)
    if isinstance(op, (torch._ops.OpOverload, torch._ops.HigherOrderOperator)):
        return [op]
    if not isinstance(op, torch._ops.OpOverloadPacket):
        raise InputError(
            f"{op!r} is not an operator. Name one from torch.ops, such as torch.ops.aten.add.Tensor "
            "or torch.ops.mylib.warp, or one made by torch.library.custom_op."
        )
    overloads = (getattr(op, name) for name in op.overloads())
    return [overload for overload in overloads if not written_arguments(overload)]


def find(op: Any) -> Rule | None:
    if op not in RULES and getattr(op, "namespace", "aten") not in ("aten", "prims"):
        load_plugins()
    return RULES.get(op)


@functools.cache
def load_plugins() -> None:
    """Import the installed rule packages. Rules that are already registered win over theirs."""
    earlier = dict(RULES)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        entry.load()
    RULES.update(earlier)
