"""What a worker process runs: it takes jobs on its standard input, and answers on its standard output."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core import progress
from ..core.errors import ConversionError
from .builder import Builder
from .kernel_list import label_layers
from .worker import BuildResult, Job


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever TensorRT prints is no answer
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """Also during a build, which must not outlive the process that wants it."""
        try:
            while True:
                jobs.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    def answer(value: object) -> None:
        pickle.dump(value, answers, protocol=5)
        answers.flush()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            described, weights = jobs.get()
            answer(_beside(weights, _build(_unpacked(described, weights), answer)))
            del described, weights
        except ConversionError as error:
            answer(error)


def _unpacked(described: bytes, weights: Any) -> Job:
    if isinstance(weights, tuple):
        path, spans = weights
        with open(path, "rb") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        weights = [whole[start : start + size] for start, size in spans]
    return pickle.loads(described, buffers=weights)


def _beside(weights: Any, result: BuildResult) -> BuildResult:
    """Where the weights came in a file, the plan goes back in one, if there is room."""
    if isinstance(weights, tuple) and result.plan is not None:
        with contextlib.suppress(OSError):
            Path(path := f"{weights[0]}.plan").write_bytes(result.plan)
            return result._replace(plan=None, plan_file=path)
    return result


def _build(job: Job, show: Callable[[str], None]) -> BuildResult:
    builder = Builder.following(job.recipe, backend="rtx", target=job.targets)
    theirs = [layer.number for layer in job.network.layers]
    builder.load(job.network)
    numbers = {layer.number: number for layer, number in zip(job.network.layers, theirs)}
    label_layers(builder.network, builder.backend.trt, numbers)
    monitor = progress.monitor(builder.backend.trt, functools.partial(_going_on, show))
    return BuildResult(*builder.compile(job.recipe, monitor), builder.take_errors())


def _going_on(show: Callable[[str], None], text: str) -> bool:
    show(text)
    return True
