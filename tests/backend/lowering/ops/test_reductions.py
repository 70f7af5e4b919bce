import pytest
import torch
import torch.nn.functional as F

from converter import Input
from tests.backend.lowering.ops.values import INTEGERS, agrees, integers

NAN, INF = torch.nan, torch.inf
AWKWARD = torch.tensor(
    [[1, 3, 3, 1], [2, NAN, INF, NAN], [NAN] * 4, [-INF] * 4, [INF, 0, INF, -INF], [0, 0, 0, 0]]
)


def moments(x, dim, keepdim=False):
    sums = [op(x, dim, keepdim=keepdim) for op in (torch.sum, torch.mean, torch.nansum, torch.var, torch.std)]
    return (
        *sums,
        torch.var_mean(x, dim, correction=0, keepdim=keepdim),
        torch.std_mean(x, dim, False, keepdim),
    )


def extremes(x, dim, keepdim=False):
    ops = (torch.amax, torch.amin, torch.max, torch.min, torch.argmax, torch.argmin, torch.any, torch.all)
    return [*(op(x, dim, keepdim) for op in ops), x.max(), x.argmin(), x.argmax(keepdim=True), x.aminmax()]


@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("keepdim", [False, True])
def test_moments(dim, keepdim):
    agrees(lambda x: moments(x, dim, keepdim), torch.randn(3, 4, 5) + 100, rtol=1e-4)


@pytest.mark.parametrize(("dim", "keepdim"), [(0, False), (-1, True)])
def test_nan_wins_and_ties_go_to_the_first(dim, keepdim):
    agrees(lambda x: (extremes(x, dim, keepdim), x.logsumexp(dim, keepdim), x.prod(dim, keepdim)), AWKWARD)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    def function(x):
        return extremes(x, 1), x.sum(), x.prod(1), x.sum(0, dtype=torch.int32), x.count_nonzero(1)

    agrees(function, torch.stack([integers(dtype), integers(dtype).flip(0) // 2]))


def test_booleans():
    def function(x):
        return (
            x.sum(1),
            x.prod(1),
            x.any(1),
            x.all(),
            x.any(()),
            x.amax(0),
            x.max(1),
            x.mean(dtype=torch.float32),
        )

    agrees(function, torch.tensor([[True, True], [False, True], [False, False]]))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_rank_zero_and_empty():
    agrees(lambda x: (moments(x, 0), extremes(x, -1), x.prod(), x.logsumexp(0), x.norm()), torch.tensor(2.5))
    agrees(
        lambda x: (moments(x, 1), x.prod(1), x.any(1), x.all(1), x.amax(0), x.norm(dim=1)), torch.ones(2, 0)
    )


def test_norms():
    def function(x):
        norms = [torch.linalg.vector_norm(x, p, -1) for p in (0, 1, 2, 3, 0.5, -1, INF, -INF)]
        return *norms, x.norm(), F.normalize(x), F.cosine_similarity(x, x + 1), x.renorm(2, 0, 1)

    agrees(function, torch.randn(3, 5).relu() + torch.eye(3, 5))


def test_half_precision_accumulates_in_float32():
    x = torch.rand(2, 4096).half() * 600
    agrees(lambda x: (x.mean(1), x.std(1), x.norm(dim=1), x.logsumexp(1)), x, rtol=2e-3)


def test_a_dynamic_axis():
    def function(x):
        return moments(x, 1), extremes(x, 1), x.logsumexp(1), x.var(), x.norm(dim=1)

    more = [(torch.rand(1, 2),), (torch.rand(4, 33),)]
    agrees(function, torch.rand(3, 7), shapes=[Input(min=(1, 2), max=(4, 33))], more=more, atol=1e-7)
