"""What keeps a quantized model accurate: smoothing, bias correction and tuning."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from converter import ConversionWarning, Input, InputError, VerificationError, to_trt
from converter.cli import main
from converter.passes.precision import scheme, tuning
from tests.cases import case
from tests.passes.precision.models import SHAPE, Net, batches, layers, off_by

pytestmark = pytest.mark.filterwarnings("ignore:NVIDIA lists int8", "ignore:The quantized model is far")


def int8(model, shape, data=None, **options):
    torch.manual_seed(1)
    return to_trt(model, shape, precision="int8", calibration=data or batches(shape, 4), **options)


def loud_norm(residual):
    """As in a trained transformer, a few channels of a norm are far louder than the rest."""
    model = case.Net(
        lambda m, x: m.a(y := m.norm(x)) + m.b(y) + (y.tanh() if residual else 0),
        norm=nn.LayerNorm(32),
        a=nn.Linear(32, 32),
        b=nn.Linear(32, 32),
    )
    model.norm.weight.data[:2] *= 60
    for layer in (model.a, model.b):
        layer.weight.data[:, :2] /= 60
    return model.eval(), (4, 8, 32)


def loud_stream():
    """The loud channel runs through a residual sum, pooling and a depthwise convolution."""
    model = Net()
    model.last = nn.Conv2d(8, 8, 3, groups=8)
    for maker in (model.stem, model.block.bn, model.last):
        maker.bias.data[0] = 60
    model.stem.weight.data[0] *= 60
    model.block.conv1.weight.data[:, 0] /= 60
    model.head.weight.data[:, 0] /= 60
    return model.eval(), SHAPE


@pytest.mark.parametrize(
    ("make", "products"), [(lambda: loud_norm(False), 0), (lambda: loud_norm(True), 1), (loud_stream, 0)]
)
def test_smoothing_evens_out_loud_channels(make, products, monkeypatch):
    model, shape = make()
    smoothed, x = int8(model, shape), torch.randn(shape)
    monkeypatch.setattr(scheme, "smooth", lambda *args: None)
    plain = int8(model, shape, max_error=1)
    assert off_by(smoothed, model, x) < off_by(plain, model, x) / 2.5
    assert len(layers(smoothed, "ELEMENTWISE")) == len(layers(plain, "ELEMENTWISE")) + products


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(64, 16, bias=False), (64, 64)),
        (lambda: nn.Conv2d(32, 16, 3, groups=2), (2, 32, 8, 8)),
        (lambda: case.Net(lambda m, x: m.b.addmm(x, m.w), w=torch.randn(64, 8), b=torch.zeros(8)), (64, 64)),
    ],
)
def test_bias_correction_removes_the_mean_error(layer, shape, monkeypatch):
    model, data = layer().eval(), [torch.rand(shape) + 4 for _ in range(4)]

    def mean_error():
        with torch.no_grad():
            error = int8(model, shape, data).simulate(data[0]) - model(data[0])
        return error.transpose(0, 1).flatten(1).mean(1).norm()

    corrected = mean_error()
    monkeypatch.setattr(scheme, "correct_bias", lambda *args: None)
    assert corrected < mean_error() / 3


class Fragile(nn.Module):
    """`fine` reads small differences between large values, which int8 loses however it is scaled."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fine, self.last = (nn.Linear(32, 32) for _ in range(3))
        self.side = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        self.fine.weight.data -= self.fine.weight.data.mean(1, keepdim=True)
        self.eval()

    def forward(self, x):
        return self.last(self.fine(self.first(x) + 40 * x[:, :1])) + self.side(x) / 9


def test_tuning_pins_the_fewest_layers_and_its_pins_can_be_passed_back():
    model, shape = Fragile(), (8, 32)
    with pytest.raises(VerificationError, match="too far"):
        int8(model, shape, max_error=0.03)
    m = int8(model, shape, max_error=0.03, tune=True)
    assert m.report.pins == {"fine": "fp16"} and "module_precision={'fine': 'fp16'}" in str(m.report)
    again, x = int8(model, shape, module_precision=m.report.pins), torch.randn(shape)
    assert again.simulate(x).equal(m.simulate(x)) and off_by(m, model, x) < 0.08
    assert int8(model, shape, max_error=0.9, tune=True).report.pins == {}
    with pytest.warns(ConversionWarning, match="reaches only .* pinned modules"):
        own = int8(model, shape, max_error=0.03, tune=True, module_precision={"side": "fp32"})
    assert own.report.pins.items() >= {"side": "fp32", "fine": "fp16"}.items()


def test_the_limit_is_met_on_data_that_did_not_rank(monkeypatch):
    ranked, harm = [], tuning._harm
    monkeypatch.setattr(
        tuning, "_harm", lambda module, samples, how: ranked.extend(samples) or harm(module, samples, how)
    )
    data = batches((8, 32), 4)
    for quiet in data[::2]:  # on these `fine` does little harm
        quiet[:, 0] = 0
        quiet[:, 1:] *= 30
    assert int8(Fragile(), (8, 32), data, max_error=0.1, tune=True).report.pins
    assert ranked and not any(sample[0][:, 0].any() for sample in ranked)


def test_tuning_a_residual_network_and_weights_alone():
    m = int8(Net(), SHAPE, max_error=0.002, tune=True, memory_budget="16MiB")
    assert m.report.pins and m.report.verification.distance <= 0.002
    model, options = (
        nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).eval(),
        {"max_error": 0.035, "tune": True},
    )
    m = to_trt(model, (8, 64), weight_only="int4", calibration=batches((8, 64), 4), **options)
    assert 0 < len(m.report.pins) < 3 and set(m.report.pins.values()) == {"fp32"}


def test_a_pin_adds_no_quantizer_to_a_sum_of_two_convolutions():
    convolutions = {name: nn.Conv2d(3, 3, 1) for name in "abc"}
    model = case.Net(lambda m, x: m.c(m.a(x) + m.b(x)), **convolutions).eval()
    assert [
        len(layers(int8(model, SHAPE, module_precision=pins), "QUANTIZE")) for pins in (None, {"a": "fp16"})
    ] == [3, 2]


def test_tuning_spares_a_residual_alone_by_pinning_the_activation_after_its_sum():
    """The stream is far louder in its first channel than in the one that the head reads."""

    def block(m, x):
        y = m.relu(m.inner(x.tanh()) + x)
        return y[:, 1:], m.head(y) * 1e-6 + 1

    torch.manual_seed(0)
    model = case.Net(block, inner=nn.Conv2d(3, 3, 1), relu=nn.ReLU(), head=nn.Conv2d(3, 3, 1)).eval()
    data = [x * torch.tensor([100.0, 1, 1])[:, None, None] for x in batches(SHAPE, 4)]
    m = int8(model, SHAPE, data, max_error=0.02, tune=True)
    assert m.report.pins == {"relu": "fp16"} and m.report.matrix_flops == {"int8": 1}
    again = int8(model, SHAPE, data, module_precision=m.report.pins)
    assert torch.equal(again.simulate(data[0])[0], m.simulate(data[0])[0])


def test_the_flag(tmp_path, capsys):
    np.save(tmp_path / "x.npy", torch.randn(32, 32).numpy())
    flags = f"--precision int8 --calibration {tmp_path} --max-error 0.03 --tune --json".split()
    assert main(["convert", f"{__name__}:Fragile", "-i", "8x32", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["pins"] == {"fine": "fp16"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8", "calibration": batches()}, "needs max_error="),
        ({"precision": "fp16", "calibration": batches(), "max_error": 0.1}, "needs max_error="),
        ({"precision": "int8", "calibration": batches(count=1), "max_error": 0.1}, "at least two batches"),
    ],
)
def test_what_tuning_needs(options, message):
    with pytest.raises(InputError, match=message):
        to_trt(Net(), SHAPE, tune=True, **options)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize(
    ("format", "stored", "size", "limit"),
    [("fp8", "float8_e4m3fn", 1.15, 0.05), ("fp4", "float4", 0.7, 0.16)],
)
def test_weights_in_small_floats(format, stored, size, limit, precision):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 250), nn.Linear(250, 2)).eval()
    m = to_trt(model, Input(min=(1, 256), max=(5, 256)), precision=precision, weight_only=format)
    assert m.report.weight_bytes < size * sum(p.numel() for p in model.parameters())
    assert stored in [layer.inputs[0].dtype for layer in layers(m, "DEQUANTIZE")]
    assert off_by(m, model, torch.randn(3, 256)) < limit
    with pytest.raises(InputError, match=f"sm86 has no {format}"):
        to_trt(model, (1, 256), weight_only=format, target="sm86")


def test_an_option_that_reaches_under_half_of_the_weights_warns():
    model = nn.Sequential(nn.Embedding(192, 64), nn.Linear(64, 64)).eval()
    with pytest.warns(ConversionWarning, match=r"int8 reaches only 25% of the weights.*aten.embedding"):
        to_trt(model, torch.arange(4), weight_only="int8")
