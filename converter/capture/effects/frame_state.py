"""All that Python holds when a path reaches the end of a module's call, to compare it with another path."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.graph import SYMBOLIC
from ..make_fx.source_location import frames_in_trace, is_the_users
from . import containers
from .snapshot import Entry, Heap

_LEAVES = (torch.Tensor, int, float, *SYMBOLIC)
_LITERALS = (bool, str, bytes, complex, torch.dtype, torch.device, slice, range)


class FrameState:
    """All that Python holds when an arm reaches the end of a module's call.

    Tensors and numbers are its `leaves`. Everything else (containers, strings, flags, objects) is its `form`.
    If two arms leave the same form, the rest of the model does the same after either, and so they can be
    merged.
    """

    def __init__(self, result: Raw, running: Sequence[object] | None = None) -> None:
        """With `running`, the modules under way and their arguments, the callers' variables count too."""
        self._box = [result]
        self.form: list[object] = []
        self.leaves: list[Raw] = []
        self._entries: list[tuple[Entry, int]] = []
        self._objects: dict[int, int] = {}
        self._add(Heap(self._box, outside=False))
        #: How many of the leaves are the result's.
        self.own = len(self.leaves)
        if running is not None:
            frames = (f for f in frames_in_trace(sys._getframe()) if is_the_users(f.f_code.co_filename))
            self._add(Heap((*running, *(value for frame in frames for value in frame.f_locals.values()))))

    def patched(self, leaves: Mapping[int, Raw]) -> Raw:
        """Replace these leaves, by index, in every container that holds them, and return the call's
        result.
        """
        ends = [start for _, start in self._entries[1:]] + [len(self.leaves)]
        for (entry, start), end in zip(self._entries, ends):
            if not leaves.keys().isdisjoint(range(start, end)):
                new = (leaves.get(index, self.leaves[index]) for index in range(start, end))
                entry.set(_rebuilt(entry.before, new))
        return self._box[0]

    def _add(self, heap: Heap) -> None:
        for entry in heap.entries():
            if not isinstance(entry.holder, containers.Memo):
                self._entries.append((entry, len(self.leaves)))
                self.form.append(entry.key if _is_named(entry) else type(entry.key))
                self._describe(entry.before)

    def _describe(self, value: object) -> None:
        kind = type(value)
        if _is_leaf(value):
            self.leaves.append(value)
            self.form.append(issubclass(kind, torch.Tensor))
        elif issubclass(kind, tuple):
            self.form.append((kind, len(value)))  # type: ignore[arg-type]
            for item in value:  # type: ignore[attr-defined]
                self._describe(item)
        elif value is None or issubclass(kind, _LITERALS):
            self.form.append((kind, repr(value) if kind is slice else value))
        else:
            self.form.append((self._objects.setdefault(id(value), len(self._objects)), _identity(value)))


def _is_named(entry: Entry) -> bool:
    """Whether its key tells something. PyTorch keeps a hook under a number that is new on each run."""
    is_hook = type(entry.key) is int and entry.holder.name_of(entry.key).endswith(f"_hooks[{entry.key}]")
    return isinstance(entry.key, (str, int)) and not is_hook


def _is_leaf(value: object) -> bool:
    return issubclass(type(value), _LEAVES) and type(value) is not bool


def _identity(value: Raw) -> object:
    """A key that is equal for the corresponding objects of two arms, although each arm makes its own."""
    kind = type(value)
    if kind is types.MethodType:
        return _identity(value.__func__), type(value.__self__)
    if kind is functools.partial:
        return _identity(value.func)
    if kind is types.FunctionType:
        return value.__code__
    if kind is types.BuiltinFunctionType:
        return value.__qualname__
    operators = (private.OpOverload, private.OpOverloadPacket, private.HigherOrderOperator)
    if issubclass(kind, (type, types.ModuleType, *operators)) or kind.__module__ == "operator":
        return repr(value)
    if kind.__module__ in ("numpy", "decimal", "fractions") and not hasattr(kind, "__len__"):
        return repr(value)
    # A module is the same on each path, as is a member of an enum.
    return (kind, id(value)) if issubclass(kind, (torch.nn.Module, enum.Enum)) else kind


def _rebuilt(value: Raw, leaves: Iterator[Raw]) -> Raw:
    if not isinstance(value, tuple):
        return next(leaves) if _is_leaf(value) else value
    items = [_rebuilt(item, leaves) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
