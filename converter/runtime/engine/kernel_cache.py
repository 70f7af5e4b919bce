"""TensorRT-RTX compiles kernels on the machine that runs them. This keeps them on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from pathlib import Path

from ...core.aliases import TrtObject
from ...core.errors import warn
from ...core.gpu import Gpu
from ...core.program import Engine
from ..serialization import atomic_io

VARIABLE = "TRT_CONVERTER_KERNEL_CACHE"
_SUFFIX = ".kernels"
_MAX_BYTES = 1 << 30


def _folder() -> Path | None:
    chosen = os.environ.get(VARIABLE)
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return cache_home() / "kernels"


def cache_home() -> Path:
    home = (
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    )
    return Path(home, "trt-converter")


class KernelCache:
    """The runtime cache of one engine on one kind of GPU, shared by all its contexts."""

    def __init__(self, config: TrtObject, engine: Engine, gpu: Gpu) -> None:
        self.cache = config.create_runtime_cache()
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._on_disk = b""
        if folder := _folder():
            digest = hashlib.sha256(engine.plan)
            digest.update(repr((engine.version, gpu)).encode())
            self._path = folder / f"{digest.hexdigest()[:32]}{_SUFFIX}"
            with contextlib.suppress(OSError):
                data = self._path.read_bytes()
                # TensorRT refuses a cache that is damaged or from another driver, and compiles again.
                if data and self.cache.deserialize(data):
                    self._on_disk = hashlib.sha256(data).digest()
                    os.utime(self._path)

    def save(self) -> None:
        with self._lock:
            if self._path is None or (memory := self.cache.serialize()) is None:
                return
            data = bytes(memory)
            digest = hashlib.sha256(data).digest()
            if digest == self._on_disk:
                return
            folder = self._path.parent
            try:
                folder.mkdir(parents=True, exist_ok=True)
                atomic_io.replace(self._path, data)
                self._on_disk = digest
                atomic_io.trim(folder.glob(f"*{_SUFFIX}"), _MAX_BYTES)
            except OSError as error:
                self._path = None
                warn(
                    f"Compiled kernels cannot be kept in {folder} ({error.strerror}), so every start will "
                    f"compile them again. Set {VARIABLE} to a writable folder, or to nothing."
                )

    def close(self) -> None:
        self.save()
        self.cache = self._path = None
