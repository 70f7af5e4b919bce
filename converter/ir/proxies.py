"""Adds a call to a running trace, where it needs none of the tracer's special cases.

PyTorch tests each argument of each call for constants, symbols and script objects, through pytrees. That is
a third of tracing a CNN. Any call that has one of those is still left to PyTorch.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.types import py_sym_types

from ..core.aliases import Raw
from . import meta, private, shortcuts

aten = torch.ops.aten

_TRACE = proxy_tensor.dispatch_trace
_LITERALS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
#: The tracer puts other calls in their place.
_REPLACED = (
    aten.is_nonzero.default,
    aten.lift_fresh.default,
    aten.lift_fresh_copy.default,
    aten.sym_numel.default,
)


class _Special(Exception):
    pass


def call(
    otherwise: Callable[..., object],
    mode: proxy_tensor.ProxyTorchDispatchMode,
    op: Raw,
    pre_dispatch: bool,
    args: Sequence[Raw],
    kwargs: Mapping[str, Raw],
) -> object:
    """In place of `proxy_call`, which is `otherwise`."""
    tracer = mode.tracer

    def argument(value: Raw) -> Raw:
        if type(value) in _LITERALS:
            return value
        if type(value) is list:
            return [argument(item) for item in value]
        slot = tracer.tensor_tracker.get(value) if type(value) is private.FakeTensor else None
        if slot is None or slot.constant is not None:
            raise _Special
        return slot.proxy.node

    try:
        if not pre_dispatch or (name := _name(op)) is None:
            raise _Special
        given, named = tuple(map(argument, args)), {key: argument(value) for key, value in kwargs.items()}
    except _Special:
        given = None
    if given is None:
        return otherwise(mode, op, pre_dispatch, args, kwargs)
    node = tracer.graph.create_node("call_function", op, given, named, name)
    node.meta["nn_module_stack"] = dict(tracer.module_stack)
    if torch.is_grad_enabled() or (result := shortcuts.result(op, args, kwargs)) is None:
        with private.enable_thunkify(tracer):
            result = op(*args, **kwargs)
    if shortcuts.is_fixed(result) and not result.fake_mode.shape_env.pending_fresh_unbacked_symbols:
        track(tracer, node, result, proxy_tensor.snapshot_fake(result))
    else:
        proxy_tensor.track_tensor_tree(result, fx.Proxy(node, tracer), constant=None, tracer=tracer)
    return result


def trace(root: Callable[..., object], tracer: Raw, concrete_args: Raw = None) -> fx.GraphModule:
    """In place of `dispatch_trace`, which is left to tidy the symbolic numbers, if there are any."""
    graph = tracer.trace(root, concrete_args)
    if not any(isinstance(meta.VAL.get(node), py_sym_types) for node in graph.nodes):
        return private.LazyGraphModule(tracer.root, graph)
    return _TRACE(root, types.SimpleNamespace(root=tracer.root, trace=lambda *_: graph), concrete_args)


def track(tracer: Raw, node: fx.Node, fake: torch.Tensor, value: torch.Tensor) -> None:
    """Have `node` stand for a fake tensor of fixed shape. `value` is an alias that the model never sees."""
    meta.VAL.set(node, value)
    proxy_tensor.set_proxy_slot(fake, tracer, private.ProxyTensor(fx.Proxy(node, tracer), None))


@functools.cache
def _name(op: Raw) -> str | None:
    """The name for its nodes, if it is an operator that the tracer takes as it is."""
    special = op in _REPLACED or torch.Tag.data_dependent_output in op.tags
    return None if special else op.overloadpacket.__name__.removeprefix("__").removesuffix("__")
