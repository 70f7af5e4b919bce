"""The operators that stay in PyTorch: written down as JSON and safetensors, and run from that.

A file can name only operators of PyTorch's dispatcher and what `allowlist.py` lists. Nothing is evaluated.
"""

from .interpreter import PieceInterpreter, operators
from .serialize import encode

__all__ = ["PieceInterpreter", "encode", "operators"]
