"""Keeps a converted model's engine in step with the layers that it shows."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import torch
from torch import nn

from ...core.errors import InputError
from . import lora
from .guarded import BuiltIn, Swappable
from .loaded_program import LoadedProgram
from .outline import TABLES, Outlined

Tensors = dict[str, torch.Tensor]
#: PEFT wraps a layer in another, and takes it out again.
_WRAPPED = ".base_layer"


class Layers:
    """Forks share one. Before a call, a changed weight is swapped into the engine, or is an error."""

    def __init__(self, root: nn.Module, loaded: LoadedProgram) -> None:
        program = loaded.program
        tree, self._converted = program.metadata.outline, program.metadata.adapters
        rebuilt = Outlined(root, tree, program.constants.other_weights, loaded.swappable())
        self.watch, self._lock = rebuilt.watch, threading.Lock()
        self._root = nn.Module()  # so that a fork does not keep the first module alive
        vars(self._root).update({table: vars(root)[table] for table in TABLES})
        self._built_in = {name: made for name, made in rebuilt.made.items() if isinstance(made, BuiltIn)}
        self._swappable = {name: made for name, made in rebuilt.made.items() if isinstance(made, Swappable)}
        self._follows_adapters = not any(type(layer) is nn.Module for layer in lora.layers_in(root).values())
        self._find_adapters()
        self._signature = lora.signature(self._adapters)

    def _find_adapters(self) -> None:
        found = lora.layers_in(self._root) if self._follows_adapters else {}
        self._adapters = {path: layer for path, layer in found.items() if hasattr(layer, "active_adapters")}

    def update(self, loaded: LoadedProgram) -> None:
        if not self.watch.touched and lora.signature(self._adapters) == self._signature:
            return
        with self._lock:
            self._find_adapters()
            present = {name.replace(_WRAPPED, ""): weight for name, weight in _weights_of(self._root).items()}
            for name, weight in self._built_in.items():
                if present.get(name.replace(_WRAPPED, "")) is not weight and ".lora_" not in name:
                    raise weight.refusal()
            now = loaded.swappable()
            wanted = lora.weights(self._adapters, self._converted, now) if self._follows_adapters else {}
            for name in self._swappable.keys() - wanted.keys():
                if (own := present.get(name.replace(_WRAPPED, ""))) is None:
                    raise InputError(f"The weight {name!r} has been removed, and the engine still reads it.")
                wanted[name] = own.detach().cpu()
            if changed := {
                name: w for name, w in wanted.items() if not w.to(now[name].dtype).equal(now[name])
            }:
                loaded.load_weights(changed)
            self._signature, self.watch.touched = lora.signature(self._adapters), False

    def show(self, state_dict: Mapping[str, torch.Tensor], loaded: LoadedProgram) -> None:
        """After the engine has been given these weights directly."""
        swappable = loaded.swappable()
        with torch.no_grad():
            for name, weight in _weights_of(self._root).items():
                if name in state_dict and name in swappable:
                    weight.copy_(state_dict[name])


def _weights_of(root: nn.Module) -> Tensors:
    return dict([*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)])
