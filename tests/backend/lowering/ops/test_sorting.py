import math

import pytest
import torch

from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers
from tests.support import converts

MOST = torch.finfo(torch.float32).max
EDGES = torch.tensor([math.nan, math.inf, MOST, 1 + 2**-23, 1, 0.0, -0.0, 1e-45, -MOST, -math.inf, math.nan])


def ordered(x):
    return (
        *(x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.argsort(dim=0, stable=True)),
        x.msort(),
    )


def statistics(x):
    return x.median(0), x.nanmedian(0, keepdim=True), x.median(), x.nanmedian(), x.kthvalue(1, 0).values


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
def test_ties_keep_their_order(dtype):
    exactly(ordered, numbers(9, 5, dtype=dtype, below=4))


def test_nan_infinity_and_neighbouring_numbers():
    x = torch.stack([EDGES, EDGES.flip(0), EDGES.nan_to_num(3)], 1)
    exactly(lambda x: (ordered(x), statistics(x), x.topk(4, 0).values, x.topk(2, 0, False).values), x)


def test_the_ends_of_int64():
    exactly(ordered, torch.tensor([2**63 - 1, 0, -(2**63), 2**53 + 1, 2**53]))


def test_a_dynamic_axis():
    def f(x):
        return ordered(x), statistics(x), x.mode(0), x.topk((x.shape[0] + 1) // 2, 0).values

    at_every_size(f, lambda n: [numbers(n, 3, below=4)], [1, 4, 9])


def test_more_than_tensorrt_sorts():
    x = numbers(2, 9001, below=500)
    x[0, 5 : 5 + len(EDGES)] = EDGES
    exactly(lambda x: x.sort(descending=True, stable=True), x)


def test_a_dynamic_axis_longer_than_tensorrt_sorts():
    at_every_size(lambda x: x.sort(stable=True), lambda n: [numbers(n, dtype=torch.int64)], [1, 7, 4001])


def test_rank_0_and_empty():
    def f(x, e):
        return ordered(x), statistics(x), x.mode(), x.topk(1), ordered(e), e.median(), x[None].topk(0)

    exactly(f, torch.tensor(3.0), torch.empty(0, 3))


def test_quantiles():
    def f(x, q):
        return (
            x.quantile(0.3, 1),
            x.nanquantile(q, 0, keepdim=True),
            x.quantile(q, 0, interpolation="nearest"),
        )

    x = numbers(6, 5)
    x[1, 2] = math.nan
    converts(f, x, torch.tensor([0, 0.5, 0.9]), tolerance=1e-6)


def test_searching():
    def f(x, values):
        rows, order = x.sort()
        return (
            *(torch.searchsorted(rows, values), torch.searchsorted(x, values, side="right", sorter=order)),
            *(torch.bucketize(values, rows[0], right=True, out_int32=True), torch.searchsorted(rows[0], 4)),
            *(torch.isin(values, x), torch.isin(values, x[0, :3], invert=True), torch.isin(3, x)),
            torch.bucketize(values, rows[0, :0]),
        )

    values = torch.cat([numbers(3, 6, below=30) - 2, EDGES.expand(3, -1)], 1)
    at_every_size(f, lambda n: [numbers(3, n, below=25), values], [1, 8, 15])
