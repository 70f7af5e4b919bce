"""Running engines. `load` runs a saved model on NumPy arrays, and nothing it imports imports torch."""

from .numpy.runner import Runner, load

__all__ = ["Runner", "load"]
