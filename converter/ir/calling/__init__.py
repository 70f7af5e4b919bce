"""Between a model's Python calls, with their nested arguments and results, and flat named tensors."""

from .convention import Calling

__all__ = ["Calling"]  # pickles of format 2 name it here
