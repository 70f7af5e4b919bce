"""Finds the layers whose inputs exceed the range that calibration gave them."""

from __future__ import annotations

import torch

from .. import simulator
from ..runtime.torch.loaded_program import LoadedProgram
from .reference import Tensors

_LARGEST_CODE = {"int8": 127, "float8_e4m3fn": 448}
#: Clipping that takes less of a tensor's norm than this does about as much harm as its rounding.
_HARMFUL = 0.02


def describe_clipping(loaded: LoadedProgram, tensors: Tensors) -> list[str]:
    """A line for the report or the error, unless nothing clips."""
    networks = [engine.network for engine in loaded.method.engines]
    if None in networks:
        return ["to see which layers clip, save the model with simulation=True"]
    if any(network and simulator.missing(network) for network in networks):
        return []
    lost: dict[str, float] = {}

    def measure(layer: simulator.Layer, x: torch.Tensor, scale: torch.Tensor) -> None:
        if scale.numel() == 1 and layer.outputs[0].dtype in _LARGEST_CODE and x.any():
            excess = (x.float().abs() - float(scale) * _LARGEST_CODE[layer.outputs[0].dtype]).clamp(min=0)
            module = layer.name.rpartition("/")[0] or "(model)"
            lost[module] = max(lost.get(module, 0), float(excess.norm() / x.float().norm()))

    token = simulator.ON_QUANTIZE.set(measure)
    try:
        loaded.simulate(tensors)
    finally:
        simulator.ON_QUANTIZE.reset(token)
    worst = sorted((name for name in lost if lost[name] > _HARMFUL), key=lost.__getitem__, reverse=True)
    listed = ", ".join(f"{name} ({lost[name]:.0%})" for name in worst[:5])
    return [f"these inputs exceed the calibrated range, and lose so much to clipping, in {listed}"] * bool(
        worst
    )
