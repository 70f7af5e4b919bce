"""A bounded pool that lends each call an execution context of its own."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from ...core.errors import DeviceError, InputError

#: Each context holds its own activation memory, and they are made only when calls overlap.
MAX_CONTEXTS = 4


class Slot(Protocol):
    """A context and what goes with it."""

    #: What it last served. A call with the same key finds it ready.
    key: object

    def finished(self) -> bool:
        """Whether the GPU is done with its last call."""

    def close(self) -> None:
        """Wait for the GPU, and free everything."""


S = TypeVar("S", bound=Slot)


def check_limit(limit: int) -> int:
    if type(limit) is not int or limit < 1:
        raise InputError(f"max_contexts must be a whole number of at least 1, not {limit!r}.")
    return limit


class Pool(Generic[S]):
    """`create` makes a slot. `emptied` frees what the slots shared, once `clear` has closed them all."""

    def __init__(self, create: Callable[[], S], emptied: Callable[[], None], limit: int) -> None:
        self._create, self._emptied, self._limit = create, emptied, limit
        self._capacity = limit  # lower once the GPU has had no room for another
        self._idle: list[S] = []
        self._count = 0  # idle, lent or being made
        self._used = False  # since it was last cleared
        self._waiting = 0
        self._clearing = 0
        # Taking the bare lock is several times cheaper than entering the condition.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def take(self, key: object) -> S:
        """A slot for one call, waiting if all are lent. Hand it to `give` or `discard` afterwards."""
        with self._lock:
            slot = self._choose(key, self._capacity)
        if slot is not None:
            return slot
        try:
            return self._create()
        except BaseException as error:
            self._forget()
            if not isinstance(error, DeviceError):
                raise
            # The GPU has no room for another context. Sharing those there are beats failing the call.
            with self._lock:
                slot = self._choose(key, 1)
                if slot is not None:
                    self._capacity = self._count
            if slot is not None:
                return slot
            self._forget()
            raise

    def give(self, slot: S) -> None:
        with self._lock:
            self._idle.append(slot)
            if self._waiting:
                self._changed.notify_all()

    def discard(self, slot: S) -> None:
        """Close a slot whose call failed: nothing is known about its state."""
        try:
            slot.close()
        finally:
            self._forget()

    def clear(self) -> None:
        """Wait for the calls under way, then free everything. A later `take` starts afresh."""
        with self._lock:
            self._clearing += 1
            try:
                while len(self._idle) < self._count:
                    self._wait()
                while self._idle:
                    self._count -= 1
                    self._idle.pop().close()
                self._capacity = self._limit
                if self._used:
                    self._used = False
                    self._emptied()
            finally:
                self._clearing -= 1
                self._changed.notify_all()

    def clear_after(self, owner: object) -> None:
        """Clear the pool when `owner` is collected or Python exits, but not in a fork, where CUDA is dead."""
        process = os.getpid()
        weakref.finalize(owner, lambda: self.clear() if os.getpid() == process else None)

    def _choose(self, key: object, limit: int) -> S | None:
        """An idle slot, or None once a place for a new one is reserved."""
        idle = self._idle
        while self._clearing or not (idle or self._count < limit):
            self._wait()
        if idle and idle[-1].key == key:
            return idle.pop()
        for index, slot in enumerate(idle):
            if slot.key == key:
                return idle.pop(index)
        for index, slot in enumerate(idle):
            if self._count >= limit or slot.finished():
                return idle.pop(index)
        self._count += 1
        self._used = True
        return None

    def _wait(self) -> None:
        self._waiting += 1
        try:
            self._changed.wait()
        finally:
            self._waiting -= 1

    def _forget(self) -> None:
        with self._lock:
            self._count -= 1
            self._changed.notify_all()
