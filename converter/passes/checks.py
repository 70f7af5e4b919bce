"""Joins the checks on values into one output, so that a call copies them from the GPU at once."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from ..capture import Capture
from ..core.options import Options
from ..core.ports import Port, Role
from ..core.text import unique
from ..ir.graph import attribute, copy_module, emit, finish, is_constant

aten = torch.ops.aten


def join_checks(captured: Capture, options: Options) -> Capture:
    if not captured.signature.checks:
        return captured
    module = copy_module(captured.graph)
    graph, output = module.graph, module.graph.output_node()
    kept, checks = dict[Port, fx.Node](), dict[fx.Node, tuple[str, ...]]()
    for port, node in zip(captured.signature.outputs, output.args[0]):
        if port.role is not Role.CHECK:
            kept[port] = node
        elif not (is_constant(node) and attribute(node).all()):
            checks.setdefault(node, port.messages)
    if checks:
        with graph.inserting_before(output):
            parts = [emit(graph, node, aten.reshape.default, node, [-1]) for node in checks]
            joined = emit(graph, parts[0], aten.cat.default, parts)
        taken = {*captured.signature.input_names, *captured.inputs.axes, *(port.name for port in kept)}
        name = unique("checks", taken)
        kept[Port(name, role=Role.CHECK, messages=sum(checks.values(), ()))] = joined
    output.args = (tuple(kept.values()),)
    signature = dataclasses.replace(captured.signature, outputs=tuple(kept))
    return dataclasses.replace(captured, graph=finish(module), signature=signature)
