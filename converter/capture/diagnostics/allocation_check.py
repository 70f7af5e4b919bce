"""Refuses shapes whose tensors cannot be allocated, before the attempt gets the process killed."""

from __future__ import annotations

import math

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ...core.errors import InputError
from ...core.sizes import Range, evaluate
from ...core.text import memory
from ...core.units import host_memory
from ...ir.compat import private
from ...ir.graph import at_most, op_name, origin, smallest, val
from ...ir.guards import Guards
from ..inputs.spec import Inputs

#: TensorRT's limit for one tensor.
_MAX_ELEMENTS = 2**40
#: A run of PyTorch takes about five times its largest tensor. The simulator, the results that are compared
#: and the rounded runs take as much again each, and half of the memory is left to others.
_COPIES = 40


def fit_to_memory(module: fx.GraphModule, inputs: Inputs, guards: Guards) -> None:
    """Set the largest sizes at which PyTorch is run, where those of the range would exhaust the memory."""
    tensors = [t for node in module.graph.nodes if node.op != "get_attr" and torch.is_tensor(t := val(node))]
    counts = {(guards.stored_size(t.numel()), t.element_size()) for t in tensors} if inputs.axes else ()

    def peak(sizes: dict[str, int]) -> int:
        return max((evaluate(count, sizes) * width for count, width in counts if count != "?"), default=0)

    sizes = inputs.sizes("max")
    while peak(sizes) * _COPIES > host_memory():
        smaller = [sizes | {axis: _halfway(sizes[axis], inputs.axes[axis])} for axis in sizes]
        if not (allowed := [each for each in smaller if each != sizes and guards.hold_at(each)]):
            break
        inputs.ceiling = sizes = min(allowed, key=peak)


def _halfway(size: int, extent: Range) -> int:
    """Towards the least size, in strides that most models' conditions on sizes survive."""
    stride = math.lcm(extent.step, 32) if size - extent.min >= 64 else extent.step
    return max(size - -(-(size - extent.min) // (2 * stride)) * stride, extent.min)


def check_allocatable(module: fx.GraphModule, verifying: bool) -> None:
    """A dynamic model is verified at sizes that fit, so only its smallest must."""
    for node in module.graph.nodes:
        tensor = val(node)
        if node.op != "call_function" or not isinstance(tensor, torch.Tensor):
            continue
        # PyTorch may bound a size that depends on data only by the largest int64.
        if private.has_dynamic_sizes(tensor) and has_free_unbacked_symbols(tensor):
            continue
        shape, count = tuple(map(at_most, tensor.shape)), at_most(tensor.numel(), 0)
        if count <= _MAX_ELEMENTS:
            shape, count = tuple(map(smallest, tensor.shape)), smallest(tensor.numel())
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
