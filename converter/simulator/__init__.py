"""Compute a TensorRT network on the CPU, from what TensorRT itself holds. See docs/simulator.md."""

from .network import Network
from .reader import read
from .runner import missing, run
from .storage import dumps, loads

__all__ = ["Network", "dumps", "loads", "missing", "read", "run"]
