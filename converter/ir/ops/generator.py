"""The random number generator inside engines, as PyTorch operators that lower to layers.

It is counter-based: a number is a hash of the call's seed, of a stream that is another for each draw in the
network, and of the element's coordinates. So it keeps no state, and a padded tensor's real part is the same
as without the padding. The hash is a Feistel network whose rounds take the middle bits of a square. Its words
have 30 bits, so that no product overflows int64, and it needs no operators on bits, which TensorRT lacks.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..graph import Size

WORD = 2**30
#: With this seed all streams draw alike. PyTorch can then be given the same numbers, whatever their order.
SHARED_SEED = -(2**62)
#: While this is set, every call gets that seed.
SHARING = contextvars.ContextVar("sharing", default=False)

#: Arbitrary odd words.
_SPREAD = (0x2545F491, 0x1E3779B9)
_ROUNDS = (
    0x243F6A89,
    0x05A308D3,
    0x13198A2F,
    0x03707345,
    0x24093823,
)


def new_seed(device: torch.device | str) -> Tensor:
    """For one call. It comes from torch's generator for the device, and so follows `torch.manual_seed`."""
    if SHARING.get():
        return torch.full((1,), SHARED_SEED, device=device)
    return torch.randint(WORD**2, (1,), device=device)


def draw(seed: Tensor, stream: Tensor, shape: Sequence[Size], normal: bool = False) -> Tensor:
    """Independent float32 numbers: between 0 and 1, or standard normal. `stream` is an int64 word."""
    seed = seed.reshape(())
    low, high, stream = seed % WORD, seed // WORD % WORD, torch.where(seed == SHARED_SEED, 0, stream)
    keys = [(key + stream * other) % WORD for key, other in zip((low, high), _ROUNDS)]
    left, right = (_position(shape, spread, key) for spread, key in zip(_SPREAD, keys))
    for constant in _ROUNDS:
        mixed = right + constant
        left, right = right, _word(left + _shifted(mixed * mixed, 15))
    if not normal:
        return _fraction(right)
    return (-2 * _fraction(right).log()).sqrt() * (2 * math.pi * _fraction(left)).cos()  # Box and Muller


def _position(shape: Sequence[Size], spread: int, key: Tensor) -> Tensor:
    """A word for each element's coordinates.

    The key is in each axis's step too, as the builder would put a constant step into a fill, as a float.
    """
    total = key
    for axis, size in enumerate(reversed(shape)):
        steps = _word(torch.arange(size) * (2 * key + pow(spread, axis + 1, WORD)))
        total = total + steps.reshape(size, *[1] * axis)
    return _word(total)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """For numbers that are not negative, on which this takes fewer layers than `//`."""
    return x.div(2**bits, rounding_mode="trunc")


def _word(x: Tensor) -> Tensor:
    return x - _shifted(x, 30) * WORD


def _fraction(word: Tensor) -> Tensor:
    """A word's first 23 bits as a fraction that float32 holds exactly, and that is neither 0 nor 1."""
    return (_shifted(word, 7).float() + 0.5) * 2.0**-23
