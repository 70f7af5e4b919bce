"""Tiles from CPU tensors: through torch's streams, or through the simulator."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping

import numpy as np
import torch

from ... import simulator
from ...core.errors import DeviceError, InputError
from ...core.program import Method
from ..common.input_checks import bind_axes
from ..offload.pipeline import HostEngines
from ..offload.tiles import Arrays, Tiles, raw_dtype, run_sweeps
from . import cuda_torch

Tensors = dict[str, torch.Tensor]

_OPENING = threading.Lock()


class TorchSweeps:
    """A method as a function of CPU tensors, on torch's current GPU."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._engines: dict[torch.device, HostEngines] = {}

    def run(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors.items():
            if tensor.device.type != "cpu":
                raise InputError(
                    f"To stay within its gpu_budget, this model takes and returns CPU tensors, but {name!r} "
                    f"is on {tensor.device}. Move it with .cpu()."
                )
        device = cuda_torch.device_of({})
        with _OPENING:
            if device not in self._engines:
                on_gpu, allocate = (
                    functools.partial(cuda_torch.on, device),
                    functools.partial(_TorchStaging, device),
                )
                self._engines[device] = HostEngines(self._method, device.index or 0, on_gpu, allocate)
        return self._as_tensors(self._engines[device], tensors)

    def simulate(self, tensors: Tensors) -> Tensors:
        axes = bind_axes(self._method, {b.name: tensors[b.name].shape for b in self._method.inputs})
        return self._as_tensors(lambda arrays: run_sweeps(self._method, arrays, axes, _simulate), tensors)

    def close(self) -> None:
        for engines in list(self._engines.values()):
            engines.close()

    def _as_tensors(self, run: Callable[[Arrays], Arrays], tensors: Mapping[str, torch.Tensor]) -> Tensors:
        values = run({name: _array(tensor) for name, tensor in tensors.items()})
        parts = [
            part for engine in self._method.engines if engine.sweep for part in engine.sweep.writes.values()
        ]
        return {part.name: _tensor(values[part.name], part.dtype) for part in parts if part.name in values}


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.detach().view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy(
        force=True
    )


def _tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(array).view(getattr(torch, dtype))


def _simulate(index: int, tiles: Tiles) -> None:
    engine = tiles.engine
    assert engine.network is not None
    for place in tiles:
        inputs = {}
        for binding in engine.inputs:
            tiles.read(binding, place, tile := np.empty(tiles.shapes[binding.name], raw_dtype(binding.dtype)))
            inputs[binding.name] = _tensor(tile, binding.dtype)
        tiles.write(place, {name: _array(t) for name, t in simulator.run(engine.network, inputs).items()})


class _TorchStaging:
    def __init__(self, device: torch.device, size: int, pinned: int) -> None:
        cuda = cuda_torch.cuda
        try:
            self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise DeviceError(
                f"The GPU has no {size:,} free bytes for the tiles. Free some, or use a smaller gpu_budget."
            ) from None
        cuda.current_stream().synchronize()  # torch may have given memory that its stream still uses
        self._pinned = torch.empty(pinned, dtype=torch.uint8, pin_memory=device.type != "cpu")
        self.address, self.pinned = self._memory.data_ptr(), self._pinned.numpy()
        self._streams, self._event = [cuda.Stream(), cuda.Stream()], cuda.Event()

    def handle(self, lane: int) -> int:
        return self._streams[lane].cuda_stream

    def upload(self, lane: int, start: int, stop: int) -> None:
        self._copy(lane, self._pinned[start:stop], self._memory[start:stop])

    def download(self, lane: int, start: int, stop: int) -> None:
        self._copy(lane, self._memory[start:stop], self._pinned[start:stop])

    def _copy(self, lane: int, source: torch.Tensor, target: torch.Tensor) -> None:
        # The memory may have been made in inference mode, and can then be written only there.
        with cuda_torch.cuda.stream(self._streams[lane]), torch.inference_mode():
            target.copy_(source, non_blocking=True)

    def follow(self, lane: int) -> None:
        self._streams[lane].wait_event(self._event)

    def mark(self, lane: int) -> None:
        self._event.record(self._streams[lane])

    def synchronize(self, lane: int) -> None:
        self._streams[lane].synchronize()

    def close(self) -> None:
        for stream in self._streams:
            # After a fault on the GPU this raises, and the error that the caller has in hand says more.
            with contextlib.suppress(RuntimeError):
                stream.synchronize()
        del self._memory, self._pinned, self.pinned
