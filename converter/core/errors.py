"""Every error the package raises. Each message names the cause and the cure."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ..verification.comparison import Comparison

#: The folder of this package, whose lines are never the ones for a user to change.
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class ConversionError(Exception):
    """The base of every error in this package."""


class InputError(ConversionError):
    """A model, shape, option or call argument that cannot be used as given."""


class CheckError(InputError):
    """The values in a call break a condition that the model states, or that its conversion relies on."""


class CaptureError(ConversionError):
    """The model could not be traced into a graph."""

    #: The functions, and the paths of the modules, that hold the line at fault, from the smallest up.
    parts: tuple[object, ...] = ()


class Unsupported(ConversionError):
    """Raised by a rule that cannot express its operator exactly for these arguments."""


class RuleError(ConversionError):
    """A rule raised an unexpected error, or gave a result of the wrong shape or dtype."""


class BuildError(ConversionError):
    """TensorRT refused the network."""


class BudgetError(ConversionError):
    """No split fits the memory budget. `smallest` is one that can be met, and `layer` is in the way."""

    def __init__(self, message: str, smallest: int = 0, layer: str = "") -> None:
        super().__init__(message)
        self.smallest, self.layer = smallest, layer


class VerificationError(ConversionError):
    """The converted model does not compute what the original does."""

    def __init__(
        self,
        message: str,
        *,
        tensors: dict[str, torch.Tensor] | None = None,
        comparison: Comparison | None = None,
    ) -> None:
        super().__init__(message)
        #: The inputs that show it, by name, and the `Comparison` of the layers, where they are known.
        self.tensors, self.comparison = tensors, comparison


class SimulationError(ConversionError):
    """The simulator cannot compute this network, or the network is invalid for these inputs."""


class DeviceError(ConversionError):
    """TensorRT, the driver or the GPU is missing, does not suit the engine, or failed."""


class FormatError(ConversionError):
    """Saved files are missing, damaged, foreign or from a newer release."""


class ConversionWarning(UserWarning):
    """The conversion went ahead, but the user should know something about it."""


def warn(message: str) -> None:
    """Give a `ConversionWarning` at the user's line, however deep in the package it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(PACKAGE) or frame.f_globals is vars(contextlib)
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConversionWarning, stacklevel=level)
