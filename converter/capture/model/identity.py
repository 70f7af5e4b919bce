"""Runs the user's own objects in place of their copy, where the model could tell the two apart.

A model can know its layers by their identity:

    scale = {model[0]: 6.0}
    model[0].register_forward_hook(lambda layer, args, y: y * scale.get(layer, 1.0))

No copy of `model[0]` is in that dict. The same goes for `id(layer)`, for a weak reference, and for a helper
object or closure that holds a layer. So when a copy is first made, all that it can reach is searched for a
mention of the original. If there is one, the model is *borrowed* whenever the copy is to run: each of the
user's modules takes on its copy's mode and weights, and gets its own attributes back afterwards.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...ir.compat import private
from ...ir.graph import HALF_DTYPES
from ..effects.snapshot import MEMBERS, Heap


@dataclass
class _Lineage:
    """What a copied module or tensor is a copy of."""

    original: weakref.ref[Any]
    #: For a module, that its model must be borrowed. For a tensor, that the model knows it by its identity.
    known: bool = False
    #: Whether the copy does something else on purpose, as in eval mode or with frozen observers.
    altered: bool = False


_LINEAGE = WeakIdKeyDictionary()


def relate(made: nn.Module, pairs: Sequence[tuple[Any, Any]], altered: bool) -> None:
    """Note that in the new copy `made`, the second of each pair stands for the first."""
    related = [(old, new) for old, new in pairs if isinstance(old, (nn.Module, torch.Tensor))]
    inherited = [_LINEAGE[old] for old, _ in related if isinstance(old, nn.Module) and old in _LINEAGE]
    known = set() if inherited else _known_by_identity(made, pairs)
    borrowed = bool(known) or any(lineage.known for lineage in inherited)
    altered |= any(lineage.altered for lineage in inherited)
    for old, new in related:
        before = _LINEAGE.get(old) or _Lineage(weakref.ref(old), id(old) in known)
        is_known = borrowed if isinstance(old, nn.Module) else before.known
        _LINEAGE[new] = _Lineage(before.original, is_known, altered)


def _known_by_identity(made: nn.Module, pairs: Sequence[tuple[Any, Any]]) -> set[int]:
    """The ids of the original objects that a copy cannot stand in for."""
    modules = [old for old, _ in pairs if isinstance(old, nn.Module)]
    # A trace replaces weights in their modules' tables. It would miss one that is also kept elsewhere.
    weights = {id(t) for module in modules for t in (*module.parameters(False), *module.buffers(False))}
    sought = {id(old): old for old, _ in pairs} | {id(new): old for old, new in pairs if id(old) in weights}
    sought |= {id(ref): old for old in modules for ref in weakref.getweakrefs(old)}
    found = {id(sought[key]) for key in Heap(made).mentioned(sought.keys())}
    slotted = {kind for kind in map(type, modules) if getattr(kind, "__slots__", ())}
    return found | {id(module) for module in modules if type(module) in slotted}


def mark_altered(made: nn.Module) -> None:
    """The copy has been changed, so the user's model as it is can no longer answer for it."""
    _LINEAGE[made].altered = True


def as_it_is(made: nn.Module, device: torch.device) -> nn.Module | None:
    """The user's own model, if it computes what the copy would on `device` in fp32, with no change at all."""
    lineage = _LINEAGE.get(made)
    if lineage is None or lineage.altered or (model := lineage.original()) is None:
        return None
    tensors = (*model.parameters(), *model.buffers())
    usable = all(t.device == device and t.dtype not in HALF_DTYPES and not t.is_inference() for t in tensors)
    compiled = any(vars(module).get("_compiled_call_impl") for module in model.modules())
    return model if usable and not compiled and (tensors or device.type == "cpu") else None


@contextlib.contextmanager
def running(made: nn.Module) -> Iterator[tuple[nn.Module, set[int]]]:
    """The module to call for a copy, and the ids of the weights that a trace must leave in their places."""
    if (lineage := _LINEAGE.get(made)) is None or not lineage.known:
        yield made, set()
        return
    with contextlib.ExitStack() as undo:
        loan = _Loan(undo)
        yield loan.module(made), loan.weights


class _Loan:
    """Gives each of the user's modules a new `__dict__` for a while, so its own is never written to."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo, self._modules = undo, set[int]()
        self.weights: set[int] = set()

    def module(self, made: nn.Module) -> nn.Module:
        own = _LINEAGE[made].original() if made in _LINEAGE else None
        if own is None:
            return made
        if id(made) not in self._modules:
            self._modules.add(id(made))
            attributes = {name: self._attribute(name, vars(own), value) for name, value in vars(made).items()}
            for name, value in ("__dict__", attributes), ("__class__", type(made)):
                self._undo.callback(object.__setattr__, own, name, object.__getattribute__(own, name))
                object.__setattr__(own, name, value)
        return own

    def _attribute(self, name: str, own: dict[str, Any], value: Any) -> Any:
        if name in MEMBERS:
            return {key: self._member(item) for key, item in value.items()}
        if isinstance(value, (nn.Module, torch.Tensor)):
            return self._member(value)
        if not (callable(value) or isinstance(value, (dict, list, tuple, set))) or name not in own:
            return value
        # The user's own container or method, since others may refer to it. Its contents are lent too.
        for item in private.tree_leaves(value):
            self._member(item, in_container=True)
        return own[name] if type(own[name]) is type(value) else value

    def _member(self, value: Any, in_container: bool = False) -> Any:
        if isinstance(value, nn.Module):
            return self.module(value)
        lineage = _LINEAGE.get(value) if isinstance(value, torch.Tensor) else None
        own = lineage.original() if lineage and (lineage.known or in_container) else None
        if own is None or own.is_inference() or type(own) not in (torch.Tensor, nn.Parameter):
            return value
        if id(own) not in self.weights:
            self.weights.add(id(own))
            self._undo.callback(setattr, own, "data", own.data)
            own.data = value.data
        return own
