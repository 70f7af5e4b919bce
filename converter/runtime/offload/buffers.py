"""Where an engine's tiles lie in the one block of memory that all engines of a program take turns in."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from ...core.ports import Binding
from ...core.program import Engine
from .tiles import Arrays, raw_dtype, shape_at

#: A context's memory must have the device's alignment, which is this on every GPU. Tensors need only half.
_ALIGNMENT = 512


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Batch:
    """Tensors side by side, which one copy moves."""

    def __init__(self, bindings: Iterable[Binding], axes: Mapping[str, int], start: int) -> None:
        self.bindings, self.start, self.stop = list(bindings), start, start
        self._places: dict[str, tuple[int, tuple[int, ...], np.dtype]] = {}
        for binding in self.bindings:
            shape, dtype = shape_at(binding.shape, axes), raw_dtype(binding.dtype)
            self._places[binding.name] = self.stop, shape, dtype
            self.stop += aligned(max(math.prod(shape) * dtype.itemsize, 1))

    @property
    def offsets(self) -> dict[str, int]:
        return {name: place[0] for name, place in self._places.items()}

    def arrays(self, memory: np.ndarray) -> Arrays:
        return {
            name: memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for name, (start, shape, dtype) in self._places.items()
        }


class Buffers:
    """Inputs and outputs. Those that differ by tile are there twice, for copies to overlap."""

    def __init__(self, engine: Engine, axes: Mapping[str, int]) -> None:
        assert engine.sweep is not None
        whole = {name for name, part in engine.sweep.reads.items() if not part.windows}
        self.shared = Batch((b for b in engine.inputs if b.name in whole), axes, 0)
        self.size = self.shared.stop
        #: For each lane, the inputs and the outputs.
        self.lanes: list[tuple[Batch, Batch]] = []
        for _ in range(2 if engine.sweep.counts else 1):
            inputs = Batch((b for b in engine.inputs if b.name not in whole), axes, self.size)
            self.lanes.append((inputs, Batch(engine.outputs, axes, inputs.stop)))
            self.size = self.lanes[-1][1].stop
