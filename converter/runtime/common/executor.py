"""Runs a method's steps in order. It is the same for torch's tensors, NumPy's arrays and the simulator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ...core.aliases import Raw
from ...core.ports import SEED, Port
from ...core.program import Method

#: Tensors of the device's own kind, and the sizes of axes, by name.
Values = dict[str, Raw]


class Device(Protocol):
    """Where one method runs."""

    @property
    def steps(self) -> Sequence[Callable[[Values], Values]]:
        """A function for each step, from the values so far to those that it writes.

        A method whose tensors live on the host has one function for all its steps, which share their buffers.
        """

    @property
    def weights(self) -> Mapping[str, Raw]:
        """The swappable weights, where the steps read them."""

    def seed(self) -> Raw:
        """A new value for `SEED`."""

    def to_engine(self, tensor: Raw, port: Port) -> Raw:
        """An input of a dtype that TensorRT lacks, as `port.in_engine()`."""

    def from_engine(self, tensor: Raw, port: Port) -> Raw:
        """The inverse."""

    def check(self, method: Method, written: Values) -> None:
        """Raise if a check among these outputs of a step has failed, or have a later call do so."""


def execute(method: Method, device: Device, inputs: Mapping[str, Raw]) -> Values:
    """The method's outputs, checked and cut to length. The caller has checked the `inputs`."""
    values = {**inputs, **device.weights}
    values |= {port.name: device.to_engine(values[port.name], port) for port in method.inputs if port.widened}
    if method.takes_seed:
        values[SEED.name] = device.seed()
    for run, finished in zip(device.steps, [[]] if method.on_host else method.last_uses):
        values.update(written := run(values))
        device.check(method, written)
        for name in finished:
            del values[name]
    method.trim(values)
    return {
        port.name: device.from_engine(values[port.name], port) if port.widened else values[port.name]
        for port in method.outputs
    }
