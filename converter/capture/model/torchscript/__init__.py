"""TorchScript, traced as Python is.

PyTorch's own converter fails on loops over a size and on `nn.Transformer`'s layers, and loses module paths.
"""

from .modules import as_python, functions_interpreted, stand_ins

__all__ = ["as_python", "functions_interpreted", "stand_ins"]
