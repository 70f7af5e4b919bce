import pytest
import torch
from torch import nn

from converter import ConversionWarning, Input, load, to_trt, verify
from converter.core.errors import InputError
from converter.passes import evaluate
from converter.passes.precision import probe
from tests.cases.case import Fn
from tests.passes.precision.models import SHAPE, Loud, Net, dtypes, off_by
from tests.support import assert_matches


class After(nn.Module):
    """A function of a linear layer's result, and of further inputs."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8, bias=False), function
        self.eval()

    def forward(self, x, *rest):
        return self.function(self.linear(x), *rest)


def test_a_model_that_passes_65504_is_finite_and_matches(tmp_path):
    model, x = Loud(), torch.randn(4, 16)
    assert model.up(model.first(x)).abs().max() > 65504
    m = to_trt(model, (4, 16), precision="fp16")
    assert off_by(m, model, x) < 3e-3
    assert dtypes(m, "MATRIX_MULTIPLY") == ["float16", "float32", "float16"]
    assert [(kept.module, kept.reason[:12]) for kept in m.report.kept] == [
        ("up", "values reach"),
        ("norm", "norm statist"),
    ]
    assert m.report.matrix_flops["fp32"] == pytest.approx(16 / 36)
    assert "65,504" in str(m.report) and "1 op in up" in str(m.report)
    m.save(tmp_path, simulation=True)
    assert load(tmp_path).report == m.report
    assert verify(load(tmp_path), model, x).limit >= 2e-3


def test_ranges_come_from_the_calibration_data():
    model, x = Loud(gain=1000), torch.randn(4, 16) * 200
    assert not to_trt(model, (4, 16), precision="fp16").simulate(x).isfinite().all()
    m = to_trt(model, (4, 16), precision="fp16", calibration=[torch.randn(4, 16), x])
    assert off_by(m, model, x) < 3e-3


def test_a_plain_cnn_is_all_in_half_precision():
    m = to_trt(Net(), SHAPE, precision="fp16")
    assert m.report.kept == () and m.report.matrix_flops == {"fp16": 1.0}
    assert dtypes(m, "CONVOLUTION") == ["float16"] * 4
    assert [end.dtype for end in (*m.engines[0].inputs, *m.engines[0].outputs[:1])] == ["float32"] * 2


# The examples are tame, so only an operator's kind can tell that these calls need fp32.
TAME, ONES = torch.randn(2, 8, generator=torch.Generator().manual_seed(0)), torch.ones(2, 8)
KINDS = {
    "rms norm": (lambda y: y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6), [], [TAME * 2000]),
    "softmax by hand": (lambda y: y.exp() / y.exp().sum(-1, keepdim=True), [], [TAME * 12]),
    "epsilon": (lambda y: y / (y.abs().amax(-1, keepdim=True) + 1e-12), [], [TAME * torch.eye(2)[:, :1]]),
    "mask": (lambda y, m: (y + (1 - m) * -1e9).softmax(-1), [ONES], [TAME, ONES * torch.eye(2)[:, :1]]),
    "fill": (
        lambda y, m: y.masked_fill(m == 0, torch.finfo(torch.float32).min).softmax(-1),
        [ONES],
        [TAME, ONES * torch.eye(2)[:, :1]],
    ),
    "angles": (lambda y, t: y * (t * 1.3).sin(), [ONES], [TAME, ONES * 3001]),
}


@pytest.mark.parametrize(
    ("kind", "precision"), [*((kind, "fp16") for kind in KINDS), ("fill", "bf16"), ("angles", "bf16")]
)
def test_what_is_kept_by_kind_holds_on_inputs_unlike_the_example(kind, precision):
    function, examples, hard = KINDS[kind]
    model = After(function)
    m = to_trt(model, [TAME, *examples], precision=precision)
    assert off_by(m, model, *hard) < 0.01
    assert m.report.matrix_flops == {precision: 1.0}


def test_a_large_mask_widens_the_softmax_of_attention_but_not_its_products():
    def attend(y, seen):
        return nn.functional.scaled_dot_product_attention(y, y, y, torch.where(seen, 0, -1e30))

    model, x, seen = After(attend), torch.randn(1, 2, 5, 8), torch.rand(5, 5) > 0.5
    seen[0] = False
    m = to_trt(model, [x, seen], precision="fp16")
    assert dtypes(m, "MATRIX_MULTIPLY") == ["float16"] * 3 and dtypes(m, "SOFTMAX") == ["float32"]


def test_sums_are_judged_at_the_largest_shape():
    shapes = Input(min=(2, 8), opt=(4, 8), max=(4096, 8))
    model, x = After(lambda y: y.abs().sum(0) / 100), torch.randn(4096, 8) * 100
    assert off_by(to_trt(model, shapes, precision="fp16", verify=False), model, x) < 3e-3
    gram, x = After(lambda y: y.T @ y / 100), torch.randn(4096, 8) * 10
    shapes = Input(min=(2, 8), max=(4096, 8), example=x[:4])
    assert off_by(to_trt(gram, shapes, precision="fp16", verify=False), gram, x) < 3e-3


def test_a_faint_residual_branch_does_not_take_its_sum_out_of_fp16():
    kept = to_trt(After(lambda y: y + y.tanh() * 1e-6), TAME, precision="fp16").report.kept
    assert [each.operator for each in kept] == ["aten.mul"]


def test_values_too_small_for_fp16_are_kept():
    model = After(lambda y: y * 1e-4 * 1e-4 * 1e4 * 1e4)
    assert off_by(to_trt(model, TAME, precision="fp16"), model, TAME) < 3e-3


@pytest.mark.parametrize("fixed", [False, True])
def test_a_large_input_is_cropped_to_measure_ranges_if_the_model_allows(monkeypatch, fixed):
    ending = [nn.Flatten(2), nn.Linear(300 * 320, 1)] if fixed else []
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), *ending).eval()
    model[1].weight.data *= 1e5
    model[1].weight.data.clamp_(-16000, 16000)
    widths, read = [], evaluate.Run.read

    def watched(run, node):
        widths.extend(read(run, node).shape[3:])
        return read(run, node)

    monkeypatch.setattr(evaluate.Run, "read", watched)
    monkeypatch.setattr(probe, "MAX_ELEMENTS", 2**16)
    m = to_trt(model, torch.randn(1, 1, 300, 320) * 10, precision="fp16", verify=False)
    assert max(widths) == (320 if fixed else 256)
    assert dtypes(m, "CONVOLUTION") == ["float16", "float32"]


def test_an_example_that_pytorch_refuses_warns_of_unknown_ranges():
    model = Fn(lambda x, index: x[index - 5] * 2).eval()
    with pytest.warns(ConversionWarning, match="ranges of the model's values are unknown"):
        to_trt(model, [(2, 3), Input((2,), dtype=torch.int64)], precision="fp16", verify=False)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_a_half_precision_model_stays_in_its_own_precision(dtype, name):
    m = to_trt(Net().to(dtype), SHAPE)
    assert m.report.precision == name and m.report.matrix_flops == {name: 1.0}
    assert m.simulate(torch.randn(SHAPE).to(dtype)).dtype == dtype


def test_a_half_precision_model_is_kept_from_overflow_and_can_be_widened():
    model, x = Loud().half(), torch.randn(4, 16).half()
    assert not model(x).isfinite().all()
    assert to_trt(model, x).simulate(x).isfinite().all()
    wide = to_trt(model, x, precision="fp32", io_dtype=torch.float32)
    assert off_by(wide, model.float(), x.float()) < 1e-5


def test_what_a_half_precision_model_computes_in_fp32_stays_there():
    model = After(lambda y: (y.float() + 1000 - 1000).half()).half()
    assert off_by(to_trt(model, TAME.half()), model, TAME.half()) < 1e-3


@pytest.mark.parametrize(
    ("precision", "pins", "expected"),
    [
        ("fp16", {"block": "fp32", "block.conv2": "bf16"}, ["float16", "float32", "bfloat16", "float16"]),
        ("fp32", {"*.conv?": torch.float16}, ["float32", "float16", "float16", "float32"]),
        ("fp32", {"stem": "fp32", "*": "fp16"}, ["float32", "float16", "float16", "float16"]),
    ],
)
def test_the_innermost_pin_decides(precision, pins, expected):
    m = to_trt(Net(), SHAPE, precision=precision, module_precision=pins)
    assert dtypes(m, "CONVOLUTION") == expected
    assert {kept.reason for kept in m.report.kept} == {"pinned"}


def test_io_dtype_changes_floats_only():
    model = After(lambda y, ids: (y + ids, ids + 1))
    ids = torch.ones(8, dtype=torch.int64)
    m = to_trt(model, [Input(min=(1, 8), max=(2, 8)), ids], precision="fp16", io_dtype="fp16")
    y, more = m.simulate(TAME.half(), ids)
    assert (y.dtype, more.dtype) == (torch.float16, torch.int64)
    assert "float32" not in dtypes(m, "CAST")
    assert verify(m, model, [(2, 8), ids]).error < 0.01
    torch.testing.assert_close(y.float(), model(TAME, ids)[0], atol=5e-3, rtol=0)


def test_control_flow_keeps_its_own_dtype():
    model = After(lambda y: torch.cond(y.sum() > 0, lambda t: t * 2, lambda t: t - 1, (y,)))
    assert off_by(to_trt(model, TAME, precision="fp16", fallback=True), model, TAME) < 3e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8", "target": "sm86"}, "sm86 has no fp8, which needs sm89"),
        ({"precision": "bf16", "target": "sm75,sm86"}, "sm75 has no bf16"),
        ({"weight_only": "int4", "target": "sm75"}, "sm75 has no int4"),
        ({"module_precision": {"head": "bf16"}, "target": "sm75"}, "sm75 has no bf16"),
        ({"module_precision": {"haed": "fp32"}}, "no module of the model. Did you mean 'head'"),
        ({"module_precision": {"head": "int8"}}, "Unknown precision for 'head'"),
        ({"module_precision": ["head"]}, "is a dict"),
        ({"io_dtype": torch.int8}, "Unknown io_dtype"),
        ({"precision": "int8", "weight_only": "int4"}, "does not go with weight_only"),
        ({"max_error": float("nan")}, "positive number"),
        ({"max_error": 0.1, "verify": False}, "needs verification"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        to_trt(Net(), SHAPE, **options)


class LinearAttention(nn.Module):
    def __init__(self, widen):
        super().__init__()
        self.widen, self.before, self.after = widen, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.before(x)
        wide = self.widen(y).relu()
        scores = wide @ wide.mT
        mixed = scores @ wide / (scores.sum(-1, keepdim=True) + 1)
        return self.after(mixed.to(y.dtype)) + y


def by_name(y):
    return y.to(torch.float32)


@pytest.mark.parametrize("widen", [torch.Tensor.float, by_name])
def test_what_the_model_casts_to_fp32_stays_there(widen):
    model = LinearAttention(widen).eval()
    m = to_trt(model, (16, 8), precision="fp16")
    assert {kept.operator for kept in m.report.kept} >= {"aten.matmul", "aten.div"}
    assert not {kept.module for kept in m.report.kept} & {"before", "after"}
    assert_matches(m, model, torch.randn(16, 8) * 100, tolerance=5e-3)


def through_a_variable(y):
    dtype = y.dtype
    return y.to(dtype=dtype)


@pytest.mark.parametrize("cast", [lambda y: y.to(y.dtype), through_a_variable])
def test_a_cast_to_the_dtype_of_a_tensor_asks_for_nothing(cast):
    m = to_trt(LinearAttention(cast).eval(), (16, 8), precision="fp16")
    assert m.report.matrix_flops == {"fp16": 1}


F32 = torch.float32


def _in_two_lines(y):
    wide = y.to(torch.float32)
    return (wide + 1000 - 1000).to(y.dtype)


def _by_another_name(y):
    dtype = y.dtype
    wide = y.to(F32)
    return (wide + 1000 - 1000).to(dtype)


@pytest.mark.parametrize(
    "function",
    [
        _in_two_lines,
        _by_another_name,
        lambda y: (y.to(torch.float32) + 1000 - 1000).to(y.dtype),
        lambda y: ((y.to(dtype=F32) + 1000).to(F32) - 1000).to(y),
        lambda y: (y.float() + 1000 - 1000).type_as(y),
        lambda y: (y.type(F32) + 1000 - 1000).type(y.dtype),
    ],
)
def test_a_stretch_stays_in_fp32_however_its_casts_are_typed(function):
    m = to_trt(After(lambda y: function(y).relu()), (2, 8), precision="fp16")
    assert [kept.operator for kept in m.report.kept] == ["aten.add", "aten.sub"]


def test_a_cast_back_opens_no_stretch_into_another_module():
    wide = [Fn(lambda y: (y.float() * 3).to(y.dtype)) for _ in range(2)]
    m = to_trt(After(nn.Sequential(wide[0], nn.ReLU(), wide[1])), (2, 8), precision="fp16")
    assert [kept.operator for kept in m.report.kept] == ["aten.mul", "aten.mul"]


class Renormed(nn.Module):
    """As in Swin, a norm's result goes both into another norm and past it."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)
        nn.init.constant_(self.first.weight, gain)
        self.eval()

    def forward(self, x):
        x = self.first(x)
        return x + self.down(self.up(self.second(x)).relu())


@pytest.mark.parametrize(("gain", "read"), [(1, "CAST"), (1e5, "NORMALIZATION"), (1e-6, "NORMALIZATION")])
def test_a_norm_reads_what_the_one_before_it_stored_in_half_precision_if_that_fits(gain, read):
    model, x = Renormed(gain), torch.randn(8, 64)
    m = to_trt(model, x, precision="fp16")
    layers = m.engines[0].network.layers
    second = [layer for layer in layers if layer.kind == "NORMALIZATION"][1]
    assert next(layer.kind for layer in layers if second.inputs[0] in layer.outputs) == read
    assert dtypes(m, "NORMALIZATION") == ["float32"] * 2 and off_by(m, model, x) < 3e-3


def test_a_tiny_gain_on_one_channel_stays_out_of_the_weights():
    class Gained(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(64, 2, 3, bias=False)
            self.register_buffer("gain", torch.tensor([1, 1e-5]).view(2, 1, 1))

        def forward(self, x):
            return (self.conv(x) * self.gain)[:, 1]

    model, x = Gained().eval(), torch.randn(1, 64, 8, 8) * 100
    want = model(x)
    assert (to_trt(model, x, precision="fp16").simulate(x) - want).norm() < 0.005 * want.norm()
