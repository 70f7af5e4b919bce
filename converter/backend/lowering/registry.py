"""Which function lowers which operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...core.errors import InputError
from ...ir.compat import private
from ...ir.extensions import FP32, LOADING, load_plugins, overloads_of
from ...ir.graph import Operator
from .tensor import Value

Rule = Callable[..., Value]
_R = TypeVar("_R", bound=Rule)

RULES: dict[Operator, Rule] = {}
#: Our own rules, which stay behind those that override them.
BUILT_IN: dict[Operator, Rule] = {}


def rule(*ops: Any, fp32: Sequence[str] = ()) -> Callable[[_R], _R]:
    """Register the decorated function as the lowering of these operators, in place of any earlier one.

    An operator is an overload (`torch.ops.aten.add.Tensor`), all overloads of a name
    (`torch.ops.mylib.warp`), or the result of `torch.library.custom_op`. The function gets the operator's
    arguments, with a `Tensor` for each tensor, and raises `Unsupported` for those it cannot handle.
    `fp32` names arguments, such as coordinates, that `precision=` must not round for it.
    """
    overloads = [overload for op in ops for overload in overloads_of(op)]
    kept = (fp32,) if isinstance(fp32, str) else tuple(fp32)
    for name in kept:
        if not any(
            spec.name == name for overload in overloads for spec in private.schema(overload).arguments
        ):
            raise InputError(
                f"fp32= names {name!r}, which is not an argument of {private.schema(overloads[0])}."
            )

    def register(function: _R) -> _R:
        ours = str(getattr(getattr(function, "func", function), "__module__", "")).startswith(
            f"{__package__}."
        )
        for overload in overloads:
            if ours:
                BUILT_IN[overload] = function
            if ours or not LOADING.get() or RULES.get(overload) is BUILT_IN.get(overload):
                RULES[overload], FP32[overload] = function, kept
        return function

    return register


def find(op: Operator) -> Rule | None:
    if op not in RULES and getattr(op, "namespace", "aten") not in ("aten", "prims"):
        load_plugins()
    return RULES.get(op)
