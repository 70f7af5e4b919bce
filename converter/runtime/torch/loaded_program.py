"""A program that is ready to run on torch tensors: on the GPU, or in the simulator."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from ... import simulator
from ...core import pickles
from ...core.aliases import Raw
from ...core.errors import SimulationError
from ...core.ports import Port, Role
from ...core.program import Engine, Method, Program, Step, TorchPiece
from ...ir.graph import without_autocast
from ...ir.ops.generator import new_seed
from ..common.executor import Values, execute
from ..serialization import manifest, store
from . import cuda_torch, fallback
from .offload import TorchSweeps
from .swappable import SwappableWeights, with_weights
from .tensor_checks import check_handover, check_tensors

Tensors = dict[str, torch.Tensor]

_CPU = torch.device("cpu")
_SWAPPING = threading.Lock()


class LoadedProgram:
    """Engines go to a GPU on their first call there. Where no method is named, it is the main one."""

    def __init__(self, program: Program, **options: Raw) -> None:
        """`options` are those of `load`."""
        self.program, self.method, self.options = program, program.main, options
        self._methods = {name: _LoadedMethod(method, options) for name, method in program.methods.items()}
        self._main = next(iter(program.methods))
        self._weights = _weights_of(program)
        self._late = cuda_torch.LateChecks()

    def run(self, tensors: Tensors, name: str | None = None, waits: bool = True) -> Tensors:
        """A method's outputs, for inputs on a GPU, or on the CPU if its tensors live on the host.

        Unless it `waits`, an assumption that fails may be raised only by this thread's next call.
        """
        loaded, stored = self._methods[name or self._main], self._weights[name or self._main]
        self.raise_late()
        axes = check_tensors(loaded.method, tensors)
        place = _CPU if loaded.method.on_host else cuda_torch.device_of(tensors)
        weights = stored.on_cpu() if loaded.method.on_host else stored.on(place)
        late = None if waits or loaded.waits_anyway else self._late
        return loaded.execute(tensors, axes, weights, place, simulated=False, late=late)

    @without_autocast()
    def simulate(self, tensors: Tensors, name: str | None = None) -> Tensors:
        """A method's outputs, computed on the CPU."""
        loaded, stored = self._methods[name or self._main], self._weights[name or self._main]
        axes = check_tensors(loaded.method, tensors)
        if any(engine.network is None for engine in loaded.method.engines):
            raise SimulationError(
                "This model was saved without its network, so it can only run on a GPU. "
                "Save it with m.save(folder, simulation=True) to simulate it after loading."
            )
        tensors = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
        return loaded.execute(tensors, axes, stored.on_cpu(), _CPU, simulated=True)

    def raise_late(self) -> None:
        """For a check that has failed in one of this thread's calls, as far as the GPU has finished those."""
        self._late.raise_any()

    def on_gpu(self) -> bool:
        """Whether this machine's GPU can run every engine."""
        return bool(self.program.engines) and all(map(cuda_torch.usable, self.program.engines))

    def compute(self, tensors: Tensors) -> Tensors:
        """The outputs on the CPU: from the engines where they can run, else from the simulator."""
        if not self.on_gpu():
            return self.simulate(tensors)
        move = torch.Tensor.cpu if self.method.on_host else cuda_torch.to_device
        outputs = self.run({name: move(tensor) for name, tensor in tensors.items()})
        return {name: tensor.cpu() for name, tensor in outputs.items()}

    def swappable(self) -> Tensors:
        """Their present values, by their names in the model. They must not be written to."""
        methods = self.program.methods.items()
        return {n: self._weights[key].on_cpu()[port] for key, m in methods for n, port in m.swappable.items()}

    def load_weights(self, state_dict: Raw) -> None:
        with _SWAPPING:
            self.program = with_weights(self.program, state_dict)
            self._weights = _weights_of(self.program)

    def close(self) -> None:
        for loaded in self._methods.values():
            loaded.close()
        for stored in self._weights.values():
            stored.close()

    def __deepcopy__(self, memo: object) -> LoadedProgram:
        """A program is never changed, so a copy shares it. It has contexts of its own."""
        return LoadedProgram(self.program, **self.options)

    def __reduce__(self) -> tuple[object, ...]:
        """The files that `save` would write. Modules that stay in Python are no data, and go beside them."""
        modules = []

        def without_modules(step: Step) -> Step:
            if not isinstance(step, TorchPiece):
                return step
            modules.append((graph := dict(step.graph)).pop("modules", None))
            return dataclasses.replace(step, graph=graph)

        program = self.program.with_steps(without_modules)
        simulable = all(engine.network for engine in program.engines)
        files = manifest.encode(program, store.networks_of(program) if simulable else None)
        return pickles.reduce("program", files=files, modules=modules, options=self.options)


def _weights_of(program: Program) -> dict[str, SwappableWeights]:
    return {name: SwappableWeights(program.constants.weights.get(name, b"")) for name in program.methods}


@dataclasses.dataclass
class _TorchDevice:
    """The executor's device for one call."""

    steps: Sequence[Callable[[Values], Values]]
    weights: Mapping[str, torch.Tensor]
    place: torch.device
    late: cuda_torch.LateChecks | None = None

    def check(self, method: Method, written: Values) -> None:
        if self.late is None:
            method.check(written)
        elif method.assumptions:
            self.late.add(method, written, self.place)

    def seed(self) -> torch.Tensor:
        return new_seed(self.place)

    def to_engine(self, tensor: torch.Tensor, port: Port) -> torch.Tensor:
        parts = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return parts.to(getattr(torch, port.in_engine().dtype))

    def from_engine(self, tensor: torch.Tensor, port: Port) -> torch.Tensor:
        dtype = getattr(torch, port.dtype)
        return (torch.complex(*tensor.unbind(-1)) if dtype.is_complex else tensor).to(dtype)


class _LoadedMethod:
    def __init__(self, method: Method, options: Mapping[str, Raw]) -> None:
        self.method = method
        steady = frozenset(port.name for port in method.ports if port.steady or port.role is Role.WEIGHT)
        if (
            options.get("cuda_graphs") is None
        ):  # A decoder's tensors stay in place, and its kernels are short.
            options = {**options, "cuda_graphs": any(engine.in_place for engine in method.engines)}
        self._steps = [
            cuda_torch.TorchEngine(step, steady, **options)
            if isinstance(step, Engine)
            else fallback.PieceInterpreter(step)
            for step in method.steps
        ]
        self._sweeps = TorchSweeps(method) if method.on_host else None
        #: An operator in PyTorch must not be given an index that has failed its check.
        self.waits_anyway = bool(method.checks or method.padding or method.on_host or self._steps[1:])

    def execute(
        self,
        tensors: Tensors,
        axes: Mapping[str, int],
        weights: Tensors,
        place: torch.device,
        simulated: bool,
        late: cuda_torch.LateChecks | None = None,
    ) -> Tensors:
        if self._sweeps:
            sweep = self._sweeps.simulate if simulated else self._sweeps.run
            return execute(self.method, _TorchDevice([sweep], weights, place), tensors)
        steps = [functools.partial(self._step, index, place, simulated) for index in range(len(self._steps))]
        return execute(self.method, _TorchDevice(steps, weights, place, late), {**tensors, **axes})

    def _step(self, index: int, place: torch.device, simulated: bool, values: Values) -> Values:
        if isinstance(step := self.method.steps[index], Engine):
            if len(self._steps) > 1:
                check_handover(self.method, step, values)
            if simulated and step.network:
                return simulator.run(step.network, {b.name: values[b.name] for b in step.inputs})
        return self._steps[index](values, place)

    def close(self) -> None:
        for step in self._steps:
            step.close()
        if self._sweeps:
            self._sweeps.close()
