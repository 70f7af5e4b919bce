import pytest
import torch
from torch import special

from tests.backend.lowering.ops.values import FLOATS, agrees

GRID = torch.cat([FLOATS, torch.linspace(-12, 12, 961), 1 - torch.logspace(-7, 0, 50)])


@pytest.mark.parametrize(
    "name",
    [
        "erfc",
        "erfcx",
        "erfinv",
        "ndtri",
        "log_ndtr",
        "i0",
        "i0e",
        "i1",
        "i1e",
        "modified_bessel_k0",
        "modified_bessel_k1",
        "scaled_modified_bessel_k0",
        "scaled_modified_bessel_k1",
    ],
)
def test_relative_accuracy(name):
    agrees(getattr(special, name), GRID)


@pytest.mark.parametrize(
    "name", ["gammaln", "digamma", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "spherical_bessel_j0"]
)
def test_functions_with_zeros(name):
    agrees(getattr(special, name), GRID[GRID.abs() != 1e4], atol=2e-6)


def test_polygamma_and_zeta():
    def function(x):
        return *(special.polygamma(n, x) for n in range(4)), special.zeta(x, 1.5), special.zeta(2.5, x)

    agrees(function, GRID[~(GRID.abs() > 100)], atol=1e-5)


def test_integers_and_half_precision():
    agrees(
        lambda n, x: (n.lgamma(), n.erfc(), x.lgamma(), x.erfinv()),
        torch.arange(9),
        torch.rand(9).half(),
        rtol=1e-3,
    )


@pytest.mark.parametrize("name", [name for name in special.__all__ if "_polynomial_" in name])
def test_orthogonal_polynomials(name):
    op, x = getattr(special, name), torch.linspace(-1.5, 1.5, 13)[:, None]
    more = [(x, torch.zeros(12, dtype=torch.int64))]
    agrees(
        lambda x, n: (op(x, n), op(x, 4), op(x, 0), op(0.3, n)), x, torch.arange(-1, 11), atol=2e-5, more=more
    )
