"""Builds a portable model when a server first loads it, and keeps the result for the next start."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from ..building.builder import choose_backend
from ..core import gpu
from ..core.errors import DeviceError
from ..core.options import Options
from ..runtime import build
from ..runtime.engine.kernel_cache import cache_home
from ..runtime.numpy import cuda_numpy
from ..runtime.serialization import atomic_io, manifest

VARIABLE = "TRT_CONVERTER_BUILD_CACHE"


def built_for(folder: Path, device: int) -> Path:
    """A folder with engines that have given the saved answers on this kind of GPU.

    It is not in the repository, which may be read-only, and where a server that polls would see a change.
    """
    with cuda_numpy.on(cuda_numpy.load_driver(), device):
        backend, here = choose_backend(Options()), gpu.current()
        digest = hashlib.sha256((folder / manifest.NAME).read_bytes())
        digest.update(repr((backend.name, backend.version, here)).encode())
        built = (
            Path(os.environ.get(VARIABLE) or cache_home() / "builds").expanduser() / digest.hexdigest()[:32]
        )
        try:
            (lock := built / "turn").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DeviceError(
                f"Cannot write {built}: {error.strerror}. Name a folder in {VARIABLE}."
            ) from None
        with atomic_io.locked(lock):  # The model's instances start together, and one of them builds.
            if not (built / manifest.NAME).exists():
                build(folder, built)
    return built
