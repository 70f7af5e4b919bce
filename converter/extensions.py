"""What a package can add besides rules, and how installed packages are found. See docs/extending.md."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib.metadata
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx
from torch.utils import _pytree as pytree

from .errors import InputError, warn
from .graph import arguments, written_arguments

ENTRY_POINTS = "trt_converter.rules"

_F = TypeVar("_F", bound=Callable[..., Any])

#: Set while an installed package is imported on the user's behalf: their own rules win over its rules.
LOADING = contextvars.ContextVar("loading", default=False)


@dataclass(frozen=True)
class PaddedForm:
    function: Callable[..., Any]
    advice: str


PADDED_FORMS: dict[Any, PaddedForm] = {}
#: For each operator, the arguments that its rule wants unrounded.
FP32: dict[Any, tuple[str, ...]] = {}
_SUBSTITUTES: dict[types.FunctionType, Callable[..., Any]] = {}
_swapping = threading.RLock()


def overloads_of(op: Any) -> list[Any]:
    """The overloads that a user means by `op`."""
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


def fp32_sources(node: fx.Node) -> list[fx.Node]:
    """The nodes that this one's rule names in `fp32=`."""
    if node.target not in FP32 and getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
        load_plugins()
    given = pytree.tree_leaves([arguments(node).get(name) for name in FP32.get(node.target, ())])
    return [source for source in given if isinstance(source, fx.Node)]


def padded_form(op: Any, *, advice: str = "") -> Callable[[_F], _F]:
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


def trace_as(original: Callable[..., Any]) -> Callable[[_F], _F]:
    """Trace the decorated function wherever a model calls `original`, which cannot be traced itself.

    The conversion is still checked against `original`.
    """
    if not isinstance(original, types.FunctionType) or original.__closure__:
        raise InputError(f"trace_as takes a Python function with no closure, and {original!r} is not one.")

    def register(substitute: _F) -> _F:
        _SUBSTITUTES[original] = substitute
        return substitute

    return register


def _forward(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """Apply `trace_as`. The function's code is swapped, as models hold it under names of their own."""
    load_plugins(imported_only=True)
    with _swapping, contextlib.ExitStack() as stack:
        for original, substitute in _SUBSTITUTES.items():
            if original.__code__ is _forward.__code__:
                continue
            target = functools.partial(_choose, _twin(original), substitute, threading.get_ident())
            stack.callback(setattr, original, "__kwdefaults__", original.__kwdefaults__)
            stack.callback(setattr, original, "__code__", original.__code__)
            original.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_to": target}
            original.__code__ = _forward.__code__
        yield


def _twin(function: types.FunctionType) -> types.FunctionType:
    twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _choose(original: Any, substitute: Any, tracer: int, /, *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() != tracer:
        return original(*args, **kwargs)
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    return substitute(*bound.args, **bound.kwargs)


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
