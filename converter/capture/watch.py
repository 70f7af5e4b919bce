"""Watches a model while it is traced, to learn the user's line behind each node, guard and error."""

from __future__ import annotations

import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from ..graph import Origin
from .guards import Guards

aten = torch.ops.aten

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CAPTURE = os.path.dirname(__file__) + os.sep

# PyTorch finds the shapes of recurrent layers by unrolling them, which is slow and fixes the sequence
# length. They are traced as these stand-ins, which have the same schemas, and then changed back.
_LIBRARY = torch.library.Library("trt_converter_capture", "DEF")
_STAND_INS: dict[Any, Any] = {}
ORIGINALS: dict[Any, Any] = {}


def _recurrent_shapes(x: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    states, bidirectional = state if isinstance(state, (list, tuple)) else [state], rest[5]
    output = x.new_empty((*x.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    return output, *(s.new_empty(s.shape) for s in states)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _op = getattr(aten, _name).input
    _LIBRARY.define(_name + str(_op._schema).removeprefix(f"aten::{_name}.input"))
    torch.library.register_fake(f"trt_converter_capture::{_name}", _recurrent_shapes, lib=_LIBRARY)
    _STAND_INS[_op] = _STAND_INS[getattr(torch, _name)] = getattr(
        torch.ops.trt_converter_capture, _name
    ).default
    ORIGINALS[_STAND_INS[_op]] = _op


def user_line(frames: Iterable[tuple[str, int]]) -> Origin:
    """The first of these (file, line) pairs, innermost first, that is the user's own; else a layer's."""
    layer = Origin()
    for file, line in frames:
        if not file.startswith((_TORCH, _PACKAGE, "<eval_with_key>")) and "contextlib" not in file:
            return Origin("", file, line)
        if not layer.file and file.startswith(_LAYERS) and not file.endswith("module.py"):
            layer = Origin("", file, line)
    return layer


def _stack(frame: types.FrameType | None) -> Iterable[tuple[str, int]]:
    while frame is not None and not frame.f_code.co_filename.startswith(_CAPTURE):
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


class Watch(TorchFunctionMode):
    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self.guards = guards
        #: Set while a graph that knows its own origins is traced again.
        self.origin: Origin | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the branches of torch.cond
            return func(*args, **kwargs)
        if func in _STAND_INS and len(args) == 9 and isinstance(args[3], bool):  # not a packed sequence
            func = _STAND_INS[func]
        place = self.origin or user_line(_stack(sys._getframe(1)))
        with self.guards.caused_by(place):
            result = func(*args, **kwargs)
        if (tracing := get_proxy_mode()) is not None:
            for node in reversed(tracing.tracer.graph.nodes):
                if "origin" in node.meta:
                    break
                node.meta["origin"] = place
        return result


class Retrace(fx.Interpreter):
    """Runs one of our own graphs under a `Watch`, so that it keeps the origins it has."""

    def __init__(self, module: fx.GraphModule, watch: Watch) -> None:
        super().__init__(module)
        self.watch, self.extra_traceback = watch, False

    def call(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return self.run(*bound.args)

    def run_node(self, node: fx.Node) -> Any:
        self.watch.origin = node.meta.get("origin")
        return super().run_node(node)
