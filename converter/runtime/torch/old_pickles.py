"""The classes that pickles of formats 1 and 2 name, which held the runtime's own objects.

Only the program and the state are read from those. The module is then made as if it had been loaded.
"""

from __future__ import annotations

import dataclasses

from ...core.aliases import Raw
from ..serialization.json_field import Field
from ..serialization.migration import OldProgram, from_flat
from . import module
from .loaded_program import LoadedProgram
from .opening import new_module


class _Remains:
    """Keeps the arguments and attributes that a pickle gives it."""

    #: Format 1 also holds these methods of an executor.
    run = simulate = None

    def __init__(self, *args: Raw, **options: Raw) -> None:
        self.args = args


Call = _Call = Calling = Executor = Resident = Runner = State = _Remains
TorchEngine = TorchSweeps = Weights = _Remains
TRTMethod = module.TRTMethod


class _OldModule:
    """Becomes one of today's modules as soon as its attributes arrive."""

    def __setstate__(self, old: dict[str, Raw]) -> None:
        executor, options = old.pop("_executor"), old.pop("_runtime_options", {})
        parts = {name: _flat(part.program) for name, part in old.pop("_parts", {}).items()}
        if not hasattr(executor, "loaded"):  # forks share it
            program = from_flat(_flat(executor.program), parts, Field(None, "", "the pickle"))
            executor.loaded = LoadedProgram(program, **options)
        resident = old.pop("_state").args[0] if "_state" in old else None
        made = new_module(executor.loaded, resident and resident.args[0])
        old.pop("forward", None)
        self.__class__ = type(made)
        self.__setstate__(vars(made) | old)


TRTModule = LanguageModel = _OldModule


def _flat(program: Raw) -> OldProgram:
    """The pickle has given an instance of today's `Program` the fields of its own."""
    names = {field.name for field in dataclasses.fields(OldProgram)}
    return OldProgram(**{name: value for name, value in vars(program).items() if name in names})
