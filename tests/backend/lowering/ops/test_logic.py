import operator

import pytest
import torch

from converter import Input
from tests.backend.lowering.ops.values import FLOATS, INTEGERS, agrees, integers, pairs
from tests.support import assert_matches, converts

COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
LOGIC = (torch.logical_and, torch.logical_or, torch.logical_xor)
FLAGS = torch.tensor([False, True])


@pytest.mark.parametrize(
    "values", [FLOATS, FLOATS.half(), FLAGS, *map(integers, INTEGERS)], ids=lambda v: v.dtype
)
def test_comparisons_and_logic(values):
    def function(x, y):
        with_numbers = [op(x, number) for op in COMPARISONS for number in (2, 0.1)]
        return *(op(x, y) for op in (*COMPARISONS, *LOGIC)), *with_numbers, x.logical_not(), x.isfinite()

    agrees(function, *pairs(values))


def test_kinds_of_float():
    def function(x):
        kinds = x.isnan(), x.isinf(), x.isposinf(), x.isneginf(), x[:-1].signbit(), x.isclose(x * 1.000001)
        return *kinds, x.nan_to_num(), x.nan_to_num(1, 2, 3)

    agrees(function, FLOATS)


def test_selection():
    def function(x, mask, n):
        filled = x.masked_fill(mask, -torch.inf), n.masked_fill(mask, 2.7), x.masked_fill(mask, n[0])
        return *filled, torch.where(mask, x, n), torch.where(mask, 1, 0.5), torch.where(mask, n, 2**40)

    agrees(function, torch.randn(2, 3), torch.tensor([True, False, True]), torch.tensor([4, 5, 6]))


def test_a_fill_too_large_for_fp16_stays_finite():
    def function(x, mask):
        return x.masked_fill(mask, -1e9).softmax(-1)

    mask = torch.tensor([[True, True], [True, False]])
    agrees(function, torch.randn(2, 2), mask, precision="fp16", atol=1e-3)


@pytest.mark.parametrize("shapes", [None, Input(min=(1, 4), max=(5, 4))])
def test_one_condition_between_equal_sides_does_not_crash_the_builder(shapes):
    def model(x):
        large, corner = x.max() > 1, x[:1, :1]
        pairs = (x / 1, x), (x.relu(), x.relu()), (corner * 1, corner), (corner, -corner), (x, -x)
        return [*(torch.where(large, *pair) + 1 for pair in pairs), torch.where(large, corner * 0, 0)]

    x = torch.linspace(-2, 2, 20).view(5, 4)
    assert_matches(converts(model, x, shapes=shapes), model, x / 4)
