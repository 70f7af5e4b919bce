"""`torch.cuda`, for CPU tensors that stand in for CUDA ones."""

import contextlib
import itertools

from .device import Stream

_handles = itertools.count(1 << 41)


class TorchCuda:
    def __init__(self, device):
        self._device = device
        self._default = TorchStream(Stream(device, eager=True, handle=0))
        self._made = []  # torch never destroys a stream.
        self.capturing = False

    def is_available(self):
        return bool(self._device.gpus)

    def current_device(self):
        return self._device.thread.torch_device

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device=None):
        return self._device.thread.torch_stream or self._default

    def empty_cache(self):
        self._device.happens("empty_cache")

    def synchronize(self, device=None):
        for stream in [self._default, *self._made]:
            stream.synchronize()

    def device(self, device):
        return self._switched("torch_device", device)

    def stream(self, stream):
        return self._switched("torch_stream", stream)

    def Stream(self):
        stream = TorchStream(Stream(self._device, eager=True, handle=next(_handles)))
        self._made.append(stream)
        return stream

    def Event(self):
        return TorchEvent()

    @contextlib.contextmanager
    def _switched(self, name, value):
        before = getattr(self._device.thread, name)
        setattr(self._device.thread, name, value)
        try:
            yield
        finally:
            setattr(self._device.thread, name, before)


class TorchStream:
    def __init__(self, inner):
        self.inner, self.cuda_stream = inner, inner.handle

    def wait_event(self, event):
        if event.mark:
            self.inner.wait(event.mark)

    def query(self):
        return self.inner.mark().reached()

    def synchronize(self):
        self.inner.synchronize()


class TorchEvent:
    mark = None

    def record(self, stream):
        self.mark = stream.inner.mark()

    def query(self):
        return self.mark is None or self.mark.reached()

    def synchronize(self):
        if self.mark:
            self.mark.synchronize()
