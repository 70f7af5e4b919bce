"""A copy of the user's model that conversion is free to put in eval mode and run on the CPU.

Other threads may go on using the model meanwhile. The copy is made attribute by attribute, so a class's own
`__getstate__` or `__deepcopy__` has no say in it. What the copy cannot stand in for is in `identity.py`.
"""

from __future__ import annotations

import collections
import copy
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...core.errors import InputError, warn
from ...ir.compat import private
from . import from_compressed_tensors, from_torchao, identity
from .fake_quant import freeze_quantizers
from .torchscript import stand_ins

#: A module's own tables, of members and of hooks. Every copy gets new ones.
_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}
_CONTAINERS = (dict, list, tuple, set, collections.deque)


def private_copy(
    model: nn.Module,
    announce: bool = False,
    separate: bool = False,
    own_containers: bool = False,
    device: torch.device | str = "cpu",
    floats: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
) -> nn.Module:
    """`model` in eval mode on `device`, with each float tensor in the dtype that `floats` gives for its own.

    Weights that need no change are shared with the model, unless `separate`. So are lists and dicts that hold
    no part of it, unless `own_containers`, which suits a copy that outlives the conversion.
    """
    model = _unwrapped(model)
    scripts = stand_ins(model)
    modules = [
        *(module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)),
        *(module for made in scripts.values() for module in made.modules()),
    ]
    training = any(module.training for module in modules)
    # A module with its own train() may merge weights in place when it is switched.
    separate |= training and any(type(module).train is not nn.Module.train for module in modules)
    move = functools.partial(_moved, device=device, floats=floats, separate=separate)
    copier = _Copier(move, own_containers)
    with torch.inference_mode(False):  # the tracer cannot take weights that were made in that mode
        copier.made |= (unpacked := from_torchao.unpacked(model) | from_compressed_tensors.stand_ins(model))
        copier.made |= {key: copier.copy(stand_in) for key, stand_in in scripts.items()}
        made = copier.copy(model)
    frozen = freeze_quantizers(made)
    from_torchao.install(made)
    from_compressed_tensors.remove_hook(made)
    identity.relate(made, copier.pairs, altered=bool(training or frozen or scripts or unpacked))
    if training:
        try:
            made.eval()
        except NotImplementedError:  # torch.export's modules, whose mode is in their graph
            return made
        if announce and "eval" not in vars(model):
            warn(
                "The model is in training mode. It is converted as in eval mode, and left as it is. "
                "Call model.eval() first to silence this."
            )
    return made


def formats_in(model: nn.Module) -> set[str]:
    """Those of the weights that another tool has quantized."""
    return from_torchao.formats_in(model) | from_compressed_tensors.formats_in(model)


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


class _Copier:
    """Copies modules and tensors, and the containers and bound methods that hold any. All else is shared."""

    def __init__(self, move: Callable[[torch.Tensor], torch.Tensor], all_containers: bool) -> None:
        self._move, self._all_containers = move, all_containers
        #: The copy of each object, by the object's id.
        self.made: dict[int, Any] = {}
        #: Each object that was copied, with its copy.
        self.pairs: list[tuple[Any, Any]] = []

    def copy(self, value: Any, always: bool = False) -> Any:
        if id(value) in self.made:
            return self.made[id(value)]
        kind = type(value)  # proxies answer `isinstance` by running code
        if issubclass(kind, nn.Module):
            return self._module(value)
        if issubclass(kind, torch.Tensor):
            made = self._move(value)
        elif issubclass(kind, _CONTAINERS):
            self.made[id(value)] = value  # in case it holds itself
            made = self._container(value, always or self._all_containers)
        elif kind is types.MethodType:
            owner = self.copy(value.__self__)
            made = value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        elif kind is functools.partial:
            parts = (value.func, value.args, value.keywords)
            made = value
            if not all(map(operator.is_, parts, new := [*map(self.copy, parts)])):
                made = functools.partial(new[0], *new[1], **new[2])
                vars(made).update(vars(value))
        else:
            return value
        self.made[id(value)] = made
        if made is not value:
            self.pairs.append((value, made))
        return made

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):  # one that is no child, or it would have a stand-in
            return module
        made = self.made[id(module)] = object.__new__(type(module))
        self.pairs.append((module, made))
        for name, value in vars(module).items():
            if name != "_compiled_call_impl":  # from `module.compile()`
                vars(made)[name] = self.copy(value, always=name in _TABLES)
        return made

    def _container(self, container: Any, always: bool) -> Any:
        if not container and type(container) in (dict, collections.OrderedDict, set):
            return type(container)() if always else container
        items = list(dict.items(container)) if isinstance(container, dict) else None
        parts = list(container) if items is None else [part for item in items for part in item]
        new = [self.copy(part) for part in parts]
        wanted = always and type(container).__module__ in ("builtins", "collections")
        if all(map(operator.is_, parts, new)) and (not wanted or isinstance(container, tuple)):
            return container
        if isinstance(container, tuple):
            return tuple.__new__(type(container), new)
        made = copy.copy(container)
        base: Any = next(kind for kind in (collections.OrderedDict, *_CONTAINERS) if isinstance(made, kind))
        base.clear(made)
        if items is None:
            (base.update if base is set else base.extend)(made, new)
        for key, value in zip(new[::2], new[1::2]) if items else ():
            base.__setitem__(made, key, value)
        return made


def _moved(
    tensor: torch.Tensor,
    device: torch.device | str,
    floats: Callable[[torch.dtype], torch.dtype],
    separate: bool,
) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(
            "The model has weights without values (lazy modules, or the meta device). "
            "Load its weights, or call it once, before converting."
        )
    dtype = floats(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
    moved = tensor.detach().to(device, dtype, copy=separate or tensor.is_inference())
    moved = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
    if type(moved) in (torch.Tensor, nn.Parameter):  # a model may hang a scale on a weight
        for key, held in vars(tensor).items():
            vars(moved)[key] = held.to(device, copy=separate) if isinstance(held, torch.Tensor) else held
    return moved
