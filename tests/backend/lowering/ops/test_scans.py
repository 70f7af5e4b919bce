import pytest
import torch

from converter import Input
from converter.core import _trt
from tests.backend.lowering.ops.test_reductions import AWKWARD
from tests.backend.lowering.ops.values import agrees, integers
from tests.support import converts


def scans(x, dim):
    return x.cumsum(dim), x.cumprod(dim), x.cummax(dim), x.cummin(dim)


@pytest.mark.parametrize("x", [AWKWARD, torch.tensor(2.0), torch.ones(0, 3)], ids=["nan", "rank 0", "empty"])
def test_floats(x):
    agrees(lambda x: [(scans(x, dim), x.logcumsumexp(dim)) for dim in (0, -1)], x)


@pytest.mark.parametrize("x", [integers(torch.int64), integers(torch.uint8), torch.arange(9) % 3 > 0])
def test_integers(x):
    agrees(lambda x: (scans(x, 0), x.cumsum(0, dtype=torch.int32)), x)


def test_a_dynamic_length():
    more = [(torch.rand(2, n),) for n in (1, 16, 17)]
    agrees(lambda x: scans(x, 1), torch.rand(2, 5), shapes=[Input(min=(2, 1), max=(2, 17))], more=more)


def test_cumsum_where_tensorrt_has_no_such_layer(monkeypatch):
    monkeypatch.setattr(_trt.Backend, "has_layer", lambda self, kind: kind != "cumulative")
    agrees(lambda x: x.cumsum(1), torch.rand(2, 11))


def test_a_length_that_is_longest_for_the_smallest_input():
    def function(x):
        return (x.sum() * torch.arange(10 - x.shape[0])).cummax(0)[0]

    converts(function, -torch.ones(2), shapes=Input(min=(2,), max=(8,)))
