import pytest
import torch
import torch.nn.functional as F
from torch import linalg

from converter import ConversionError, Input, to_trt
from tests.backend.lowering.ops.values import agrees
from tests.cases.case import Fn


def matrices(*shape):
    """Well conditioned, and in need of pivoting."""
    torch.manual_seed(0)
    return (torch.randn(*shape, shape[-1]) * 0.3 + 2 * torch.eye(shape[-1])).roll(1, -2)


def test_determinants_inverses_and_solutions():
    def function(a, b):
        solutions = linalg.solve(a, b), linalg.solve(a, b[..., 0]), linalg.solve(a, b.mT, left=False)
        return a.det(), a.slogdet(), a.inverse(), solutions

    agrees(function, matrices(2, 3), torch.randn(2, 3, 2), atol=1e-6)


def test_a_dynamic_batch():
    shapes, more = [Input(min=(1, 4, 4), max=(5, 4, 4))], [(matrices(1, 4),), (matrices(5, 4),)]
    agrees(lambda a: (a.inverse(), a.det()), matrices(2, 4), shapes=shapes, more=more, atol=1e-6)


def test_factors():
    def function(a):
        factor = linalg.cholesky(a @ a.T)
        return linalg.lu(a[:, :2]), linalg.lu_factor(a), factor, factor.cholesky_inverse()

    agrees(function, matrices(3), atol=1e-6)


def test_failures_are_reported_in_info():
    singular = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 1]], [[2, 1], [1, 2]]])
    agrees(lambda a: (a.det(), linalg.inv_ex(a).info, linalg.cholesky_ex(a).info), singular)


def test_a_matrix_of_dynamic_size_is_refused():
    square = Input(min=(2, 2), max=(9, 9), axes={0: "n", 1: "n"})
    with pytest.raises(ConversionError, match=r"fixed size|fixes it"):
        to_trt(Fn(torch.inverse).eval(), square)


@pytest.mark.parametrize("p", [0, 1, 2, 3.5, torch.inf])
def test_distances(p):
    agrees(lambda x, y: (torch.cdist(x, y, p), F.pdist(y, p)), torch.randn(2, 3, 4), torch.randn(5, 4))
