"""What a model remembers between calls. An engine takes it as inputs, and gives the next as outputs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="State")


class State(Generic[_T]):
    """One stream's tensors. Calls replace them and never write to them, so a failed call changes nothing."""

    def __init__(self, values: _T | None = None) -> None:
        #: None stands for the state at conversion.
        self._values = values
        self._turn = threading.Lock()

    def advance(self, run: Callable[[_T | None], tuple[_T, _R]]) -> _R:
        """`run` takes the present state, and gives the next with its result."""
        with self._turn:
            self._values, result = run(self._values)
        return result

    def reset(self) -> None:
        with self._turn:
            self._values = None

    def fork(self: _S) -> _S:
        return type(self)(self.peek())

    def peek(self) -> _T | None:
        with self._turn:
            return self._values
