"""The `to_trt` backend of `torch.compile`, which hands over one graph between each two graph breaks.

Dynamo passes weights in as arguments, and reuses a graph for other weights and sizes. An engine has both
built in. So each graph is converted when it is called, and keeps engines for the calls that it has seen.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from ...core.aliases import Raw
from ...core.errors import ConversionError, DeviceError, InputError, warn
from ...core.options import Options
from ...ir.compat import private
from ...runtime.common.input_checks import bind_axes
from ...runtime.torch import cuda_torch
from ...runtime.torch.loaded_program import LoadedProgram
from ...runtime.torch.module import TRTModule
from .. import pipeline
from ..options import parse_options
from .frame import Frame
from .weights import checksum, versions

#: For one graph and one set of weights. Beyond this, the engine that was used longest ago goes.
MAX_ENGINES = 16
_FLAGS = ("simulate", "frozen")
#: Tracing changes state that the whole process shares.
_converting = threading.RLock()


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Raw], options: Raw = None, mode: Raw = None
) -> Compiled:
    """`options` holds keyword arguments of `to_trt`, `simulate` and `frozen` (docs/fallback.md)."""
    return Compiled(Frame(graph, example_inputs), dict(options or {}), mode)


@dataclasses.dataclass
class _Engines:
    """Those made from one set of weight tensors, while they hold the values that `stamp` stands for."""

    stamp: object
    #: Each with the numbers that are built into it. The last was used last.
    made: list[tuple[str, TRTModule]] = dataclasses.field(default_factory=list)


class Compiled:
    def __init__(self, frame: Frame, options: dict[str, Raw], mode: Raw) -> None:
        self._frame, self._given, self._mode = frame, options, mode
        self._by_weights: dict[tuple[int, ...], _Engines] = {}
        self._simulate, self._frozen = (bool(options.get(flag)) for flag in _FLAGS)
        self._options: Options | None = None

    def __call__(self, *args: Raw) -> Raw:
        # Errors are raised here and not in `backend`, where dynamo would wrap or even swallow them.
        self._options = self._options or _read_options(self._given, self._mode)
        frame = self._frame
        weights, inputs = [args[i] for i in frame.weights], [args[i] for i in frame.inputs]
        device = None if self._simulate else self._device(weights, inputs)
        if not frame.computes or (device is None and not self._simulate):
            return frame.graph(*args)
        if frame.writes_shared_memory(args):
            problem = "After a graph break, the model writes in place to one of two views of the same tensor"
            if self._options.fallback is None:
                raise InputError(f'{problem}. Clone it first, or pass options={{"fallback": True}}.')
            warn(f"{problem}. That part runs in PyTorch.")
            return frame.graph(*args)
        with torch.no_grad(), private.DisableAutocast():
            module = self._find(args, weights, inputs)
            moved = inputs if device is None else [tensor.to(device) for tensor in inputs]
            results = module.simulate(*moved) if device is None else module(*moved)
            for index in frame.written:
                if moved[index] is not inputs[index]:
                    inputs[index].copy_(moved[index])
            outputs = frame.as_in_eager(results, args)
        needy = [tensor for tensor in (*weights, *inputs) if tensor.requires_grad]
        outputs = [
            _NoGradient.apply(needy[0], [output]) if wants and needy and not output.requires_grad else output
            for output, wants in zip(outputs, frame.need_gradients)
        ]
        frame.restore_grad_mode()
        return tuple(outputs)

    def _device(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> torch.device | None:
        """The GPU to run on. None for bookkeeping that a model on a GPU does on the CPU."""
        if not cuda_torch.cuda.is_available():
            raise DeviceError(
                'torch.compile(backend="to_trt") needs a GPU that torch can use. To compute the same '
                'networks on the CPU, pass options={"simulate": True}.'
            )
        for tensor in (*inputs, *weights, *self._frame.outputs):
            if isinstance(tensor, torch.Tensor) and cuda_torch.on_gpu(tensor):
                return tensor.device
        if weights:
            raise InputError(
                "The model and its inputs are on the CPU. Move them with .cuda(), "
                'or pass options={"simulate": True} to torch.compile.'
            )
        warn("A part of the compiled model has only CPU tensors, and runs in PyTorch.")
        return None

    def _find(
        self, args: Sequence[Raw], weights: list[torch.Tensor], inputs: list[torch.Tensor]
    ) -> TRTModule:
        key, stamp = tuple(map(id, weights)), versions(weights) if self._frozen else checksum(weights)
        numbers = self._frame.numbers(args)
        with _converting:
            engines = self._by_weights.get(key)
            if engines is None:
                for weight in weights:  # after which its id may be another tensor's
                    weakref.finalize(weight, _forget, weakref.ref(self), key).atexit = False
            if engines is None or engines.stamp != stamp:
                engines = self._by_weights[key] = _Engines(stamp)
            for entry in reversed(engines.made):
                if entry[0] == numbers and _accepts(entry[1]._loaded, inputs):
                    engines.made.remove(entry)
                    break
            else:
                entry = numbers, self._convert(args)
            engines.made = [*engines.made[1 - MAX_ENGINES :], entry]
            return entry[1]

    def _convert(self, args: Sequence[Raw]) -> TRTModule:
        assert self._options is not None
        frame = self._frame
        if frame.axes:
            try:
                return TRTModule(
                    LoadedProgram(pipeline.convert(*frame.model(args, dynamic=True), self._options))
                )
            except ConversionError:
                pass  # The range is our guess, and the model need not work for all of it.
        return TRTModule(LoadedProgram(pipeline.convert(*frame.model(args, dynamic=False), self._options)))


def _read_options(given: Mapping[str, Raw], mode: Raw) -> Options:
    if mode is not None:
        raise InputError(f"mode={mode!r} is for the default backend. Give to_trt's arguments in options=.")
    for name in ("calibration", "io_dtype", "module_precision"):
        if given.get(name) is not None:
            raise InputError(
                f"{name} describes a whole model, and torch.compile hands over parts of it. Use to_trt."
            )
    options = parse_options({name: value for name, value in given.items() if name not in _FLAGS})
    if not all(
        isinstance(entry, (private.OpOverload, private.OpOverloadPacket)) for entry in options.fallback or ()
    ):
        raise InputError(
            "Under torch.compile, fallback takes True or operators from torch.ops. "
            "To keep a module in PyTorch, wrap it in torch.compiler.disable."
        )
    return options


def _accepts(loaded: LoadedProgram, inputs: list[torch.Tensor]) -> bool:
    try:
        bind_axes(loaded.method, {b.name: t.shape for b, t in zip(loaded.method.inputs, inputs)})
    except InputError:
        return False
    return True


def _forget(compiled: weakref.ref[Compiled], key: tuple[int, ...]) -> None:
    if (alive := compiled()) is not None:
        alive._by_weights.pop(key, None)


class _NoGradient(torch.autograd.Function):
    """Calling a model outside `no_grad` is common, and harmless until gradients are really asked for."""

    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx, source: torch.Tensor, results: list[torch.Tensor]
    ) -> torch.Tensor:
        return results[0].detach()

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, gradient: torch.Tensor) -> None:
        raise InputError(
            "A TensorRT engine computes no gradients. Train the model without "
            'torch.compile(backend="to_trt"), and compile it for inference.'
        )
