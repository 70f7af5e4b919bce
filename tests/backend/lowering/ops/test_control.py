import pytest
import torch
from torch import nn

from tests.backend.lowering.ops.networks import HALF, converts_over, randn
from tests.cases.case import Fn
from tests.support import assert_matches, converts


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(2, 2, 3, padding=1), nn.Linear(4, 4)

    def forward(self, x):
        def positive(x):
            return self.conv(x).relu_(), x.sum(1)

        def negative(x):
            inner = torch.cond(x.min() < -50, lambda x: x * 2, self.linear, (x,))
            return inner, torch.ones(x.shape[0], 4)

        return torch.cond(x.sum() > 0, positive, negative, (x,))


@pytest.mark.parametrize("options", [{}, HALF])
def test_nested_branches_with_weights(options):
    model = Gate()
    m = converts_over(model, (2, 2, 4), (1, 2, 4), (5, 2, 4), **options)
    for shift in (5, -5, -60):
        assert_matches(m, model, randn(3, 2, 4) + shift, tolerance=options.get("tolerance", 1e-4))


def test_a_branch_on_a_size():
    def fn(x):
        return torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,))

    converts_over(fn, (2, 3), (1, 3), (4, 3), (6, 3))


def test_the_other_branch_does_not_run():
    def fn(a, b):
        return torch.cond((b != 0).all(), lambda a, b: a // b, lambda a, b: a + b, (a, b))

    converts(fn, torch.arange(3), torch.arange(3))


def test_branches_may_give_different_shapes():
    for x in torch.ones(4), -torch.ones(4):
        converts(lambda x: torch.cond(x.sum() > 0, lambda x: x[:2] * 2, torch.cos, (x,)), x)


def test_while_loop():
    weight = randn(3).abs() + 1.5

    def fn(x):
        count = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(
            lambda n, y: y.abs().sum() < 100, lambda n, y: (n + 1, y * weight + x), (count, x * 2)
        )

    m = converts_over(fn, (2, 3), (1, 3), (4, 3))
    assert_matches(m, Fn(fn), randn(2, 3) + 100)
