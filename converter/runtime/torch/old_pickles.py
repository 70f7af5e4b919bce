"""The classes that pickles of formats 1 and 2 name, which held the runtime's own objects.

Only the program and the state are read from those. The module is then made as if it had been loaded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ...core.aliases import Raw
from ..serialization.json_field import Field
from ..serialization.migration import OldProgram, from_flat
from . import cuda_torch, module
from .forward import Forward, Stream
from .loaded_program import LoadedProgram
from .opening import new_module


class _Remains:
    """Stands for what is made anew from the program."""

    def __init__(self, *args: Raw, **options: Raw) -> None:
        self.options = options


Calling = Runner = TorchEngine = TorchSweeps = Weights = _Remains
Resident, State, TRTMethod = cuda_torch.Resident, Stream, module.TRTMethod


class Executor:
    program: Raw
    _steps: list[_Remains]
    _loaded: LoadedProgram | None = None

    def loaded(self, parts: Mapping[str, Executor]) -> LoadedProgram:
        """Forks share an executor, and so go on sharing this."""
        if self._loaded is None:
            others = {name: _flat(part.program) for name, part in parts.items()}
            program = from_flat(_flat(self.program), others, Field(None, "", "the pickle"))
            options = next((step.options for step in self._steps if step.options), {})
            self._loaded = LoadedProgram(program, **options)
        return self._loaded

    def run(self) -> None:
        """Format 1 holds this method, bound to its executor."""


class _OldForward:
    """Becomes one of today's as soon as its attributes arrive. So does the module."""

    def __setstate__(self, old: dict[str, Raw]) -> None:
        executor = old["_executor"] if "_executor" in old else old["_run"].__self__
        made = Forward(executor.loaded({}), old.get("_state") or Stream(), old.get("_simulated", False))
        vars(self).update(vars(made))
        self.__class__ = Forward  # type: ignore[assignment]


class _OldModule:
    def __setstate__(self, old: dict[str, Raw]) -> None:
        made = new_module(old.pop("_executor").loaded(old.pop("_parts", {})))
        old.pop("_runtime_options", None)
        self.__class__ = type(made)
        self.__setstate__(vars(made) | old)


Call = _Call = _OldForward
TRTModule = LanguageModel = _OldModule


def _flat(program: Raw) -> OldProgram:
    """The pickle has given an instance of today's `Program` the fields of its own."""
    names = {field.name for field in dataclasses.fields(OldProgram)}
    return OldProgram(**{name: value for name, value in vars(program).items() if name in names})
