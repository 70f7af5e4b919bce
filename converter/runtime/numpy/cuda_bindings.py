"""The part of `pycuda.driver` that we use, made of NVIDIA's `cuda-bindings`, which needs no compiler.

As in pycuda, memory, streams and events are freed with their last reference.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref

import numpy as np

from ...core.aliases import CudaObject

_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING


class Error(Exception):
    pass


@functools.cache
def driver(api: CudaObject) -> Driver:
    """`api` is the module `cuda.bindings.driver`."""
    return Driver(api)


class Driver:
    Error = Error

    def __init__(self, api: CudaObject) -> None:
        self._api = api

    def call(self, function: str, *arguments: object) -> CudaObject:
        """Each function gives a status, and then its result if it has one."""
        try:
            status, *results = getattr(self._api, function)(*arguments)
        except RuntimeError as error:  # the driver's library is missing
            raise Error(error) from None
        if int(status):
            raise Error(f"{function} failed: {status.name}")
        return results[0] if results else None

    def free_with(self, owner: object, function: str, handle: CudaObject) -> None:
        """The last reference may go in any thread, so the context is made current for the occasion."""
        context = _Context(self, self.call("cuCtxGetCurrent"))

        def free() -> None:
            with contextlib.suppress(Error):  # After a fault on the GPU there is nothing left to free.
                context.push()
                try:
                    self.call(function, handle)
                finally:
                    context.pop()

        weakref.finalize(owner, free).atexit = False

    def init(self) -> None:
        self.call("cuInit", 0)

    def Device(self, index: int) -> _Device:
        return _Device(self, self.call("cuDeviceGet", index))

    def Stream(self, flags: int) -> _Stream:
        return _Stream(self, flags)

    def Event(self) -> _Event:
        return _Event(self)

    def mem_alloc(self, size: int) -> _Allocation:
        return _Allocation(self, size)

    def pagelocked_empty(self, count: int, dtype: type[np.generic]) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        address = self.call("cuMemHostAlloc", size, 0)
        self.free_with(memory := (ctypes.c_char * size).from_address(address), "cuMemFreeHost", address)
        return np.frombuffer(memoryview(memory), dtype)

    def memcpy_htod_async(self, to: _Allocation | int, array: np.ndarray, stream: _Stream) -> None:
        self.call("cuMemcpyHtoDAsync", int(to), array.ctypes.data, array.nbytes, stream.handle)

    def memcpy_dtoh_async(self, array: np.ndarray, source: _Allocation | int, stream: _Stream) -> None:
        self.call("cuMemcpyDtoHAsync", array.ctypes.data, int(source), array.nbytes, stream.handle)


class _Device:
    def __init__(self, driver: Driver, handle: CudaObject) -> None:
        self._driver, self._handle = driver, handle

    def retain_primary_context(self) -> _Context:
        return _Context(self._driver, self._driver.call("cuDevicePrimaryCtxRetain", self._handle))


class _Context:
    def __init__(self, driver: Driver, handle: CudaObject) -> None:
        self._driver, self._handle = driver, handle

    def push(self) -> None:
        self._driver.call("cuCtxPushCurrent", self._handle)

    def pop(self) -> None:
        self._driver.call("cuCtxPopCurrent")


class _Allocation:
    def __init__(self, driver: Driver, size: int) -> None:
        self._address = int(driver.call("cuMemAlloc", size))
        driver.free_with(self, "cuMemFree", self._address)

    def __int__(self) -> int:
        return self._address


class _Stream:
    def __init__(self, driver: Driver, flags: int) -> None:
        self._driver, self.handle = driver, int(driver.call("cuStreamCreate", flags))
        driver.free_with(self, "cuStreamDestroy", self.handle)

    def wait_for_event(self, event: _Event) -> None:
        self._driver.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def synchronize(self) -> None:
        self._driver.call("cuStreamSynchronize", self.handle)


class _Event:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.handle = driver, int(driver.call("cuEventCreate", _NO_TIMING))
        driver.free_with(self, "cuEventDestroy", self.handle)

    def record(self, stream: _Stream) -> None:
        self._driver.call("cuEventRecord", self.handle, stream.handle)
