"""Running engines. `load` runs a saved model on NumPy arrays, and `build` makes a portable one's engines.

Nothing that they import imports torch.
"""

from .numpy.runner import Runner, load
from .portable.rebuild import build
from .portable.replay import verify

__all__ = ["Runner", "build", "load", "verify"]
