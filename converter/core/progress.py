"""Progress on a terminal for steps that take long, and Ctrl-C while TensorRT builds."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

from tqdm import tqdm

from .aliases import TrtObject

#: Quick steps show nothing.
_DELAY_SECONDS = 2


class _Bar(tqdm):
    monitor_interval = 0  # or even a hidden bar leaves a thread running in the user's process


def bar(label: str, iterable: Iterable[object] | None = None, **options: object) -> tqdm:
    """A progress bar, which stays hidden unless standard error is a terminal."""
    return _Bar(iterable, desc=label, delay=_DELAY_SECONDS, leave=False, **{"disable": None, **options})


@contextlib.contextmanager
def step(label: str) -> Iterator[tqdm]:
    """Show `label` and the time so far while the block runs."""
    done = threading.Event()
    with bar(label, bar_format="{desc}{postfix} [{elapsed}]", miniters=0) as shown:

        def tick() -> None:
            while not done.wait(0.5):
                shown.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        if not shown.disable:
            ticker.start()
        try:
            yield shown
        finally:
            done.set()
            if not shown.disable:
                ticker.join()


def monitor(trt: TrtObject, report: Callable[[str], bool]) -> TrtObject:
    """An `IProgressMonitor`. `report` is told of each step, and says whether the build is to go on."""

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def step_complete(self, phase: str, done: int) -> bool:
            return report(f"{phase} {done + 1}/{self.steps.get(phase)}")

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()


@contextlib.contextmanager
def building(trt: TrtObject) -> Iterator[TrtObject]:
    """A monitor for the builder. An exception raised in a callback is lost, so Ctrl-C cancels through it."""
    interrupted = threading.Event()
    with step("Building the engine") as shown:

        def report(text: str) -> bool:
            shown.set_postfix_str(text, refresh=False)
            return not interrupted.is_set()

        main = threading.current_thread() is threading.main_thread()
        before = signal.getsignal(signal.SIGINT)
        ours = getattr(before, "__module__", "").startswith("converter.")
        catch = main and (before is signal.default_int_handler or ours)
        if catch:
            signal.signal(signal.SIGINT, lambda *_: interrupted.set())
        try:
            yield monitor(trt, report)
        finally:
            if catch:
                signal.signal(signal.SIGINT, before)
    if interrupted.is_set():
        raise KeyboardInterrupt
