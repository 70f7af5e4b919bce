"""Empties the caches that a model has filled before conversion, so that a trace sees how they are filled.

    if self.scaled is None:
        self.scaled = self.weight * 3

Once that has run, a trace takes `self.scaled` for a constant. It would then keep its value when `weight` is
swapped. An attribute is a cache if the model, finding it empty, fills it with the same values again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from ..core.errors import InputError
from ..ir.compat import private
from ..ir.ops.own_draws import OwnDraws
from .diagnostics.explain import run_eagerly
from .effects.snapshot import MEMBERS
from .inputs.spec import Inputs
from .model.clone import private_copy
from .model.identity import mark_altered


def without_caches(model: nn.Module, inputs: Inputs) -> nn.Module:
    """A copy of `model` as it was before its first call, as far as that can be told."""
    cold = private_copy(model)
    mark_altered(cold)
    tensors = inputs.examples(inputs.modest_sizes())

    def results() -> list[torch.Tensor] | None:
        with contextlib.suppress(InputError), OwnDraws():
            given = {name: tensor.clone() for name, tensor in tensors.items()}
            return _tensors(run_eagerly(private_copy(cold, separate=True), inputs, given))
        return None

    filled = [(module, names) for module in cold.modules() if (names := [*_filled(module)])]
    warm = results() if filled else None
    for module, names in filled if warm else ():
        # A cache may span several attributes, which must then be emptied together.
        for group in [names, *([name] for name in names if names[1:])]:
            before = {key: dict(table) for key, table in _tables(module).items()}
            for name in group:
                _empty(module, name)
            if (again := results()) and warm and len(again) == len(warm) and all(map(_same, again, warm)):
                continue
            for key, table in _tables(module).items():
                table.clear()
                table.update(before[key])
    return cold


def _tables(module: nn.Module) -> dict[str, dict[str, object]]:
    return {"attributes": vars(module), "buffers": private.own_buffers(module)}


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True)


def _filled(module: nn.Module) -> Iterator[str]:
    """The attributes that hold tensors, but are not part of the state dict."""
    saved = module.state_dict(keep_vars=True).keys() if private.own_buffers(module) else ()
    yield from (
        name for name, t in private.own_buffers(module).items() if t is not None and name not in saved
    )
    for name, value in vars(module).items():
        if name not in MEMBERS and not name.startswith("_flat_weights") and _tensors(value):
            yield name


def _empty(module: nn.Module, name: str) -> None:
    table = vars(module) if name in vars(module) else private.own_buffers(module)
    if isinstance(getattr(type(module), name, None), functools.cached_property):
        table.pop(name, None)
    elif name in table:
        table[name] = type(table[name])() if type(table[name]) in (dict, list) else None
