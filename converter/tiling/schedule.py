"""A graph as the planner sees it: its steps in order, what is alive at each, and its dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from torch import fx

from ..ir.graph import SYMBOLIC, Size, called, copy_module, fake_mode, is_constant, largest, val
from ..ir.traits import Access, may_draw, traits
from .analysis import sizes_in_bytes
from .analysis.dependencies import SUMMED, Dependency, along_keys, dependencies, reduced
from .analysis.halos import Interval, Position, SlidingWindow
from .analysis.size_nodes import Symbols
from .graph_builder import GraphBuilder
from .prepare.reductions import expose_reductions
from .prepare.rematerialize import recompute
from .prepare.simplify import own_outputs, simplify
from .prepare.unflatten import unmerge

#: An axis of a node's result.
Axis = tuple[fx.Node, int]


@dataclass(frozen=True)
class Stage:
    """Steps `start` to `stop`, which each tile passes through before the next one begins."""

    start: int
    stop: int
    #: Each dimension that is cut, with its number of parts.
    cuts: tuple[tuple[int, int], ...]
    #: Whether the engine loops over the tiles. Otherwise each is written out.
    loop: bool = False

    @property
    def tiles(self) -> int:
        return math.prod(count for _, count in self.cuts)


class Schedule:
    """A graph's steps in order, with the dimensions along which they can be cut.

    A dimension is a number that stands for corresponding axes of different nodes, such as the height of every
    image in a chain of convolutions. Cutting a dimension cuts all of those axes.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        prepare: bool = True,
        on_host: bool = False,
        recomputing: Callable[[int, int], bool] | None = None,
    ) -> None:
        """With `prepare`, the graph is rewritten for tiles, and small side branches are not steps.

        `on_host` is for tensors that live there, so that all but the constants must be made by steps.
        `recomputing` says which FLOPs are worth spending so that some bytes need not wait for a statistic.
        """
        self.module = copy_module(module)
        graph = self.module.graph
        self.symbols, self._traces = Symbols(graph), dict[Hashable, fx.Graph]()
        largest_bytes = max(map(sizes_in_bytes.tensor_bytes, graph.nodes), default=0)
        exposed = expose_reductions(graph, 0 if on_host else largest_bytes / 64) if prepare else []
        simplify(graph, self.symbols)
        if prepare:
            unmerge(graph, self.symbols, 0 if on_host else largest_bytes / 1024)
        self.recomputes = recomputing is not None and recompute(graph, recomputing)
        if on_host:
            own_outputs(graph)
        alive = set(graph.nodes)
        #: By its result, each statistic that is best put back where it is not cut. A norm's own layer builds
        #: sooner, but takes several times the memory of its input.
        self.exposed = {
            each.nodes[0]: each
            for each in exposed
            if not self.recomputes
            and alive.issuperset([*each.nodes, *each.operands])
            and sizes_in_bytes.tensor_bytes(each.operands[0]) <= largest_bytes / 8
        }
        self.inputs = graph.find_nodes(op="placeholder")
        #: The constants, and what is computed from them alone.
        self.fixed: set[fx.Node] = set()
        for node in graph.nodes:
            if node.op not in ("placeholder", "output") and self.fixed.issuperset(node.all_input_nodes):
                drawn = may_draw(node.target)
                self.fixed |= set() if drawn or (on_host and self.is_output(node)) else {node}
        self.small = min(largest_bytes / 256, 2**20 if on_host else math.inf)
        self.steps = self._order(prepare, on_host)
        self.place = {node: i for i, node in enumerate(self.steps)}
        #: The last step that reads each step's result; beyond the end for an output.
        self.last_use = np.array(
            [max(self.place.get(user, len(self.steps)) for user in node.users) for node in self.steps], int
        )
        self.dependencies = {n: dependencies(n) if self.symbols.knows_all(n) else {} for n in self.steps}
        for node in self.steps if on_host else ():
            self.dependencies[node] |= along_keys(node) if self.dependencies[node] else {}
        self.dimension: dict[Axis, int] = {}
        #: How many elements of each axis go with one of some axis of its dimension.
        self.rate: dict[Axis, Fraction] = {}
        self._join_axes()
        self.dynamic = {d for axis, d in self.dimension.items() if not isinstance(self.size(*axis), int)}
        #: By step and dimension, the axis along which it can be cut.
        self.axes = {node: self._axes(node) for node in self.steps}
        #: For axes of which any interval can be computed, even one beyond the ends, where they repeat.
        self.periods: dict[Axis, int] = {}
        self._find_periods()
        #: The dimensions along which the weights of a convolution would be cut.
        self.channels = {
            d
            for node in self.steps
            if called(node) == "convolution"
            for d, axis in self.axes[node].items()
            if axis in (1, SUMMED)
        }
        self.wrapping = {
            d for node in self.steps for d in self.axes[node] if self.dependency(node, d).span.wraps
        }

    def builder(self, graph: fx.Graph) -> GraphBuilder:
        return GraphBuilder(graph, fake_mode(self.module.graph), self._traces)

    def size(self, node: fx.Node, axis: int) -> Size:
        if axis < 0:
            return val(node.args[traits(node).access is Access.ATTENTION]).shape[
                1 if axis == SUMMED else reduced(axis)
            ]
        return val(node).shape[axis]

    def is_output(self, node: fx.Node) -> bool:
        return any(user.op == "output" for user in node.users)

    def reduces(self, node: fx.Node) -> bool:
        return min(self.dependencies.get(node, ()), default=0) < SUMMED

    def is_uniform(self, stage: Stage) -> bool:
        """Whether a stage's tiles are all computed by one `Body`."""
        return stage.loop or any(dimension in self.dynamic for dimension, _ in stage.cuts)

    def modulus(self, node: fx.Node, axis: int) -> Size:
        """The period with which positions beyond the ends of an axis wrap around to positions within it."""
        size = self.size(node, axis)
        return self.period(node, axis) if isinstance(size, int) else size

    def period(self, node: fx.Node, axis: int) -> int:
        return self.periods.get((node, axis)) or largest(self.size(node, axis))

    def dependency(self, node: fx.Node, dimension: int) -> Dependency:
        return self.dependencies[node][self.axes[node][dimension]]

    def results(self, start: int, stop: int) -> list[fx.Node]:
        """The steps of a stage that are needed after it."""
        return [self.steps[i] for i in range(start, stop) if self.last_use[i] >= stop]

    def choices(self, stop: int, least: int = 0) -> dict[int, int]:
        """For each dimension along which a stage that ends here can be cut, the earliest it can start."""
        found = {}
        for dimension in self.axes[self.steps[stop - 1]]:
            start, floor, wrapped = stop, least, set[fx.Node]()
            while start > floor and dimension in self.axes[node := self.steps[start - 1]]:
                axis = self.axes[node][dimension]
                if (axis == SUMMED and start < stop) or (
                    node in wrapped and (node, axis) not in self.periods
                ):
                    break
                if axis < 0 and any(self.place.get(user, stop) < stop for user in node.users):
                    break
                dependency = self.dependencies[node][axis]
                if dependency.span.wraps or node in wrapped:
                    wrapped.update(dependency.sources)
                whole = [x for x in node.all_input_nodes if x in self.place and x not in dependency.sources]
                start, floor = start - 1, max([floor, *(self.place[x] + 1 for x in whole)])
            found[dimension] = start
        return found

    def rates(self, start: int, stop: int, dimension: int) -> dict[fx.Node, Fraction]:
        """For each node of a stage, and each that the stage reads, how fast its positions move with the
        tile's.

        A stride of 2, say, makes its input move twice as fast as its result.
        """
        found = {}
        for node in self.steps[start:stop]:
            dependency = self.dependency(node, dimension)
            found[node] = rate = self.rate[node, self.axes[node][dimension]]
            for source in dependency.sources.items():
                if source in self.rate or (dependency.apart and source[0] not in self.fixed):
                    found[source[0]] = rate if dependency.apart else self.rate[source]
        return found

    def units(self, start: int, stop: int, dimension: int) -> dict[fx.Node, int]:
        """For each node, how many of its elements make one unit.

        A unit is the smallest move of a tile after which every strided operator meets its input in the same
        phase again. Tiles of whole units can therefore share one body.
        """
        rates = self.rates(start, stop, dimension)
        every = {*rates.values()}
        every |= {rates[n] / self.dependency(n, dimension).span.ratio for n in self.steps[start:stop]}
        scale = Fraction(math.lcm(*(r.denominator for r in every)), math.gcd(*(r.numerator for r in every)))
        return {node: int(rate * scale) for node, rate in rates.items()}

    def margins(self, start: int, stop: int, dimension: int) -> dict[fx.Node, tuple[int, int]]:
        """For each node, how far a tile's need reaches before and beyond its own share: its halo.

        This is for a tile in the middle, far from the borders.
        """
        found: dict[fx.Node, tuple[int, int]] = {}
        for i in reversed(range(start, stop)):
            node = self.steps[i]
            if self.last_use[i] >= stop:
                lo, hi = found.get(node, (0, 0))
                found[node] = min(lo, 0), max(hi, 0)
            dependency = self.dependency(node, dimension)
            lo, hi = dependency.span.reach(*found[node])
            for source in dependency.sources:
                least, most = found.get(source, (lo, hi))
                found[source] = min(lo, least), max(hi, most)
        return found

    def needs(
        self, start: int, stop: int, dimension: int, edges: dict[fx.Node, list[int]]
    ) -> dict[fx.Node, Interval]:
        """What each tile needs of each node, as arrays, if the results are cut at these edges."""
        found: dict[fx.Node, Interval] = {}

        def include(node: fx.Node, lo: Position, hi: Position) -> None:
            if node in found:
                lo, hi = np.minimum(lo, found[node][0]), np.maximum(hi, found[node][1])
            found[node] = lo, hi

        for node in reversed(self.steps[start:stop]):
            if node in edges:
                include(node, np.array(edges[node][:-1]), np.array(edges[node][1:]))
            dependency = self.dependency(node, dimension)
            wanted = dependency.span.needs(*found[node])
            for source in dependency.sources:
                include(source, *wanted)
        return found

    def _order(self, hoist: bool, on_host: bool) -> list[fx.Node]:
        """Move weights, sizes and small side branches to the front, and return the steps."""
        graph = self.module.graph
        large = {node for node in self.inputs if sizes_in_bytes.tensor_bytes(node) > self.small}
        varying, front, side, steps = set(self.inputs), dict[fx.Node, None](), [], []
        for node in [node for node in graph.nodes if node.op not in ("placeholder", "output")]:
            is_size = isinstance(val(node), SYMBOLIC) and self.symbols.knows(val(node))
            if not is_size and not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
            is_small = sizes_in_bytes.tensor_bytes(node) <= self.small and large.isdisjoint(
                node.all_input_nodes
            )
            reads_inputs = all(x.op == "placeholder" or x in front for x in node.all_input_nodes)
            if is_constant(node) or (hoist and node in self.fixed) or (is_size and reads_inputs):
                front[node] = None
            elif hoist and (is_small or (node not in varying and not on_host)):
                side.append(node)
            else:
                large.add(node)
                steps.append(node)
        for node in (*front, *side, *steps):
            graph.output_node().prepend(node)
        self.fixed &= {*front}
        return side + steps if on_host else steps

    def _join_axes(self) -> None:
        """Group the corresponding axes of all nodes into dimensions.

        A dimension cannot be cut at a node that two paths reach with different rates.
        """
        members: dict[int, list[Axis]] = {}
        for node, found in self.dependencies.items():
            for axis, dependency in list(found.items()):
                sources = [s for s in dependency.sources.items() if s[0] in self.place or s[0] in self.inputs]
                sources = [] if dependency.apart else sources
                for new in (s for s in [*sources, (node, axis)] if s not in self.dimension):
                    self.dimension[new], self.rate[new] = len(self.dimension), Fraction(1)
                    members[self.dimension[new]] = [new]
                if len({(self.dimension[s], self.rate[s]) for s in sources}) > len(
                    {self.dimension[s] for s in sources}
                ):
                    del found[axis]
                    continue
                for source in sources:
                    ours, theirs = self.dimension[node, axis], self.dimension[source]
                    factor = self.rate[source] * dependency.span.ratio / self.rate[node, axis]
                    if len(members[ours]) > len(members[theirs]):
                        ours, theirs, factor = theirs, ours, 1 / factor
                    for member in members.pop(ours) if ours != theirs else ():
                        self.dimension[member], self.rate[member] = theirs, self.rate[member] * factor
                        members[theirs].append(member)

    def _axes(self, node: fx.Node) -> dict[int, int]:
        """A dimension that runs along two axes of one node, as in `x + x.mT`, cannot be cut there."""

        def twice(x: fx.Node, dimension: int) -> bool:
            return sum(self.dimension.get((x, a)) == dimension for a in range(val(x).ndim)) > 1

        found = {}
        for axis, dependency in sorted(self.dependencies[node].items()):
            dimension = self.dimension[node, axis]
            if not any(twice(x, dimension) for x in (node, *dependency.sources)):
                found[dimension] = axis
        return found

    def _find_periods(self) -> None:
        for node in self.steps:
            for dimension, axis in list(self.axes[node].items()):
                span, sources = self.dependencies[node][axis].span, self.dependencies[node][axis].sources
                periods = {self.period(*source) for source in sources.items()}
                period = span.period(min(periods)) if len(periods) == 1 else None
                size = largest(self.size(node, axis))
                if span.wraps and periods != {largest(self.size(node.args[0], axis))}:
                    del self.axes[node][dimension]  # its input is padded already, and repeats sooner
                elif dimension in self.dynamic and (period != size or isinstance(span, SlidingWindow)):
                    continue  # it would hold only at the largest size
                elif period and period <= size and axis >= 0:
                    self.periods[node, axis] = period
