"""A copy of the user's model that conversion is free to put in eval mode and run on the CPU."""

from __future__ import annotations

import copy
import functools
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..errors import ConversionWarning, InputError
from .quantizers import freeze_quantizers

_COPIED = (nn.Module, dict, list, tuple, set, types.MethodType, functools.partial)


def private_copy(model: nn.Module, warn: bool = False) -> nn.Module:
    """`model` in eval mode on the CPU. Weights that are already there are shared, not copied."""
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("A TorchScript module cannot be traced. Convert the Python model it was made from.")
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    modules = list(model.modules())
    training = any(module.training for module in modules)
    # A module with its own train() may merge weights in place when it is switched.
    separate = training and any(type(module).train is not nn.Module.train for module in modules)
    memo: dict[int, Any] = {}
    for module in modules:
        for value in _attributes(vars(module)):
            if id(value) not in memo and not isinstance(value, _COPIED):
                memo[id(value)] = _on_cpu(value, separate) if isinstance(value, torch.Tensor) else value
    made = copy.deepcopy(model, memo)
    freeze_quantizers(made)
    if training:
        try:
            made.eval()
        except NotImplementedError:  # torch.export's modules, whose mode is in their graph
            return made
        if warn:
            warnings.warn(
                "The model is in training mode. It is converted as in eval mode, and left as it is. "
                "Call model.eval() first to silence this.",
                ConversionWarning,
                stacklevel=4,
            )
    return made


def _attributes(container: Any, depth: int = 0) -> Iterator[Any]:
    for value in container.values() if isinstance(container, dict) else container:
        yield value
        if isinstance(value, (dict, list, tuple)) and depth < 3:
            yield from _attributes(value, depth + 1)


def _on_cpu(tensor: torch.Tensor, separate: bool) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(
            "The model has weights without values (lazy modules, or the meta device). "
            "Load its weights, or call it once, before converting."
        )
    moved = tensor.detach().to("cpu", copy=separate)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
