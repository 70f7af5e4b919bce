"""Cuts a graph into pieces that pass values by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ...core.text import unique
from ...ir.analysis.values import ancestors
from ...ir.graph import SYMBOLIC, origin, val
from ..building.engine import Piece
from .boundary_sizes import Axes, axis_of, symbols, tensors

aten = torch.ops.aten


@dataclass
class Segment:
    in_engine: bool
    #: The nodes of the whole graph that it computes, in order.
    nodes: list[fx.Node]


@dataclass(frozen=True)
class Subgraph:
    segment: Segment
    piece: Piece
    #: For each node of the piece, the node of the whole graph that it copies.
    sources: dict[fx.Node, fx.Node]
    #: At their largest, the tensors between pieces that are alive while this one runs.
    reserved: int


class Cutter:
    def __init__(self, whole: Piece, axes: Axes) -> None:
        self.whole, self.axes, self.graph = whole, axes, whole.graph.graph
        self.results = list(zip(whole.outputs, self.graph.output_node().args[0]))
        self._symbols = {node: symbol for symbol, node in axes.value.items()}
        self._names = {node: axes.guards.names[symbol] for node, symbol in self._symbols.items()}
        self._names.update(zip(self.graph.find_nodes(op="placeholder"), whole.inputs))
        for name, node in self.results:
            if self.is_computed(node):
                self._names.setdefault(node, name)
        self._taken = {*whole.inputs, *whole.outputs, *axes.guards.names.values()}

    def is_given(self, node: fx.Node) -> bool:
        """Whether a node is an input of the program, or one of its dynamic axes."""
        return node.op == "placeholder" or (
            node in self._symbols and self._symbols[node] not in self.axes.found
        )

    def is_free(self, node: fx.Node) -> bool:
        """Whether each piece that needs this node has its own copy: constants, and arithmetic on sizes."""
        if node.op != "call_function" or node in self._symbols:
            return node.op == "get_attr"
        is_number = isinstance(val(node), (*SYMBOLIC, int, float))
        return is_number and getattr(node.target, "namespace", "aten") == "aten"

    def is_computed(self, node: fx.Node) -> bool:
        return node.op == "call_function" and not self.is_free(node) and not self.is_given(node)

    def reads(self, node: fx.Node, in_engine: bool) -> list[fx.Node]:
        """The values that a piece must have to compute `node`."""
        found, seen, pending = [], set(), list(node.all_input_nodes)
        while pending:
            source = pending.pop()
            if source not in seen:
                seen.add(source)
                if self.is_free(source):
                    pending += source.all_input_nodes
                elif not (in_engine and source in self._symbols):
                    found.append(source)
        if in_engine:
            needed = symbols(val([node, *seen]))
            found += [self.axes.carrier[symbol] for symbol in needed if symbol in self.axes.carrier]
        return found

    def cut(self, segments: Sequence[Segment]) -> list[Subgraph]:
        """From the last piece back, so that each gives only what a later one reads."""
        owners = {node: segment for segment in segments for node in segment.nodes}
        # A result that is an input or a constant is copied by the last PyTorch piece.
        spare = next((segment for segment in reversed(segments) if not segment.in_engine), segments[-1])
        wanted: set[fx.Node] = set()
        subgraphs = []
        for segment in reversed(segments):
            results = [(name, node) for name, node in self.results if owners.get(node, spare) is segment]
            passed = [node for node in segment.nodes if node in wanted]
            if results or passed:
                piece, sources = self._piece(segment, results, passed)
                wanted |= {sources[node] for node in piece.graph.graph.find_nodes(op="placeholder")}
                alive = [node for node in wanted if node in owners]
                subgraphs.append(Subgraph(segment, piece, sources, self._bytes(alive)))
            wanted -= set(segment.nodes)
        return subgraphs[::-1]

    def _bytes(self, nodes: list[fx.Node]) -> int:
        returned = {node for _, node in self.results}
        found = tensors(val([node for node in nodes if node not in returned]))
        bounds = [self.axes.most(tensor.numel()) * tensor.itemsize for tensor in found]
        return sum(int(bound) for bound in bounds if bound < 2**63)

    def _name(self, node: fx.Node) -> str:
        if node not in self._names:
            self._names[node] = unique(f"{origin(node).module}/{node.name}".lstrip("/"), self._taken)
            self._taken.add(self._names[node])
        return self._names[node]

    def _piece(
        self, segment: Segment, results: list[tuple[str, fx.Node]], passed: list[fx.Node]
    ) -> tuple[Piece, dict[fx.Node, fx.Node]]:
        own = set(segment.nodes)

        def is_given(node: fx.Node) -> bool:
            return node not in own and not self.is_free(node)

        needed = ancestors([*passed, *(node for _, node in results)], is_given)
        inside = [node for node in needed if not is_given(node)]
        given = [node for node in needed if is_given(node)]
        if segment.in_engine:
            given = [node for node in given if node not in self._symbols]
            for symbol in symbols(val([*needed])):
                if symbol in self.axes.carrier and all(axis_of(val(n), symbol) is None for n in given):
                    given.append(self.axes.carrier[symbol])

        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(given)}
        for node, made in copies.items():
            made.meta = dict(node.meta)
        for node, symbol in self._symbols.items():
            if segment.in_engine and node in needed:
                carrier = next(source for source in given if axis_of(val(source), symbol) is not None)
                copies[node] = graph.call_function(
                    aten.sym_size.int, (copies[carrier], axis_of(val(carrier), symbol))
                )
                copies[node].meta = dict(node.meta)
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)

        def fresh(node: fx.Node) -> fx.Node:
            """A result must not share memory with an input, a constant or another result."""
            made = graph.call_function(
                aten.clone.default, (copies[node],), {"memory_format": torch.contiguous_format}
            )
            made.meta = dict(node.meta)
            return made

        outputs = {name: copies[node] if segment.in_engine else fresh(node) for name, node in results}
        outputs |= {self._name(node): copies[node] for node in passed if self._name(node) not in outputs}
        graph.output(tuple(outputs.values()))
        piece = Piece(fx.GraphModule(self.whole.graph, graph), [*map(self._name, given)], [*outputs])
        return piece, {made: node for node, made in copies.items()}
