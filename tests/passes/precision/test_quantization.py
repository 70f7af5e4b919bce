import math
import warnings

import pytest
import torch
from torch import nn

from converter import ConversionWarning, Input, VerificationError, load, to_trt, verify
from converter.backend.lowering import registry
from converter.passes.precision.histogram import Histogram
from converter.passes.precision.ops import DEQUANTIZE, FAKE_QUANTIZE
from converter.simulator.dtypes import decode
from tests.cases.case import Fn
from tests.fake_device.machines import machine
from tests.passes.precision.models import SHAPE, Loud, Net, batches, dtypes, layers, maker, off_by


def scales(m, kind):
    return [decode(maker(m, layer.inputs[1]).weights["weights"]).float() for layer in layers(m, kind)]


def int8(model, shape=SHAPE, **options):
    return to_trt(model, shape, precision="int8", calibration=batches(shape), **options)


@pytest.mark.parametrize(("precision", "storage"), [("int8", "int8"), ("fp8", "float8_e4m3fn")])
def test_q_dq_sits_where_tensorrt_fuses_it(precision, storage):
    model, shape = Net(width=32, inputs=32), (2, 32, 12, 12)
    m = to_trt(model, shape, precision=precision, calibration=batches(shape))
    assert 1e-4 < off_by(m, model, torch.randn(shape)) < 0.05
    assert 1e-4 < m.report.verification.distance < 0.05 and "distance from the original" in str(m.report)
    for layer in (*layers(m, "CONVOLUTION"), *layers(m, "MATRIX_MULTIPLY")):
        x, weight = (maker(m, wire) for wire in layer.inputs[:2])
        assert (x.kind, weight.kind) == ("DEQUANTIZE", "DEQUANTIZE")
        assert weight.inputs[0].dtype == storage
    (residual,) = (layer for layer in layers(m, "ELEMENTWISE") if layer.name == "block/add")
    assert maker(m, residual.inputs[1]).kind == "DEQUANTIZE"
    assert not [k.name for k in m.report.kernels if k.flops and "float32" in k.results[0]]
    assert dtypes(m, "QUANTIZE") == [storage] * 5  # the block's input serves both its branches
    assert m.report.matrix_flops == {precision: 1.0}
    assert precision == "int8" or m.engines[0].targets[0] == "sm89"


def test_int8_has_a_quarter_of_the_weight_bytes():
    model = Net(width=128)
    assert int8(model, verify=False).report.weight_bytes < 0.3 * to_trt(model, SHAPE).report.weight_bytes


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(64, 128)), nn.Parameter(torch.randn(128, 6))
        self.bias = nn.Parameter(torch.randn(128))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.a) @ self.b


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (2, 4, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (1, 2, 4, 4, 4)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 8, 8)),
    "one output": (lambda: nn.Linear(7, 1), (4, 9, 7)),
    "matmul": (Products, (8, 64)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_every_weighted_layer_is_quantized(kind):
    make, shape = LAYERS[kind]
    m = int8(make().eval(), shape)
    assert m.report.matrix_flops == {"int8": 1.0} and m.report.verification.distance < 0.03


def test_standard_tensorrt_gets_a_scale_for_each_channel():
    with machine("h100", gpu=("A10", 8, 6)):
        m = int8(Net(), verify=False)
    for layer in layers(m, "CONVOLUTION"):
        weight = maker(m, layer.inputs[1])
        assert weight.inputs[1].shape == weight.inputs[0].shape[:1]
    (residual,) = (layer for layer in layers(m, "ELEMENTWISE") if layer.name == "block/add")
    assert [maker(m, wire).kind for wire in residual.inputs] == ["CONVOLUTION", "DEQUANTIZE"]


@pytest.mark.parametrize(
    ("precision", "layer"),
    [
        ("int8", nn.ConvTranspose2d(32, 32, 3, stride=2)),
        ("int8", nn.Conv2d(32, 32, 3, groups=16)),
        ("fp8", nn.Conv2d(32, 32, 3, groups=32)),
        ("fp8", nn.Conv2d(32, 32, 7)),
        ("fp8", nn.Conv2d(32, 16, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
def test_a_convolution_that_has_no_such_kernel_stays_in_fp16(precision, layer):
    model, shape = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(), layer).eval(), (1, 32, 8, 8)
    m = to_trt(model, shape, precision=precision, calibration=batches(shape))
    assert set(m.report.matrix_flops) == {precision, "fp16"} and len(layers(m, "QUANTIZE")) == 1
    assert f"no {precision} kernel" in str(m.report)


def test_the_largest_inputs_do_not_overflow_a_quantized_product():
    model, x = nn.Linear(4096, 8).eval(), torch.ones(2, 4096)
    model.weight.data.fill_(1).mul_(torch.logspace(-4, 1, 8)[:, None])
    m = to_trt(model, x, precision="int8", calibration=[x])
    torch.testing.assert_close(m.simulate(x), model(x), rtol=0.01, atol=0.01)


def test_channels_that_are_zero_or_tiny_get_valid_scales():
    model = nn.Conv2d(3, 4, 3, bias=False).eval()
    model.weight.data *= torch.tensor([0, 1e-9, 1e-3, 1]).reshape(4, 1, 1, 1)
    x = torch.randn(SHAPE)
    got, want = int8(model).simulate(x)[:, 2], model(x)[:, 2]
    assert (got - want).norm() < 0.03 * want.norm()


def test_the_rest_of_an_int8_model_does_not_overflow():
    model = Loud()
    assert off_by(int8(model, (16, 16)), model, torch.randn(16, 16)) < 0.1


@pytest.mark.parametrize(("format", "size", "limit"), [("int8", 0.56, 0.02), ("int4", 0.31, 0.2)])
def test_weight_only(format, size, limit):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 250), nn.Linear(250, 2)).eval()
    shapes = Input(min=(1, 1, 256), max=(2, 5, 256))
    m = to_trt(model, shapes, precision="fp16", weight_only=format)
    assert m.report.weight_bytes < size * 2 * sum(p.numel() for p in model.parameters())
    assert not layers(m, "QUANTIZE") and off_by(m, model, torch.randn(2, 3, 256)) < limit
    # 250 inputs do not divide into blocks.
    assert [layer.inputs[0].dtype for layer in layers(m, "DEQUANTIZE")] == [format, format, "int8"]


def test_int4_blocks_follow_the_inputs_of_a_plain_product():
    model = Products().eval().bfloat16()
    m = to_trt(model, (8, 64), weight_only="int4")
    assert [layer.inputs[1].shape for layer in layers(m, "DEQUANTIZE")] == [(1, 128), (2, 6)]


def test_a_model_with_nothing_to_quantize_warns():
    with pytest.warns(ConversionWarning, match="Nothing is quantized"):
        to_trt(nn.Conv2d(3, 4, 1).eval(), SHAPE, weight_only="int8")


def test_a_pinned_module_is_not_quantized():
    m = int8(Net(), module_precision={"stem": "fp16", "head": "fp32"})
    assert m.report.matrix_flops.keys() == {"int8", "fp16", "fp32"}
    assert "3 weights in int8" in m.report.quantized


@pytest.mark.parametrize("op", [FAKE_QUANTIZE, DEQUANTIZE])
def test_a_scale_that_is_two_percent_off_fails(monkeypatch, op):
    right = registry.RULES[op]

    def wrong(x, scale, *rest):
        if op is DEQUANTIZE:
            return right(x, x.net.constant(scale.value * 1.02) if x.shape == (8, 8, 1, 1) else scale, *rest)
        return right(x, scale * 1.02 if x.ndim == 2 else scale, *rest)

    monkeypatch.setitem(registry.RULES, op, wrong)
    with pytest.raises(VerificationError, match="does not match the quantized graph") as caught:
        int8(Net())
    assert caught.value.comparison.first.module == ("last" if op is DEQUANTIZE else "head")


@pytest.mark.parametrize("seed", range(4))
def test_steps_that_tip_either_way_raise_no_alarm(seed):
    torch.manual_seed(seed)
    hidden = [m for _ in range(4) for m in (nn.Linear(24, 24), nn.LayerNorm(24), nn.GELU())]
    model = nn.Sequential(*hidden, nn.Linear(24, 1)).eval()
    shapes = Input(min=(1, 24), max=(9, 24))
    assert to_trt(model, shapes, precision="int8", calibration=batches((9, 24)), max_error=5).report.quantized


def test_the_limit_on_the_distance():
    model = Net()
    with pytest.raises(VerificationError, match=r"too far from the original(.|\n)*loses accuracy to quant"):
        int8(model, max_error=1e-4)
    assert int8(model, max_error=0.1).report.verification.max_error == 0.1
    with pytest.raises(VerificationError, match=r"too far from the original.*limit 0.25"):
        to_trt(model, torch.randn(SHAPE) * 100, precision="int8", calibration=batches())


def test_the_limit_applies_to_half_precision_too():
    with pytest.raises(VerificationError, match="too far from the original"):
        to_trt(Net(), SHAPE, precision="bf16", max_error=1e-4)


def test_dynamic_shapes_save_and_load(tmp_path, device):
    model, data = Net(), [torch.randn(2, 3, 12, 16), torch.randn(1, 3, 8, 8)]
    m = to_trt(model, Input(min=(1, 3, 8, 8), max=(3, 3, 16, 16)), precision="int8", calibration=data)
    assert m.report.verification.ran_on == "engine"
    m.save(tmp_path, simulation=True)
    loaded, x = load(tmp_path), torch.randn(3, 3, 9, 11)
    assert loaded.report == m.report and torch.equal(loaded.simulate(x), m.simulate(x))
    assert off_by(loaded, model, x) < 0.05 and verify(loaded, model, x).distance < 0.05
    with pytest.raises(VerificationError, match="too far from the original"):
        verify(loaded, Net(), x)


def test_with_fallback(tmp_path):
    model = nn.Sequential(Net(), Fn(lambda x: torch.special.airy_ai(x)[:, :6]), nn.Linear(6, 3)).eval()
    with pytest.warns(ConversionWarning, match="will run in PyTorch"):
        m = int8(model, fallback=["0.block.conv1"])
    assert len(m.report.fallbacks) == 2 and "5 weights in int8" in m.report.quantized
    m.save(tmp_path, simulation=True)
    assert off_by(load(tmp_path), model, torch.randn(SHAPE)) < 0.05


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_with_a_memory_budget(precision):
    wide = [nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 3, 1)]
    model, x = nn.Sequential(*wide).eval(), torch.randn(1, 3, 192, 192)
    options = {"precision": precision, "calibration": [x]}
    whole = to_trt(model, x, verify=False, **options)
    budget = whole.report.activation_bytes - 2 * 2**20
    m = to_trt(model, x, memory_budget=budget, **options)
    assert m.report.splits and m.report.activation_bytes <= budget
    assert m.report.weight_bytes < 2 * whole.report.weight_bytes
    assert off_by(m, whole.simulate, x) < 2e-3


def test_clipping_ignores_a_rare_outlier_whenever_it_arrives():
    parts = [torch.randn(2_000_000), torch.tensor([40.0, math.nan, math.inf])]
    found = []
    for order in (parts, parts[::-1]):
        histogram = Histogram()
        for part in order:
            histogram.add(part, float(part.nan_to_num(0, 0).abs().max()))
        found.append(histogram.threshold(127))
    assert 3 < found[0] < 8 and found[0] == pytest.approx(found[1], rel=0.1)


class Trained(nn.Module):
    """As after quantization-aware training."""

    def __init__(self, zero=0, low=-128, high=127):
        super().__init__()
        self.conv, self.bn, self.last = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
        self.bn.running_var.fill_(9)
        self.register_buffer("scales", torch.tensor([0.0011, 0.002, 0.003, 0.004]))
        self.settings = (zero, low, high)
        self.eval()

    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.0123, *self.settings)
        zeros = torch.zeros(4, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(self.conv.weight, self.scales, zeros, 0, -127, 127)
        return self.last(self.bn(nn.functional.conv2d(x, weight, self.conv.bias)))


@pytest.mark.parametrize(
    ("precision", "settings"), [("fp32", (0, -127, 127)), ("int8", (128, 0, 255)), ("fp32", (0, -8, 7))]
)
def test_existing_fake_quantization_keeps_its_scales(precision, settings):
    model = Trained(*settings)
    m = to_trt(model, SHAPE, precision=precision)
    assert [float(scale) for scale in scales(m, "QUANTIZE")] == [float(torch.tensor(0.0123))]
    assert torch.equal(scales(m, "DEQUANTIZE")[1], model.scales)
    assert off_by(m, model, torch.randn(SHAPE)) < (1e-5 if precision == "fp32" else 5e-3)


def test_calibration_quantizes_only_what_the_model_has_not():
    model = Trained()
    m = int8(model)
    assert len(layers(m, "QUANTIZE")) == 2 and torch.equal(scales(m, "DEQUANTIZE")[1], model.scales)


def test_a_zero_point_that_tensorrt_lacks_is_computed_in_floats():
    model = Trained(30, 0, 255)
    with pytest.warns(ConversionWarning, match="zero point"):
        m = to_trt(model, SHAPE)
    assert not layers(m, "QUANTIZE") and off_by(m, model, torch.randn(SHAPE)) < 1e-5


def test_scales_that_are_inputs_or_by_channel_are_computed_in_floats():
    def quantize(x, scale):
        zeros = torch.tensor([0, 5, 9], dtype=torch.int32)
        x = torch.fake_quantize_per_channel_affine(x, torch.tensor([0.1, 0.2, 0.3]), zeros, 1, 0, 15)
        return torch.fake_quantize_per_tensor_affine(x, scale, zeros[:1], -128, 127)

    args = [torch.randn(SHAPE), torch.tensor([0.07])]
    assert off_by(to_trt(Fn(quantize).eval(), args), quantize, *args) < 1e-6


@pytest.mark.parametrize("fused", [False, True])
def test_fake_quantize_modules_stop_observing(fused):
    from torch.ao import quantization

    kind = quantization.FusedMovingAvgObsFakeQuantize if fused else quantization.FakeQuantize
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantizer = kind(quant_min=-128, quant_max=127, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
    model = nn.Sequential(quantizer, nn.Conv2d(3, 4, 1)).eval()
    model(torch.randn(SHAPE))
    scale = quantizer.scale.clone()
    m = to_trt(model, torch.randn(SHAPE) * 5)
    assert torch.equal(scales(m, "QUANTIZE")[0], scale) and torch.equal(quantizer.scale, scale)


def test_the_operators_of_the_pt2e_flow():
    import torch.ao.quantization.fx._decomposed

    ops, ends = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    codes, steps = torch.randint(-127, 127, (4, 6), dtype=torch.int8), torch.rand(4) / 100

    def layer(x):
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.03, 0, *ends), 0.03, 0, *ends)
        return nn.functional.linear(x, ops.dequantize_per_channel(codes, steps, None, 0, *ends))

    m = to_trt(Fn(layer).eval(), (5, 6))
    assert m.report.matrix_flops == {"int8": 1.0} and off_by(m, layer, torch.randn(5, 6)) < 1e-5


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("amplitude", [1e-2, 1e-4])
def test_small_inputs_do_not_overflow_the_scaled_weights(precision, amplitude):
    model, x = nn.Sequential(nn.Linear(16, 16)).eval(), (torch.rand(32, 16) * 2 - 1) * amplitude
    m = to_trt(model, x, precision=precision, calibration=[x], target="sm89")
    torch.testing.assert_close(m.simulate(x), model(x), atol=1e-3, rtol=0)
