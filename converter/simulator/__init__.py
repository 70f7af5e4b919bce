"""Compute a TensorRT network on the CPU, from what TensorRT itself holds. See docs/simulator.md."""

from .layers.movement import DRAW
from .layers.quantization import ON_QUANTIZE
from .network import Layer, Network
from .reader import read
from .runner import missing, run
from .storage import dumps, loads

__all__ = ["DRAW", "ON_QUANTIZE", "Layer", "Network", "dumps", "loads", "missing", "read", "run"]
