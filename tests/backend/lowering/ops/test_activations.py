import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backend.lowering.ops.values import FLOATS, agrees, layers_of
from tests.support import converts

FINITE = torch.cat([FLOATS[FLOATS.isfinite()], torch.linspace(-8, 8, 161)])


@pytest.mark.parametrize(
    "module",
    [
        *(nn.ReLU(), nn.LeakyReLU(0.2), nn.PReLU(), nn.RReLU(), nn.Threshold(0.5, -2), nn.SiLU(), nn.Mish()),
        *(nn.ELU(0.7), nn.SELU(), nn.CELU(2), nn.CELU(-3), nn.GELU(), nn.GELU("tanh"), nn.Softsign()),
        *(nn.Softplus(), nn.Softplus(3, 2), nn.LogSigmoid(), nn.Hardsigmoid(), nn.Hardswish()),
        *(nn.Hardshrink(), nn.Softshrink(), nn.Tanhshrink()),
    ],
    ids=repr,
)
def test_values_and_nan(module):
    agrees(module.eval().requires_grad_(False), torch.cat([FINITE, torch.tensor([torch.nan])]), atol=1e-6)


def test_clips():
    x, n = torch.cat([FINITE, torch.tensor([torch.nan])]), torch.arange(-9, 9)
    agrees(lambda x, n: (F.relu6(x), F.hardtanh(x, -2, 0.5), F.relu6(n), n.relu()), x, n)


def test_the_far_tail_keeps_its_digits():
    agrees(lambda x: (F.softplus(x), F.logsigmoid(-x), F.mish(x)), torch.linspace(-60, -5, 30))


def test_channels():
    agrees(lambda x, w: (F.prelu(x, w), F.glu(x, 1), F.glu(x)), torch.randn(2, 4, 6), torch.randn(4))


@pytest.mark.parametrize(
    ("module", "count"), [(nn.ReLU6(), 1), (nn.GELU(), 1), (nn.SiLU(), 2), (nn.Hardswish(), 2)]
)
def test_common_activations_stay_fusable(module, count):
    m = converts(nn.Sequential(nn.Conv2d(2, 2, 1), module), torch.randn(1, 2, 3, 3))
    assert len(layers_of(m)) == 1 + count


def test_relu6_after_a_matrix_product_is_not_a_clip():
    m = converts(nn.Sequential(nn.Linear(4, 4), nn.ReLU6()), torch.randn(2, 3, 4) * 20)
    assert "ACTIVATION" not in [layer.kind for layer in layers_of(m)]
