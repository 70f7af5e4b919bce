"""A program called as its model is: with the same arguments and result, and the same effects."""

from __future__ import annotations

import inspect

import torch

from ...core import pickles
from ...core.aliases import Raw
from ...core.ports import Role
from ...core.program import Program
from ...ir.calling import structure
from ...ir.calling.argument_writes import Containers
from ...ir.calling.convention import Calling
from ..common.state import State
from . import cuda_torch
from .cuda_torch import Resident
from .loaded_program import LoadedProgram, Tensors
from .tensor_checks import check_tensors


class Stream(State[Resident]):
    """The state of one stream of calls, as torch tensors."""

    def __reduce__(self) -> tuple[object, ...]:
        state = self.peek()
        return pickles.reduce("state", tensors=state and state.on_cpu())


def restored_stream(tensors: Tensors | None) -> Stream:
    return Stream(None if tensors is None else Resident(tensors))


class Forward:
    def __init__(self, loaded: LoadedProgram, state: Stream, simulated: bool = False) -> None:
        self._loaded, self._state, self._simulated = loaded, state, simulated
        self._calling = Calling(**loaded.method.calling)

    def __call__(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        calling, method = self._calling, self._loaded.method
        tensors = calling.tensors(args, kwargs)
        if method.next_state:
            values = self._state.advance(lambda state: self._with_state(tensors, state))
        else:
            values = self._run(tensors)
        for name, output in method.writes.items():
            if name in tensors:
                with torch.no_grad():
                    tensors[name].copy_(values[output])
        result = structure.build(calling.result, values)
        if not calling.assigns:
            return result
        Containers(calling.arguments, calling.by_name(args, kwargs)).assign(calling.assigns, result[1])
        return result[0]

    def __reduce__(self) -> tuple[object, ...]:
        return pickles.reduce("forward", loaded=self._loaded, state=self._state, simulated=self._simulated)

    def _run(self, tensors: Tensors) -> Tensors:
        return self._loaded.simulate(tensors) if self._simulated else self._loaded.run(tensors, waits=False)

    def _with_state(self, tensors: Tensors, state: Resident | None) -> tuple[Resident, Tensors]:
        method = self._loaded.method
        state = state or Resident(initial_state(self._loaded.program))
        if self._simulated or method.on_host:
            outputs = self._run({**tensors, **state.on_cpu()})
            # The simulator may give one tensor for two outputs, or an input as an output.
            return Resident({name: outputs[new].clone() for name, new in method.next_state.items()}), outputs
        check_tensors(method, {**tensors, **state.tensors})
        state = state.for_current_stream(cuda_torch.device_of(tensors))
        outputs = self._run({**tensors, **state.tensors})
        return Resident(
            {name: outputs[new] for name, new in method.next_state.items()}, state.stream
        ), outputs

    @property
    def __signature__(self) -> inspect.Signature:
        return self._calling.signature()


def initial_state(program: Program) -> Tensors:
    found = {}
    for port in program.main.with_role(Role.STATE):
        data, dtype = program.constants.initial[port.name], getattr(torch, port.dtype)
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        found[port.name] = flat.reshape(port.shape)
    return found
