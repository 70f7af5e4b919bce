"""A program called as its model is: with the same arguments and result, and the same effects."""

from __future__ import annotations

import inspect

import torch

from ...core import pickles
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.ports import Role
from ...core.program import Program
from ...ir.calling import structure
from ...ir.calling.argument_writes import Containers
from ...ir.calling.convention import Calling
from ..common.state import State
from . import cuda_torch
from .cuda_torch import Resident
from .layers import Layers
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
    def __init__(
        self, loaded: LoadedProgram, state: Stream, simulated: bool = False, layers: Layers | None = None
    ) -> None:
        self._loaded, self._state, self._simulated, self._layers = loaded, state, simulated, layers
        self._callings = {name: Calling(**method.calling) for name, method in loaded.program.methods.items()}
        self._trees = {name: calling.tensor_trees() for name, calling in self._callings.items()}

    def _choose(self, args: tuple[Raw, ...], kwargs: dict[str, Raw]) -> tuple[str, Tensors]:
        """The first method that was converted for a call of this structure, and its tensors."""
        refusals = []
        for name, calling in self._callings.items():
            try:
                tensors = self._as_taken(name, calling.tensors(args, kwargs))
                if len(self._callings) > 1:
                    check_tensors(self._loaded.program.methods[name], tensors)
                return name, tensors
            except InputError as error:
                if len(self._callings) == 1:
                    raise
                refusals.append(f"  {error}")
        raise InputError("\n".join(["This call is of none of the kinds that were converted:", *refusals]))

    def _as_taken(self, name: str, tensors: Tensors) -> Tensors:
        """With Python's numbers on the device of the other tensors, and narrower dtypes promoted."""
        method, trees = self._loaded.program.methods[name], self._trees[name]
        for port in method.arguments:
            if "number" in trees[port.name]:
                others = (
                    x for key, x in tensors.items() if "number" not in trees[key] and torch.is_tensor(x)
                )
                tensors[port.name] = tensors[port.name].to(
                    next(others, tensors[port.name]).device, non_blocking=True
                )
            elif "promotes" in trees[port.name] and isinstance(tensor := tensors[port.name], torch.Tensor):
                dtype = getattr(torch, port.dtype)
                if tensor.dtype is not dtype and torch.promote_types(tensor.dtype, dtype) is dtype:
                    tensors[port.name] = tensor.to(dtype)
        return tensors

    def __call__(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        if self._layers:
            self._layers.update(self._loaded)
        kind, tensors = self._choose(args, kwargs)
        calling, method = self._callings[kind], self._loaded.program.methods[kind]
        if method.next_state:
            values = self._state.advance(lambda state: self._with_state(tensors, state))
        else:
            values = self._run(tensors, kind)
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

    def _run(self, tensors: Tensors, name: str | None = None) -> Tensors:
        loaded = self._loaded
        return loaded.simulate(tensors, name) if self._simulated else loaded.run(tensors, name, waits=False)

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
        first, *others = self._callings.values()
        return inspect.signature(lambda *args, **kwargs: None) if others else first.signature()


def initial_state(program: Program) -> Tensors:
    found = {}
    for port in program.main.with_role(Role.STATE):
        data, dtype = program.constants.initial[port.name], getattr(torch, port.dtype)
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        found[port.name] = flat.reshape(port.shape)
    return found
