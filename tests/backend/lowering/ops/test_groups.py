import pytest
import torch
import torch.nn.functional as F

from converter import ConversionError
from tests.backend.lowering.ops.exact import at_every_size, exactly, numbers, positions
from tests.support import converts


def test_repeats_and_one_hot():
    def f(x, counts):
        return (
            *(x.repeat_interleave(2), x.repeat_interleave(3, 0), x.repeat_interleave(x.shape[0], -1)),
            *(x.repeat_interleave(counts, 1, output_size=5), F.one_hot(x, 4)),
        )

    at_every_size(f, lambda n: [positions(n, 3, below=4), torch.tensor([2, 0, 3])], [1, 2, 5])


def test_constant_repeats():
    exactly(lambda x: x.repeat_interleave(torch.tensor([2, 0, 3]), 1).flatten() + 1, numbers(2, 3))


@pytest.mark.parametrize("f", [F.one_hot, lambda x: x.repeat_interleave(x)])
def test_sizes_that_depend_on_values_are_refused(f):
    with pytest.raises(ConversionError, match="depends on the"):
        exactly(f, positions(4, below=3))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    weight = numbers(5, 3) - 70

    def f(index, offsets):
        flat, scales = index.flatten(), index.float() if mode == "sum" else None
        return (
            F.embedding_bag(index, weight, mode=mode, per_sample_weights=scales, padding_idx=-1),
            F.embedding_bag(flat, weight, offsets, mode=mode, padding_idx=1),
            F.embedding_bag(flat[:4], weight, offsets, mode=mode, include_last_offset=True),
        )

    def make(n):
        return positions(n, 4, below=5), torch.tensor([0, 1, 1, 4])

    exactly(f, *make(3))
    at_every_size(f, make, [1, 2, 4])


def test_counting():
    def f(x):
        return (x > 50).nonzero_static(size=7), x.histc(4, 20, 80), x.histc(3), x[0, :1].histc(3)

    at_every_size(f, lambda n: [numbers(n, 3)], [1, 3, 8])


def test_max_norm_rescales_the_rows_that_are_used():
    def f(weight, index):
        weight = weight.clone()
        return F.embedding(index, weight, max_norm=80.0), weight

    converts(f, numbers(6, 3), positions(2, 2, below=6), tolerance=1e-6)
