"""Compute a TensorRT network on the CPU, from what TensorRT itself holds. See docs/simulator.md."""

from ..network import Layer, Network, dumps, loads, read
from .layers.movement import DRAW
from .layers.quantization import ON_QUANTIZE
from .runner import missing, run

__all__ = ["DRAW", "ON_QUANTIZE", "Layer", "Network", "dumps", "loads", "missing", "read", "run"]
