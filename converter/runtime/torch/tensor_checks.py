"""The checks on the tensors that an engine is about to read as raw memory."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import torch

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.program import Engine, Method
from ...core.sizes import evaluate
from ...core.text import dtype_name
from ...ir.compat import private
from ..common.input_checks import bind_axes


def check_tensors(method: Method, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """The size of each dynamic axis, for inputs that the method takes."""
    for port in method.inputs:
        if not isinstance(tensor := tensors.get(port.name), torch.Tensor):
            raise InputError(f"Input {port.name!r} must be a torch.Tensor, not a {type(tensor).__name__}.")
        if tensor.dtype is not getattr(torch, port.dtype):
            raise InputError(
                f"Input {port.name!r} has dtype {dtype_name(tensor.dtype)}, but the engine takes "
                f"{port.dtype}. Cast it with .to(torch.{port.dtype})."
            )
    sharing = collections.defaultdict(list)
    for name, tensor in tensors.items() if method.writes else ():
        sharing[tensor.untyped_storage().data_ptr()].append(name)
    for written in method.writes.keys() - method.next_state.keys():
        for name in sharing[tensors[written].untyped_storage().data_ptr()]:
            if name != written and _overlap(tensors[written], tensors[name]):
                raise InputError(
                    f"The model writes to {written!r}, which shares memory with {name!r}. The engine "
                    "takes them as separate tensors, so pass a clone of one."
                )
    return bind_axes(method, {name: tensor.shape for name, tensor in tensors.items()})


def check_handover(method: Method, engine: Engine, values: Mapping[str, Raw]) -> None:
    """Between steps: PyTorch's operators need not give what tracing said they would."""
    sizes = {name: values[name] for name in method.axes if name in values}
    for binding in engine.inputs:
        for size, found in zip(binding.shape, values[binding.name].shape):
            if isinstance(size, str) and (span := method.axes.get(size)):
                sizes.setdefault(size, found)
                if not span.min <= found <= span.max:
                    raise InputError(
                        f"On these inputs {binding.name!r} has a size of {found}, but the engine that "
                        f"reads it was built for {span.min} to {span.max}, as torch._check promised. "
                        "Widen that check, and convert again."
                    )
    for binding in engine.inputs:
        tensor, shape = values[binding.name], tuple([evaluate(size, sizes) for size in binding.shape])
        if tensor.shape != shape or tensor.dtype is not getattr(torch, binding.dtype):
            raise InputError(
                f"On these inputs PyTorch gives {binding.name!r} as {dtype_name(tensor.dtype)} "
                f"{tuple(tensor.shape)}, but the traced model has {binding.dtype} {shape}. If it comes "
                "from a torch.library operator, correct that operator's register_fake function."
            )


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(private.compute_overlapping_tensors([a, b], symbolic=False))
