"""Writing files so that a crash, a full disk or another process never exposes half of one."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]


def unique(folder: Path, prefix: str) -> Path:
    """A name that no other process picks. Unlike `tempfile`'s, what is made there has normal permissions."""
    return folder / f"{prefix}{uuid.uuid4().hex}"


def write(path: Path, data: bytes) -> None:
    """Write a file through to the disk, so that a rename which follows cannot overtake its contents."""
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace(path: Path, data: bytes) -> None:
    """Give a file new contents in one step."""
    draft = unique(path.parent, f".{path.name}.")
    try:
        write(draft, data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def sync(folder: Path) -> None:
    """Make the renames in a folder survive a power cut, where the system can."""
    with contextlib.suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


def size(path: Path) -> int:
    """The bytes in a file, or in the files of a folder."""
    return sum(part.stat().st_size for part in (path.iterdir() if path.is_dir() else [path]))


def trim(entries: Iterable[Path], max_bytes: int) -> None:
    """Delete the least recently touched files, or folders of files, until the rest fit."""
    found = []
    for entry in entries:
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            found.append((entry.stat().st_mtime_ns, size(entry), entry))
    total = 0
    for _, taken, entry in sorted(found, reverse=True):
        total += taken
        if total > max_bytes:
            remove(entry)


def remove(path: Path) -> None:
    """Delete a file or a folder, as far as that is possible."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[bool]:
    """Hold a folder against other processes and threads. Yields False where folders cannot be locked.

    The lock is on the folder itself, so it leaves no file behind and works in a read-only mount.
    """
    with contextlib.ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(_opened(folder)), fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
                held = True
        yield held


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
