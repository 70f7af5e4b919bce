"""What `torch.export` gives, and the `.pt2` file that it saves, as a module with an `input_shape`."""

from __future__ import annotations

import inspect
import os
import zipfile
from pathlib import Path

import torch
from torch import nn

from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.spec import Input
from ..ir.compat import private


def is_exported(model: Raw) -> bool:
    is_file = isinstance(model, (str, os.PathLike)) and Path(model).suffix.lower() == ".pt2"
    return is_file or isinstance(model, torch.export.ExportedProgram)


def as_module(given: Raw) -> tuple[nn.Module, Raw]:
    """The `input_shape` is that of its example, with the ranges of those dynamic axes that have an end."""
    program = given if isinstance(given, torch.export.ExportedProgram) else _loaded(Path(given).expanduser())
    placeholders = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    traced = iter([placeholders.get(name) for name in program.graph_signature.user_inputs])

    def as_input(example: Raw) -> Raw:
        fake = next(traced, None)
        if not isinstance(example, torch.Tensor) or not isinstance(fake, torch.Tensor):
            return Input(value=example) if type(example) is int else example
        low, high, axes = list(example.shape), list(example.shape), {}
        for axis, size in enumerate(fake.shape):
            span = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            if span is not None and span.upper.is_Integer:
                low[axis], high[axis], axes[axis] = max(int(span.lower), 1), int(span.upper), str(size)
        return Input(min=low, max=high, example=example, axes=axes)

    args, kwargs = private.tree_map(as_input, program.example_inputs or ((), {}))
    model = program.module()
    # Its hook insists that each argument is passed as it was exported, by position or by keyword.
    private.member(model, "_forward_pre_hooks").clear()
    return model, {**dict(zip(inspect.signature(model.forward).parameters, args)), **kwargs}


def _loaded(path: Path) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is missing, damaged or no exported program. Write it with torch.export.save."
        )
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise InputError(f"Cannot read {path}: {type(error).__name__}: {str(error).strip()[:500]}") from None
