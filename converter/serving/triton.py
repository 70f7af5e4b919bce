"""Writing a saved model into a Triton model repository."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError
from ..core.program import Program
from ..runtime.numpy.runner import require_engines_only
from ..runtime.serialization import atomic_io, store
from ..runtime.serialization.atomic_io import PathLike
from . import triton_config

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
) -> Exported:
    """Add the model saved in `folder` to a Triton model repository, beside any models that it holds.

    `batching` lets Triton join requests along the first axis. By default it is on where the conversion proved
    that no row of a batch affects another. `force` replaces a model of the same name.
    """
    program = store.load(folder)
    require_engines_only(program, folder)
    source = Path(folder).expanduser().resolve()
    source = source if source.is_dir() else source.parent
    target = Path(repository).expanduser() / _name(name, source)
    notes = []
    backend = "tensorrt"
    if reason := triton_config.why_python(program.main):
        backend = "python"
        notes.append(f"The server's Python needs trt-converter and pycuda, as {reason}.")
    elif program.engines[0].version_compatible:
        notes.append("Start the server with --backend-config=tensorrt,version-compatible=true.")
    for binding in triton_config.unsupported(program.main, backend):
        raise InputError(
            f"Triton's {backend} backend cannot carry {binding.name!r}, which is {binding.dtype}. "
            "Convert a model that takes and returns float32 or float16."
        )
    if batching is not False:
        reason = triton_config.why_no_batch_axis(program.main)
        if reason and batching:
            raise InputError(
                f"Requests cannot be batched: {reason}. Leave out --batching, or convert the model with a "
                "dynamic first axis, from 1 up, that all inputs and outputs share."
            )
        if not reason and not batching and program.main.inputs[0].shape[0] not in program.main.independent:
            reason = "one row of a batch may affect another. If it never does, pass --batching"
        batching = reason is None
        notes += [f"Requests are not batched: {reason}."] if reason else []
    config = triton_config.config(program.main, target.name, backend, batching)
    try:
        _check_target(target, source, force)
        _write(target, program, backend, config)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror}. Give a writable folder with room."
        ) from None
    return Exported(target, backend, batching, tuple(notes))


def _name(name: str | None, source: Path) -> str:
    if name is None:
        return re.sub(r"[^\w.-]+", "_", source.name, flags=re.ASCII).strip("_.-")[:128] or "model"
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a model. Use up to 128 letters, digits, '_', '-' and '.', "
            "starting with a letter or a digit."
        )
    return name


def _check_target(target: Path, source: Path, force: bool) -> None:
    if source.is_relative_to(target.resolve()):
        raise InputError(f"{target} holds the saved model itself. Export to another repository or name.")
    if not os.path.lexists(target):
        return
    if not (target / "config.pbtxt").is_file():
        raise InputError(f"{target} exists and is not a Triton model. Move it, or choose another --name.")
    if not force:
        raise InputError(
            f"{target} exists. Pass --force to replace it with all its versions, or another --name."
        )


def _write(target: Path, program: Program, backend: str, config: str) -> None:
    draft, old = atomic_io.unique(target.parent, ".draft-"), atomic_io.unique(target.parent, ".old-")
    version = draft / "1"
    try:
        version.mkdir(parents=True)
        atomic_io.write(draft / "config.pbtxt", config.encode())
        if backend == "python":
            store.save(program, version)
            atomic_io.write(version / "model.py", _MODEL_PY)
        else:
            atomic_io.write(version / "model.plan", program.engines[0].plan)
        if os.path.lexists(target):
            os.rename(target, old)
        os.rename(draft, target)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            os.rename(old, target)
        atomic_io.remove(draft)
        atomic_io.remove(old)
