"""Keeps tensors whose length depends on data, as after a mask or NMS, inside one engine.

Each is held at its largest shape, with its real elements first and its lengths beside it, and the runtime
cuts the outputs to those. The nodes that share a length are rewritten all together or not at all.
"""

from __future__ import annotations

import dataclasses

from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...core.ports import Length, Port, Role
from ...core.text import unique
from ...ir import meta
from ...ir.extensions import PADDED_FORMS
from ...ir.graph import copy_module, finish, op_name, origin, val
from ...ir.signature import check_ports
from ...ir.transforms.canonicalize import canonicalize
from ..named import is_named
from .finding import ITEMS, groups, is_number, is_source, symbols
from .padded import Padded, Unpaddable, fit
from .rewrite import Padder


def pad_ragged(captured: Capture, options: Options) -> Capture:
    """The capture with padded outputs, and their lengths and any checks as further outputs."""
    if not groups(captured.graph.graph):
        return captured
    module = copy_module(captured.graph)
    group_of = groups(module.graph)
    padder, left = Padder(module.graph, options), set[fx.Node]()
    for node, group in group_of.items():
        if node not in left and is_source(node) and is_named(node, captured.model, options.fallback or ()):
            left |= group
    for node, group in group_of.items():
        if node not in left:
            try:
                padder.rewrite(node)
            except Unpaddable as error:
                left |= group
                _explain(sorted(group), node, error)

    output, padded = module.graph.output_node(), {}
    for node in (node for node in group_of if node not in left):
        with padder.recorder.before(node):
            if node.target in ITEMS:
                data = padder.read(node.args[0]).data
                node.update_arg(0, padder.recorder.node(fit(data, [1] * data.ndim)))
            elif isinstance(value := padder.values.get(node), Padded):
                padded[node] = value
                node.replace_all_uses_with(padder.recorder.node(value.data), lambda user: user is not output)

    results, ports = list(output.args[0]), list(captured.signature.outputs)
    taken = {*captured.signature.input_names, *captured.signature.output_names, *captured.inputs.axes}
    counts: dict[fx.Node, str] = {}
    for index, (node, port) in enumerate(zip(output.args[0], captured.signature.outputs)):
        if node in padded:
            results[index], lengths = padder.recorder.node(padded[node].data), []
            for axis in padded[node].ragged():
                count = padder.recorder.node(padded[node].lengths[axis])
                counts.setdefault(count, unique(f"{port.name}_count", {*taken, *counts.values()}))
                lengths.append(Length(counts[count], axis))
            ports[index] = dataclasses.replace(port, lengths=tuple(lengths))
    checks = [(holds, message) for holds, message, node in padder.checks if node not in left]
    output.args = ((*results, *counts, *(holds for holds, _ in checks)),)
    ports += [Port(name, role=Role.LENGTH) for name in counts.values()]
    ports += check_ports((message for _, message in checks), taken)
    canonicalize(module.graph)
    signature = dataclasses.replace(captured.signature, outputs=tuple(ports))
    return dataclasses.replace(captured, graph=finish(module), signature=signature)


def _explain(group: list[fx.Node], stuck: fx.Node, error: Unpaddable) -> None:
    """Note on each node that brings in a length why that cannot be padded."""
    seen: set[object] = set()
    for node in group:
        if not is_number(node) and symbols(val(node)) - seen:
            seen |= symbols(val(node))
            place = origin(stuck).place or origin(node).place
            why = f"and {error}" if error.args else f"which {op_name(stuck)} ({place}) cannot follow"
            advice = PADDED_FORMS[node.target].advice if node.target in PADDED_FORMS else ""
            meta.REFUSED.set(node, f"the length of its result depends on the data, {why}. {advice}".strip())
