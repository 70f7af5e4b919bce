"""Running engines on torch tensors. Every use of `torch.cuda` at run time is here."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from threading import get_ident

import torch
from torch import cuda

from ...core import gpu, install
from ...core.errors import CheckError, DeviceError, InputError
from ...core.program import Engine, Method
from ..engine.pool import MAX_CONTEXTS, Pool, check_limit
from ..engine.session import Session, Shapes

_DEVICE_TYPE = "cuda"
#: What TensorRT demands of an address. torch's allocator gives more, but a view may start anywhere.
_ALIGNMENT = 256


def usable(engine: Engine) -> bool:
    """Whether torch's current GPU can run this engine."""
    return why_unusable(engine) is None


def why_unusable(engine: Engine) -> str | None:
    """Why torch's current GPU cannot run this engine, with the cure. None if it can."""
    if not cuda.is_available():
        return why_no_cuda()
    return gpu.why_not(engine.backend, engine.targets, gpu.current(cuda.current_device()))


def to_device(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on the current GPU."""
    return tensor.to(_DEVICE_TYPE)


def on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == _DEVICE_TYPE


def device_of(inputs: Mapping[str, torch.Tensor]) -> torch.device:
    """The GPU that all the inputs are on. With no inputs, the current one."""
    device = None
    for tensor in inputs.values():
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            break
    else:
        if device is not None and device.type == _DEVICE_TYPE:
            return device
    if not cuda.is_available():
        raise DeviceError(f"{why_no_cuda()} (m.simulate(...) computes the same network on the CPU.)")
    if not inputs:
        return torch.empty(0, device=_DEVICE_TYPE).device
    places = ", ".join(f"{name!r} is on {tensor.device}" for name, tensor in inputs.items())
    raise InputError(
        f"All inputs must be on one GPU, but {places}. Move them with .cuda(), "
        "or call m.simulate(...) to compute on the CPU."
    )


def why_no_cuda() -> str:
    """Why torch has no GPU, with the cure."""
    found = gpu.current()
    if found is None:
        return gpu.why_none()
    return (
        f"torch {torch.__version__} cannot use this GPU ({found.name}), whose driver supports CUDA "
        f"{found.cuda[0]}.{found.cuda[1]}. "
        + install.torch(found.name, gpu.capability(found.sm), found.cuda[0])
    )


@dataclass(frozen=True)
class Resident:
    """Tensors that outlive a call, and the stream that wrote them. Without one they are on the CPU."""

    tensors: dict[str, torch.Tensor]
    stream: cuda.Stream | None = None

    def on_cpu(self) -> dict[str, torch.Tensor]:
        if self.stream is not None:
            self.stream.synchronize()
        return {name: tensor.cpu() for name, tensor in self.tensors.items()}

    def for_current_stream(self, device: torch.device) -> Resident:
        """torch reuses freed memory on the stream that made it, so another stream needs its own copy."""
        stream = cuda.current_stream(device.index or 0)
        if stream == self.stream:
            return self
        if self.stream is not None:
            self.stream.synchronize()
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.tensors.items()}
        stream.synchronize()
        return Resident(tensors, stream)


class Packed:
    """Tensors that no call writes, in one allocation on a GPU."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
        with torch.inference_mode(False):
            self._memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
            self._tensors = {
                name: part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
                for (name, tensor), part in zip(tensors.items(), self._memory.split(sizes))
            }
        cuda.current_stream(device.index or 0).synchronize()

    def for_current_stream(self) -> dict[str, torch.Tensor]:
        if self._memory.is_cuda:  # Once it is freed, torch must not reuse it while this stream reads it.
            self._memory.record_stream(cuda.current_stream(self._memory.device))
        return self._tensors


class LateChecks(threading.local):
    """The assumptions of one thread's calls, which are read once the GPU has got that far.

    No call waits for them. The results of a failed call are NaN, and a later call raises, as with CUDA.
    """

    def __init__(self) -> None:
        self._pending = collections.deque[tuple[Method, dict[str, torch.Tensor], cuda.Event]]()

    def add(self, method: Method, outputs: Mapping[str, torch.Tensor], device: torch.device) -> None:
        copies = {name: outputs[name].to("cpu", non_blocking=True) for name in method.assumptions}
        copied = cuda.Event()
        copied.record(cuda.current_stream(device.index or 0))
        self._pending.append((method, copies, copied))

    def raise_any(self) -> None:
        while self._pending and self._pending[0][2].query():
            method, copies, _ = self._pending.popleft()
            try:
                method.check(copies)
            except CheckError as error:
                raise CheckError(f"An earlier call has failed, and its results are NaN. {error}") from None


class TorchEngine:
    """An engine as a function of tensors. Any number of threads and streams may call it."""

    def __init__(
        self,
        engine: Engine,
        steady: frozenset[str] = frozenset(),
        *,
        cuda_graphs: bool = False,
        max_contexts: int = MAX_CONTEXTS,
    ) -> None:
        """The inputs in `steady` are dense, aligned and rarely move, so a CUDA graph reads them in place."""
        self.engine, self._steady = engine, steady
        self._cuda_graphs = cuda_graphs
        self._max_contexts = check_limit(max_contexts)
        self._names = [binding.name for binding in engine.inputs]
        self._pools: dict[torch.device, Pool[_TorchSlot]] = {}

    def __call__(self, inputs: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        """Queue the engine on the current stream. The inputs' dtypes and device must have been checked."""
        index = device.index or 0
        if cuda.current_device() != index:
            with cuda.device(index):
                return self(inputs, device)
        if cuda.is_current_stream_capturing():
            raise DeviceError(
                "An engine cannot run inside torch.cuda.graph, as later calls would share the captured "
                "context's memory. Use cuda_graphs=True instead."
            )
        pool = self._pools.get(device) or self._open(device)
        tensors = [inputs[name] for name in self._names]
        shapes = tuple([tensor.shape for tensor in tensors])
        stream = cuda.current_stream(index)
        key = (stream.cuda_stream, shapes) if self._cuda_graphs else stream.cuda_stream
        slot = pool.take(key)
        try:
            slot.key = key
            outputs = slot.run(tensors, shapes, stream)
        except BaseException:
            pool.discard(slot)
            raise
        pool.give(slot)
        return outputs

    def close(self) -> None:
        """Wait for calls under way, and free the GPU's memory. A later call loads the engine again."""
        for pool in list(self._pools.values()):
            pool.clear()

    def _open(self, device: torch.device) -> Pool[_TorchSlot]:
        session = Session(self.engine, device.index or 0, self._cuda_graphs)

        def unload() -> None:
            with on(device):
                session.unload()

        pool = Pool(
            functools.partial(_TorchSlot, session, device, self._steady),
            unload,
            1 if self.engine.capped else self._max_contexts,
        )
        if self._pools.setdefault(device, pool) is pool:
            pool.clear_after(self)
        return self._pools[device]


@contextlib.contextmanager
def on(device: torch.device) -> Iterator[None]:
    with cuda.device(device.index or 0):
        # torch binds a thread to the GPU only on its first CUDA call, and TensorRT needs it bound.
        with contextlib.suppress(RuntimeError):
            cuda.current_stream().query()
        yield


class _TorchSlot:
    def __init__(self, session: Session, device: torch.device, steady: frozenset[str]) -> None:
        self.key: object = None
        names = [binding.name for binding in (*session.engine.inputs, *session.engine.outputs)]
        in_place = session.engine.in_place
        #: For each output that overwrites an input, the position of that input.
        self._in_place = {output: names.index(name) for output, name in in_place.items()}
        steady = steady.union(in_place, in_place.values())
        self._steady = {index for index, name in enumerate(names) if name in steady}
        self._device = device
        self._outputs = [(binding.name, getattr(torch, binding.dtype)) for binding in session.engine.outputs]
        self._graphs = session.cuda_graphs
        #: With CUDA graphs, which replay fixed addresses: the inputs' shapes, and a buffer for every tensor.
        self._fixed: tuple[Shapes | None, list[torch.Tensor]] = (None, [])
        self._caller: tuple[int, int] | None = None
        with on(device):
            self._done = cuda.Event()
            # An empty tensor's address is null, which TensorRT refuses.
            self._spare = torch.empty(1, device=device)
            try:
                self._context = session.new_context()
            except DeviceError:
                # TensorRT allocates from CUDA, which cannot hand out what torch's allocator has cached.
                cuda.empty_cache()
                self._context = session.new_context()

    def run(
        self, tensors: list[torch.Tensor], shapes: Shapes, stream: cuda.Stream
    ) -> dict[str, torch.Tensor]:
        handle = stream.cuda_stream
        caller = (handle, get_ident())
        if caller != self._caller:
            # The last call may still be using the activation memory. This also binds a new thread to the GPU.
            stream.wait_event(self._done)
            self._caller = caller
        output_shapes = self._context.reshape(shapes, handle)
        for index in self._in_place.values() if self._graphs else range(len(tensors)):
            tensor = tensors[index]
            if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT or tensor.is_neg():
                tensors[index] = tensor.detach().clone(memory_format=torch.contiguous_format)
        outputs = {
            name: tensors[self._in_place[name]]
            if name in self._in_place
            else torch.empty(shape, dtype=dtype, device=self._device)
            for (name, dtype), shape in zip(self._outputs, output_shapes)
        }
        tensors += outputs.values()
        try:
            if self._graphs:
                self._replay(tensors, shapes, handle)
            else:
                self._context.launch(
                    [tensor.data_ptr() or self._spare.data_ptr() for tensor in tensors], handle
                )
        finally:
            self._done.record(stream)
        return outputs

    def _replay(self, tensors: list[torch.Tensor], shapes: Shapes, stream: int) -> None:
        """`tensors` are the inputs, then the outputs."""
        if shapes != self._fixed[0]:
            # torch reuses freed memory on the stream that made it, which may not be the last to use it.
            self._done.synchronize()
            with torch.inference_mode(False):  # or later calls outside that mode could not write them
                buffers = [
                    torch.empty(0 if index in self._steady else t.shape, dtype=t.dtype, device=self._device)
                    for index, t in enumerate(tensors)
                ]
            self._fixed = (shapes, buffers)
        buffers = [
            t if index in self._steady else b for index, (t, b) in enumerate(zip(tensors, self._fixed[1]))
        ]
        moved = [index for index in range(len(tensors)) if index not in self._steady]
        for index in (index for index in moved if index < len(shapes)):
            buffers[index].copy_(tensors[index].detach())
        self._context.launch([buffer.data_ptr() or self._spare.data_ptr() for buffer in buffers], stream)
        for index in (index for index in moved if index >= len(shapes)):
            tensors[index].copy_(buffers[index])

    def finished(self) -> bool:
        return self._done.query()

    def close(self) -> None:
        with on(self._device):
            # After a fault on the GPU this raises, and the error that the caller has in hand says more.
            with contextlib.suppress(RuntimeError):
                self._done.synchronize()
            self._context.close()
            self._fixed = (None, [])
