"""Ordinary code on dynamic sizes and selections, where PyTorch's own tracing or the builder needs help."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import Input, to_trt
from tests.cases.case import Net
from tests.support import assert_matches

TABLE = torch.arange(20.0).view(10, 2)


def recast_mean(m, x):
    x = F.pad(x, (0, 0, 0, 4 - x.shape[1] % 4)) if x.shape[1] % 4 else x
    m.mean = m.mean.type_as(x)
    return m.a(x - m.mean)


def many_steps(m, x):
    y = x[x > 0]
    for _ in range(300):
        y = (y * 1.001).tanh()
    return y


def matches(m, x):
    kept = x[x > 0]
    return x.flatten()[: len(kept)] + kept


CASES = {
    "a constant that is cast after a branch": recast_mean,
    "cond": lambda m, x: torch.cond(x.sum() > 0, m.a, lambda x: x * 2, (x,)),
    "cdist": lambda m, x: torch.cdist(m.a(x)[:, :2], x),
    "diff of a selection": lambda m, x: x[x > 0].diff(),
    "a slice by a selection's length": matches,
    "600 operators on a selection": many_steps,
    "a view in one arm": lambda m, x: TABLE[x.long().abs()].sum() if x.abs().max() < 2 else x.sum(),
    "a resize after a loop": lambda m, x: F.interpolate(m.lstm(x)[0].mT, scale_factor=2, mode="linear"),
    "inv in an arm": lambda m, x: (
        (x[0].T @ x[0]).inverse() * 0 if x.shape[1] > 5 else TABLE[:3, :1].expand(3, 3)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_on_a_range_from_one(name):
    model = Net(CASES[name], a=nn.Linear(3, 3), lstm=nn.LSTM(3, 4, batch_first=True)).eval()
    model.mean = torch.rand(3)
    m = to_trt(model, Input(min=(1, 1, 3), opt=(2, 8, 3), max=(4, 9, 3)), verify=False)
    for x in torch.randn(1, 1, 3), torch.randn(3, 7, 3) * 9, -torch.ones(2, 2, 3):
        assert_matches(m, model, x)
