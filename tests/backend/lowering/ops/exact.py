"""Helpers for rules that only move elements, whose results must be PyTorch's to the last bit."""

import torch

from converter import Input, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches, converts

DTYPES = [torch.float32, torch.int64, torch.bool, torch.uint8]


def numbers(*shape, dtype=torch.float32, below=100):
    """Whole numbers, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape) + below)
    return torch.randint(2 if dtype == torch.bool else below, shape, generator=generator).to(dtype)


def positions(*shape, below):
    return numbers(*shape, dtype=torch.int64, below=below)


def exactly(function, *args):
    return converts(function, *args, tolerance=0)


def at_every_size(function, make, sizes, tolerance=0):
    """Convert once for all of `sizes`, none of which a guard may exclude. `make(n)` gives the inputs."""
    low, usual, high = (make(n) for n in (min(sizes), sizes[len(sizes) // 2], max(sizes)))
    shapes = [
        x
        if a.shape == b.shape
        else Input(
            min=a.shape,
            max=b.shape,
            example=x,
            axes={i: "n" for i in range(x.ndim) if a.size(i) != b.size(i)},
        )
        for a, x, b in zip(low, usual, high)
    ]
    m = to_trt(Fn(function).eval(), shapes, verify=False)
    assert not m.report.guards
    for n in sizes:
        assert_matches(m, function, *make(n), tolerance=tolerance)
    return m
