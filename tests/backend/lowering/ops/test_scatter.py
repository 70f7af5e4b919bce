import math

import pytest
import torch
import torch.nn.functional as F

from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers, positions
from tests.support import converts


def put(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def scattered(x, index, source):
    i, rows = index[:, 0], source[:, :4]
    return (
        *(x.scatter(0, index, source), x.scatter(0, index, 1), x.scatter_add(0, index, source)),
        *(x.index_copy(0, i, rows), x.index_add(0, i, rows), x.index_fill(1, i - 3, 1)),
        x.put(i - 3, source[:, 0], accumulate=True),
        x.index_put((i, i - 3), source[:, 0], accumulate=True),
        put(x, (slice(None), i), source[:, :3].T),
        put(x[:, None], (index, slice(None), i[:, None]), source[:, :1, None]),
    )


def arguments(n, dtype=torch.float32):
    return numbers(3, 4, dtype=dtype), positions(n, 2, below=3), numbers(n, 5, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_repeated_indices(dtype):
    exactly(scattered, *arguments(7, dtype))


def test_a_dynamic_number_of_indices():
    at_every_size(scattered, arguments, [1, 4, 9])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("include_self", [True, False])
def test_reductions(dtype, include_self):
    x, source = numbers(2, 6, dtype=dtype, below=7) - 3, numbers(2, 9, dtype=dtype, below=9) - 4
    if dtype.is_floating_point:
        source[0, 0], source[1, 1] = math.nan, math.inf

    def f(x, index, source):
        kinds = ("sum", "prod", "mean", "amax", "amin")
        rows = x.index_reduce(1, index[0], source, "mean", include_self=include_self)
        return rows, [x.scatter_reduce(1, index, source, kind, include_self=include_self) for kind in kinds]

    exactly(f, x, positions(2, 9, below=4), source)


def test_constant_indices_need_no_sorting():
    def f(x, source):
        return put(x, [2, 0, -1], source), x.index_add(0, torch.tensor([1, 1, 3]), source, alpha=2)

    assert exactly(f, numbers(4, 2), numbers(3, 2)).report.layers < 60


def test_rank_0_and_empty():
    def f(x, i, v):
        none = i[None][:0]
        return x.scatter(0, i, v), x.scatter_add(0, i, v), x.index_add(0, i, v), put(x[None], none, v)

    exactly(f, torch.tensor(3.0), torch.tensor(0), torch.tensor(5.0))


def test_memory_does_not_grow_with_the_square():
    def f(x, i, source):
        return x.scatter_add(0, i[:, None].expand_as(source), source)

    m = exactly(f, numbers(3000, 8), positions(3000, below=3000), numbers(3000, 8))
    assert m.report.activation_bytes < 20 * 3000 * 8 * 4


def masked(x, source):
    mask, rows = x > 50, x[:, 0] > 50
    y, z = x.clone(), x.clone()
    y[mask] += 1
    z[rows] = z[rows] * source[0] - x[rows].sqrt().floor()
    return (
        *(y, z, put(x, mask, 0), put(x, rows, source[0]), put(x, mask, source[mask])),
        put(x, (slice(None), x[0] > 50), source[:, :1]),
        x.index_put((mask,), source[0, 0], accumulate=True),
        x.masked_scatter(mask, source),
        x.masked_scatter(mask[0], source),
    )


def test_masks():
    exactly(masked, numbers(5, 4), numbers(5, 4, below=9))


def test_masks_with_a_dynamic_batch():
    at_every_size(masked, lambda n: [numbers(n, 4), numbers(n, 4, below=9)], [1, 3, 6])


def test_one_value_for_each_selected_row():
    exactly(put, numbers(4, 2), torch.tensor([True, False, True, True]), numbers(3, 2))


def test_a_mask_whose_selection_is_reduced():
    exactly(lambda x: put(x, x > 50, x[x > 50] - x[x > 50].min()), numbers(4, 3))


def test_max_unpool():
    def f(x):
        return F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), 3, 2)

    converts(f, numbers(2, 2, 7, 7))
