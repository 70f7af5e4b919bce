"""Formats 1 and 2, which had one method and a table for each role of a tensor, as today's programs.

Folders and pickles of those releases both come through here. Format 2 only added fields to format 1.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.aliases import Json
from ...core.ports import Binding, Length, Port, Role
from ...core.program import Constants, Engine, Metadata, Method, Program, Step
from ...core.sizes import Guard, Range
from .json_field import Field

#: By these starts of their names, format 2 knew a decoder's inputs that stay in place between calls.
_STEADY = ("mask", "source_keys", "source_values")
#: Among the attributes, this marked a converted method.
_BOUND = "__self__"


@dataclass(frozen=True)
class OldProgram:
    """A program of format 1 or 2. It must never change."""

    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    steps: tuple[Step, ...]
    axes: dict[str, Range]
    guards: tuple[Guard, ...]
    writes: dict[str, str]
    calling: Json
    report: Json
    independent: tuple[str, ...]
    lengths: dict[str, Length] = field(default_factory=dict)
    checks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    state: dict[str, Json] = field(default_factory=dict)
    initial: dict[str, bytes] = field(default_factory=dict)
    further_lengths: dict[str, tuple[Length, ...]] = field(default_factory=dict)
    weights: bytes = b""
    swappable: dict[str, str] = field(default_factory=dict)
    built_in: dict[str, str] = field(default_factory=dict)
    float64_outputs: tuple[str, ...] = ()
    attributes: dict[str, Json] = field(default_factory=dict)
    generation: Json = None


def from_flat(flat: OldProgram, parts: Mapping[str, OldProgram], document: Field) -> Program:
    """`parts` are the further programs of a model for generation. `document` is for naming a fault."""
    outputs = {binding.name for binding in flat.outputs}
    for key, names in (("writes", flat.writes.values()), ("lengths", (*flat.lengths, *flat.further_lengths))):
        for name in set(names) - outputs:
            raise Field(None, key, document.origin).damaged(f"names {name!r}, which is not an output")
    methods = {"decoder" if flat.generation else "forward": flat, **parts}
    attributes = {name: tree for name, tree in flat.attributes.items() if name != _BOUND}
    swappable = {name for each in methods.values() for name in each.swappable}
    built_in = {name: digest for name, digest in flat.built_in.items() if name not in swappable}
    return Program(
        {name: _method(each) for name, each in methods.items()},
        Constants(flat.initial, {name: each.weights for name, each in methods.items() if each.weights}),
        Metadata(flat.report, attributes, built_in, flat.generation, _BOUND in flat.attributes),
    )


def _method(flat: OldProgram) -> Method:
    engines = [step for step in flat.steps if isinstance(step, Engine)]
    bindings = {b.name: b for engine in engines for b in (*engine.inputs, *engine.outputs)}
    for sweep in filter(None, (engine.sweep for engine in engines)):
        whole = (*sweep.reads.values(), *sweep.writes.values())
        bindings |= {part.name: Binding(part.name, part.dtype, part.shape) for part in whole}

    def inner(name: str, role: Role) -> Port:
        """The tables gave only a name for these. A PyTorch piece does not say the dtype of its tensors."""
        return Port.of(bindings.get(name, Binding(name, "", ())), role)

    ports = [
        dataclasses.replace(
            Port.of(binding, Role.STATE if binding.name in flat.initial else Role.ARGUMENT),
            steady=bool(flat.generation) and binding.name.startswith(_STEADY),
        )
        for binding in flat.inputs
    ]
    for name in dict.fromkeys(flat.swappable.values()):
        aliases = tuple(alias for alias, port in flat.swappable.items() if port == name)
        ports.append(dataclasses.replace(inner(name, Role.WEIGHT), aliases=aliases))
    targets = {output: name for name, output in flat.writes.items()}
    for binding in flat.outputs:
        name = binding.name
        ports.append(
            dataclasses.replace(
                Port.of(binding, Role.WRITE if name in targets else Role.RESULT),
                target=targets.get(name, ""),
                lengths=(flat.lengths[name], *flat.further_lengths.get(name, ()))
                if name in flat.lengths
                else (),
                widened=name in flat.float64_outputs,
            )
        )
    ports += [
        dataclasses.replace(inner(name, Role.CHECK), messages=text) for name, text in flat.checks.items()
    ]
    counts = dict.fromkeys(length.count for port in ports for length in port.lengths)
    ports += [inner(name, Role.LENGTH) for name in counts if all(name != b.name for b in flat.outputs)]
    return Method(
        tuple(ports), flat.steps, flat.axes, flat.guards, flat.calling, flat.independent, flat.state
    )
