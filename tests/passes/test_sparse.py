import pytest
import torch

from converter.passes import sparse
from tests.support import converts

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("stored_whole", [True, False])
def test_products_with_a_fixed_matrix(stored_whole, monkeypatch):
    if not stored_whole:
        monkeypatch.setattr(sparse, "_MOST_DENSE", 0)
    a = (torch.randn(30, 20) * (torch.rand(30, 20) < 0.02)).to_sparse()

    def fn(x, y):
        return a @ x, torch.mm(a.t(), y), y.T @ a, a.mv(x[:, 0]), torch.sparse.addmm(y, a, x, beta=2, alpha=3)

    converts(fn, torch.randn(20, 3), torch.randn(30, 3))


def test_a_matrix_that_is_built_from_the_inputs():
    def fn(edges, weights, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights.exp(), (6, 6)), x)

    converts(fn, torch.randint(6, (2, 20)), torch.randn(20), torch.randn(6, 3))
