"""Keeps results whose length depends on data, such as those of NMS, inside one engine.

Such a tensor is held at its largest length, with its real rows first and a count beside it. That stays exact
through every operator in which no row affects another, and the runtime cuts the outputs to their counts. A
group of such tensors is rewritten whole or not at all, and only if an operator in it has a `padded_form`.
"""

from __future__ import annotations

import dataclasses

from torch import fx

from ..capture import Capture
from ..extensions import PADDED_FORMS
from ..graph import copy_module, finish, val
from ..program import Length, Program
from ..text import unique
from .ragged import is_ragged, padded_axis
from .twins import Padder


def pad(captured: Capture) -> Capture:
    """The capture with padded outputs, their counts as further outputs, and `lengths` to pair them up."""
    if not any(node.target in PADDED_FORMS and is_ragged(node) for node in captured.graph.graph.nodes):
        return captured
    module = copy_module(captured.graph)
    output, padder, padded = module.graph.output_node(), Padder(module.graph), {}
    for group in _groups(module.graph):
        if any(node.target in PADDED_FORMS for node in group):
            padded.update(padder.rewrite(group))
    results, names, lengths = list(output.args[0]), list(captured.outputs), {}
    for index, (node, name) in enumerate(zip(output.args[0], captured.outputs)):
        if node in padded:
            results[index], count = padded[node].value, padded[node].count
            if count not in results[len(captured.outputs) :]:
                results.append(count)
                names.append(
                    unique(f"{name}_count", {*names, *captured.inputs.tensors, *captured.inputs.axes})
                )
            lengths[name] = Length(names[results.index(count, len(captured.outputs))], padded_axis(val(node)))
    output.args = (tuple(results),)
    return dataclasses.replace(captured, graph=finish(module), outputs=names, lengths=lengths)


def trimmed(program: Program, captured: Capture) -> Program:
    """The program with the model's own outputs: no counts, and "?" for each length that depends on data."""
    counts, outputs = {length.count for length in captured.lengths.values()}, []
    for output in (output for output in program.outputs if output.name not in counts):
        axis = captured.lengths[output.name].axis if output.name in captured.lengths else None
        shape = tuple("?" if i == axis else size for i, size in enumerate(output.shape))
        outputs.append(dataclasses.replace(output, shape=shape))
    return dataclasses.replace(program, outputs=tuple(outputs), lengths=captured.lengths)


def _groups(graph: fx.Graph) -> list[list[fx.Node]]:
    """The connected sets of ragged nodes, each with the nodes that read it, in the graph's order."""
    ragged = set(filter(is_ragged, graph.nodes))
    groups: list[set[fx.Node]] = []
    for node in ragged:
        group = {node, *node.users} - {graph.output_node()}
        joined = [other for other in groups if other & group]
        groups = [other for other in groups if not other & group] + [group.union(*joined)]
    return sorted(sorted(group) for group in groups)
