"""Models that `torch.ao` has converted, against their own integer kernels."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torchvision.models import quantization as zoo

from converter import to_trt
from converter.core.errors import CaptureError
from tests.cases.case import Net

pytestmark = pytest.mark.filterwarnings("ignore")


def calibrated(model, x, qconfig):
    model.qconfig = qconfig
    model = ao.prepare(model.eval())
    model(x)
    return ao.convert(model)


def assert_within_steps(m, model, x, steps=1):
    expected = model(x)
    step = expected.unique().diff().min()
    assert (m.simulate(x) - expected).abs().max() <= (steps + 0.01) * step


def test_fx_graph_mode_with_sums_pools_and_joins():
    def fn(m, x):
        y = m.norm(m.first(x)).relu()
        y = torch.cat([m.second(y) + y, nn.functional.hardswish(y)], 1)
        y = nn.functional.avg_pool2d(nn.functional.max_pool2d(m.up(y), 2), 2)
        return m.head(m.line(y.flatten(2)).flatten(1))

    parts = {
        "first": nn.Conv2d(3, 8, 3),
        "norm": nn.BatchNorm2d(8),
        "second": nn.Conv2d(8, 8, 3, 1, 1, groups=2),
    }
    parts |= {
        "up": nn.ConvTranspose2d(16, 16, 2, 2),
        "line": nn.Conv1d(16, 8, 3, 2, 1),
        "head": nn.Linear(64, 64),
    }
    model, x = Net(fn, **parts).eval(), torch.randn(8, 3, 10, 10)
    model = quantize_fx.prepare_fx(_Traceable(model), ao.get_default_qconfig_mapping("x86"), (x,))
    model(x)
    model = quantize_fx.convert_fx(model)
    assert_within_steps(to_trt(model, x), model, x)


class _Traceable(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2_x0_5"])
def test_torchvisions_quantized_models(name):
    model, x = getattr(zoo, name)(num_classes=200).eval(), torch.randn(2, 3, 64, 64)
    model.fuse_model()
    model = calibrated(model, x, ao.get_default_qconfig("x86"))
    assert_within_steps(to_trt(model, x), model, x, steps=3)


@pytest.mark.parametrize("dtype", [torch.qint8, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_dynamic_quantization(kind, dtype):
    layers = {"recurrent": kind(6, 8, 2, batch_first=True, bidirectional=True), "head": nn.Linear(16, 4)}
    plain, x = Net(lambda m, x: m.head(m.recurrent(x)[0]), **layers).eval(), torch.randn(2, 6, 6)
    model = ao.quantize_dynamic(plain, dtype=dtype)
    error = (to_trt(model, x).simulate(x) - model(x)).norm()
    assert error < 0.1 * (plain(x) - model(x)).norm()


def test_an_operator_with_no_float_form_is_named():
    model = calibrated(
        nn.Sequential(ao.QuantStub(), nn.PReLU(), ao.DeQuantStub()), torch.randn(4, 4), ao.default_qconfig
    )
    with pytest.raises(CaptureError, match=r"quantized\.prelu") as error:
        to_trt(model, (4, 4))
    assert "fallback" not in str(error.value)
