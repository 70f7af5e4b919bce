import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.backend.lowering.ops.networks import HALF, converts_over, layer_types, randn
from tests.support import converts

SHAPES = [
    (1, (2, 3, 9)),
    (1, (3, 8)),
    (2, (2, 2, 7, 8)),
    (2, (2, 6, 9)),
    (3, (1, 2, 5, 6, 7)),
    (3, (2, 5, 5, 6)),
]
WINDOWS = [(3, 2, 1), (2, 2, 1), (2, 3, 0), (3, None, 0)]


@pytest.mark.parametrize(("rank", "shape"), SHAPES)
def test_average(rank, shape):
    pool = getattr(F, f"avg_pool{rank}d")
    flags = list(itertools.product([False, True], repeat=2)) + [(True, False, 5)] * (rank > 1)
    converts(lambda x: [pool(x, k, s or k, p, *f) for k, s, p in WINDOWS for f in flags], randn(*shape))


@pytest.mark.parametrize(("rank", "shape"), SHAPES)
@pytest.mark.parametrize("indices", [False, True])
def test_maximum(rank, shape, indices):
    pool = getattr(F, f"max_pool{rank}d")
    flags = [(1, True), (2, False), (2, True)]
    ties = randn(*shape).round() - 3
    converts(lambda x: [pool(x, *w, *f, return_indices=indices) for w in WINDOWS[:3] for f in flags], ties)


def test_indices_of_nan_and_infinity():
    x = torch.tensor([[[-math.inf, -math.inf, math.nan, 1], [-math.inf, -math.inf, 2, math.nan]]])
    converts(lambda x: [F.max_pool2d(x, 2, 1, p, return_indices=True) for p in (0, 1)], x)


def test_maximum_of_integers():
    converts(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (randn(2, 5, 6) * 9).long() - 2**40)


@pytest.mark.parametrize(("rank", "shape"), SHAPES)
def test_adaptive(rank, shape):
    average, maximum = (getattr(F, f"adaptive_{kind}_pool{rank}d") for kind in ("avg", "max"))
    sizes = [1, 3, (11, 4, 1)[:rank], shape[-rank:]]
    converts(lambda x: [(average(x, size), maximum(x, size, True)) for size in sizes], randn(*shape))


def test_an_infinity_stays_in_its_own_windows():
    x = randn(1, 7, 10)
    x[0, 2, 3] = math.inf
    converts(lambda x: F.adaptive_avg_pool2d(x, (4, 4)), x)


@pytest.mark.parametrize("options", [{}, HALF])
def test_dynamic_images(options):
    def fn(x):
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 2, 1, dilation=2),
            F.avg_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, x.shape[2:]),
            F.max_pool1d(x.flatten(2), x.shape[2] * x.shape[3]),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 7)),
            F.adaptive_avg_pool2d(x, (None, 1)),
            F.adaptive_max_pool2d(x, (2, 5)),
            F.adaptive_max_pool2d(x, 1),
        )

    converts_over(fn, (2, 2, 7, 8), (1, 2, 3, 3), (3, 2, 14, 13), (1, 2, 6, 7), **options)


def test_unpooling_at_dynamic_sizes():
    def fn(x):
        return F.max_pool2d(x, 2, return_indices=True)

    converts_over(fn, (2, 2, 6, 8), (1, 2, 2, 2), (3, 2, 11, 9))


def test_windows_beyond_tensorrts_limit():
    converts(lambda x: (F.avg_pool2d(x, 320, 1), F.adaptive_max_pool2d(x, 1)), randn(1, 1, 321, 322) + 1)


def test_even_adaptive_pooling_is_one_layer():
    assert layer_types(converts(lambda x: F.adaptive_avg_pool2d(x, 3), randn(1, 2, 6, 9))) == ["POOLING"]


def test_empty_batch():
    converts(lambda x: (F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)), randn(0, 2, 5, 5))


def test_max_pooling_a_dynamic_signal():
    def fn(x):
        return (
            F.max_pool1d(x, 2),
            torch.max_pool1d(x[0], [3], [2], [1], [2], True),
            F.max_pool1d(x, 3, stride=1),
        )

    converts_over(fn, (2, 2, 11), (1, 2, 7), (3, 2, 20), (1, 2, 12))
