"""Tiles from the host through pycuda."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

import numpy as np

from ...core.aliases import CudaObject, Raw
from ...core.program import Method
from ..engine.cuda_graph import NON_BLOCKING
from ..offload.pipeline import HostEngines
from ..offload.tiles import raw_dtype, shape_at
from . import cuda_numpy


class NumpySweeps:
    """A method as a function of arrays. `weights` are the bytes of those that can be swapped."""

    def __init__(self, method: Method, device: int, weights: Mapping[str, bytes]) -> None:
        driver = cuda_numpy.load_driver()
        self._weights = {
            part.name: np.frombuffer(weights[part.name], raw_dtype(part.dtype)).reshape(
                shape_at(part.shape, {})
            )
            for engine in method.engines
            for part in (engine.sweep.reads.values() if engine.sweep else ())
            if part.name in weights
        }
        self._bfloat16 = {
            b.name: cuda_numpy.numpy_dtype(b)
            for b in (*method.inputs, *method.outputs)
            if b.dtype == "bfloat16"
        }
        self._engines = HostEngines(
            method,
            device,
            functools.partial(cuda_numpy.on, driver, device),
            functools.partial(_PycudaStaging, driver),
        )
        self._engines.load()

    def __call__(self, inputs: Raw) -> Raw:
        given = {
            name: np.asarray(x).view(np.uint16) if name in self._bfloat16 else np.asarray(x)
            for name, x in inputs.items()
        }
        values = self._engines(given | self._weights)
        return {
            name: x.view(self._bfloat16[name]) if name in self._bfloat16 else x for name, x in values.items()
        }

    def close(self) -> None:
        self._engines.close()


class _PycudaStaging:
    def __init__(self, driver: CudaObject, size: int, pinned: int) -> None:
        self._driver, self._memory = driver, driver.mem_alloc(size)
        self.address, self.pinned = int(self._memory), driver.pagelocked_empty(pinned, np.uint8)
        self._streams, self._event = [driver.Stream(NON_BLOCKING) for _ in range(2)], driver.Event()

    def handle(self, lane: int) -> int:
        return self._streams[lane].handle

    def upload(self, lane: int, start: int, stop: int) -> None:
        self._driver.memcpy_htod_async(self.address + start, self.pinned[start:stop], self._streams[lane])

    def download(self, lane: int, start: int, stop: int) -> None:
        self._driver.memcpy_dtoh_async(self.pinned[start:stop], self.address + start, self._streams[lane])

    def follow(self, lane: int) -> None:
        self._streams[lane].wait_for_event(self._event)

    def mark(self, lane: int) -> None:
        self._event.record(self._streams[lane])

    def synchronize(self, lane: int) -> None:
        self._streams[lane].synchronize()

    def close(self) -> None:
        for stream in self._streams:
            # After a fault on the GPU this raises, and the error that the caller has in hand says more.
            with contextlib.suppress(self._driver.Error):
                stream.synchronize()
        del (
            stream,
            self._streams,
            self._event,
            self._memory,
            self.pinned,
        )  # pycuda frees each with its last name
