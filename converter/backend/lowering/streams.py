"""Gives each draw of random numbers a stream of its own: in the network, and on each trip of a loop."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

import torch

from ...core.aliases import TrtObject
from ...core.ports import SEED
from ...ir.ops.generator import WORD
from .tensor import Tensor, current

#: An arbitrary odd word, so that the trips of one draw do not meet the streams of its neighbours.
_STRIDE = 0x2B7E1517


class Streams:
    def __init__(self) -> None:
        #: The network's input for the seed, once something draws.
        self._seed: Tensor | None = None
        self._next = 0
        #: The loops around what is being lowered, each with its count of trips once that is needed.
        self._loops: list[tuple[TrtObject, Tensor | None]] = []

    def start_at(self, name: str) -> None:
        """The engines of one model share each call's seed, so each starts at a number from its own name."""
        self._next = zlib.crc32(name.encode())

    def take(self) -> tuple[Tensor, Tensor]:
        """The seed, and a stream that no other draw has."""
        net, self._next = current(), self._next + 1
        if self._seed is None:
            self._seed = net.input(SEED.name, torch.int64, SEED.shape)
        stream = net.constant(self._next % WORD, torch.int64)
        for depth, (loop, trips) in enumerate(self._loops):
            if trips is None:
                counter = loop.add_recurrence(net.constant(0, torch.int64).trt)
                trips = net.output(counter, ())
                counter.set_input(1, (trips + 1).trt)
                self._loops[depth] = loop, trips
            stream = (stream + trips * pow(_STRIDE, depth + 1, WORD)) % WORD
        return self._seed, stream

    @contextlib.contextmanager
    def inside(self, loop: TrtObject) -> Iterator[None]:
        self._loops.append((loop, None))
        try:
            yield
        finally:
            self._loops.pop()
