import pytest
import torch

from converter import Input
from tests.backend.lowering.ops.values import INTEGERS, agrees, integers, pairs


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_operators(dtype):
    def function(x, y):
        return x & y, x | y, x ^ y, ~x, x & 15, x & 0, 6 & x, x | 9, x ^ 1, x & (y > 2)

    agrees(
        function, *pairs(torch.cat([integers(dtype), torch.tensor([torch.iinfo(dtype).min], dtype=dtype)]))
    )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts(dtype):
    counts = torch.tensor([0, 1, 5, 7, 8, 31, 32, 62, 63, 64, 100, -1]).to(dtype)
    agrees(lambda x, n: (x << n, x >> n, x << 3, x >> 3, 1 << n), integers(dtype)[:, None], counts)


def test_booleans():
    agrees(lambda x, y: (x & y, x | y, x ^ y, ~x, x & True, x | 2), *pairs(torch.tensor([False, True])))


def test_a_dynamic_length():
    shapes = [Input(min=(1,), max=(50,), dtype=torch.int64)]
    agrees(
        lambda x: (x ^ (x >> 2), x << (x % 5)),
        torch.arange(7),
        shapes=shapes,
        more=[(torch.arange(-25, 25),)],
    )
