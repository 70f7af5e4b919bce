import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backend.lowering.ops.networks import HALF, converts_over, randn
from tests.support import converts

PAIRS = [
    *(((4,), other) for other in [(4,), (4, 3), (2, 4, 3)]),
    *(((2, 1, 3, 4), other) for other in [(4,), (4, 5), (3, 4, 2)]),
    ((3, 0), (0, 2)),
    ((0, 4), (4, 2)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int32, torch.uint8])
def test_matmul(dtype):
    tensors = [(randn(*shape).abs() * 20).to(dtype) for pair in PAIRS for shape in pair]
    converts(lambda *x: [a @ b for a, b in zip(x[::2], x[1::2])], *tensors)


def test_integers_are_exact():
    converts(lambda a: a @ a.T, torch.tensor([[2**30 + 1, 3], [-5, 2**29 + 7]]))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 1, 3, 4), (0, 4)])
def test_linear(shape):
    def fn(x, w, b):
        return (
            F.linear(x, w, b),
            F.linear(x, w),
            F.linear(x, w[0]),
            F.bilinear(x, x, w[:, None] * w[..., None], b),
        )

    converts(fn, randn(*shape), randn(5, 4), randn(5))


def test_products_with_a_sum():
    def fn(x, a, b):
        return [
            op(*args, beta=beta, alpha=alpha)
            for beta, alpha in [(1, 1), (0.5, -2), (0, 3)]
            for op, *args in [
                (torch.addmm, x, a[0], b[0]),
                (torch.baddbmm, x, a, b),
                (torch.addbmm, x, a, b),
                (torch.addmv, x, a[0], b[0, :, 0]),
            ]
        ]

    converts(fn, torch.tensor([1, math.nan, 2]), randn(2, 3, 4), randn(2, 4, 3))


EQUATIONS = {
    "ij,jk": [(2, 3), (3, 4)],
    "Ba,aA": [(2, 3), (3, 4)],
    "bhqd, bhkd -> bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "i,j->ji": [(2,), (3,)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...j->j": [(2, 3, 4, 5)],
    "ij,ij->i": [(2, 3), (2, 1)],
    "ij,kj->ik": [(1, 3), (1, 3)],
    "ab,bc,cd,->da": [(2, 3), (3, 4), (4, 5), ()],
    "ij,jk->ki": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_einsum(dtype):
    def fn(*tensors):
        given = iter(tensors)
        return [torch.einsum(text, *(next(given) for _ in shapes)) for text, shapes in EQUATIONS.items()]

    converts(fn, *((randn(*shape) * 5).to(dtype) for shapes in EQUATIONS.values() for shape in shapes))


@pytest.mark.parametrize("options", [{}, HALF])
def test_dynamic_sizes(options):
    weight = randn(5, 4)

    def fn(x):
        return F.linear(x, weight), x @ x.mT, x.mT @ x[0], torch.einsum("bik,bil,ok->lob", x, x, weight)

    converts_over(fn, (2, 3, 4), (1, 1, 4), (4, 7, 4), **options)


@pytest.mark.parametrize("options", [{}, HALF])
@pytest.mark.parametrize(("words", "bias"), [(2000, False), (2001, False), (2001, True)])
def test_tied_weights_are_stored_once(words, bias, options):
    model = nn.Sequential(nn.Embedding(words, 64), nn.Linear(64, words, bias=bias))
    model[1].weight = model[0].weight
    m = converts(model, torch.tensor([[0, 1, 2], [3, words - 2, words - 1]]), **options)
    assert m.report.weight_bytes < 1.1 * words * 64 * (2 if options else 4)
