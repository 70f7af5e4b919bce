"""The engine cache: built engines in one folder, by key."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from pathlib import Path

from ...core.errors import FormatError, InputError, warn
from ...core.ports import Binding
from ...core.program import Engine, Method, Program
from . import atomic_io, store
from .atomic_io import PathLike

MAX_BYTES = 10 << 30

# Only what has these names is ever deleted, as the folder may hold other things.
_ENTRIES = "[0-9a-f]" * 64 + ".engine"
_TRANSIENT = ".engine-"
_ABANDONED_SECONDS = 24 * 3600


class Cache:
    """Any number of processes may share a folder. Beyond `max_bytes`, the entries used longest ago go."""

    def __init__(self, folder: PathLike, max_bytes: int = MAX_BYTES) -> None:
        if type(max_bytes) is not int or max_bytes <= 0:
            raise InputError(f"A cache's size must be a positive number of bytes, not {max_bytes!r}.")
        if not isinstance(folder, (str, os.PathLike)) or folder == "":
            raise InputError(f"The cache must be the path of a folder, not {folder!r}.")
        self.folder = Path(folder).expanduser()
        self.max_bytes = max_bytes
        if os.path.isfile(self.folder):
            raise InputError(f"The cache {self.folder} is a file. Give a folder.")

    def get(self, key: str) -> Engine | None:
        """The engine that was put under a key. A damaged entry is dropped, and is a miss."""
        entry = self._entry(key)
        if not os.path.lexists(entry):
            return None
        try:
            (found,) = store.load(entry).engines
        except (FormatError, ValueError):
            atomic_io.remove(entry)
            return None
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(entry)
        return found

    def put(self, key: str, engine: Engine) -> None:
        """Keep an engine. Failing to is only a warning, as the conversion itself has succeeded."""
        entry, draft = self._entry(key), atomic_io.unique(self.folder, _TRANSIENT)
        # An entry is a saved model of one step, whose own shapes nothing reads.
        inputs = tuple(Binding(binding.name, binding.dtype, ()) for binding in engine.inputs)
        try:
            store.save(Program.of(Method.of(inputs, (), (engine,))), draft)
            if (size := atomic_io.size(draft)) > self.max_bytes:
                raise InputError(f"It takes {size:,} bytes, and the whole cache may take {self.max_bytes:,}.")
            with atomic_io.locked(self.folder):
                atomic_io.remove(entry)
                atomic_io.trim(self.folder.glob(_ENTRIES), self.max_bytes - size)
                os.rename(draft, entry)
        except (InputError, OSError) as error:
            if not os.path.exists(entry):  # or another process has just put the same
                warn(f"The engine was not cached. {error}")
        finally:
            atomic_io.remove(draft)
        with contextlib.suppress(OSError):
            for leftover in self.folder.glob(f"{_TRANSIENT}*"):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                    atomic_io.remove(leftover)

    def get_timings(self, key: str) -> bytes:
        """Standard TensorRT's timing cache for one GPU and version, or nothing."""
        try:
            return self._entry(key).with_suffix(".timings").read_bytes()
        except OSError:
            return b""

    def put_timings(self, key: str, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `put` is about to warn of it.
            self.folder.mkdir(parents=True, exist_ok=True)
            atomic_io.replace(self._entry(key).with_suffix(".timings"), data)

    def _entry(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.engine"
