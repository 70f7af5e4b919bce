"""Large data goes through an unnamed temporary file, so that it is never in memory twice.

Where there is no room for the file, memory is used after all. This is for bytes, and needs no torch;
`ir/spilled.py` is for tensors.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import tempfile
from collections.abc import Callable, Sequence

#: Less than this is not worth a file.
LARGE_BYTES = 256 << 20
_ALIGNMENT = 64


def collected(produce: Callable[[Callable[[bytes], None]], bool]) -> bytes | None:
    """What `produce` passes to the function that it is given, or None if it fails.

    It is read into memory only when `produce` has returned, and so has freed its own copy.
    """
    with contextlib.ExitStack() as stack:
        file, rest = None, list[bytes]()
        with contextlib.suppress(OSError):
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))

        def write(data: bytes) -> None:
            with contextlib.suppress(OSError):
                while file and data and not rest:
                    data = data[file.write(data) :]
            if data:
                rest.append(data)

        if not produce(write):
            return None
        if file is None:
            return b"".join(rest)
        file.seek(0)
        return file.read() + b"".join(rest)


def mapped(parts: Sequence[memoryview]) -> list[memoryview] | None:
    """Copies that take memory only while they are read. None if the parts are small or there is no room."""
    if sum(part.nbytes for part in parts) < LARGE_BYTES:
        return None
    try:
        with tempfile.TemporaryFile() as file:
            starts = []
            for part in parts:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                starts.append(file.tell())
                file.write(part)
            file.flush()
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError:
        return None
    return [whole[start : start + part.nbytes] for start, part in zip(starts, parts)]


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps what lies between blocks that are still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
