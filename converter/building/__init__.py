"""From a graph that lowers whole to an engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .. import simulator
from ..builder import Builder
from ..capture.guards import Guards
from ..graph import fake_mode, val
from ..lowering import Failure, Network, lower
from ..program import Binding, Engine
from ..sizes import evaluate
from ..spec import Options
from ..support import Support, UnsupportedError
from ..text import dtype_name
from . import cached


@dataclass(frozen=True)
class Piece:
    """A graph that takes and returns tensors, with the program's names for them."""

    graph: fx.GraphModule
    inputs: Sequence[str]
    outputs: Sequence[str]
    #: Run layers one after another. Side by side, tiles would all be in memory at once.
    serial: bool = False


def lower_piece(piece: Piece, options: Options, guards: Guards) -> tuple[Builder, list[Failure]]:
    """A builder that holds the piece's network, and the nodes that could not be lowered."""
    builder = Builder(options)
    if piece.serial:
        builder.config.max_aux_streams = 0
    net = Network(builder, fake_mode(piece.graph.graph))
    return builder, lower(piece.graph, net, piece.inputs, piece.outputs, guards)


def build_engine(piece: Piece, options: Options, guards: Guards) -> Engine:
    builder, failures = lower_piece(piece, options, guards)
    if failures:
        raise UnsupportedError(Support.of(failures))
    guards.check_still_dynamic()
    graph = piece.graph.graph
    inputs = bindings(piece.inputs, val(graph.find_nodes(op="placeholder")), guards)
    outputs = bindings(piece.outputs, val(graph.output_node().args[0]), guards)
    ends = [
        {name: getattr(extent, end) for name, extent in guards.axes.items()} for end in ("min", "opt", "max")
    ]
    profile: dict[str, Any] = {
        binding.name: [[evaluate(size, sizes) for size in binding.shape] for sizes in ends]
        for binding in inputs
        if not all(isinstance(size, int) for size in binding.shape)
    }
    network = simulator.read(builder.network, builder.backend.trt, builder.memory)
    return dataclasses.replace(cached.build(builder, network, inputs, outputs, profile), network=network)


def bindings(names: Sequence[str], tensors: Sequence[torch.Tensor], guards: Guards) -> tuple[Binding, ...]:
    return tuple(
        Binding(name, dtype_name(tensor.dtype), tuple(map(guards.spell, tensor.shape)))
        for name, tensor in zip(names, tensors)
    )
