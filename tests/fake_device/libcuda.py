"""The CUDA driver's functions, as ctypes calls them."""

import ctypes

from .device import Stream

_ERRORS = {
    100: b"CUDA_ERROR_NO_DEVICE",
    101: b"CUDA_ERROR_INVALID_DEVICE",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    901: b"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
}


class Event:
    mark = None


class Graph(list):
    __hash__ = object.__hash__


class LibCuda:
    def __init__(self, device):
        self._device = device
        self._owned = {}

    def _create(self, result, thing):
        handle = thing.handle if isinstance(thing, Stream) else self._device.track(thing)
        self._owned[handle] = thing
        result.contents.value = handle
        return 0

    def _handle(self, pointer):
        if not isinstance(pointer, ctypes.c_void_p):
            self._device.fault("ctypes would truncate a handle passed as a bare integer")
        return pointer.value or 0

    def _get(self, pointer):
        if self._handle(pointer) not in self._owned:
            self._device.fault("a handle is used after it was destroyed")
        return self._owned[pointer.value]

    def _stream(self, pointer):
        return self._device.stream(self._handle(pointer))

    def _destroy(self, pointer):
        self._get(pointer)
        del self._device.live[pointer.value], self._owned[pointer.value]
        return 0

    def cuGetErrorName(self, status, result):
        result.contents.value = _ERRORS[status]
        return 0

    def cuInit(self, flags):
        return 0 if self._device.gpus else 100

    def cuDriverGetVersion(self, result):
        result.contents.value = self._device.cuda_version
        return 0

    def cuDeviceGetCount(self, result):
        result.contents.value = len(self._device.gpus)
        return 0

    def cuDeviceGet(self, result, index):
        result.contents.value = index
        return 0 if 0 <= index < len(self._device.gpus) else 101

    def cuCtxGetDevice(self, result):
        thread = self._device.thread
        if not (thread.contexts or thread.torch_device):
            return 201
        result.contents.value = self._device.current
        return 0

    def cuDeviceGetName(self, buffer, size, index):
        buffer.value = self._device.gpus[index][0].encode()[: size - 1]
        return 0

    def cuDeviceGetAttribute(self, result, attribute, index):
        result.contents.value = self._device.gpus[index][{75: 1, 76: 2}[attribute]]
        return 0

    def cuStreamCreate(self, result, flags):
        return self._create(result, Stream(self._device))

    def cuEventCreate(self, result, flags):
        return self._create(result, Event())

    def cuEventRecord(self, event, stream):
        self._get(event).mark = self._stream(stream).mark()
        return 0

    def cuStreamWaitEvent(self, stream, event, flags):
        self._stream(stream).wait(self._get(event).mark)
        return 0

    def cuStreamBeginCapture_v2(self, stream, mode):
        if not self._handle(stream) or self._stream(stream).captured is not None:
            self._device.fault("this stream cannot be captured")
        self._stream(stream).captured = Graph()
        return 0

    def cuStreamEndCapture(self, stream, result):
        graph, self._stream(stream).captured = self._stream(stream).captured, None
        return self._create(result, graph) if self._device.happens("capture") else 901

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        return self._create(result, Graph(self._get(graph)))

    def cuGraphLaunch(self, graph, stream):
        self._device.happens("replay")
        for launch in self._get(graph):
            launch(self._stream(stream))
        return 0

    def cuGraphDestroy(self, graph):
        return self._destroy(graph)

    def cuGraphExecDestroy(self, graph):
        return self._destroy(graph)

    def cuEventDestroy_v2(self, event):
        return self._destroy(event)

    def cuStreamDestroy_v2(self, stream):
        return self._destroy(stream)
