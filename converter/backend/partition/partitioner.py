"""Decides what stays in PyTorch, and groups the rest into as few engines as possible.

There is no list of what converts: each proposed engine is lowered, and what fails is taken out.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx, nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from ...core.options import Options
from ...ir.graph import copy_module, val
from ...ir.guards import Guards
from ...ir.traits import Cost, only_copies, traits
from ...passes.named import named_nodes
from ..building.engine import Piece, lower_piece
from ..lowering import Failure
from .boundary_sizes import Axes, symbols, tensors
from .split_module import Cutter, Segment, Subgraph

NAMED = "it is named in fallback="
_FROM_DATA = "a size in its result depends on the values in a tensor"
_ONLY_COPIES = "an engine for it would only copy data"
_TOO_LIGHT = "a size depends on the data, and no convolution or matrix product follows to gain from an engine"


@dataclass(frozen=True)
class Partition:
    subgraphs: list[Subgraph]
    #: Why each node that is in PyTorch is there.
    reasons: dict[fx.Node, str]
    #: The nodes that no rule converts.
    failed: set[fx.Node]
    #: The capture's guards, which also know the sizes that come from data.
    guards: Guards


def partition(whole: Piece, model: nn.Module, options: Options, guards: Guards) -> Partition | None:
    """The pieces in the order that they run, or None if the graph is one engine as it is."""
    whole = Piece(copy_module(whole.graph), whole.inputs, whole.outputs)
    graph = whole.graph.graph
    named = named_nodes(graph, model, options.fallback or ())
    # What is named must not be lowered even once, as its rule could narrow the dynamic sizes.
    failures = [] if named else lower_piece(whole, options, guards)[1]
    if not named and not failures:
        return None
    axes = Axes(graph, guards, {*whole.inputs, *whole.outputs, *guards.axes})
    cutter = Cutter(whole, axes)
    calls = [node for node in graph.nodes if cutter.is_computed(node)]
    reasons = dict.fromkeys(axes.added, "")
    reasons |= {node: NAMED for node in calls if node in named}
    failed = {_call_of(node): _FROM_DATA for node in axes.found.values()}
    failed |= {f.node: f.reason for f in failures if not f.follows and cutter.is_computed(f.node)}
    while True:
        reasons = failed | reasons
        _spread(cutter, calls, reasons)
        segments = _group(cutter, calls, reasons)
        if idle := _not_worth_an_engine(segments, axes):
            reasons |= idle
            continue
        subgraphs = cutter.cut(segments)
        more = {n: why for subgraph in subgraphs for n, why in _try(subgraph, cutter, options).items()}
        if not more:
            return Partition(
                subgraphs, reasons, {node for node in failed if reasons[node] != NAMED}, axes.guards
            )
        failed |= more


def _call_of(node: fx.Node) -> fx.Node:
    return _call_of(node.args[0]) if node.target is operator.getitem else node


def _spread(cutter: Cutter, calls: Sequence[fx.Node], reasons: dict[fx.Node, str]) -> None:
    """Also leave in PyTorch what would have to be handed a value that no engine can take."""
    axes = cutter.axes
    for node in calls:
        if node in reasons:
            continue
        if node.target is operator.getitem:
            if node.args[0] in reasons:
                reasons[node] = ""
            continue
        handed = [
            source for source in cutter.reads(node, True) if source in reasons or source.op == "placeholder"
        ]
        objections = [axes.why_no_input(val(source)) for source in handed]
        if axes.from_data(val(node)):
            objections.append(axes.why_no_input(val(node)))
        numbers = [source for source in cutter.reads(node, False) if not tensors(val(source))]
        if any(n not in axes.value.values() or symbols(val(n))[0] not in axes.carrier for n in numbers):
            objections.append("it takes a number that PyTorch computes from the data")
        if objection := next(filter(None, objections), None):
            reasons[node] = objection


def _group(cutter: Cutter, calls: Sequence[fx.Node], reasons: dict[fx.Node, str]) -> list[Segment]:
    """FX's partitioner on the dependencies between the calls, and then an order to run the groups in."""
    known = set(calls)
    needs = {node: known.intersection(cutter.reads(node, node not in reasons)) for node in calls}
    outline, proxies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in calls:
        proxies[node] = outline.call_function(max, tuple(proxies[source] for source in needs[node]))
    outline.output(tuple(proxies[node] for _, node in cutter.results if node in proxies))
    originals = {proxy: node for node, proxy in proxies.items()}
    support = create_op_support(lambda _, proxy: proxy in originals and originals[proxy] not in reasons)
    partitioner = CapabilityBasedPartitioner(fx.GraphModule(nn.Module(), outline), support, True)
    group_of = {
        originals[proxy]: part.id for part in partitioner.propose_partitions() for proxy in part.nodes
    }
    engines: dict[int, list[fx.Node]] = {}
    for node in calls:
        if node in group_of:
            # A call's results stay with it, as a list of tensors cannot cross between pieces.
            engines.setdefault(group_of[_call_of(node)], []).append(node)

    segments: list[Segment] = []
    waiting, done = [node for node in calls if node in reasons], set[fx.Node]()
    while waiting or engines:
        ready = []
        for node in waiting:
            if needs[node] <= done:
                done.add(node)
                ready.append(node)
        if ready:
            segments.append(Segment(False, ready))
            waiting = [node for node in waiting if node not in done]
        if engines:
            key = next(
                k for k, nodes in engines.items() if {s for n in nodes for s in needs[n]} <= {*done, *nodes}
            )
            segments.append(Segment(True, engines.pop(key)))
            done.update(segments[-1].nodes)
    return segments


def _not_worth_an_engine(segments: Sequence[Segment], axes: Axes) -> dict[fx.Node, str]:
    idle: dict[fx.Node, str] = {}
    for nodes in (segment.nodes for segment in segments if segment.in_engine):
        varying = [node for node in nodes if axes.from_data(val([node, node.all_input_nodes]))]
        if varying and not any(traits(node).cost is Cost.MATRIX for node in varying):
            idle |= dict.fromkeys(map(_call_of, varying), _TOO_LIGHT)
        elif all(map(_only_copies, nodes)):
            idle |= dict.fromkeys(map(_call_of, nodes), _ONLY_COPIES)
    return idle


def _only_copies(node: fx.Node) -> bool:
    reads_tensors = tensors(val(node.all_input_nodes))
    return only_copies(node) or not reads_tensors


def _try(subgraph: Subgraph, cutter: Cutter, options: Options) -> dict[fx.Node, str]:
    """The calls of a proposed engine that do not lower."""
    failures: list[Failure] = (
        lower_piece(subgraph.piece, options, cutter.axes.guards)[1] if subgraph.segment.in_engine else []
    )
    found, own = {}, set(subgraph.segment.nodes)
    for failure in [failure for failure in failures if not failure.follows] or failures:
        blamed = [subgraph.sources[failure.node]]
        while blamed:  # a constant or a size is shared between pieces, so its readers move instead
            node = blamed.pop()
            if node in own:
                found[_call_of(node)] = failure.reason
            else:
                blamed += [user for user in node.users if user in own or cutter.is_free(user)]
    return found
