"""From saved files or a pickle to the module that users call."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ... import simulator
from ...core.aliases import Raw
from ...core.program import Engine, Program, Step, TorchPiece
from ..common.state import State
from ..serialization.manifest import Manifest
from .cuda_torch import Resident
from .language_model import LanguageModel
from .loaded_program import LoadedProgram, Tensors
from .module import TRTMethod, TRTModule


def read_program(saved: Manifest) -> Program:
    """With the simulator's networks, where they were saved."""
    program, networks = saved.program(), iter(saved.simulation() or ())

    def with_network(step: Step) -> Step:
        if isinstance(step, Engine) and (data := next(networks, None)):
            return dataclasses.replace(step, network=simulator.loads(data))
        return step

    return program.with_steps(with_network)


def new_module(loaded: LoadedProgram, state: Tensors | None = None) -> TRTModule:
    """With `state`, it goes on from there."""
    module = LanguageModel(loaded) if loaded.program.metadata.generation else TRTModule(loaded)
    if state is not None:
        module._state = State(Resident(state))
        module._connect()
    return module


def stand_in(program: Program, layers: Mapping[str, Raw], **options: Raw) -> Raw:
    """What `to_trt` and `load` return. `layers` is the outline of the model's own."""
    module = new_module(LoadedProgram(program, **options))
    module._attributes.update(layers)
    return TRTMethod(module) if program.metadata.bound_method else module


def unpickled_program(
    files: Mapping[str, bytes], modules: Sequence[Raw], options: Mapping[str, Raw]
) -> LoadedProgram:
    """The inverse of `LoadedProgram.__reduce__`."""
    kept = iter(modules)

    def with_modules(step: Step) -> Step:
        if isinstance(step, TorchPiece) and (calls := next(kept)):
            return dataclasses.replace(step, graph=step.graph | {"modules": calls})
        return step

    return LoadedProgram(read_program(Manifest.of(files, "the pickle")).with_steps(with_modules), **options)
