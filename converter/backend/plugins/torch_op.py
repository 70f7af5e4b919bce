"""A plugin that calls its operator in PyTorch, on the engine's memory and stream."""

from __future__ import annotations

import math

import torch

from ...core._trt import Backend
from ...core.aliases import TrtObject
from ...ir.compat import private
from ...ir.graph import Operator
from .descriptor import Record, arguments_of, declare, signed


def define(plugins: TrtObject, backend: Backend, op: Operator, record: Record) -> TrtObject:
    name, definition = declare(plugins, backend, record)

    def run(*given: TrtObject, stream: int) -> None:
        *inputs, outputs = given
        # PyTorch's default stream has the handle 0, which it refuses as an external one.
        queue = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
        with torch.cuda.stream(queue), torch.no_grad(), torch.autocast("cuda", enabled=False):
            args, kwargs = arguments_of(record["arguments"], list(map(_view, inputs, record["inputs"])))
            results = private.tree_leaves(op(*args, **kwargs))
            for result, output, (dtype, _) in zip(results, outputs, record["outputs"], strict=True):
                if tuple(result.shape) != tuple(output.shape):  # copy_ would broadcast
                    raise RuntimeError(
                        f"{op} gave {result.shape}, but its fake implementation {output.shape}"
                    )
                _view(output, dtype).copy_(result)

    plugins.impl(name)(signed(run, record, plugins.Tensor, ["outputs", "stream"], None))
    return definition


class _Bytes:
    """GPU memory as bytes. TensorRT's own array interface has no bfloat16."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _view(tensor: TrtObject, dtype_name: str) -> torch.Tensor:
    """A plugin's tensor is dense and row-major, as the plugin asks for no other format."""
    shape, dtype = tuple(tensor.shape), getattr(torch, dtype_name)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cuda")
    memory = torch.as_tensor(_Bytes(tensor.data_ptr, math.prod(shape) * dtype.itemsize), device="cuda")
    return memory.view(dtype).view(shape)
