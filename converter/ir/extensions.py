"""What a package can add besides rules, and how installed packages are found. See docs/extending.md."""

from __future__ import annotations

import contextvars
import functools
import importlib.metadata
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import fx
from torch.fx.node import Argument

from ..core.aliases import Raw
from ..core.errors import InputError, warn
from .compat import private
from .graph import Operator, arguments, written_arguments

ENTRY_POINTS = "trt_converter.rules"

_F = TypeVar("_F", bound=Callable[..., Argument])

#: Set while an installed package is imported on the user's behalf: their own rules win over its rules.
LOADING = contextvars.ContextVar("loading", default=False)


@dataclass(frozen=True)
class PaddedForm:
    function: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    advice: str


PADDED_FORMS: dict[Operator, PaddedForm] = {}
#: For each operator, the arguments that its rule wants unrounded.
FP32: dict[Operator, tuple[str, ...]] = {}
_SUBSTITUTES: dict[types.FunctionType, Callable[..., object]] = {}


def overloads_of(op: Raw) -> list[Operator]:
    """The overloads that a user means by `op`."""
    op = private.operator_of(op)
    if isinstance(op, (private.OpOverload, private.HigherOrderOperator)):
        return [op]
    if not isinstance(op, private.OpOverloadPacket):
        raise InputError(
            f"{op!r} is not an operator. Name one from torch.ops, such as torch.ops.aten.add.Tensor "
            "or torch.ops.mylib.warp, or one made by torch.library.custom_op."
        )
    overloads = (getattr(op, name) for name in op.overloads())
    return [overload for overload in overloads if not written_arguments(overload)]


def fp32_sources(node: fx.Node) -> list[fx.Node]:
    """The nodes that this one's rule names in `fp32=`."""
    if node.target not in FP32 and getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
        load_plugins()
    given = private.tree_leaves([arguments(node).get(name) for name in FP32.get(node.target, ())])
    return [source for source in given if isinstance(source, fx.Node)]


def padded_form(op: Raw, *, advice: str = "") -> Callable[[_F], _F]:
    """Register a form of fixed size for an operator whose one result has a length that depends on data.

    The function takes the operator's arguments as torch tensors, and two keywords. `count` is None, or an
    int64 scalar: how many rows of its padded arguments are real. `limit` is None, or how many rows of the
    result the model reads at most. It returns the result with its real rows first, and their number.
    `advice` joins the error where the model uses the result in a way that padding would change.
    """
    overloads = overloads_of(op)

    def register(function: _F) -> _F:
        PADDED_FORMS.update(dict.fromkeys(overloads, PaddedForm(function, advice)))
        return function

    return register


def trace_as(original: Callable[..., Raw]) -> Callable[[_F], _F]:
    """Trace the decorated function wherever a model calls `original`, which cannot be traced itself.

    The conversion is still checked against `original`.
    """
    if not isinstance(original, types.FunctionType) or original.__closure__:
        raise InputError(f"trace_as takes a Python function with no closure, and {original!r} is not one.")

    def register(substitute: _F) -> _F:
        _SUBSTITUTES[original] = substitute
        return substitute

    return register


def substitutes() -> dict[types.FunctionType, Callable[..., object]]:
    """What `trace_as` has registered, also for the installed packages whose library is in use."""
    load_plugins(imported_only=True)
    return dict(_SUBSTITUTES)


def load_plugins(imported_only: bool = False) -> None:
    """Import the installed rule packages: all, or those whose entry point has an imported module's name."""
    for entry in _entry_points():
        if not imported_only or entry.name in sys.modules:
            _load(entry.name, entry.value)


@functools.cache
def _entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    return tuple(importlib.metadata.entry_points(group=ENTRY_POINTS))


@functools.cache
def _load(name: str, value: str) -> None:
    token = LOADING.set(True)
    try:
        importlib.metadata.EntryPoint(name, value, ENTRY_POINTS).load()
    except Exception as error:  # one broken package must not stop models that do not need it
        message = f"The rules in {value} could not be loaded ({type(error).__name__}: {error})."
        warn(f"{message} Upgrade or remove that package.")
    finally:
        LOADING.reset(token)
