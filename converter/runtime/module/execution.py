"""Runs a program's steps in order on named tensors: on the GPU, or in the simulator."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from ... import simulator
from ...core.aliases import Raw
from ...core.errors import InputError, SimulationError
from ...core.program import SEED, Engine, Program, TorchPiece
from ...core.sizes import evaluate
from ...core.text import dtype_name
from ...ir import private
from ...ir.generator import new_seed
from ...ir.graph import without_autocast
from .. import cuda_torch
from ..checks import bind_axes
from ..host.with_torch import TorchSweeps
from . import torch_piece
from .torch_piece.names import Operand
from .weights import Weights, with_weights

Tensors = dict[str, torch.Tensor]
#: A step as a function of the values so far, which are tensors and the sizes of axes.
_Step = Callable[[Mapping[str, Operand], torch.device], Mapping[str, Operand]]


_LOADING = threading.Lock()


class Executor:
    _weights: Weights | None = None
    _on_host: TorchSweeps | None = None

    def __init__(self, program: Program, **runtime_options: Raw) -> None:
        self.program = program
        self._dtypes = {binding.name: getattr(torch, binding.dtype) for binding in program.inputs}
        self._steps: list[cuda_torch.TorchEngine | torch_piece.Runner] = [
            cuda_torch.TorchEngine(step, _steady(program), **runtime_options)
            if isinstance(step, Engine)
            else torch_piece.Runner(step)
            for step in program.steps
        ]
        self._one_engine = len(program.steps) == len(program.engines) == 1
        self._dead = _dead_after(program)
        if program.on_host:
            self._on_host = TorchSweeps(program)
        if program.swappable:
            self._weights = Weights(program.weights)

    def load_weights(self, state_dict: Raw) -> None:
        with _LOADING:
            self.program = with_weights(self.program, state_dict)
            self._weights = Weights(self.program.weights)

    def run(self, tensors: Tensors) -> Tensors:
        """The program's outputs, for inputs on a GPU, or on the CPU if its tensors live on the host."""
        axes = self.check(tensors)
        if self._on_host:
            return self._swept(self._on_host.run, self._seeded(tensors, "cpu"))
        device = cuda_torch.device_of(tensors)
        tensors = self._seeded(tensors, device)
        if (weights := self._weights) is not None:
            tensors = tensors | weights.on(device)
        if self._one_engine and not self.program.float64_outputs:
            outputs = self._steps[0](tensors, device)
            self.program.check(outputs)
            return self.program.trim(outputs) if self.program.lengths else outputs
        return self._in_order(self._steps, {**tensors, **axes}, device)

    @without_autocast()
    def simulate(self, tensors: Tensors) -> Tensors:
        """The program's outputs, computed on the CPU."""
        axes = self.check(tensors)
        if any(engine.network is None for engine in self.program.engines):
            raise SimulationError(
                "This model was saved without its network, so it can only run on a GPU. "
                "Save it with m.save(folder, simulation=True) to simulate it after loading."
            )
        tensors = self._seeded(tensors, "cpu")
        if self._on_host:
            return self._swept(self._on_host.simulate, tensors)
        steps = [
            _simulated(step) if isinstance(step, Engine) else run
            for step, run in zip(self.program.steps, self._steps)
        ]
        values = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        values |= self._weights.on_cpu() if self._weights else {}
        return self._in_order(steps, {**values, **axes}, torch.device("cpu"))

    def on_gpu(self) -> bool:
        """Whether this machine's GPU can run every engine."""
        return bool(self.program.engines) and all(map(cuda_torch.usable, self.program.engines))

    def compute(self, tensors: Tensors) -> Tensors:
        """The outputs on the CPU: from the engines where they can run, else from the simulator."""
        if not self.on_gpu():
            return self.simulate(tensors)
        values = self.run(
            {n: t.cpu() if self._on_host else cuda_torch.to_device(t) for n, t in tensors.items()}
        )
        return {binding.name: values[binding.name].cpu() for binding in self.program.outputs}

    def close(self) -> None:
        for step in self._steps:
            step.close()
        if self._on_host:
            self._on_host.close()
        if self._weights:
            self._weights.close()

    def _seeded(self, tensors: Tensors, device: torch.device | str) -> Tensors:
        return tensors | {SEED.name: new_seed(device)} if self.program.takes_seed else tensors

    def _swept(self, run: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        values = run(tensors | (self._weights.on_cpu() if self._weights else {}))
        self.program.check(values)
        self.program.trim(values)
        return {binding.name: values[binding.name] for binding in self.program.outputs}

    def _in_order(self, runs: Sequence[_Step], values: dict[str, Operand], device: torch.device) -> Tensors:
        for step, run, dead in zip(self.program.steps, runs, self._dead):
            if not self._one_engine and isinstance(step, Engine):
                self._check_handover(step, values)
            values.update(written := run(values, device))
            self.program.check(written)
            for name in dead:
                del values[name]
        self.program.trim(values)
        values.update({name: values[name].double() for name in self.program.float64_outputs})
        return {binding.name: values[binding.name] for binding in self.program.outputs}

    def check(self, tensors: Tensors) -> dict[str, int]:
        """The size of each dynamic axis, for inputs that the program takes."""
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"Input {name!r} must be a torch.Tensor, not a {type(tensor).__name__}.")
            if tensor.dtype is not self._dtypes[name]:
                raise InputError(
                    f"Input {name!r} has dtype {dtype_name(tensor.dtype)}, but the engine takes "
                    f"{dtype_name(self._dtypes[name])}. Cast it with .to({self._dtypes[name]})."
                )
        sharing = collections.defaultdict(list)
        for name, tensor in tensors.items() if self.program.writes else ():
            sharing[tensor.untyped_storage().data_ptr()].append(name)
        for written in self.program.writes.keys() - self.program.initial.keys():
            for name in sharing[tensors[written].untyped_storage().data_ptr()]:
                if name != written and _overlap(tensors[written], tensors[name]):
                    raise InputError(
                        f"The model writes to {written!r}, which shares memory with {name!r}. The engine "
                        "takes them as separate tensors, so pass a clone of one."
                    )
        return bind_axes(self.program, {name: tensor.shape for name, tensor in tensors.items()})

    def _check_handover(self, engine: Engine, values: Mapping[str, Operand]) -> None:
        """An engine reads raw memory, and PyTorch's operators need not give what tracing said they would."""
        sizes = {name: values[name] for name in self.program.axes if name in values}
        for binding in engine.inputs:
            for size, found in zip(binding.shape, values[binding.name].shape):
                if isinstance(size, str) and (span := self.program.axes.get(size)):
                    sizes.setdefault(size, found)
                    if not span.min <= found <= span.max:
                        raise InputError(
                            f"On these inputs {binding.name!r} has a size of {found}, but the engine that "
                            f"reads it was built for {span.min} to {span.max}, as torch._check promised. "
                            "Widen that check, and convert again."
                        )
        for binding in engine.inputs:
            tensor, shape = values[binding.name], tuple([evaluate(size, sizes) for size in binding.shape])
            if tensor.shape != shape or tensor.dtype is not getattr(torch, binding.dtype):
                raise InputError(
                    f"On these inputs PyTorch gives {binding.name!r} as {dtype_name(tensor.dtype)} "
                    f"{tuple(tensor.shape)}, but the traced model has {binding.dtype} {shape}. If it comes "
                    "from a torch.library operator, correct that operator's register_fake function."
                )


def _steady(program: Program) -> frozenset[str]:
    """The inputs that we allocate ourselves, and keep for many calls."""
    cached = (b.name for b in program.inputs if b.name.startswith(("mask", "source_keys", "source_values")))
    return frozenset((*program.swappable.values(), *(cached if program.generation else ())))


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(private.compute_overlapping_tensors([a, b], symbolic=False))


def _simulated(engine: Engine) -> _Step:
    network = engine.network
    assert network is not None
    return lambda values, _: simulator.run(network, {b.name: values[b.name] for b in engine.inputs})


def _dead_after(program: Program) -> list[list[str]]:
    """For each step, the tensors that nothing reads after it."""
    last: dict[str, int] = {}
    for index, step in enumerate(program.steps):
        if isinstance(step, TorchPiece):
            last.update(dict.fromkeys((*step.inputs, *step.outputs), index))
        else:
            last.update({binding.name: index for binding in (*step.inputs, *step.outputs)})
    kept = {*program.axes, *(binding.name for binding in program.outputs)}
    kept |= {length.count for _, length in program.padding}
    dead: list[list[str]] = [[] for _ in program.steps]
    for name in last.keys() - kept:
        dead[last[name]].append(name)
    return dead
