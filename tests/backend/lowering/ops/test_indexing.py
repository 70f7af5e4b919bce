import pytest
import torch
import torch.nn.functional as F

from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers, positions


def indexed(x, i, j):
    signed, rows = i - 3, torch.arange(x.shape[0])
    return (
        *(x[:, signed], x[..., j], x[:, i, j], x[:, i, :, j], x[:, None, i, None, j], x[:, 1, :, signed]),
        *(x[rows, i], x[[0, -1]], x[:, [2, -1], [[0], [1]]], x[:, j.int(), signed.int(), 0], x[:, i[:0]]),
        *(x.index_select(2, i), x.index_select(-1, i[0]), x.take(signed), F.embedding(j, x[0, 0])),
        x.gather(1, i.reshape(-1, 1, 1, 1).expand(-1, 5, 2, 3)),
        x.take_along_dim(j.reshape(1, 1, 1, 2), 3),
    )


def arguments(n, dtype=torch.float32):
    return numbers(n, 3, 4, 5, dtype=dtype), positions(n, below=3), torch.tensor([[2], [0]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_indexing(dtype):
    exactly(indexed, *arguments(4, dtype))


def test_indexing_a_dynamic_batch():
    at_every_size(indexed, arguments, [1, 3, 6])


def test_rank_0():
    def f(x, i):
        return x.gather(0, i), x.gather(0, i.expand(3)), x.index_select(0, i), x.take(i), x[None][i]

    exactly(f, torch.tensor(3.0), torch.tensor(0))


def test_a_constant_mask_selects_a_fixed_number():
    mask = torch.ones(3, 3).triu().bool()
    exactly(lambda x: (x[:, mask].flatten() + 1, x[0].masked_select(mask), x[:, mask[1]]), numbers(2, 3, 3))


def test_masks_of_a_dynamic_size():
    at_every_size(lambda x: x.masked_select(x > 50), lambda n: [numbers(n, 3)], [2, 3, 5])


def test_a_mask_that_is_larger_than_what_it_selects_from():
    exactly(torch.masked_select, numbers(3, 1), numbers(3, 4) > 10)
