"""What each layer type computes. Importing a module registers its kernels."""

from . import attention, indexing, movement, pointwise, quantization, reductions, sampling, windows
from .kernel import KERNELS

__all__ = [
    "KERNELS",
    "attention",
    "indexing",
    "movement",
    "pointwise",
    "quantization",
    "reductions",
    "sampling",
    "windows",
]
