"""The input channels of weighted layers: how they lie in the weights, and what values they take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ...ir.graph import called, val
from ...ir.ops.experts import EXPERTS
from ...ir.ops.own_draws import OwnDraws
from ...ir.traits import factors
from ..evaluate import Run


@dataclass(frozen=True)
class Channels:
    """For each channel, its largest magnitude, its mean and its mean square."""

    peak: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor


def outputs_first(layer: fx.Node) -> bool:
    """Whether the first axis of its weight is that of its outputs."""
    is_linear = called(layer) == "linear" or layer.target is EXPERTS
    return is_linear or (called(layer) == "convolution" and not layer.args[6])


def channel_axis(layer: fx.Node) -> int:
    return 1 if called(layer) == "convolution" else val(factors(layer)[0]).ndim - 1


def by_input(layer: fx.Node, values: torch.Tensor) -> torch.Tensor:
    """One value for each input channel, in a shape that broadcasts over the layer's weight."""
    shape = val(factors(layer)[1]).shape
    if not outputs_first(layer):
        return values.reshape(-1, *[1] * (len(shape) - 1))
    groups = values.reshape(-1, shape[1], *[1] * (len(shape) - 2))
    return groups.repeat_interleave(shape[0] // len(groups), 0) if len(groups) > 1 else groups


def measure_channels(
    module: fx.GraphModule,
    samples: Iterable[Iterable[torch.Tensor]],
    layers: Sequence[fx.Node],
    also: Callable[[fx.Node, torch.Tensor], torch.Tensor] | None = None,
) -> dict[fx.Node, Channels]:
    """Of each layer's input, or of what `also` makes of that input."""
    found: dict[fx.Node, list[tuple[int, Channels]]] = {layer: [] for layer in layers}
    for sample in samples if layers else ():
        run = Run(module, sample)
        with OwnDraws():
            for layer in filter(found.__contains__, run):
                x = run.read(factors(layer)[0])
                x = (also(layer, x) if also else x).nan_to_num(0, 0, 0).unsqueeze(0)
                others = [axis for axis in range(x.ndim) if axis != channel_axis(layer) + 1]
                if x.numel():
                    own = Channels(x.abs().amax(others), x.mean(others), x.square().mean(others))
                    found[layer].append((x.numel(), own))
    return {layer: _joined(parts) for layer, parts in found.items() if parts}


def _joined(parts: list[tuple[int, Channels]]) -> Channels:
    total = sum(count for count, _ in parts)
    return Channels(
        torch.stack([part.peak for _, part in parts]).amax(0),
        sum(part.mean * (count / total) for count, part in parts),
        sum(part.square * (count / total) for count, part in parts),
    )
