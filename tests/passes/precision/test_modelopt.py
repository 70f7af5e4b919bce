import pytest
import torch
from torch import nn

from converter import to_trt

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("recipe", "format"),
    [
        ("INT8_SMOOTHQUANT_CFG", "int8"),
        ("FP8_DEFAULT_CFG", "fp8"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "fp32"),
    ],
)
def test_its_own_scales_are_kept(recipe, format):
    import modelopt.torch.quantization as mtq

    model, x = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 32)).eval(), torch.randn(16, 128)
    x[:, 3] *= 30
    plain = model(x)
    model = mtq.quantize(model, getattr(mtq, recipe), lambda m: m(x))
    m = to_trt(model, x, target="sm89")
    assert set(m.report.matrix_flops) == {format}
    assert (m.simulate(x) - model(x)).norm() < 0.1 * (plain - model(x)).norm()
