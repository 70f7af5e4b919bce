"""Random programs that branch on sizes and values within modules, over views and writes in place."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import ConversionError, Input, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches

MOST = 6
#: Each takes two tensors of shape (rows, 4) and a small number. Each step gives the first one anew.
CONDITIONS = [
    lambda a, b, k: a.shape[0] == k,
    lambda a, b, k: a.shape[0] > k,
    lambda a, b, k: a.shape[0] % 2,
    lambda a, b, k: a.shape[0] != b.shape[0],
    lambda a, b, k: a[0, k % 4] > 0.25,
    lambda a, b, k: a[a[:, 0] > 0.25].shape[0] > k - 2,
]
STEPS = [
    lambda a, b, k: a * k,
    lambda a, b, k: a.sin() + b[0],
    lambda a, b, k: a.add_(k),
    lambda a, b, k: (b[-1].mul_(-2), a)[1],
    lambda a, b, k: b,
    lambda a, b, k: a.clone(),
    lambda a, b, k: a[:k],
    lambda a, b, k: a[k:] if a.shape[0] > k else a,
    lambda a, b, k: a.flip(0).cumsum(0),
    lambda a, b, k: torch.cat([a, b[:1]]),
    lambda a, b, k: F.pad(a, (0, 0, 0, -a.shape[0] % k)),
    lambda a, b, k: a[::2].contiguous(),
    lambda a, b, k: a.T.reshape(-1, 4),
    lambda a, b, k: a - a[k] if a.shape[0] > k else a,
]


class Program(nn.Module):
    def __init__(self, choose, depth, on_values):
        super().__init__()
        self.k, self.swap = choose.randint(1, 4), choose.random() < 0.3
        self.condition = choose.choice(CONDITIONS if on_values else CONDITIONS[:4])
        steps = STEPS[:6] if on_values else STEPS
        self.before, self.yes, self.no, self.after = (
            [(choose.choice(steps), choose.randint(1, 3)) for _ in range(choose.randint(0, 2))]
            for _ in range(4)
        )
        self.inner = Program(choose, depth - 1, on_values) if depth else None
        self.inner_within = choose.random() < 0.5

    def forward(self, a, b):
        for step, k in self.before:
            a = step(a, b, k)
        taken = bool(self.condition(a, b, self.k))
        for step, k in self.yes if taken else self.no:
            a = step(a, b, k)
        if self.inner and (taken or not self.inner_within):
            a, b = self.inner(a, b)
        for step, k in self.after:
            a = step(a, b, k)
        return (b, a) if self.swap and taken else (a, b)


def converts_rightly(seed):
    """False if it is refused."""
    choose = random.Random(seed)
    program = Program(choose, choose.randint(0, 1), on_values=seed % 3 == 0)

    def run(x):
        first, second = x + 1, x * 2
        a, b = program(first, second)
        return a.mul_(3) if seed % 2 else a, b, first, second

    model = Fn(run).eval()
    model.program = program.eval()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            m = to_trt(
                model, Input(min=(1, 4), opt=(choose.randint(1, MOST), 4), max=(MOST, 4)), verify=False
            )
    except ConversionError as error:
        print(seed, error)
        return False
    torch.manual_seed(seed)
    for rows in [*range(1, MOST + 1)] * 3:
        assert_matches(m, model, torch.randn(rows, 4) * 2)
    return True


@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 300), marks=pytest.mark.slow)], ids=["quick", "long"]
)
def test_a_random_program_is_right_at_every_size(seeds):
    assert sum(not converts_rightly(seed) for seed in seeds) <= len(seeds) // 10
