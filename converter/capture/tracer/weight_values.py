"""The real values of traced tensors that follow from the weights alone, for lines like `if self.ready:`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ...ir.analysis.alias import storage
from ...ir.analysis.values import ancestors, evaluate, is_pure
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, arguments, called, val, written_arguments

#: The methods that hand a tensor's values to Python.
READS = {
    getattr(torch.Tensor, name)
    for name in ("__bool__", "__int__", "__index__", "__float__", "item", "tolist")
}
_SELECTING = ("nonzero", "argwhere", "masked_select", "repeat_interleave", "unique", "unique_consecutive")


class WeightValues:
    def __init__(self, model: nn.Module, real: Mapping[str, torch.Tensor], read: set[str]) -> None:
        """`model` is about to run with fake tensors, and `real` is what `weights` gave before that.

        `read` gains the names of those that a value was computed from.
        """
        self._names = {_node_of(fake): name for name, fake in weights(model).items() if name in real}
        self._names.pop(None, None)  # a weight that stayed real
        self._real = real
        self._known, self._read = {node: real[name] for node, name in self._names.items()}, read

    def selection(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of a call whose shape depends on values, as `x[mask]`'s does, if those are all known."""
        tensors = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        name = getattr(func, "__name__", "")
        if not (
            name in _SELECTING or (name == "__getitem__" and any(x.dtype is torch.bool for x in tensors[1:]))
        ):
            return None
        real = {id(x): self.value(x) for x in tensors}
        if any(value is None for value in real.values()) or any(
            isinstance(x, SYMBOLIC) for x in private.tree_leaves((args, kwargs))
        ):
            return None
        args, kwargs = private.tree_map_only(torch.Tensor, lambda x: real[id(x)], (args, kwargs))
        with private.disable_current_modes():
            result = func(*args, **kwargs)
        return private.tree_map_only(torch.Tensor, torch.ops.aten.clone.default, result)

    def value(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """What `tensor` holds on every call, or None if that may depend on anything but the weights."""
        if (wanted := _node_of(tensor)) is None:  # a real tensor, as one in a closure is
            self._read.update(name for name, weight in self._real.items() if weight is tensor)
            return tensor if type(tensor) in (torch.Tensor, nn.Parameter) else None
        nodes, values = wanted.graph.nodes, dict[Any, Any](self._known)
        needed = ancestors([wanted])
        for node in needed:
            if node.op == "get_attr":  # a plain attribute, or a literal such as torch.tensor([1, 2])
                found = operator.attrgetter(node.target)(get_proxy_mode().tracer.root)
                if type(found) in (torch.Tensor, nn.Parameter):
                    values[node] = found
                    self._read.update(name for name, weight in self._real.items() if weight is found)
        written = {
            storage(target)
            for node in nodes
            for name in (written_arguments(node.target) if called(node) != "detach_" else ())
            for target in private.tree_leaves(val(arguments(node)[name]))
        }
        if any(
            storage(val(node)) in written - {None} or not (node in values or is_pure(node)) for node in needed
        ):
            return None
        self._read.update(name for node, name in self._names.items() if node in needed)
        return evaluate([wanted], values.get)[wanted]


def weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _node_of(tensor: torch.Tensor) -> fx.Node | None:
    return get_proxy_slot(tensor, get_proxy_mode().tracer, None, lambda slot: slot.proxy.node)
