"""Reads calibration data as the model's named input tensors, and says what is wrong with it."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ...capture import Capture, Inputs
from ...core import progress
from ...core.aliases import Raw
from ...core.errors import InputError, warn
from ...core.images import SUFFIXES
from ...core.spec import Input
from ...core.text import dtype_name
from ...ir.calling import structure
from ..evaluate import Run
from .images import Images, files_in, images

Tensors = dict[str, torch.Tensor]
_PATHS = "Name a folder of images or of .npy files, or an .npz."


def samples(data: Raw, inputs: Inputs, model: nn.Module | None = None) -> Iterator[Tensors]:
    """The data in batches that fit the inputs. It is read once, so a generator will do."""
    items: Iterator[tuple[str, Raw]]
    if isinstance(data, (str, os.PathLike)):
        files = _array_files(Path(data).expanduser())
        items, total = _arrays(files, inputs) if files else images(data).items(inputs.tensors, model), None
    elif isinstance(data, Images):
        items, total = data.items(inputs.tensors, model), None
    else:
        data = [data] if isinstance(data, (torch.Tensor, np.ndarray, Mapping)) else data
        items, total = ((f"item {i}", item) for i, item in enumerate(data)), _length(data)
    found, warned = False, False
    for label, item in progress.bar("Reading data", items, total=total):
        try:
            tensors, dropped = _tensors(item, inputs)
            batches = _batches(
                {name: _checked(name, t, inputs.tensors[name]) for name, t in tensors.items()}, inputs
            )
        except InputError as error:
            raise InputError(f"The calibration data cannot be used ({label}): {error}") from None
        if dropped and not warned:
            warned = True
            warn(f"The calibration items hold more than the model's inputs. Ignored as labels: {dropped}.")
        found = found or bool(batches)
        yield from batches
    if not found:
        raise InputError(
            "The calibration data is empty. Give real inputs: a few hundred samples for int8 or fp8. "
            "A generator is empty once it has been used."
        )


def stream(data: Raw, captured: Capture) -> Iterator[Tensors]:
    """`samples`, each with the state that those before it leave."""
    inputs, signature = captured.inputs, captured.signature
    state = {name: inputs.tensors[name].example for name in inputs.state_names}
    for sample in samples(data, inputs.without_state(), captured.model):
        yield (tensors := sample | state)
        if state:
            outputs = dict(zip(signature.output_names, Run(captured.graph, tensors.values()).outputs()))
            state = {name: outputs[signature.writes[name]].to(old.dtype) for name, old in state.items()}


def _length(data: Raw) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None


def _array_files(path: Path) -> list[Path]:
    """Nothing if the path holds images instead."""
    if not path.exists():
        raise InputError(f"There is no calibration data at {path}. {_PATHS}")
    arrays = files_in(path, (".npy", ".npz"))
    if on_top := [file for file in arrays if path in (file, file.parent)]:
        return on_top
    if files_in(path, SUFFIXES):
        return []
    if path.is_dir() and not arrays:
        raise InputError(f"The calibration folder {path} is empty of images and arrays. {_PATHS}")
    return arrays or [path]


def _arrays(files: list[Path], inputs: Inputs) -> Iterator[tuple[str, Raw]]:
    """Each file is one item. For a model of one input, so is each array of an .npz."""
    for file in files:
        try:
            with file.open("rb") as stream:
                loaded = np.load(stream, allow_pickle=False)
                item = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(
                f"The calibration file {file} is not readable as arrays of numbers. "
                "Write it with numpy.save or numpy.savez."
            ) from None
        if isinstance(item, dict) and len(inputs.tensors) == 1 and not item.keys() & inputs.tensors:
            yield from ((f"{key!r} in {file}", array) for key, array in item.items())
        else:
            yield str(file), item


def _tensors(item: Raw, inputs: Inputs) -> tuple[dict[str, Raw], str]:
    """An item's values by input name, and a description of what was left over."""
    trees = inputs.calling.arguments
    if isinstance(item, (list, tuple)) and item and isinstance(item[0], Mapping):
        first = next(iter(trees.values()))
        item = item[0] if first["kind"] == "tensor" else item  # keyword arguments, then labels
    if isinstance(item, Mapping):
        given, extra = dict(item), [key for key in item if key not in trees and key not in inputs.tensors]
        if inputs.tensors.keys() <= given.keys():
            return inputs.calling.with_numbers({name: given[name] for name in inputs.tensors}), ", ".join(
                map(repr, extra)
            )
    else:
        values = item if isinstance(item, (list, tuple)) else [item]
        given, extra = dict(zip(trees, values)), list(range(len(trees), len(values)))
    tensors: dict[str, Raw] = {}
    for name, tree in trees.items():
        if name in given:
            structure.match(tree, given[name], tensors, (name,))
        elif any(structure.leaves(tree)):
            raise InputError(
                f"it has no {name!r}. Give the inputs ({', '.join(trees)}) as a list, "
                "or by name in a dict or .npz."
            )
    return tensors, ", ".join(repr(key) if isinstance(item, Mapping) else f"entry {key}" for key in extra)


def _checked(name: str, value: Raw, spec: Input) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name!r} must be a tensor or an array of numbers, not a {type(value).__name__}.")
    if value.is_floating_point() != spec.dtype.is_floating_point:
        raise InputError(
            f"{name!r} has dtype {dtype_name(value.dtype)}, but the model takes {dtype_name(spec.dtype)}. "
            "Prepare the data as the model's real inputs are prepared."
        )
    tensor = value.detach().to("cpu", spec.dtype)
    # An additive mask holds minus infinity by design.
    if tensor.is_floating_point() and (tensor.isnan().any() or tensor.isposinf().any()):
        raise InputError(f"{name!r} holds NaN or infinity. Remove that sample, or mend its preparation.")
    return tensor


def _batches(tensors: Tensors, inputs: Inputs) -> list[Tensors]:
    """A loader's batches need not have the engine's size: they are cut, or their rows repeated."""
    specs = inputs.tensors
    if _misfit(tensors, inputs) is None:
        return [{name: tensors[name] for name in specs}]
    rows = {name: t[None] if t.ndim == len(specs[name].opt) - 1 else t for name, t in tensors.items()}
    first = next(iter(specs))
    if not specs[first].opt or not rows[first].ndim:
        raise InputError(_misfit(tensors, inputs))
    count, low, high = len(rows[first]), specs[first].min[0], specs[first].max[0]
    batched = [n for n, s in specs.items() if s.max[:1] == (high,) and rows[n].shape[:1] == (count,)]
    batches = []
    for start in range(0, count, high):
        picked = torch.arange(start, start + max(low, min(high, count - start))) % count
        batches.append({name: rows[name][picked] if name in batched else rows[name] for name in specs})
        if _misfit(batches[-1], inputs):
            wrong = {n: t for n, t in tensors.items() if _misfit({n: batches[-1][n]}, inputs)}
            raise InputError(_misfit(wrong or batches[-1], inputs))
    return batches


def _misfit(tensors: Tensors, inputs: Inputs) -> str | None:
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        spec, shape = inputs.tensors[name], tuple(tensor.shape)
        if len(shape) != len(spec.opt) or not all(a <= n <= b for a, n, b in zip(spec.min, shape, spec.max)):
            takes = spec.opt if spec.min == spec.max else f"{spec.min} to {spec.max}"
            return f"{name!r} has shape {shape}, but the model is converted for {takes}."
        for axis, label in spec.axes.items():
            if sizes.setdefault(label, shape[axis]) != shape[axis]:
                return f"the axis {label!r} has size {shape[axis]} in {name!r}, and {sizes[label]} elsewhere."
    return None
