"""From saved files or a pickle to the module that users call."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.program import Method, Program, Step, TorchPiece
from ...ir.calling import Calling, structure
from ...ir.ops.call_module import from_description
from ..serialization.json_field import Field
from ..serialization.manifest import Manifest
from .language_model import LanguageModel
from .loaded_program import LoadedProgram
from .module import TRTMethod, TRTModule


def read_program(saved: Manifest) -> Program:
    """With the simulator's networks, where they were saved."""
    program = saved.with_networks()
    for name, method in program.methods.items():
        if not _is_calling(method):
            raise Field(None, f"methods.{name}.calling", saved.origin).damaged("does not describe its calls")
    return program


def _is_calling(method: Method) -> bool:
    try:
        calling = Calling(**method.calling)
        trees = list(calling.arguments.values())
        if not all(map(structure.is_tree, (*trees, calling.result))) or not isinstance(
            calling.defaults, dict
        ):
            return False
        calling.signature()
    except (TypeError, AttributeError, ValueError, RecursionError):
        return False
    given = {name for tree in trees for name in structure.leaves(tree)}
    returned = set(structure.leaves(calling.result))
    return given == {port.name for port in method.arguments} and returned <= {
        port.name for port in method.outputs
    }


def with_functions(program: Program, allowed: Sequence[Raw]) -> Program:
    """With the functions that its pieces call, which a folder only names."""

    def joined(step: Step) -> Step:
        if not isinstance(step, TorchPiece) or not step.graph.get("functions"):
            return step
        try:
            calls = [from_description(data, allowed) for data in step.graph["functions"]]
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"The saved model does not describe a function that it calls ({error!r})."
            ) from None
        return dataclasses.replace(step, graph=step.graph | {"modules": calls})

    return program.with_steps(joined)


def new_module(loaded: LoadedProgram, subclass: type[TRTModule] | None = None) -> TRTModule:
    module = LanguageModel(loaded) if loaded.program.metadata.generation else TRTModule(loaded)
    module.__class__ = subclass or type(module)
    return module


def stand_in(program: Program, **options: Raw) -> Raw:
    """What `to_trt` and `load` return."""
    module = new_module(LoadedProgram(program, **options))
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
