import pytest
import torch
from torch import linalg

from converter import to_trt
from tests.cases.case import Fn
from tests.support import assert_near, converts


def with_spectra(height, width):
    """Matrices whose singular values are distinct, equal, partly zero, all zero, far apart, huge and tiny."""
    count = min(height, width)
    steps = torch.arange(1.0, count + 1)
    spectra = torch.stack(
        [steps, steps**0, steps * (steps % 2), steps * 0, 0.1**steps, steps * 1e25, steps * 1e-25]
    )
    u, v = (linalg.qr(torch.randn(len(spectra), size, count)).Q for size in (height, width))
    return u * spectra[:, None] @ v.mT


def assert_each_near(found, expected):
    for pair in zip(found, expected):
        assert_near(*pair, 2e-5)


@pytest.mark.parametrize("shape", [(3, 3), (7, 2), (4, 9), (34, 33)])
def test_svd(shape):
    a = with_spectra(*shape)
    u, s, vh = to_trt(Fn(linalg.svd).eval(), a, verify=False).simulate(a)
    assert_each_near(s, linalg.svdvals(a))
    assert_each_near(u[..., : s.shape[1]] * s[:, None] @ vh[:, : s.shape[1]], a)
    for basis in (u, vh):
        assert_near(basis.mT @ basis, torch.eye(basis.shape[1]).expand_as(basis), 2e-5)


@pytest.mark.parametrize("size", [2, 11])
def test_eigh(size):
    a = with_spectra(size, size)
    a = torch.cat([a + a.mT, torch.eye(size)[None], torch.eye(size).flip(0)[None]])
    values, vectors = to_trt(Fn(linalg.eigh).eval(), a, verify=False).simulate(a)
    assert_each_near(values, linalg.eigvalsh(a))
    assert_each_near(vectors * values[:, None] @ vectors.mT, a)
    assert_near(vectors.mT @ vectors, torch.eye(size).expand_as(vectors), 2e-5)


def test_vectors_are_verified_up_to_their_signs():
    model, a = Fn(lambda a: (linalg.svd(a).Vh[:, -1], linalg.eigh(a.mT @ a)[1])).eval(), torch.randn(16, 5, 3)
    m = to_trt(model, a)
    assert m.report.verification.shapes
    assert_near([x.abs() for x in m.simulate(a)], [x.abs() for x in model(a)])


def test_the_least_squares_of_a_matrix_without_full_rank():
    a, b = with_spectra(6, 4)[:4], torch.randn(4, 6, 2)
    converts(lambda a, b: (linalg.pinv(a), linalg.lstsq(a, b, driver="gelsd").solution), a, b)


def test_large_systems_take_no_more_layers():
    def layers(size):
        a, b = torch.randn(2, size, size) + size**0.5 * 2 * torch.eye(size), torch.randn(size, 3)
        return converts(lambda a, b: (linalg.solve(a, b), linalg.cholesky(a @ a.mT)), a, b).report.layers

    assert layers(12) == layers(70)
