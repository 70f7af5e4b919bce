import pytest
import torch.nn.functional as F

from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers


def diagonals(x):
    return (
        *(x.diagonal(), x.diagonal(2, -1, 0), x.diagonal(-9, 1, 2), x.tril(-1), x.permute(1, 2, 0).triu(1)),
        *(x.diag_embed(1, 0, 2), x[:, 0, 0].diag(), x.diagonal_scatter(x.flip(0).diagonal(-1), -1)),
        *(x.unfold(1, 2, 1), x.unfold(-1, 2, 2)),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_diagonals_and_triangles(dtype):
    exactly(diagonals, numbers(4, 3, 5, dtype=dtype))


def test_dynamic_diagonals():
    at_every_size(diagonals, lambda n: [numbers(n, 3, 5)], [1, 4, 8])


def columns(x):
    results = [x.unfold(-1, 3, 2)]
    for settings in [(2, 1, 0, 2), (3, 1, 1, 1), ((2, 3), (2, 1), (0, 2), (3, 2))]:
        patches = F.unfold(x, *settings)
        results += [patches, F.fold(patches, x.shape[-2:], *settings)]
    return results


@pytest.mark.parametrize("shape", [(2, 3, 7, 6), (2, 5, 5)])
def test_unfold_and_fold(shape):
    exactly(columns, numbers(*shape))


def test_unfold_and_fold_of_dynamic_images():
    at_every_size(columns, lambda n: [numbers(2, 2, n, 6)], [3, 6, 9])
