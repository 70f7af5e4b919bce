"""Launches on a stream of our own, perhaps as a CUDA graph. pycuda has none, so this asks the driver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from ctypes import c_ulonglong, c_void_p, pointer

from ...core.errors import DeviceError
from ...core.gpu import call

#: CU_STREAM_NON_BLOCKING. Without it, work on the default stream would hold a stream up, or break a capture.
NON_BLOCKING = 1
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: other threads may go on allocating
#: The handles of CUDA's default stream: as torch gives it, and by its two explicit names.
DEFAULT_STREAMS = (0, 1, 2)


class Launcher:
    """Launches one context on a private stream, which events keep in order with the caller's stream.

    On the default stream TensorRT makes the host wait for the GPU, and no graph can be captured. On any
    other, a capture would take in what other threads queue. With `capture`, the kernels are replayed as one
    graph.
    """

    def __init__(self, capture: bool) -> None:
        self._capture = capture
        self._warm = False
        self._stream, self._event, self._graph = c_void_p(), c_void_p(), c_void_p()

    def launch(self, enqueue: Callable[[int], bool], stream: int) -> bool:
        if not self._stream:
            call("cuStreamCreate", pointer(self._stream), NON_BLOCKING)
            call("cuEventCreate", pointer(self._event), _NO_TIMING)
        # TensorRT's first launch after a change updates its state, which must not be replayed.
        if self._capture and self._warm and not self._graph:
            self._record(enqueue)
        self._warm = True
        self._order(c_void_p(stream), self._stream)
        try:
            if not self._graph:
                return enqueue(self._stream.value or 0)
            call("cuGraphLaunch", self._graph, self._stream)
            return True
        finally:
            self._order(self._stream, c_void_p(stream))

    def reset(self) -> None:
        """Drop the graph. It holds the context's shapes and addresses, so it is void once they change."""
        graph, self._graph, self._warm = self._graph, c_void_p(), False
        if graph:
            call("cuGraphExecDestroy", graph)

    def close(self) -> None:
        # After a fault on the GPU every call fails, and there is nothing left to free.
        with contextlib.suppress(DeviceError):
            self.reset()
            if self._event:
                call("cuEventDestroy_v2", self._event)
            if self._stream:
                call("cuStreamDestroy_v2", self._stream)
        self._stream, self._event = c_void_p(), c_void_p()

    def _order(self, first: c_void_p, then: c_void_p) -> None:
        call("cuEventRecord", self._event, first)
        call("cuStreamWaitEvent", then, self._event, 0)

    def _record(self, enqueue: Callable[[int], bool]) -> None:
        recorded = c_void_p()
        call("cuStreamBeginCapture_v2", self._stream, _THREAD_LOCAL)
        with contextlib.suppress(DeviceError):
            try:
                queued = enqueue(self._stream.value or 0)
            finally:
                call("cuStreamEndCapture", self._stream, pointer(recorded))
            if queued:
                call("cuGraphInstantiateWithFlags", pointer(self._graph), recorded, c_ulonglong(0))
        if recorded:
            call("cuGraphDestroy", recorded)
        # Engines with loops or conditionals cannot be captured. They go on without a graph.
        self._capture = bool(self._graph)
