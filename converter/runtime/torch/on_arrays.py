"""A program as a function of NumPy arrays, for the saved calls that only torch can run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...core.program import Program
from ...ir.ops import generator
from .loaded_program import LoadedProgram

Arrays = dict[str, np.ndarray]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


@contextlib.contextmanager
def on_arrays(program: Program, simulated: bool) -> Iterator[Callable[[Arrays], Arrays]]:
    """Engines get the seed that verification uses."""

    def run(arrays: Arrays) -> Arrays:
        ports = program.main.inputs
        tensors = {p.name: torch.tensor(arrays[p.name], dtype=getattr(torch, p.dtype)) for p in ports}
        outputs = loaded.simulate(tensors) if simulated else loaded.compute(tensors)
        return {name: as_array(tensor) for name, tensor in outputs.items()}

    sharing = generator.SHARING.set(True)
    try:
        with contextlib.closing(loaded := LoadedProgram(program)):
            yield run
    finally:
        generator.SHARING.reset(sharing)
