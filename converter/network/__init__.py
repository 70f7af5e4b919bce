"""A TensorRT network as plain data, which needs neither torch nor the TensorRT that first held it.

`read` makes it from TensorRT's own objects, and `write` makes those again, in another process or on another
machine. `dumps` and `loads` keep it in a file. The simulator computes it.
"""

from .data import DTYPE_NAMES, Attribute, Layer, Network, Weights, Wire, topological
from .reader import read
from .storage import dumps, loads
from .writer import unwritable, write

__all__ = [
    "DTYPE_NAMES",
    "Attribute",
    "Layer",
    "Network",
    "Weights",
    "Wire",
    "dumps",
    "loads",
    "read",
    "topological",
    "unwritable",
    "write",
]
