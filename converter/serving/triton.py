"""Writing a saved model into a Triton model repository."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.program import Method, Program
from ..core.report import Report
from ..core.spec import is_size
from ..runtime.numpy.runner import require_engines_only
from ..runtime.serialization import atomic_io, store
from ..runtime.serialization.atomic_io import PathLike
from . import text, triton_config
from .padding import Padding
from .padding_check import check_padding
from .settings import Settings

# Exported repositories import this name, so it must never move.
_MODEL_PY = b'''"""Serves the model in this folder with trt-converter's runtime."""

from converter.serving.triton_backend import TritonPythonModel  # noqa: F401
'''
# A name is a folder and a part of a URL.
_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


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
        examples: real inputs by name, on which padding must change no result. By default they are some
            sentences for the tokenizer, or a portable model's saved calls.
    """
    if version is not None and not (is_size(version) and 0 < version < 2**63):
        raise InputError(f"version must be a whole number from 1 up, not {version!r}.")
    if not isinstance(pad, (Mapping, type(None))):
        raise InputError(f"pad= takes a fill value for each padded input, such as {{'ids': 0}}, not {pad!r}.")
    with store.opened(folder) as saved:
        program = saved.with_networks()
    require_engines_only(program, folder)
    source = Path(folder).expanduser().resolve()
    source = source if source.is_dir() else source.parent
    target = Path(repository).expanduser() / _name(name, source)
    batching, notes = _batching(program.main, batching, needed=bool(pad))
    settings = _settings(program, batching, dict(pad or {}), tokenizer)
    backend, note = _backend(program, settings)
    config = triton_config.config(program.main, target.name, backend, batching, settings)
    try:
        adds = _check_target(target, source, force, version, config)
        if settings.pad:
            check_padding(
                program, folder, settings, [examples] if isinstance(examples, Mapping) else examples
            )
        _write(target, str(version or 1), None if adds else config, program, backend, settings)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror}. Give a writable folder with room."
        ) from None
    notes += ["Triton serves the highest version, unless config.pbtxt has a version_policy."] * adds
    return Exported(target, backend, batching, (*note, *notes))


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
            f"with "
            "a dynamic first axis, from 1 up, that all inputs and outputs share."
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
    Padding(method, pad)
    builds = bool(program.metadata.portable) and not Report.from_dict(program.metadata.report).checked_on
    return Settings({name: np.asarray(fill).item() for name, fill in pad.items()}, builds, description)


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


def _name(name: str | None, source: Path) -> str:
    if name is None:
        return re.sub(r"[^\w.-]+", "_", source.name, flags=re.ASCII).strip("_.-")[:128] or "model"
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a model. Use up to 128 letters, digits, '_', '-' and '.', "
            "starting with a letter or a digit."
        )
    return name


def _check_target(target: Path, source: Path, force: bool, version: int | None, config: str) -> bool:
    """Whether a version is added to a model that is there, whose config then stays."""
    if source.is_relative_to(target.resolve()):
        raise InputError(f"{target} holds the saved model itself. Export to another repository or name.")
    if not os.path.lexists(target):
        return False
    if not (target / "config.pbtxt").is_file():
        raise InputError(f"{target} exists and is not a Triton model. Move it, or choose another --name.")
    if version is None:
        if not force:
            raise InputError(
                f"{target} exists. Pass --version N to add one, --force to replace it with all its versions, "
                "or another --name."
            )
        return False
    if os.path.lexists(target / str(version)) and not force:
        raise InputError(f"{target} has a version {version}. Pass another, or --force to replace that one.")
    if not triton_config.serves_alike((target / "config.pbtxt").read_text("utf-8-sig", "replace"), config):
        raise InputError(
            f"The versions of {target} share one config.pbtxt, and this model has other inputs, outputs or "
            "batching, or needs another backend. Give it another --name, or replace them all with --force "
            "alone."
        )
    return True


def _write(
    model: Path, version: str, config: str | None, program: Program, backend: str, settings: Settings
) -> None:
    """With a `config`, all of the model is replaced, and otherwise only the version."""
    draft, old = atomic_io.unique(model.parent, ".draft-"), atomic_io.unique(model.parent, ".old-")
    folder = draft / version
    made, target = (folder, model / version) if config is None else (draft, model)
    try:
        folder.mkdir(parents=True)
        if config is not None:
            atomic_io.write(draft / "config.pbtxt", config.encode())
        if backend == "python":
            if not settings.builds:  # the server has no use for the user's examples
                constants = dataclasses.replace(program.constants, answers={})
                program = dataclasses.replace(program, constants=constants).with_metadata(portable=None)
            store.save(program, folder, simulation=store.networks_of(program) if settings.builds else None)
            if settings != Settings():
                settings.write(folder)
            atomic_io.write(folder / "model.py", _MODEL_PY)
        else:
            atomic_io.write(folder / "model.plan", program.engines[0].plan)
        if os.path.lexists(target):
            os.rename(target, old)
        os.rename(made, target)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            os.rename(old, target)
        atomic_io.remove(draft)
        atomic_io.remove(old)
