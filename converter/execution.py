"""Runs a program's steps in order on named tensors: on the GPU, or in the simulator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import simulator
from .calling import dtype_name
from .errors import InputError, SimulationError
from .program import Program
from .runtime import cuda_torch
from .runtime.checks import bind_axes

Tensors = dict[str, torch.Tensor]


class Executor:
    def __init__(self, program: Program, **runtime_options: Any) -> None:
        self.program = program
        self._dtypes = {binding.name: getattr(torch, binding.dtype) for binding in program.inputs}
        self._engines = [cuda_torch.TorchEngine(engine, **runtime_options) for engine in program.engines]

    def run(self, tensors: Tensors) -> Tensors:
        """Every value of the program, for inputs on a GPU."""
        self._check(tensors)
        device = cuda_torch.device_of(tensors)
        return self._steps(tensors, lambda index, values: self._engines[index](values, device))

    def simulate(self, tensors: Tensors) -> Tensors:
        """Every value of the program, computed on the CPU."""
        self._check(tensors)
        engines = self.program.engines
        if any(engine.network is None for engine in engines):
            raise SimulationError(
                "This model was saved without its network, so it can only run on a GPU. "
                "Save it with m.save(folder, simulation=True) to simulate it after loading."
            )

        def run(index: int, values: Mapping[str, Any]) -> Tensors:
            engine = engines[index]
            return simulator.run(engine.network, {b.name: values[b.name] for b in engine.inputs})

        with torch.no_grad():
            return self._steps({name: tensor.detach().cpu() for name, tensor in tensors.items()}, run)

    def on_gpu(self) -> bool:
        """Whether this machine's GPU can run every engine."""
        return bool(self._engines) and all(map(cuda_torch.usable, self.program.engines))

    def compute(self, tensors: Tensors) -> Tensors:
        """The outputs on the CPU: from the engines where they can run, else from the simulator."""
        if not self.on_gpu():
            return self.simulate(tensors)
        values = self.run({name: cuda_torch.to_device(tensor) for name, tensor in tensors.items()})
        return {binding.name: values[binding.name].cpu() for binding in self.program.outputs}

    def close(self) -> None:
        for engine in self._engines:
            engine.close()

    def _steps(self, tensors: Tensors, run_engine: Callable[[int, Tensors], Tensors]) -> Tensors:
        values = dict(tensors)
        for index in range(len(self._engines)):
            values.update(run_engine(index, values))
        return values

    def _check(self, tensors: Tensors) -> dict[str, int]:
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"Input {name!r} must be a torch.Tensor, not a {type(tensor).__name__}.")
            if tensor.dtype is not self._dtypes[name]:
                raise InputError(
                    f"Input {name!r} has dtype {dtype_name(tensor.dtype)}, but the engine takes "
                    f"{dtype_name(self._dtypes[name])}. Cast it with .to({self._dtypes[name]})."
                )
        return bind_axes(self.program, {name: tensor.shape for name, tensor in tensors.items()})
