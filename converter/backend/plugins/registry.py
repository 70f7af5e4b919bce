"""Operators as plugins of standard TensorRT. See docs/extending.md for what has and has not been run."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ...core import _trt
from ...core.errors import InputError, Unsupported
from ...core.program import Engine
from ...ir.compat import private
from ...ir.extensions import overloads_of
from ...ir.graph import Operator
from ..lowering import Tensor, rule
from ..lowering.tensor import Value, current
from . import torch_op, triton_aot
from .descriptor import Launch, describe

if TYPE_CHECKING:
    import triton

#: The operators that an engine may call back into PyTorch for, by name.
_ALLOWED: dict[str, Operator] = {}


def kernel_plugin(
    op: Any, kernel: Any = None, launch: Callable[..., Mapping[str, Any]] | None = None
) -> None:
    """Convert a `torch.library` operator as a plugin, which needs standard TensorRT.

    With only `op`, the engine calls the operator in PyTorch. With a Triton `kernel`, that is compiled into
    the engine, which then needs no Python. Its parameters are the input pointers, any int32 sizes, and the
    output pointers. `launch` takes the operator's arguments, and gives a dict of the `grid`, the sizes and
    the constexprs by name, and perhaps `num_warps` and `num_stages`.
    """
    overloads = overloads_of(op)
    if not overloads or any(
        not isinstance(o, private.OpOverload) or private.schema(o).is_mutable for o in overloads
    ):
        raise InputError(
            f"{op} writes to its arguments, which a plugin must not. Return new tensors instead."
        )
    if (kernel is None) != (launch is None):
        raise InputError("Give kernel_plugin both a Triton kernel and its launch function, or neither.")
    if kernel is not None and not hasattr(kernel, "arg_names"):
        raise InputError(f"{kernel!r} is not a Triton kernel. Give the function that has @triton.jit.")
    for overload in overloads:
        _ALLOWED[str(overload)] = overload
        rule(overload)(functools.partial(_lower, overload, kernel, launch))


def _lower(
    op: Operator, kernel: triton.JITFunction | None, launch: Launch | None, /, *args: Value, **kwargs: Value
) -> Value:
    net = current()
    if net.backend.portable:
        raise Unsupported(
            "it is a kernel plugin, which is compiled for one GPU or calls PyTorch, and so is not portable: "
            "convert on the target without portable=, or pass fallback=True, after which it needs torch there"
        )
    if net.backend.name == "rtx":
        raise Unsupported(
            "it is a kernel plugin, and TensorRT-RTX has no plugins: "
            "pass fallback=True to run it in PyTorch, or backend='tensorrt'"
        )
    plugins = _plugin_module(net.backend)
    call = describe(op, args, kwargs, launch)
    if kernel is None:
        definition = torch_op.define(plugins, net.backend, op, call.record)
        net.builder.plugins[json.dumps(call.record)] = None
    else:
        definition = triton_aot.define(plugins, net.backend, kernel, call, net.builder.targets[0])
    layer = net.layer("plugin", definition(*(tensor.trt for tensor in call.inputs)))
    results: list[Tensor] = [net.output(layer, index=i) for i in range(len(call.record["outputs"]))]
    return call.layout.unflatten(results)


def _plugin_module(backend: _trt.Backend) -> _trt.TrtObject:
    try:
        return importlib.import_module(f"{backend.trt.__name__}.plugin")
    except ImportError:
        raise Unsupported(f"Python plugins need TensorRT 10.6, not {backend.version}") from None


def register(engines: Iterable[Engine]) -> None:
    """Define the plugins that saved engines call PyTorch through. TensorRT looks them up as it loads one."""
    for engine in engines:
        for record in map(json.loads, engine.plugins):
            if record["op"] not in _ALLOWED:
                raise InputError(
                    f"This model calls the operator {record['op']} through a plugin. Before loading it, "
                    "import the module that defines that operator and passes it to kernel_plugin."
                )
            backend = _trt.backend(engine.backend)
            torch_op.define(_plugin_module(backend), backend, _ALLOWED[record["op"]], record)
