"""From a graph that lowers whole to an engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ... import simulator
from ...building.builder import Builder
from ...capture import Capture
from ...core.options import Options
from ...core.ports import SEED, Binding
from ...core.profile import Profile
from ...core.program import Engine, TorchPiece
from ...core.report import Fallback, GpuMemory, Memory, Split
from ...core.sizes import Range
from ...core.text import dtype_name
from ...ir.graph import fake_mode, val
from ...ir.guards import Guards
from ..lowering import Failure, NetworkBuilder, lower
from ..support import Support, UnsupportedError
from . import cached
from .profiles import profiles_for


@dataclass(frozen=True)
class Piece:
    """A graph that takes and returns tensors, with the program's names for them."""

    graph: fx.GraphModule
    inputs: Sequence[str]
    outputs: Sequence[str]
    #: Run layers one after another. Side by side, tiles would all be in memory at once.
    serial: bool = False

    @classmethod
    def of(cls, captured: Capture) -> Piece:
        return cls(captured.graph, captured.signature.input_names, captured.signature.output_names)


@dataclass(frozen=True)
class Built:
    """The steps of a program, and what the report says about how they came to be."""

    steps: tuple[Engine | TorchPiece, ...]
    #: The user's dynamic axes, and the sizes from data that engines take.
    axes: dict[str, Range]
    memory: Memory | None = None
    splits: tuple[Split, ...] = ()
    extra_flops: float = 0.0
    fallbacks: tuple[Fallback, ...] = ()
    gpu: GpuMemory | None = None
    #: The weights that stay on the GPU, where a budget for all of it has decided that.
    weight_budget: int | None = None


def lower_piece(piece: Piece, options: Options, guards: Guards) -> tuple[Builder, list[Failure]]:
    """A builder that holds the piece's network, and the nodes that could not be lowered."""
    serial = dataclasses.replace(options, builder=dataclasses.replace(options.builder, aux_streams=0))
    builder = Builder(serial if piece.serial else options)
    net = NetworkBuilder(builder, fake_mode(piece.graph.graph))
    failures = lower(piece.graph, net, piece.inputs, piece.outputs, guards)
    if net.loops_after_attention:
        return lower_piece(piece, dataclasses.replace(options, attention_layer=False), guards)
    return builder, failures


def build_engine(piece: Piece, options: Options, guards: Guards) -> Engine:
    builder, failures = lower_piece(piece, options, guards)
    if failures:
        raise UnsupportedError(Support.of(failures))
    guards.check_still_dynamic()
    graph = piece.graph.graph
    ends = (piece.inputs, graph.find_nodes(op="placeholder")), (piece.outputs, graph.output_node().args[0])
    inputs, outputs = (
        tuple(end.in_engine() for end in bindings(names, val(nodes), guards)) for names, nodes in ends
    )
    profiles = profiles_for(graph, inputs, guards)
    usual = Profile.of(inputs, {**guards.axes, **next(iter(guards.profiles), {})})
    network = simulator.read(builder.network, builder.backend.trt, builder.memory)
    return build_network(builder, network, inputs, outputs, *profiles, usual=usual)


def build_network(
    builder: Builder,
    network: simulator.Network,
    inputs: Sequence[Binding],
    outputs: Sequence[Binding],
    *profiles: Profile,
    usual: Profile | None = None,
) -> Engine:
    """The engine for the builder's network, which has been read back as `network`.

    Its kernels are counted at the `opt` shapes of `usual`, or else of the first profile.
    """
    inputs = (*inputs, *[SEED] * any(wire.name == SEED.name for wire in network.inputs))
    if (cache := builder.options.cache) is None:
        engine = builder.build(inputs, outputs, *profiles, data=network)
    else:
        engine = cached.build(cache, builder, network, inputs, outputs, *profiles)
    updates = (layer for layer in network.layers if layer.kind == "KV_CACHE_UPDATE")
    in_place = {layer.outputs[0].name: layer.sources[0].name for layer in updates}
    ends = tuple({name: (shapes.min, shapes.max) for name, shapes in p.shapes.items()} for p in profiles)
    engine = dataclasses.replace(
        engine, network=network, in_place=in_place, profiles=ends if ends[1:] else ()
    )
    return builder.with_kernels(engine, usual or profiles[0])


def bindings(names: Sequence[str], tensors: Sequence[torch.Tensor], guards: Guards) -> tuple[Binding, ...]:
    return tuple(
        Binding(name, dtype_name(tensor.dtype), tuple(map(guards.stored_size, tensor.shape)))
        for name, tensor in zip(names, tensors)
    )
