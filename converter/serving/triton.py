"""Writing a saved model into a Triton model repository."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.program import Method, Program
from ..core.report import Report
from ..core.spec import is_size
from ..runtime.numpy.runner import require_engines_only
from ..runtime.serialization import atomic_io, store
from ..runtime.serialization.atomic_io import PathLike
from . import generation_config, text, triton_config
from .padding import Joiner
from .padding_check import check_padding
from .repository import add, model_name
from .settings import Settings

# Exported repositories import these modules, so they must never move.
_MODEL_PY = '''"""Serves the model in this folder with trt-converter's runtime."""

from converter.serving.{}  # noqa: F401
'''


@dataclass(frozen=True)
class Exported:
    """The model's folder in the repository, and how it will be served."""

    path: Path
    backend: str
    batching: bool
    #: Why the backend or the batching is not what one might expect.
    notes: tuple[str, ...]

    def __str__(self) -> str:
        how = f"{self.backend} backend, dynamic batching {'on' if self.batching else 'off'}"
        return "\n".join([f"Wrote {self.path} ({how}).", *self.notes])


def export_triton(
    folder: PathLike,
    repository: PathLike,
    *,
    name: str | None = None,
    batching: bool | None = None,
    force: bool = False,
    version: int | None = None,
    pad: Mapping[str, float] | None = None,
    tokenizer: Raw = None,
    examples: Sequence[Mapping[str, Raw]] = (),
) -> Exported:
    """Add the model saved in `folder` to a Triton model repository, beside any models that it holds.

    Args:
        batching: let Triton join requests along the first axis. By default it is on where the conversion
            proved that no row of a batch affects another.
        force: replace a model of the same name, or with `version` only that version.
        version: add this version beside those that the model has.
        pad: a fill value for each input along whose dynamic axes requests may differ and still be joined.
        tokenizer: one of Transformers, or its name. Clients then send the input "text", which is padded.
            A model for generation needs it.
        examples: real inputs by name, on which padding must change no result. By default they are some
            sentences for the tokenizer, or a portable model's saved calls.
    """
    if version is not None and not (is_size(version) and 0 < version < 2**63):
        raise InputError(f"version must be a whole number from 1 up, not {version!r}.")
    if not isinstance(pad, (Mapping, type(None))):
        raise InputError(f"pad= takes a fill value for each padded input, such as {{'ids': 0}}, not {pad!r}.")
    with store.opened(folder) as saved:
        program = saved.with_networks()
    source = Path(folder).expanduser().resolve()
    source = source if source.is_dir() else source.parent
    target = Path(repository).expanduser() / model_name(name, source)
    if program.metadata.generation:
        if pad or examples or tokenizer is None:
            raise InputError(
                "A model for generation needs its tokenizer= (--tokenizer), and takes no padding."
            )
        plan = _for_generation(program, target.name, batching, tokenizer)
    else:
        require_engines_only(program, folder)
        batching, notes = _batching(program.main, batching, needed=bool(pad))
        settings = _settings(program, batching, dict(pad or {}), tokenizer)
        backend, note = _backend(program, settings)
        if settings.pad:
            check_padding(
                program, folder, settings, [examples] if isinstance(examples, Mapping) else examples
            )
        config = triton_config.config(program.main, target.name, backend, batching, settings)
        plan = _Plan(
            backend, batching, [*note, *notes], config, functools.partial(_write, program, backend, settings)
        )
    if add(target, source, plan.config, plan.fill, version, force):
        plan.notes.append("Triton serves the highest version, unless config.pbtxt has a version_policy.")
    return Exported(target, plan.backend, plan.batching, tuple(plan.notes))


class _Plan(NamedTuple):
    backend: str
    batching: bool
    notes: list[str]
    config: str
    #: Writes the files of one version into a folder.
    fill: Callable[[Path], None]


def _for_generation(program: Program, name: str, batching: bool | None, tokenizer: Raw) -> _Plan:
    tokenizer = text.from_pretrained(tokenizer) if isinstance(tokenizer, (str, os.PathLike)) else tokenizer
    if not hasattr(tokenizer, "save_pretrained"):
        raise InputError(
            f"tokenizer= takes one of Transformers or its name, not a {type(tokenizer).__name__}."
        )
    rows, reason = generation_config.most_rows(program)
    if reason and batching:
        raise InputError(f"Requests cannot be batched: {reason}.")
    rows = 1 if batching is False else rows

    def fill(folder: Path) -> None:
        _write(program, "python", Settings(builds=_builds(program)), folder)
        tokenizer.save_pretrained(folder / text.FOLDER)

    notes = ["The server's Python needs trt-converter, torch and transformers."]
    notes += [f"Requests are not batched: {reason}."] * bool(reason)
    return _Plan("python", rows > 1, notes, generation_config.config(name, rows), fill)


def _batching(method: Method, wanted: bool | None, needed: bool) -> tuple[bool, list[str]]:
    """Whether requests are joined, and a note on why not."""
    if wanted is False:
        if needed:
            raise InputError("Padding serves to join requests, so it does not go with --no-batching.")
        return False, []
    reason = triton_config.why_no_batch_axis(method)
    if reason and (wanted or needed):
        raise InputError(
            f"Requests cannot be batched: {reason}. Leave out --batching and --pad, or convert the model "
            "with a dynamic first axis, from 1 up, that all inputs and outputs share."
        )
    if not reason and not wanted and method.inputs[0].shape[0] not in method.independent:
        where = f", in {method.mixes_rows}" * bool(method.mixes_rows)
        reason = f"one row of a batch may affect another{where}. If it never does, pass --batching"
        if needed:
            raise InputError(f"Padding serves to join requests, but {reason}.")
    return reason is None, [f"Requests are not batched: {reason}."] * bool(reason)


def _settings(program: Program, batching: bool, pad: dict[str, float], tokenizer: Raw) -> Settings:
    method, description = program.main, ""
    if tokenizer is not None:
        description, token = text.read_tokenizer(tokenizer)
        text.Tokenizer(description, method)  # which refuses a model that takes anything else
        if batching:
            pad = {port.name: token * (port.name == "input_ids") for port in method.arguments} | pad
    Joiner(method, pad)
    return Settings(
        {name: np.asarray(fill).item() for name, fill in pad.items()}, _builds(program), description
    )


def _backend(program: Program, settings: Settings) -> tuple[str, list[str]]:
    """Its name, and a note on what the server needs for it."""
    ours = {
        "the model is built when the server first loads it": settings.builds,
        "it tokenizes text, for which it needs the tokenizers package too": settings.tokenizer,
        "it pads requests": settings.pad,
    }
    reason = ", and ".join(filter(ours.get, ours)) or triton_config.why_python(program.main)
    backend = "python" if reason else "tensorrt"
    for binding in triton_config.unsupported(program.main, backend):
        raise InputError(
            f"Triton's {backend} backend cannot carry {binding.name!r}, which is {binding.dtype}. "
            "Convert a model that takes and returns float32 or float16."
        )
    if reason:
        return backend, [f"The server's Python needs trt-converter and cuda-bindings or pycuda, as {reason}."]
    flag = "Start the server with --backend-config=tensorrt,version-compatible=true."
    return backend, [flag] * program.engines[0].version_compatible


def _builds(program: Program) -> bool:
    """A portable model is built by the server, unless `build` has checked it on a GPU."""
    return bool(program.metadata.portable) and not Report.from_dict(program.metadata.report).checked_on


def _write(program: Program, backend: str, settings: Settings, folder: Path) -> None:
    if backend != "python":
        atomic_io.write(folder / "model.plan", program.engines[0].plan)
        return
    if not settings.builds:  # the server has no use for the user's examples
        constants = dataclasses.replace(program.constants, answers={})
        program = dataclasses.replace(program, constants=constants).with_metadata(portable=None)
    store.save(program, folder, simulation=store.networks_of(program) if settings.builds else None)
    if settings != Settings():
        settings.write(folder)
    module = "triton_backend import TritonPythonModel"
    if program.metadata.generation:
        module = "triton_generation import GeneratingModel as TritonPythonModel"
    atomic_io.write(folder / "model.py", _MODEL_PY.format(module).encode())
