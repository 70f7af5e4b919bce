"""The results that a conversion is held to: the user's model in eager PyTorch.

It is the user's own object that is called, and restored afterwards. A copy is used only where that object
would have to change under other threads' feet: to leave training mode, half precision or its device. If the
model can tell a copy from itself, it is borrowed even then (see `capture/model/identity.py`).
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import nn

from ..capture import Adapter, Inputs, as_it_is, private_copy, run_eagerly
from ..core import spill
from ..core.errors import InputError, VerificationError
from ..core.program import Method
from ..ir.calling import structure
from ..ir.compat import private
from ..ir.graph import HALF_DTYPES
from ..ir.ops.own_signs import OwnSigns
from ..passes.evaluate import widen
from .rounding import Rounding, widened

Tensors = dict[str, torch.Tensor]
_INDEXES = re.compile(r"aten\.(index|gather|(masked_)?scatter|_?embedding|take|put|_assert_async)")


class Reference(Protocol):
    #: What it is and where it last ran, for the report.
    label: str

    def __call__(self, tensors: Tensors, rounding: Rounding | None = None) -> Tensors:
        """The program's outputs by name, on the CPU. Raises `InputError` if the inputs do not suit."""


class Eager:
    def __init__(
        self, model: nn.Module, inputs: Inputs, method: Method, device: torch.device | None = None
    ) -> None:
        """Runs on `device` for as long as that has room, else on the CPU."""
        self._model, self._inputs, self._method, self._device = model, inputs, method, device
        self.label = "PyTorch on the CPU"

    def __call__(self, tensors: Tensors, rounding: Rounding | None = None) -> Tensors:
        if self._device is not None:
            screen = _IndicesOnCpuFirst()
            try:
                with float32_math("ieee"), screen if rounding is None else contextlib.nullcontext():
                    outputs = self._run(tensors, rounding, self._device)
                self.label = "PyTorch on the GPU"
                return outputs
            except (InputError, torch.OutOfMemoryError):
                if screen.refused:
                    raise
                self._device, self.label = None, "PyTorch on the CPU"
        return self._run(tensors, rounding, torch.device("cpu"))

    def _run(self, tensors: Tensors, rounding: Rounding | None, device: torch.device) -> Tensors:
        halves = any(t.dtype in HALF_DTYPES for t in (*self._model.parameters(), *tensors.values()))
        if not halves and (own := as_it_is(self._model, device)) is not None:
            return self._outputs(own, tensors, rounding, device)
        if halves:  # They are exact in fp32, where PyTorch gives the result that both aim for.
            wide = {name: t.to(widen(t.dtype)) for name, t in tensors.items()}
            with contextlib.suppress(InputError):  # the model casts to half precision itself
                return self._outputs(_widened(self._model, device), wide, rounding, device)
        return self._outputs(private_copy(self._model, device=device), tensors, rounding, device)

    def _outputs(
        self, model: nn.Module, tensors: Tensors, rounding: Rounding | None, device: torch.device
    ) -> Tensors:
        tensors = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
        with OwnSigns():
            result = run_eagerly(model, self._inputs, tensors, rounding)
        outputs: Tensors = {}
        try:
            structure.match(self._method.calling["result"], result, outputs, ("the result",))
        except InputError as error:
            raise VerificationError(f"The model returns something else than was converted: {error}") from None
        outputs |= {output: tensors[name] for name, output in self._method.writes.items()}
        return {name: torch.as_tensor(value).detach().cpu() for name, value in outputs.items()}


def _widened(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy in fp32. A large model's weights are widened one at a time, so the copy takes no memory."""
    if sum(weight.nbytes for weight in model.parameters()) < spill.LARGE_BYTES:
        return private_copy(model, device=device, floats=widen)
    made = private_copy(model)
    for module in (*made.modules(), *([made.owner] if isinstance(made, Adapter) else [])):
        private.set_own_parameters(module, _WidenedOnRead(private.own_parameters(module), device))
        buffers = private.own_buffers(module)
        buffers |= {name: t.to(device, widen(t.dtype)) for name, t in buffers.items() if t is not None}
    return made


class _WidenedOnRead(dict[str, torch.Tensor | None]):
    """A module's table of parameters."""

    def __init__(self, own: Mapping[str, torch.Tensor | None], device: torch.device) -> None:
        super().__init__(own)
        self._device = device

    def __getitem__(self, name: str) -> torch.Tensor | None:
        if (weight := super().__getitem__(name)) is None:
            return None
        with private.disable_current_modes():
            return widened(weight.detach(), self._device)

    def items(self) -> Iterator[tuple[str, torch.Tensor | None]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)


class _IndicesOnCpuFirst(private.TorchDispatchMode):
    """A bad index raises on the CPU. On a GPU it trips an assertion, after which all of CUDA fails."""

    supports_higher_order_operators = True
    refused = False

    def __torch_dispatch__(
        self,
        op: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if _INDEXES.match(str(op)):
            given, named = private.tree_map_only(torch.Tensor, _stand_in, (args, kwargs or {}))
            try:
                op(*given, **named)
            except NotImplementedError:
                pass
            except (RuntimeError, IndexError):
                self.refused = True
                raise
        return op(*args, **kwargs or {})


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return tensor.to("cpu", copy=True)


@contextlib.contextmanager
def float32_math(mode: str) -> Iterator[None]:
    """Choose "ieee" or "tf32" for PyTorch on a GPU, where convolutions use TF32 unless told otherwise."""
    backends = [torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = mode
        yield
    finally:
        for backend, precision in zip(backends, before):
            backend.fp32_precision = precision
