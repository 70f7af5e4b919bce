"""Builds in another process, so that a crash of TensorRT's builder does not take the user's with it.

A worker is started on the first build and serves all later ones. It gets the network as data. Large weights
go into a temporary file, which the worker maps, so they are not in its memory a second time. The worker ends
when its pipe closes, and so with the process that started it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..core import spill
from ..core.errors import PACKAGE
from ..core.recipe import Recipe
from ..network import Network

_ALIGNMENT = 64
_START = "import sys; sys.path[:] = sys.argv[1:]; from converter.building.worker_main import main; main()"


@dataclass(frozen=True)
class Job:
    network: Network
    recipe: Recipe
    targets: tuple[str, ...]


class BuildResult(NamedTuple):
    plan: bytes | None
    logged: list[str]
    errors: list[str]
    #: Where the worker has put a large plan instead.
    plan_file: str = ""


class Crash(Exception):
    """The worker has died. Its text completes "The builder ..."."""

    def __init__(self, status: int) -> None:
        #: The system kills a process in this way when memory runs out.
        self.killed = status == -getattr(signal, "SIGKILL", 9)
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        super().__init__("was killed" if self.killed else f"crashed ({cause})")


def is_possible() -> bool:
    """Not where Python is embedded in another program, such as Triton, which `sys.executable` may name."""
    return "python" in os.path.basename(sys.executable or "").lower() and not getattr(sys, "frozen", False)


class _Worker:
    def __init__(self) -> None:
        paths = [os.path.dirname(os.path.dirname(PACKAGE)), *filter(None, sys.path)]
        # In a session of its own, Ctrl-C at a terminal reaches only us.
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def build(self, job: Job, show: Callable[[str], object]) -> BuildResult:
        buffers: list[pickle.PickleBuffer] = []
        described = pickle.dumps(job, protocol=5, buffer_callback=buffers.append)
        with _handed_over(buffers) as weights:
            try:
                pickle.dump((described, weights), self.process.stdin, protocol=5)
                self.process.stdin.flush()
                while isinstance(answer := pickle.load(self.process.stdout), str):
                    show(answer)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise Crash(self.process.wait()) from None
            if isinstance(answer, BuildResult) and answer.plan_file:
                self.end()  # first, so that a large plan is never in memory twice
                answer = answer._replace(plan=Path(answer.plan_file).read_bytes())
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.let_go()

    def let_go(self) -> None:
        for pipe in self.process.stdin, self.process.stdout:
            with contextlib.suppress(OSError):
                pipe.close()


#: Workers with no job. Each thread that builds takes one.
_idle: list[_Worker] = []


def run(job: Job, show: Callable[[str], object] = id) -> BuildResult:
    """`show` is told the builder's progress. Any exception here, such as Ctrl-C, ends the worker."""
    worker = _take()
    try:
        result = worker.build(job, show)
    except BaseException:
        worker.end()
        raise
    if len(result.plan or b"") < spill.LARGE_BYTES and not result.plan_file:
        _idle.append(worker)
    else:  # which gives its memory back
        worker.end()
    return result


def _take() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.end()
        return worker
    return _Worker()


@contextlib.contextmanager
def _handed_over(buffers: list[pickle.PickleBuffer]) -> Iterator[object]:
    """The weights as the worker gets them: the buffers, or a file's name and where each lies in it."""
    with contextlib.ExitStack() as stack:
        weights: object = buffers
        if sum(buffer.raw().nbytes for buffer in buffers) >= spill.LARGE_BYTES:
            with contextlib.suppress(OSError):  # no room, so they go through the pipe after all
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                with open(path := os.path.join(folder, "weights"), "wb") as file:
                    spans = [_append(file, buffer.raw()) for buffer in buffers]
                weights = path, spans
        yield weights


def _append(file: IO[bytes], data: memoryview) -> tuple[int, int]:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    return file.tell(), file.write(data)


@atexit.register
def end_all() -> None:
    while _idle:
        _idle.pop().end()


def _forget() -> None:
    """In a forked child. Its parent's workers must still see their pipes close when the parent ends."""
    while _idle:
        _idle.pop().let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
