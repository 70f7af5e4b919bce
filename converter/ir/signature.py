"""What each input and output of a graph is to the model that it came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..core.ports import Port, Role
from ..core.text import unique


def check_ports(messages: Iterable[str], taken: Iterable[str]) -> list[Port]:
    """The ports for some bools of rank 0, under names that are not `taken`."""
    names, ports = set(taken), []
    for message in messages:
        names.add(name := unique("check", names))
        ports.append(Port(name, role=Role.CHECK, messages=(message,)))
    return ports


@dataclass(frozen=True)
class Signature:
    """One port for each placeholder of a graph, and one for each item of its output, in order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    @property
    def writes(self) -> dict[str, str]:
        """For each argument that is written, the output that holds its new contents."""
        return {port.target: port.name for port in self.outputs if port.role is Role.WRITE}

    @property
    def checks(self) -> dict[str, tuple[str, ...]]:
        return {port.name: port.messages for port in self.outputs if port.role is Role.CHECK}
