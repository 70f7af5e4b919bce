"""Decide what runs in which order, inside which loop or branch, and when each tensor dies.

TensorRT has no nested graphs. A layer is inside a loop or a conditional exactly when it depends on
one of that region's entry layers by a path that does not leave through one of its outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..core.errors import SimulationError
from ..network import Layer, Network, Wire, topological
from .rows import Rows, find_rows

_ENTRIES = ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT")
_EXITS = ("LOOP_OUTPUT", "CONDITIONAL_OUTPUT")
BOUNDARIES = (*_ENTRIES, *_EXITS, "TRIP_LIMIT", "CONDITION")


@dataclass(eq=False)
class Block:
    """Steps that compute `results` from `sources`. Each comes with the tensors that die after it."""

    steps: list[tuple[Layer | ControlFlow | Rows, list[Wire]]]
    sources: list[Wire]
    results: list[Wire]


@dataclass(eq=False)
class ControlFlow:
    """A loop or a conditional, which the block around it runs as one step.

    A loop's blocks are its `while` condition and its body, whose results are the recurrences' next
    values and then the values to concatenate. A conditional's are its true and false branches.
    """

    boundary: list[Layer] = field(default_factory=list)
    inside: set[Layer] = field(default_factory=set)
    blocks: tuple[Block, ...] = ()
    sources: list[Wire] = field(default_factory=list)

    def layers(self, *kinds: str) -> list[Layer]:
        return [layer for layer in self.boundary if layer.kind in kinds]

    @property
    def is_loop(self) -> bool:
        return not self.boundary[0].kind.startswith("CONDITION")

    @property
    def outputs(self) -> list[Wire]:
        return [layer.outputs[0] for layer in self.layers(*_EXITS)]

    @property
    def collectors(self) -> list[Layer]:
        return [layer for layer in self.layers("LOOP_OUTPUT") if layer["kind"] != "LAST_VALUE"]

    def limits(self, kind: str) -> list[Wire]:
        return [layer.sources[0] for layer in self.layers("TRIP_LIMIT") if layer["kind"] == kind]


def schedule(network: Network, by_rows: bool = False) -> Block:
    """The network's outermost block. Layers that no output or assertion needs are left out.

    With `by_rows`, attention that is written out becomes one step, whose inner tensors are never whole.
    """
    scheduler = _Scheduler(network, by_rows)
    block = scheduler.block(None, network.outputs, scheduler.assertions(None))
    for wire in set(block.sources) - set(network.inputs):
        raise SimulationError(
            f"Tensor {wire.name!r} is used outside the loop or conditional that computes it. "
            "Pass it through one of that region's output layers."
        )
    return block


class _Scheduler:
    def __init__(self, network: Network, by_rows: bool) -> None:
        self._by_rows = by_rows
        self._position = {layer: index for index, layer in enumerate(network.layers)}
        self._makers = {wire: layer for layer in network.layers for wire in layer.outputs}
        self._assertions = [layer for layer in network.layers if layer.kind == "ASSERTION"]
        self._users: dict[Wire, list[Layer]] = defaultdict(list)
        self._regions: dict[int, ControlFlow] = defaultdict(ControlFlow)
        for layer in network.layers:
            for wire in layer.sources:
                self._users[wire].append(layer)
            if layer.region is not None:
                self._regions[layer.region].boundary.append(layer)
        for region in self._regions.values():
            region.inside = self._downstream(region, region.layers(*_ENTRIES))

    def _downstream(self, region: ControlFlow, entries: list[Layer]) -> set[Layer]:
        own, pending = set(region.boundary), list(entries)
        found: set[Layer] = set()
        while pending:
            layer = pending.pop()
            reached = [user for wire in layer.outputs for user in self._users[wire]]
            if layer.region is not None and layer not in own:
                reached += self._regions[layer.region].layers(*_EXITS)  # A nested region moves in whole.
            fresh = set(reached) - own - found
            found |= fresh
            pending += fresh
        return found

    def assertions(self, region: ControlFlow | None) -> list[Layer]:
        """The assertions directly inside `region`, and not in one nested in it."""
        nested = [
            other
            for other in self._regions.values()
            if region is None or (other is not region and not region.inside.isdisjoint(other.layers(*_EXITS)))
        ]
        return [
            layer
            for layer in self._assertions
            if (region is None or layer in region.inside) and not any(layer in r.inside for r in nested)
        ]

    def block(self, region: ControlFlow | None, results: list[Wire], assertions: list[Layer]) -> Block:
        def steps_for(wires: Iterable[Wire]) -> Iterable[Layer | ControlFlow]:
            for wire in wires:
                layer = self._makers.get(wire)
                if layer is None or (region is not None and layer not in region.inside):
                    continue
                if layer.region is None:
                    yield layer
                elif layer.kind in _EXITS:
                    yield self._expand(self._regions[layer.region])

        def needs(step: Layer | ControlFlow) -> Iterable[Layer | ControlFlow]:
            return steps_for(step.sources)

        def position(step: Layer | ControlFlow) -> int:
            return self._position[step if isinstance(step, Layer) else step.boundary[-1]]

        needed = topological([*assertions, *steps_for(results)], needs)
        # The author's order is kept: it is the one that was chosen to keep memory low.
        single = topological(sorted(needed, key=position), needs)
        outside = [
            *results,
            *(wire for step in single if isinstance(step, ControlFlow) for wire in step.sources),
        ]
        chains = (
            find_rows([step for step in single if isinstance(step, Layer)], outside) if self._by_rows else []
        )
        chain_of: dict[Layer | ControlFlow, Rows] = {
            layer: chain for chain in chains for layer in chain.layers
        }
        order: list[Layer | ControlFlow | Rows] = [
            chain_of.get(step) or step
            for step in single
            if step not in chain_of or step is chain_of[step].layers[-1]
        ]
        made = {wire for step in order for wire in step.outputs}
        used = [*(wire for step in order for wire in step.sources), *results]
        last = {wire: step for step in order for wire in (*step.outputs, *step.sources)}
        dying = defaultdict(list)
        for wire in last.keys() - set(results):
            dying[last[wire]].append(wire)
        sources = [wire for wire in dict.fromkeys(used) if wire not in made]
        return Block([(step, dying[step]) for step in order], sources, results)

    def _expand(self, region: ControlFlow) -> ControlFlow:
        if region.blocks:
            return region
        region.blocks, outer = self._loop(region) if region.is_loop else self._conditional(region)
        entries = region.layers(*_ENTRIES)
        entered = {layer.outputs[0] for layer in entries}
        captured = [wire for block in region.blocks for wire in block.sources if wire not in entered]
        region.sources = list(dict.fromkeys([*outer, *(layer.sources[0] for layer in entries), *captured]))
        return region

    def _loop(self, loop: ControlFlow) -> tuple[tuple[Block, ...], list[Wire]]:
        for layer in (*loop.layers("RECURRENCE"), *loop.collectors):
            if len(layer.sources) != 2:
                raise SimulationError(f"Layer {layer.name!r} ({layer.kind}) lacks its second input.")
        if not loop.layers("TRIP_LIMIT"):
            raise SimulationError(f"The loop of layer {loop.boundary[0].name!r} has no trip limit.")
        results = [layer.sources[1] for layer in loop.layers("RECURRENCE")]
        results += [layer.sources[0] for layer in loop.collectors]
        blocks = self.block(loop, loop.limits("WHILE"), []), self.block(loop, results, self.assertions(loop))
        return blocks, [*loop.limits("COUNT"), *(layer.sources[1] for layer in loop.collectors)]

    def _conditional(self, region: ControlFlow) -> tuple[tuple[Block, ...], list[Wire]]:
        if not region.layers("CONDITION"):
            raise SimulationError(f"The conditional of layer {region.boundary[0].name!r} has no condition.")
        blocks = []
        for side in (0, 1):
            results = [layer.sources[side] for layer in region.layers("CONDITIONAL_OUTPUT")]
            block = self.block(region, results, [])
            if assertions := self.assertions(region):
                # An assertion has no output to tie it to a branch: it goes with the inputs it reads.
                unread = [
                    layer for layer in region.layers(*_ENTRIES) if layer.outputs[0] not in block.sources
                ]
                foreign = self._downstream(region, unread)
                block = self.block(region, results, [layer for layer in assertions if layer not in foreign])
            blocks.append(block)
        return tuple(blocks), region.layers("CONDITION")[0].sources
