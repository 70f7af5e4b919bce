"""Turns a failed trace into an error that names the cause, the user's line and the cure."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import traceback
from typing import Any

import torch
from torch import nn

from ...core.errors import CaptureError, ConversionError, InputError
from ...core.text import dtype_name
from ...ir.compat import private
from ...ir.compat.patches import plain_transformers
from ...ir.meta import Origin
from ..effects.abstract_text import without_marks
from ..effects.abstract_value import Read
from ..effects.call_invariance import Calls
from ..effects.side_effects import NotFollowed, call
from ..effects.snapshot import restoring
from ..inputs.spec import Inputs
from ..make_fx.cuda_on_cpu import on_cpu
from ..make_fx.source_location import user_line
from ..model.clone import private_copy
from ..model.identity import running
from .untraceable import functions_under_way

_DATA_DEPENDENT = ("GuardOnDataDependentSymNode", "DataDependentOutputException")


class DataDependent(CaptureError):
    """The model's Python asked for the value of a tensor."""

    @staticmethod
    def is_cause(error: Exception) -> bool:
        return type(error).__name__ in _DATA_DEPENDENT


def depends_on_data(place: Origin, reason: str = "") -> CaptureError:
    error = DataDependent(
        f"The model's control flow depends on the values in a tensor {place}\n"
        f"An engine is one fixed graph{f', and {reason}' if reason else ''}. Use torch.where or torch.cond "
        "for that line."
    )
    return _with_parts(error, place)


def _with_parts(error: CaptureError, place: Origin, cause: BaseException | None = None) -> CaptureError:
    """With the parts of the model that could stay in Python, from the smallest up."""
    names = place.module.split(".") if place.module else []
    modules = [".".join(names[:count]) for count in range(len(names), 0, -1)]
    error.parts = (*(functions_under_way(cause) if cause else ()), *modules)
    return error


def explain(error: Exception, traced: nn.Module, model: nn.Module, inputs: Inputs) -> ConversionError:
    """The error to raise for `error`, which came from `traced` as it was traced in place of `model`."""
    if changed := private.explain(error):
        return changed
    place = locate(error, traced)
    if isinstance(error, Read):
        return NotFollowed(list(error.args), place if place.file else "")
    if DataDependent.is_cause(error):
        return depends_on_data(place)
    if op := _without_fake(error):
        missing = CaptureError(
            f"The operator {op} has no fake implementation, so its result's shape is unknown {place}\n"
            f'Add one with @torch.library.register_fake("{op.replace(".", "::")}"): a function of the same '
            "arguments that returns empty tensors of the right shape and dtype. See docs/extending.md."
        )
        return _with_parts(missing, place, error)
    if isinstance(model, Calls):
        return CaptureError(summary(error))
    # Fake tensors word their errors badly. If the inputs are at fault, PyTorch itself says it better.
    try:
        run_eagerly(private_copy(model, separate=True), inputs, inputs.examples(inputs.modest_sizes()))
    except InputError as bad_input:
        return bad_input
    untraceable = CaptureError(
        f"The model runs in PyTorch, but cannot be traced {place}\n{summary(error)}\n"
        "Rewrite that line with torch operators on tensors, or wrap it as a torch.library operator."
    )
    return _with_parts(untraceable, place, error)


def _without_fake(error: Exception) -> str | None:
    """The library operator that failed for want of a fake implementation, if that is what happened."""
    if type(error).__name__ == "UnsupportedOperatorException":
        op = error.func  # type: ignore[attr-defined]
        return None if op.namespace == "aten" else str(op.overloadpacket)
    found = re.search(r"no fake impl registered for <CustomOpDef\((\w+)::(\w+)", str(error))
    return found and f"{found[1]}.{found[2]}"


def run_eagerly(
    model: nn.Module, inputs: Inputs, tensors: dict[str, torch.Tensor], mode: Any = None, grad: bool = False
) -> Any:
    """What `model` returns, under a dispatch mode if one is given. It may write to `tensors`."""
    device = contextlib.nullcontext() if any(t.is_cuda for t in tensors.values()) else on_cpu()
    try:
        with (
            running(model) as (called, _),
            restoring(called),
            torch.set_grad_enabled(grad),
            plain_transformers(),
            device,
            mode or contextlib.nullcontext(),
        ):
            return call(called, called, inputs, tensors, None)
    except private.UnknownTorch:
        raise
    except Exception as error:
        if "does not require grad" in str(error) and not grad:  # it calls autograd, and counts on that
            return run_eagerly(model, inputs, tensors, mode, grad=True)
        given = ", ".join(f"{name}: {tuple(t.shape)} {dtype_name(t.dtype)}" for name, t in tensors.items())
        raise InputError(
            f"The model fails in PyTorch itself on these inputs ({given}) {locate(error, called)}\n"
            f"{summary(error)}\nCheck the rank, sizes and dtype in input_shape. "
            "Where values matter, give a real tensor, or Input(..., example=tensor)."
        ) from None


def locate(error: BaseException, model: nn.Module) -> Origin:
    """The innermost module of `model`, and line of the user's, that `error` came through."""
    model = model.model if isinstance(model, Calls) else model
    paths = {id(module): path for path, module in model.named_modules()}
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    module = next(
        (paths[id(f.f_locals["self"])] for f, _ in frames if id(f.f_locals.get("self")) in paths), ""
    )
    return dataclasses.replace(user_line((f.f_code.co_filename, line) for f, line in frames), module=module)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: " + without_marks(str(error)).strip().split("\n\n")[0][:600]
