"""A model's folder in a Triton repository: its name, and replacing it or one version of it in one step."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from ..core.errors import InputError
from ..runtime.serialization import atomic_io
from . import triton_config

# A name is a folder and a part of a URL.
_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


def model_name(name: str | None, source: Path) -> str:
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


def add(
    model: Path, source: Path, config: str, fill: Callable[[Path], None], version: int | None, force: bool
) -> bool:
    """`fill` writes the files of a version. True if that was added to a model that is there."""
    draft, old = atomic_io.unique(model.parent, ".draft-"), atomic_io.unique(model.parent, ".old-")
    folder, target = draft / str(version or 1), model
    try:
        adds = _check_target(model, source, force, version, config)
        made, target = (folder, model / folder.name) if adds else (draft, model)
        folder.mkdir(parents=True)
        atomic_io.write(draft / "config.pbtxt", config.encode())
        fill(folder)
        if os.path.lexists(target):
            os.rename(target, old)
        os.rename(made, target)
    except OSError as error:
        raise InputError(
            f"Cannot write {model}: {error.strerror}. Give a writable folder with room."
        ) from None
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            os.rename(old, target)
        atomic_io.remove(draft)
        atomic_io.remove(old)
    return adds
