"""A copy of the user's model that conversion is free to put in eval mode and run on the CPU."""

from __future__ import annotations

import collections
import copy
import functools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ...core.errors import InputError, warn
from ...ir.compat import private
from . import from_torchao
from .fake_quant import freeze_quantizers
from .torchscript import stand_ins

_COPIED = (nn.Module, dict, list, tuple, set, types.MethodType, functools.partial)
#: Each module has a dozen empty ones, which `deepcopy` is slow to make.
_HOOK_TABLES = (collections.OrderedDict, set)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def private_copy(model: nn.Module, announce: bool = False, separate: bool = False) -> nn.Module:
    """`model` in eval mode on the CPU. Weights that are already there are shared, unless `separate`."""
    model = _unwrapped(model)
    scripts = stand_ins(model)
    modules = [
        *(module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)),
        *(module for made in scripts.values() for module in made.modules()),
    ]
    training = any(module.training for module in modules)
    # A module with its own train() may merge weights in place when it is switched.
    separate |= training and any(type(module).train is not nn.Module.train for module in modules)
    memo: dict[int, Any] = {**from_torchao.unpacked(model)}
    with torch.inference_mode(False):  # the tracer cannot take weights that were made in that mode
        for value in _attributes(map(vars, modules)):
            if type(value) in _HOOK_TABLES and not value and not getattr(value, "__dict__", None):
                memo.setdefault(id(value), type(value)())
            elif id(value) not in memo and not isinstance(value, _COPIED):
                memo[id(value)] = _on_cpu(value, separate) if isinstance(value, torch.Tensor) else value
    try:
        memo.update({key: copy.deepcopy(stand_in, memo) for key, stand_in in scripts.items()})
        made = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"Conversion works on a copy of the model, and copy.deepcopy fails on it: {error}. "
            "Remove the hook or attribute that holds that object."
        ) from None
    for module in made.modules():
        _rebind_within(vars(module), memo)
    freeze_quantizers(made)
    from_torchao.install(made)
    if training:
        try:
            made.eval()
        except NotImplementedError:  # torch.export's modules, whose mode is in their graph
            return made
        if announce and "eval" not in vars(model):  # a copy of such a module may lose that method
            warn(
                "The model is in training mode. It is converted as in eval mode, and left as it is. "
                "Call model.eval() first to silence this."
            )
    return made


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `DataParallel` and `torch.compile`."""
    parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    inner: Any = model.module if parallel else private.compiled_module(model)
    if inner is None:
        return model
    if any(vars(model).get(hooks) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
        raise InputError(
            f"Only the module inside {type(model).__name__} is converted, so that wrapper's forward hooks "
            "would be lost. Register them on the module itself."
        )
    return _unwrapped(inner)


def _attributes(tables: Iterable[dict[str, Any]]) -> Iterator[Any]:
    """Their values, and what those hold in up to three levels of containers."""
    containers: Iterable[Any] = tables
    for _ in range(4):
        found = [
            value for each in containers for value in (each.values() if isinstance(each, dict) else each)
        ]
        yield from found
        containers = [value for value in found if isinstance(value, (dict, list, tuple)) and len(value)]


def _rebind_within(container: Any, memo: dict[int, Any], depth: int = 0) -> None:
    for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if isinstance(value, _FUNCTIONS):
            if (rebound := _rebound(value, memo)) is not value:
                container[key] = rebound
        elif isinstance(value, (dict, list)) and depth < 3 and len(value):
            _rebind_within(value, memo, depth + 1)


def _rebound(value: Any, memo: dict[int, Any], within: tuple[Any, ...] = ()) -> Any:
    """`deepcopy` shares functions, so a hook that closes over the model would reach into the original."""
    if not isinstance(value, _FUNCTIONS) or any(value is outer for outer in within):
        return memo.get(id(value), value)
    if isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    else:
        parts = [*map(_contents, value.__closure__ or ()), *(value.__defaults__ or ())]
    new = [_rebound(part, memo, (*within, value)) for part in parts]
    if all(map(operator.is_, parts, new)):
        return value
    if isinstance(value, types.MethodType):
        return types.MethodType(*new)
    if isinstance(value, functools.partial):
        count = 1 + len(value.args)
        made: Any = functools.partial(new[0], *new[1:count], **dict(zip(value.keywords, new[count:])))
    else:
        cells = tuple(
            cell if now is before else memo.setdefault(id(cell), types.CellType(now))
            for cell, before, now in zip(value.__closure__ or (), parts, new)
        )
        defaults = tuple(new[len(cells) :])
        made = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        made.__kwdefaults__ = value.__kwdefaults__
    vars(made).update(vars(value))
    return made


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None


def _on_cpu(tensor: torch.Tensor, separate: bool) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(
            "The model has weights without values (lazy modules, or the meta device). "
            "Load its weights, or call it once, before converting."
        )
    moved = tensor.detach().to("cpu", copy=separate or tensor.is_inference())
    moved = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
    if type(moved) in (torch.Tensor, nn.Parameter):  # a model may hang a scale on a weight
        for key, held in vars(tensor).items():
            vars(moved)[key] = held.to("cpu", copy=separate) if isinstance(held, torch.Tensor) else held
    return moved
