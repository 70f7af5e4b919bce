"""Saved models: a folder with `model.json` and the files it lists.

No system renames several files in one step, so a save has a commit point of its own. The new files are
written to a hidden folder, which one rename turns into `_COMMITTED`; then they are moved into place,
`model.json` last. Readers look in `_COMMITTED` first, and the next save finishes an interrupted move.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ... import network
from ...core import _trt, gpu
from ...core.errors import DeviceError, FormatError, InputError
from ...core.program import Program, Step, TorchPiece
from . import atomic_io, manifest
from .atomic_io import PathLike
from .manifest import Manifest

_DRAFT = ".trt-converter-draft-"
_COMMITTED = ".trt-converter-committed"


def _as_data(step: Step) -> Step:
    """A function that stays in Python is saved by its name. A module cannot be."""
    if not isinstance(step, TorchPiece) or "modules" not in step.graph:
        return step
    graph = dict(step.graph)
    named = {function["key"] for function in graph.get("functions", ())}
    if kept := [call.path for call in graph.pop("modules", ()) if call.key not in named]:
        raise InputError(
            f"The module {kept[0]!r} could not be traced, so it runs as Python, which a saved model cannot "
            "hold. Pickle the converted model, or convert the modules around that one separately."
        )
    return dataclasses.replace(step, graph=graph)


def save(program: Program, folder: PathLike, *, simulation: Sequence[bytes] | None = None) -> None:
    """Write a program, replacing one saved there before. Other files in the folder are left alone.

    `simulation` has the network of each engine.
    """
    path = Path(folder).expanduser()
    program = program.with_steps(_as_data)
    contents = manifest.encode(program, simulation)
    try:
        path.mkdir(parents=True, exist_ok=True)
        with atomic_io.locked(path) as alone:
            if alone:
                for abandoned in path.glob(f"{_DRAFT}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            _finish(path)
            _refuse_to_overwrite(path, contents)
            _commit(path, contents)
            _finish(path)
    except OSError as error:
        cause = "it is a file" if path.is_file() else error.strerror or error
        raise InputError(f"Cannot save to {path}: {cause}. Give a writable folder with room.") from None


def load(folder: PathLike) -> Program:
    """Read a program, and check its files. This needs neither TensorRT nor a GPU."""
    with opened(folder) as saved:
        return saved.program()


def save_converted(program: Program, folder: PathLike, simulation: bool = False) -> None:
    """With its networks if they are asked for, and always if it is portable."""
    save(
        program, folder, simulation=networks_of(program) if simulation or program.metadata.portable else None
    )


def networks_of(program: Program) -> list[bytes]:
    """What `save` takes as `simulation`."""
    if any(engine.network is None for engine in program.engines):
        raise InputError("This model was loaded without its network. Convert it again to save that.")
    return [network.dumps(engine.network) for engine in program.engines if engine.network]


@contextlib.contextmanager
def opened(folder: PathLike) -> Iterator[Manifest]:
    """A saved model, which no save replaces while it is open. `folder` may also be one of its files."""
    path = Path(folder).expanduser()
    if os.path.isfile(path) and (path.name == manifest.NAME or manifest.FILE_NAME.fullmatch(path.name)):
        path = path.parent
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise FormatError(f"{path} {problem}. Give the folder that `save` or `to-trt convert` wrote.")

    def read(name: str) -> bytes:
        moving = path / _COMMITTED / name
        try:
            return (moving if moving.exists() else path / name).read_bytes()
        except FileNotFoundError:
            raise FormatError(
                f"{path / name} is missing. Give the whole folder that `save` or `to-trt convert` wrote."
            ) from None
        except OSError as error:
            raise FormatError(f"Cannot read {path / name}: {error.strerror}.") from None

    with atomic_io.locked(path, shared=True):
        yield Manifest(read(manifest.NAME), str(path / manifest.NAME), read)


def check_version(program: Program, folder: PathLike) -> None:
    """Raise unless the TensorRT that built each engine is installed. No other release can open a plan."""
    for name, version, compatible in {(e.backend, e.version, e.version_compatible) for e in program.engines}:
        package = _trt.package(name)
        cure = f"Convert the model again here, or install that release: pip install {package}=={version}"
        cure += f"\n{gpu.REBUILD}"
        if program.metadata.portable:
            cure = f"It is portable, so build it for this machine: to-trt build {shlex.quote(str(folder))}"
        if not _trt.installed(name):
            raise DeviceError(
                f"This model was built with {package} {version}, which is not installed. {cure}"
            )
        have = _trt.backend(name).version
        # Some packagings leave the build number out of the version, and wheels add ".post1".
        numbers = [re.findall(r"\d+", text.partition(".post")[0]) for text in (have, version)]
        installed, built = ([int(number) for number in each[:3]] for each in numbers)
        if compatible and installed >= built:  # How far that reaches is for TensorRT to say.
            continue
        if any(ours != theirs for ours, theirs in zip(*numbers)):
            raise DeviceError(
                f"This model was built with {package} {version}, but {have} is installed, and an engine "
                f"runs only on the version that built it. {cure}"
            )


def _saved_names(path: Path) -> set[str] | None:
    """The files of the model saved in a folder, or None if its manifest is absent or unreadable."""
    try:
        text = (path / manifest.NAME).read_bytes()
        return {manifest.NAME, *Manifest(text, "", lambda name: b"").file_names()}
    except (FileNotFoundError, FormatError):
        return None


def _refuse_to_overwrite(path: Path, contents: dict[str, bytes]) -> None:
    ours = _saved_names(path)
    if ours is None and (path / manifest.NAME).is_file():
        # Saving again is the cure for a manifest of ours that is truncated or of another format version.
        text = (path / manifest.NAME).read_bytes()
        if contents[manifest.NAME].startswith(text) or f'"format": "{manifest.FORMAT}"'.encode() in text:
            ours = set(contents)
    for name in contents:
        if os.path.isdir(path / name) or (os.path.lexists(path / name) and name not in (ours or ())):
            raise InputError(
                f"{path / name} exists and is not part of a saved model. Move it, or save to another folder."
            )


def _commit(path: Path, contents: dict[str, bytes]) -> None:
    draft = atomic_io.unique(path, _DRAFT)
    try:
        draft.mkdir()
        for name, data in contents.items():
            atomic_io.write(draft / name, data)
        atomic_io.sync(draft)
        os.replace(draft, path / _COMMITTED)
        atomic_io.sync(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _finish(path: Path) -> None:
    """Move a committed save into place. This may be interrupted anywhere and run again."""
    committed = path / _COMMITTED
    if not committed.is_dir():
        return
    if names := _saved_names(committed):
        for stale in (_saved_names(path) or set()) - names:
            (path / stale).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name == manifest.NAME):
            if (committed / name).exists():
                os.replace(committed / name, path / name)
        atomic_io.sync(path)
    shutil.rmtree(committed)
