"""Awkward values, and a comparison that holds each element to its own size."""

import math

import torch

from converter import to_trt
from tests.cases.case import Fn
from tests.support import assert_matches

_SIZES = [0.0, 1e-20, 1e-5, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.3, 30.0, 1e4, 1e20, math.inf]
FLOATS = torch.tensor([*_SIZES, *(-size for size in _SIZES), math.nan])
INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8)


def integers(dtype):
    """Small ones, the type's largest, and for int64 some that neither int32 nor a double holds."""
    limits = torch.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 63, 100, 2**33 + 5, 2**55 + 1, limits.max]
    fitting = [n for size in sizes for n in (size, -size) if limits.min <= n <= limits.max]
    return torch.tensor(fitting, dtype=dtype)


def pairs(values):
    """A column and a row, which broadcast to every pair."""
    return values[:, None].clone(), values.clone()


def agrees(function, *args, rtol=1e-5, atol=1e-30, shapes=None, more=(), **options):
    """Build `function`, and compare every element of its results, on `args` and on each of `more`."""
    m = to_trt(Fn(function).eval(), shapes or list(args), verify=False, **options)
    for inputs in (args, *more):
        assert_matches(m, function, *inputs, rtol=rtol, atol=atol)
    return m


def layers_of(m):
    return [layer for layer in m.engines[0].network.layers if layer.kind != "CONSTANT"]
