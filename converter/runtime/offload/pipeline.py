"""Passes tiles through the GPU on two streams: while one computes, the other's tiles are copied."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from ...core.errors import FormatError
from ...core.program import Method
from ..common.input_checks import bind_axes
from ..engine.pool import Pool
from ..engine.session import Context, Session
from .buffers import Batch, Buffers, aligned
from .tiles import Arrays, Place, Tiles, run_sweeps


class Staging(Protocol):
    """A block of memory on the GPU, pinned memory that mirrors its beginning, and two streams."""

    address: int
    pinned: np.ndarray

    def handle(self, lane: int) -> int: ...
    def upload(self, lane: int, start: int, stop: int) -> None: ...
    def download(self, lane: int, start: int, stop: int) -> None: ...
    def follow(self, lane: int) -> None:
        """Let what is queued next wait for the last `mark`."""

    def mark(self, lane: int) -> None: ...
    def synchronize(self, lane: int) -> None: ...
    def close(self) -> None:
        """Wait for both streams, and free the memory."""


class HostEngines:
    """A method as a function of arrays on the host. Calls take turns, as each may use all of the budget."""

    def __init__(
        self,
        method: Method,
        device: int,
        on_gpu: Callable[[], AbstractContextManager[None]],
        allocate: Callable[[int, int], Staging],
    ) -> None:
        """`on_gpu` makes the device current. `allocate` takes the bytes on the GPU and the pinned ones."""
        self._method, self._on_gpu = method, on_gpu
        sessions = [Session(engine, device, cuda_graphs=False) for engine in method.engines]

        def unload() -> None:
            with on_gpu():
                for session in sessions:
                    session.unload()

        self._pool = Pool(lambda: _OffloadSlot(method, sessions, on_gpu, allocate), unload, 1)
        self._pool.clear_after(self)

    def load(self) -> None:
        try:
            self._pool.give(self._pool.take(None))
        except BaseException:
            self.close()
            raise

    def __call__(self, inputs: Arrays) -> Arrays:
        axes = bind_axes(self._method, {b.name: inputs[b.name].shape for b in self._method.inputs})
        slot = self._pool.take(None)
        try:
            with self._on_gpu():
                values = run_sweeps(self._method, inputs, axes, lambda i, tiles: slot.sweep(i, tiles, axes))
        except BaseException:
            self._pool.discard(slot)
            raise
        self._pool.give(slot)
        return values

    def close(self) -> None:
        self._pool.clear()


class _OffloadSlot:
    def __init__(
        self,
        method: Method,
        sessions: list[Session],
        on_gpu: Callable[[], AbstractContextManager[None]],
        allocate: Callable[[int, int], Staging],
    ) -> None:
        self.key: object = None
        self._on_gpu = on_gpu
        self._contexts: list[Context] = []
        largest = {name: extent.max for name, extent in method.axes.items()}
        buffers = [Buffers(engine, largest).size for engine in method.engines]
        with on_gpu(), contextlib.ExitStack() as undo:
            for session in sessions:
                self._contexts.append(session.new_context(own_memory=False))
                undo.callback(self._contexts[-1].close)
            needs = [aligned(max(session.activation_bytes, 1)) for session in sessions]
            self._memory = allocate(max(map(sum, zip(buffers, needs))), max(buffers))
            for context, start, size in zip(self._contexts, buffers, needs):
                context.use_memory(self._memory.address + start, size)
            undo.pop_all()

    def sweep(self, index: int, tiles: Tiles, axes: dict[str, int]) -> None:
        engine, context, memory = tiles.engine, self._contexts[index], self._memory
        buffers, names = Buffers(engine, axes), [b.name for b in (*engine.inputs, *engine.outputs)]
        shapes = context.reshape(tuple(tiles.shapes[binding.name] for binding in engine.inputs))
        if shapes != tuple(tiles.shapes[binding.name] for binding in engine.outputs):
            raise FormatError(
                "The plan's outputs are not those that model.json describes. Save the model again."
            )
        waiting: dict[int, Place] = {}

        def send(lane: int, region: Batch, place: Place) -> None:
            arrays = region.arrays(memory.pinned)
            for binding in region.bindings:
                tiles.read(binding, place, arrays[binding.name])
            if region.bindings:
                memory.upload(lane, region.start, region.stop)

        def receive(lane: int) -> None:
            memory.synchronize(lane)
            tiles.write(waiting.pop(lane), buffers.lanes[lane][1].arrays(memory.pinned))

        send(0, buffers.shared, ())
        for count, place in enumerate(tiles):
            lane = count % len(buffers.lanes)
            inputs, outputs = buffers.lanes[lane]
            if lane in waiting:
                receive(lane)
            send(lane, inputs, place)
            offsets = buffers.shared.offsets | inputs.offsets | outputs.offsets
            if count:
                memory.follow(lane)  # the lanes share the context and its activations
            context.launch([memory.address + offsets[name] for name in names], memory.handle(lane))
            memory.mark(lane)
            memory.download(lane, outputs.start, outputs.stop)
            waiting[lane] = place
        for lane in list(waiting):
            receive(lane)

    def finished(self) -> bool:
        return True  # `sweep` waits for both streams.

    def close(self) -> None:
        with self._on_gpu():
            self._memory.close()
            for context in self._contexts:
                context.close()
