"""A GPU's memory and streams, kept strictly enough to catch what a real one would corrupt in silence."""

import collections
import ctypes
import itertools
import threading
import weakref

import numpy as np

POISON = 0xFF  # NaN in every float format
#: That of an allocation, which TensorRT also demands of a context's memory.
DEVICE_ALIGNMENT = 512


class Fault(AssertionError):
    """Something that is undefined behaviour on a real GPU."""


class Device:
    """The state behind all the fakes. Tests read its counters, and set `fail` to make calls fail."""

    def __init__(self):
        #: (name, major, minor) of each GPU, and the driver's CUDA version.
        self.gpus = [("Fake RTX", 8, 6), ("Fake RTX", 8, 6)]
        self.cuda_version = 13000
        self.faults = []
        #: The most bytes at once in weights, contexts and pycuda's allocations.
        self.peak = 0
        #: How many times each thing has happened, and how many more times each should fail.
        self.counts = collections.Counter()
        self.fail = collections.Counter()
        #: Everything that holds memory or a handle, until it is freed.
        self.live = weakref.WeakValueDictionary()
        self.streams = weakref.WeakValueDictionary()
        #: For each stream, how many of its operations the host knows to be complete.
        self.complete = {}
        self.thread = _Thread()
        self.lock = threading.RLock()
        # Beyond 32 bits, so that a handle which ctypes truncates is noticed.
        self._handles = itertools.count(1 << 40)

    def fault(self, message):
        # Kept as well as raised, because the runtime may swallow the exception as it cleans up.
        self.faults.append(message)
        raise Fault(message)

    def happens(self, what):
        """Count an event, and tell whether it succeeds."""
        with self.lock:
            self.counts[what] += 1
            failing = self.fail[what] > 0
            self.fail[what] -= failing
            return not failing

    def track(self, thing):
        with self.lock:
            handle = next(self._handles)
            self.live[handle] = thing
            return handle

    def alive(self, kind=object):
        with self.lock:
            return [thing for thing in self.live.values() if isinstance(thing, kind)]

    @property
    def allocated(self):
        return sum(memory.size for memory in self.alive(Memory))

    def note_peak(self):
        self.peak = max(self.peak, sum(getattr(thing, "_gpu_bytes", 0) for thing in self.alive()))

    @property
    def current(self):
        """The index of this thread's GPU."""
        return self.thread.contexts[-1].index if self.thread.contexts else self.thread.torch_device

    def stream(self, handle):
        return self.streams.get(handle) or self.fault(f"{handle} is not a live stream")

    def memory_at(self, address, size):
        for memory in self.alive(Memory):
            if memory.on_device and memory.address <= address <= memory.address + memory.size - size:
                return memory
        return self.fault(f"{size} bytes at {address:#x} are out of bounds, or used after free")


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []  # pycuda's stack
        self.torch_device = 0
        self.torch_stream = None


class Memory:
    """An allocation. Work that is still queued holds `bytes` only, and checks that this is alive."""

    def __init__(self, device, size, on_device):
        spare = np.full(size + DEVICE_ALIGNMENT, POISON, np.uint8)
        start = -spare.ctypes.data % DEVICE_ALIGNMENT
        self.bytes = spare[start : start + size]
        self.address, self.size, self.on_device = self.bytes.ctypes.data, size, on_device
        self.index = device.current
        self.copied = {}  # by range of addresses, the place in time of the last copy to or from it
        self._gpu_bytes = size * on_device
        device.track(self)


def view(address, size):
    """The bytes behind a pointer."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Stream:
    """Work runs only when something waits for it, so a read before the synchronization finds stale bytes.

    torch's streams are `eager` instead, as tests read CPU tensors without waiting. On both kinds `clock`
    holds how much of each stream's work is ordered before what is queued next.
    """

    def __init__(self, device, *, eager=False, handle=None):
        self.device, self.eager, self.index = device, eager, device.current
        self.handle = handle if handle is not None else device.track(self)
        self.clock = {self.handle: 0}
        self.captured = None
        self._queue = collections.deque()
        self._ran = 0
        self._running = threading.RLock()
        device.streams[self.handle] = self

    def submit(self, work):
        """Queue work, and give its place in time."""
        with self.device.lock:
            self._queue.append(work)
            self.clock[self.handle] += 1
            moment = (self.handle, self.clock[self.handle])
        if self.eager:
            self.run_until(moment[1])
        return moment

    def run_until(self, count):
        with self._running:
            while self._ran < count:
                self._ran += 1
                self._queue.popleft()()

    def follows(self, moment):
        handle, count = moment
        return max(self.clock.get(handle, 0), self.device.complete.get(handle, 0)) >= count

    def mark(self):
        """What recording an event captures."""
        with self.device.lock:
            return Mark(self, dict(self.clock))

    def wait(self, mark):
        with self.device.lock:
            _merge(self.clock, mark.clock)
        if not mark.stream.eager:
            self.submit(mark.run)

    def synchronize(self):
        self.mark().synchronize()


class Mark:
    def __init__(self, stream, clock):
        self.stream, self.clock = stream, clock

    def run(self):
        self.stream.run_until(self.clock[self.stream.handle])

    def synchronize(self):
        self.run()
        with self.stream.device.lock:
            _merge(self.stream.device.complete, self.clock)

    def reached(self):
        """The fake GPU is as slow as can be: nothing is complete until the host has waited for it."""
        handle = self.stream.handle
        return self.stream.device.complete.get(handle, 0) >= self.clock[handle]


def _merge(clock, other):
    for handle, count in other.items():
        clock[handle] = max(clock.get(handle, 0), count)
