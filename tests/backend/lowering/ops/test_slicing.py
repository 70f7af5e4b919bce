import pytest
import torch

from converter import ConversionError
from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers


def sliced(x):
    return (
        *(x[1:], x[:-1], x[-3:], x[:4], x[2:5], x[::2], x[1::3], x[-100:100], x[-4:3], x[:, 5:2]),
        *(x[0], x[-1], x[x.shape[0] // 2], x[: x.shape[0] // 2], x[x.shape[0] - 3 :], x[:, -2]),
        *(x.narrow(1, -3, 2), x.unbind(1), x.split(4, 1), x.split([1, 0, 5], 1), x.chunk(4, -1)),
        *(x.tensor_split(3), x.flip(0), x.flip(-1, 0), x.roll(3), x.roll((-7, 2, 1), (0, 1, 0))),
        x.slice_scatter(x[:-1], 0, 1),
        x.slice_scatter(x[:, :2], 1, 2, 4),
        x.slice_scatter(x[:, 3:], 1, 1, None, 2),
        x.slice_scatter(x.flip(1)[::2], 0, None, None, 2),
        x.select_scatter(x[0], 0, -1),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_slices(dtype):
    exactly(sliced, numbers(7, 6, dtype=dtype))


def test_slices_of_a_dynamic_axis():
    at_every_size(sliced, lambda n: [numbers(n, 6)], [1, 2, 3, 4, 7, 8])


def test_a_constant_cut_to_a_dynamic_length():
    table = numbers(16, 2)
    at_every_size(
        lambda x: (table[: x.shape[0]] + x, table[-x.shape[0] :]), lambda n: [numbers(n, 2)], [1, 4, 16]
    )


def test_a_replacement_that_fits_only_some_sizes_is_refused():
    with pytest.raises(ConversionError, match="fails in PyTorch"):
        at_every_size(lambda x: x.slice_scatter(x * 2, 0, 0, 4), lambda n: [numbers(n, 2)], [2, 3, 6])


def test_rank_0_and_empty():
    def f(x, e):
        return x.flip(0), x.roll(1), e.flip(0, 1), e.roll(1, 0), e[1:], e[:, 1], e.chunk(2), e.split(2)

    exactly(f, torch.tensor(3.0), torch.empty(0, 3))


def test_positions_read_from_a_tensor():
    def f(x, i):
        y = x.clone()
        y[:, i] = x[:, 0]
        return x[i], x[:, i.item()], x.narrow(0, i, 2), x.roll(i.item(), 1), y

    m = exactly(f, numbers(5, 6), torch.tensor(1))
    for got, want in zip(m.simulate(numbers(5, 6), torch.tensor(-3)), f(numbers(5, 6), torch.tensor(-3))):
        assert torch.equal(got, want)
