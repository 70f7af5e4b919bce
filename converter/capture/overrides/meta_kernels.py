"""Operators that are traced under another name with the same schema, and then changed back.

PyTorch finds the shapes of recurrent layers by unrolling them, which is slow and fixes the sequence length,
and that of a batch norm by faking each step of its arithmetic, which is a fifth of tracing a typical CNN.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...ir.compat import private
from ...ir.ops.own_signs import with_own_signs
from ..make_fx.shadow_ops import stand_in
from . import numpy_arrays, packed_sequence, quantized
from .functions import SUBSTITUTES

aten = torch.ops.aten


def _recurrent_shapes(x: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    states, bidirectional = state if isinstance(state, (list, tuple)) else [state], rest[5]
    output = x.new_empty((*x.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    return output, *(s.new_empty(s.shape) for s in states)


_RECURRENT: dict[Any, Any] = {}
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _op = getattr(aten, _name).input
    _RECURRENT[_op] = _RECURRENT[getattr(torch, _name)] = stand_in(_op, _recurrent_shapes)

_BATCH_NORM = stand_in(aten.batch_norm.default, lambda x, *rest: torch.empty_like(x))
_BATCH_NORM_SIGNATURE = inspect.signature(F.batch_norm)


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, through its opaque operator where it has one that suits the arguments."""
    if func is F.batch_norm:
        given = _BATCH_NORM_SIGNATURE.bind(*args, **kwargs)
        given.apply_defaults()
        x, mean, variance, weight, bias, training, momentum, eps = given.args
        # Anything unusual, and so any mistake, is left to PyTorch.
        statistics = [mean, variance, *(t for t in (weight, bias) if t is not None)]
        if not training and eps > 0 and all(_is_per_channel(tensor, x) for tensor in statistics):
            return _BATCH_NORM(x, weight, bias, mean, variance, False, momentum, eps, False)
    elif func in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):  # not a packed sequence
        func = _RECURRENT[func]
    elif func in _RECURRENT and len(args) == 9:
        return packed_sequence.recur(_RECURRENT[func].overloadpacket.__name__, *args)
    elif func in SUBSTITUTES and (result := SUBSTITUTES[func](*args, **kwargs)) is not NotImplemented:
        return result
    for substitute in (with_own_signs, quantized.call, numpy_arrays.call):
        if (result := substitute(func, args, kwargs)) is not NotImplemented:
            return result
    return func(*args, **kwargs)


def _is_per_channel(tensor: torch.Tensor | None, x: torch.Tensor) -> bool:
    with private.DisableTorchFunction():  # each of the tracer's modes would be asked about each attribute
        return tensor is not None and tensor.dtype == x.dtype and x.ndim > 1 and tensor.shape == (x.shape[1],)
