import math

import pytest
import torch
import torch.nn.functional as F

from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers

MODES = ("constant", "reflect", "replicate", "circular")


def padded(x):
    amounts = [(1, 2, 2, 0), (-1, 2, 1, -1), (2, -1, 0, 0), (1, 0, 0, 1, 1, 1)]
    return [F.pad(x, amount, mode) for mode in MODES for amount in amounts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_every_mode_pads_and_crops(dtype):
    exactly(padded, numbers(2, 2, 4, 5, dtype=dtype))


def test_dynamic_images():
    at_every_size(padded, lambda n: [numbers(1, 2, n, n)], [4, 5, 9])


def test_padding_to_a_multiple():
    at_every_size(
        lambda x: F.pad(x, (0, -x.shape[1] % 4), value=-math.inf), lambda n: [numbers(2, n)], [1, 4, 6, 9]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_value_takes_the_type_of_the_tensor(dtype):
    def f(x, e):
        return F.pad(x, (1, 1), value=2.7), F.pad(e, (1, 0, 0, 2), value=1), F.pad(x, (-3, 1))

    exactly(f, numbers(2, 3, dtype=dtype), numbers(0, 3, dtype=dtype))
