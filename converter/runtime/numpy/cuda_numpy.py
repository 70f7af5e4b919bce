"""Running engines on NumPy arrays, through pycuda or what stands in for it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...core.aliases import CudaObject
from ...core.errors import DeviceError
from ...core.ports import Binding
from ...core.program import Engine
from ..engine.cuda_graph import NON_BLOCKING
from ..engine.pool import Pool
from ..engine.session import Session, Shapes
from . import cuda_bindings

_retaining = threading.RLock()  # The collector may close another engine while it is held.


def numpy_dtype(binding: Binding) -> np.dtype:
    if binding.dtype in np.sctypeDict:
        return np.dtype(binding.dtype)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), binding.dtype))
    except ImportError:
        raise DeviceError(
            f"{binding.name!r} is {binding.dtype}, which NumPy lacks. Add it: pip install ml_dtypes"
        ) from None


def load_driver() -> CudaObject:
    """`pycuda.driver`, or where that is absent NVIDIA's bindings in its shape."""
    with contextlib.suppress(ImportError):
        return importlib.import_module("pycuda.driver")
    try:
        return cuda_bindings.driver(importlib.import_module("cuda.bindings.driver"))
    except ImportError as error:
        raise DeviceError(
            f"Running without torch needs cuda-bindings or pycuda, and neither can be imported ({error}). "
            'Run: pip install cuda-bindings (with a driver for CUDA 12, "cuda-bindings<13")'
        ) from None


@functools.cache
def _primary_context(driver: CudaObject, device: int) -> CudaObject:
    """The context that torch and the CUDA runtime use too.

    It is never released: pycuda's `detach` leaves it pushed on the thread's stack. There is one object for
    the process, as pycuda frees memory from another thread only while that very object is current.
    """
    driver.init()
    return driver.Device(device).retain_primary_context()


@contextlib.contextmanager
def on(driver: CudaObject, device: int) -> Iterator[None]:
    """Make a GPU current. pycuda aborts the process if a thread ends with a context still pushed."""
    try:
        with _retaining:
            context = _primary_context(driver, device)
        context.push()
        try:
            yield
        finally:
            context.pop()
    except driver.Error as error:
        raise DeviceError(f"CUDA failed on GPU {device}: {error}. Check it with `nvidia-smi`.") from None


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A tensor that stays on the GPU from one call to the next."""

    memory: CudaObject
    shape: tuple[int, ...]


Values = dict[str, "np.ndarray | DeviceArray"]


class NumpyEngine:
    """An engine on one GPU as a function of arrays. Any number of threads may call it."""

    def __init__(
        self,
        engine: Engine,
        device: int,
        cuda_graphs: bool,
        max_contexts: int,
        resident: Collection[str] = (),
    ) -> None:
        """The outputs in `resident` are left on the GPU. Their shapes are fixed."""
        session = Session(engine, device, cuda_graphs)
        driver = load_driver()
        self._names = [binding.name for binding in engine.inputs]
        self._on_gpu = on_gpu = functools.partial(on, driver, device)

        #: For each of those outputs, memory that no state uses any more.
        self._spare = spare = {b.name: list[CudaObject]() for b in engine.outputs if b.name in resident}
        #: What `keep` allocated and nothing uses any more. pycuda frees it only while the GPU is current.
        self._dropped = dropped = list[CudaObject]()

        def unload() -> None:
            with on_gpu():
                dropped.clear()
                for blocks in spare.values():
                    blocks.clear()
                session.unload()

        self._pool = Pool(
            lambda: _NumpySlot(session, driver, device), unload, 1 if engine.capped else max_contexts
        )
        self._pool.clear_after(self)
        # A server should learn that an engine is unusable as it starts, not from its first request.
        try:
            self._pool.give(self._pool.take(None))
        except BaseException:
            self.close()
            raise

    def __call__(self, inputs: Values) -> Values:
        arrays = [inputs[name] for name in self._names]
        shapes = tuple(array.shape for array in arrays)
        slot = self._pool.take(shapes)
        try:
            slot.key = shapes
            with self._on_gpu():
                outputs = slot.run(arrays, shapes, self._spare)
        except BaseException:
            self._pool.discard(slot)
            raise
        self._pool.give(slot)
        return outputs

    def keep(self, binding: Binding, data: bytes) -> DeviceArray:
        """Copy the value of an input to the GPU once, for all calls."""
        with self._on_gpu():
            driver = load_driver()
            stream, host = driver.Stream(NON_BLOCKING), driver.pagelocked_empty(len(data), np.uint8)
            host[:] = np.frombuffer(data, np.uint8)
            memory = driver.mem_alloc(len(data))
            driver.memcpy_htod_async(memory, host, stream)
            stream.synchronize()
            del stream, host
        weakref.finalize(
            made := DeviceArray(memory, tuple(map(int, binding.shape))), self._dropped.append, memory
        )
        return made

    def close(self) -> None:
        self._pool.clear()


class _Buffer:
    """Pinned host memory and device memory for one tensor. They grow to the largest call so far."""

    def __init__(self, driver: CudaObject, binding: Binding, exact: bool) -> None:
        self._driver, self._exact = driver, exact
        self.name, self._dtype = binding.name, numpy_dtype(binding)
        self._host: CudaObject = None
        self._device: CudaObject = None
        self._shape: tuple[int, ...] = ()
        self._size = self._capacity = 0

    def resize(self, shape: tuple[int, ...]) -> int:
        """Make room for a shape, and give the device address."""
        self._shape, self._size = shape, math.prod(shape) * self._dtype.itemsize
        if self._size > self._capacity or self._device is None:
            # CUDA refuses to allocate nothing, and TensorRT refuses a null address even for an empty tensor.
            capacity = max(self._size, 0 if self._exact else self._capacity * 3 // 2, 1)
            self.free()
            self._host = self._driver.pagelocked_empty(capacity, np.uint8)
            self._device = self._driver.mem_alloc(capacity)
            self._capacity = capacity
        return int(self._device)

    def resident(self, shape: tuple[int, ...], spare: list[CudaObject]) -> DeviceArray:
        try:
            memory = spare.pop()
        except IndexError:
            memory = self._driver.mem_alloc(max(math.prod(shape) * self._dtype.itemsize, 1))
        weakref.finalize(made := DeviceArray(memory, shape), spare.append, memory)
        return made

    def array(self) -> np.ndarray:
        return self._host[: self._size].view(self._dtype).reshape(self._shape)

    def upload(self, stream: CudaObject) -> None:
        if self._size:
            self._driver.memcpy_htod_async(self._device, self._host[: self._size], stream)

    def download(self, stream: CudaObject) -> None:
        if self._size:
            self._driver.memcpy_dtoh_async(self._host[: self._size], self._device, stream)

    def free(self) -> None:
        # pycuda frees each as its last reference goes.
        self._host = self._device = None
        self._capacity = 0


class _NumpySlot:
    def __init__(self, session: Session, driver: CudaObject, device: int) -> None:
        self.key: object = None
        self._driver, self._device = driver, device
        self._inputs = [_Buffer(driver, binding, session.engine.capped) for binding in session.engine.inputs]
        # An output that overwrites an input, as a cache of keys and values does, has that input's buffer.
        given, in_place = {buffer.name: buffer for buffer in self._inputs}, session.engine.in_place
        self._outputs = {
            b.name: given[in_place[b.name]]
            if b.name in in_place
            else _Buffer(driver, b, session.engine.capped)
            for b in session.engine.outputs
        }
        with on(driver, device):
            self._context = session.new_context()
            try:
                self._stream = driver.Stream(NON_BLOCKING)
            except BaseException:
                self._context.close()
                raise

    def run(
        self, arrays: list[np.ndarray | DeviceArray], shapes: Shapes, spare: Mapping[str, list[CudaObject]]
    ) -> Values:
        addresses, outputs = [], Values()
        output_shapes = self._context.reshape(shapes, self._stream.handle)
        for buffer, array in zip(self._inputs, arrays):
            if isinstance(array, DeviceArray):
                addresses.append(int(array.memory))
                continue
            addresses.append(buffer.resize(array.shape))
            # The model may take a dtype that TensorRT lacks.
            np.copyto(buffer.array(), array, casting="unsafe")
            buffer.upload(self._stream)
        for (name, buffer), shape in zip(self._outputs.items(), output_shapes):
            if name in spare:
                outputs[name] = made = buffer.resident(shape, spare[name])
                addresses.append(int(made.memory))
            else:
                addresses.append(buffer.resize(shape))
        self._context.launch(addresses, self._stream.handle)
        returned = {name: buffer for name, buffer in self._outputs.items() if name not in spare}
        for buffer in returned.values():
            buffer.download(self._stream)
        self._stream.synchronize()
        return outputs | {name: buffer.array().copy() for name, buffer in returned.items()}

    def finished(self) -> bool:
        return True  # `run` waits for the stream.

    def close(self) -> None:
        with on(self._driver, self._device):
            # After a fault on the GPU this raises, and the error that the caller has in hand says more.
            with contextlib.suppress(self._driver.Error):
                self._stream.synchronize()
            self._context.close()
            for buffer in (*self._inputs, *self._outputs.values()):
                buffer.free()
            self._stream = None
