"""Other values for swappable weights. An adapter starts at zero, where a wrong one would change no result."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from ..capture import mark_altered, private_copy
from ..passes.swappable import named_weights
from .reference import Tensors

_SPREAD, _FROM_ZERO = 0.1, 0.02


def with_other_weights(model: nn.Module, swappable: Mapping[str, str]) -> tuple[nn.Module, Tensors]:
    """A copy of the model in which these floats have moved a little, and their new values."""
    model, generator = private_copy(model), torch.Generator().manual_seed(0)
    mark_altered(model)
    weights = named_weights(model)
    moved: Tensors = {}
    for name, port in swappable.items():
        if (weight := weights[name]).is_floating_point():
            noise = torch.rand(weight.shape, generator=generator) * 2 - 1
            other = weight.detach() * (1 + _SPREAD * noise) if weight.any() else _FROM_ZERO * noise
            weight.data = moved.setdefault(port, other.to(weight.dtype))  # The old memory is the user's.
    return model, {name: weights[name].detach() for name in swappable}
