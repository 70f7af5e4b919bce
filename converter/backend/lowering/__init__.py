"""From a captured graph to a TensorRT network, one rule per operator."""

from . import ops  # noqa: F401 (registers the rules)
from .dispatch import call
from .driver import Failure, lower
from .network import NetworkBuilder
from .registry import rule
from .tensor import Tensor

__all__ = ["Failure", "NetworkBuilder", "Tensor", "call", "lower", "rule"]
