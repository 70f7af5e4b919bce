"""Gives a parsed network our seeded random numbers, as TensorRT's own fills draw the same on every call."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...backend.lowering import NetworkBuilder
from ...backend.lowering.ops.random import drawn
from ...building.builder import Builder
from ...core.aliases import TrtObject
from ...ir.compat import private


def replace_random_fills(builder: Builder) -> bool:
    """Whether it had any. A fill stays in the network only to tell its shape."""
    raw, trt = builder.network, builder.backend.trt
    layers = [raw.get_layer(index) for index in range(raw.num_layers)]
    net = None
    for layer in [layer for layer in layers if layer.type == trt.LayerType.FILL]:
        bare, layer.__class__ = layer.__class__, trt.IFillLayer
        if layer.operation != trt.FillOperation.LINSPACE:
            net = net or NetworkBuilder(builder, private.FakeTensorMode(shape_env=ShapeEnv()))
            with net.active():
                _replace(raw, layers, layer.get_output(0), _seeded(net, layer))
        layer.__class__ = bare
    return net is not None


def _seeded(net: NetworkBuilder, fill: TrtObject) -> TrtObject:
    """Its `alpha` and `beta` are a mean and a deviation, or the ends of a range."""
    old, normal = net.output(fill), fill.operation == net.trt.FillOperation.RANDOM_NORMAL
    alpha, beta = (
        net.wrap(fill.get_input(index)).to(torch.float32)
        if fill.num_inputs > index
        else float(getattr(fill, name))
        for index, name in ((1, "alpha"), (2, "beta"))
    )
    return (drawn(old.shape, normal) * (beta if normal else beta - alpha) + alpha).to(old.dtype).trt


def _replace(raw: TrtObject, layers: list[TrtObject], old: TrtObject, new: TrtObject) -> None:
    for layer in layers:
        for index in range(layer.num_inputs):
            if layer.get_input(index) is old:
                layer.set_input(index, new)
    if old.is_network_output:
        outputs = [raw.get_output(index) for index in range(raw.num_outputs)]
        for tensor in outputs:  # all, to keep their order
            raw.unmark_output(tensor)
        name, old.name = old.name, f"{old.name} (unseeded)"
        new.name = name
        for tensor in outputs:
            raw.mark_output(new if tensor is old else tensor)
