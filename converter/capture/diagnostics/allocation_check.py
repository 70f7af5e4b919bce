"""Refuses shapes whose tensors cannot be allocated, before the attempt gets the process killed."""

from __future__ import annotations

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ...core.errors import InputError
from ...core.text import memory
from ...core.units import host_memory
from ...ir.compat import private
from ...ir.graph import at_most, op_name, origin, val

#: TensorRT's limit for one tensor.
_MAX_ELEMENTS = 2**40


def check_allocatable(module: fx.GraphModule, verifying: bool) -> None:
    for node in module.graph.nodes:
        tensor = val(node)
        if node.op != "call_function" or not isinstance(tensor, torch.Tensor):
            continue
        # PyTorch may bound a size that depends on data only by the largest int64.
        if private.has_dynamic_sizes(tensor) and has_free_unbacked_symbols(tensor):
            continue
        shape, count = tuple(map(at_most, tensor.shape)), at_most(tensor.numel(), 0)
        size = count * tensor.element_size()
        if count <= _MAX_ELEMENTS and not (verifying and 2 * size > host_memory()):
            continue
        what = f"The result of {op_name(node)} {origin(node)}\nwould be {shape}, too large to allocate"
        if count > _MAX_ELEMENTS:
            raise InputError(f"{what} ({memory(size)}). Use smaller input shapes.")
        raise InputError(
            f"{what} for verification: that needs {memory(size)} twice, and this machine has "
            f"{memory(host_memory())}. Use smaller input shapes, or pass verify=False."
        )
