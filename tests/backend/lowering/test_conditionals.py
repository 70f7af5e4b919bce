"""An arm of a branch that holds matrix work runs only when it is taken."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import ConversionWarning, Input, VerificationError, to_trt
from converter.building import worker
from converter.building.builder import Builder
from converter.core.errors import BuildError
from converter.simulator.layers import KERNELS
from tests.backend.lowering.ops.networks import layer_types, randn
from tests.cases.case import Fn, Net
from tests.fake_device.trt_runtime import ICudaEngine
from tests.support import assert_matches

ROWS = Input(min=(1, 16), opt=(4, 16), max=(9, 16))
UP, DOWN, FAR_DOWN = (randn(4, 16).abs() * factor for factor in (1, -0.1, -9))


def model_of(forward):
    torch.manual_seed(0)
    return Net(forward, **{name: nn.Linear(16, 16) for name in "abcd"}).eval()


@pytest.fixture
def products(monkeypatch):
    """The modules whose products the simulator has run."""
    ran, multiply = [], KERNELS["MATRIX_MULTIPLY"]

    def noting(layer, *operands):
        ran.append(layer.name.partition("/")[0])
        return multiply(layer, *operands)

    monkeypatch.setitem(KERNELS, "MATRIX_MULTIPLY", noting)
    return ran


def three_ways(m, x):
    if x.sum() > 0:
        hidden = m.a(x)
        y, z = hidden.relu(), hidden + 1
    elif x.mean() < -1:
        y = z = m.b(x)
    else:
        y, z = x, x * 2
    return m.c(y), z


def early_exit(m, x):
    if x.sum() > 0:
        return m.a(x)
    hidden = m.b(x)
    if hidden.abs().max() < 2:
        return hidden
    return m.d(m.c(hidden).tanh())


def by_size(m, x):
    return m.a(x) if x.shape[0] > 4 else m.c(m.b(x))


def selected(m, x):
    return torch.where(x.sum() > 0, m.a(x), m.b(x))


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}])
@pytest.mark.parametrize(
    ("forward", "calls"),
    [
        (three_ways, [(UP, "ac"), (DOWN, "c"), (FAR_DOWN, "bc")]),
        (early_exit, [(UP, "a"), (DOWN, "b"), (FAR_DOWN, "bcd")]),
        (by_size, [(randn(7, 16), "a"), (UP, "bc")]),
        (selected, [(UP, "a"), (DOWN, "b")]),
    ],
)
def test_only_the_arm_that_is_taken_runs(forward, calls, options, products, recwarn):
    model = model_of(forward)
    m = to_trt(model, ROWS, **options)
    assert not [warning for warning in recwarn if warning.category is ConversionWarning]
    for x, wanted in calls:
        products.clear()
        assert_matches(m, model, x, tolerance=5e-3 if options else 1e-5)
        assert "".join(sorted(products)) == wanted


def test_light_arms_stay_selects():
    m = to_trt(model_of(lambda m, x: m.a(x.sin() if x.sum() > 0 else x * 2)), ROWS)
    assert "CONDITION" not in layer_types(m)


ARMS = {
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 3, 1, 2)),
        4,
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(16, 1, 32, batch_first=True), 3),
    "recurrent": (lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(16, 16)), 3),
}


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"precision": "fp16", "weight_only": "int8"}])
@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_each_kind_of_layer_can_be_in_an_arm(arm, options):
    make, rank = ARMS[arm]
    model = Net(lambda m, x: m.arm(x) if x.sum() > 0 else x, arm=make()).eval()
    shapes = Input(min=(1, 4, 16, 16)[:rank], max=(3, 4, 16, 16)[:rank])
    assert "CONDITION" in layer_types(to_trt(model, shapes, **options))


def refuse(monkeypatch, kind):
    """As a TensorRT that cannot build a network with this type of layer."""
    serialize = Builder._serialized

    def serialized(builder):
        layers = map(builder.network.get_layer, range(builder.network.num_layers))
        types = {builder.backend.trt.ILayer.type.__get__(layer).name for layer in layers}
        return None if kind in types else serialize(builder)

    monkeypatch.setattr(worker, "is_possible", lambda: False)
    monkeypatch.setattr(Builder, "_serialized", serialized)


LONG_CAUSAL = Fn(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)).eval(), (1, 1, 512, 16)


@pytest.mark.parametrize(
    ("kind", "case", "said"),
    [
        ("CONDITION", (model_of(selected), ROWS), "conditionals"),
        ("ATTENTION_INPUT", LONG_CAUSAL, "attention"),
    ],
)
def test_a_form_that_does_not_build_is_left_out(kind, case, said, monkeypatch):
    assert kind in layer_types(to_trt(*case, precision="fp16", verify=False))
    refuse(monkeypatch, kind)
    with pytest.warns(ConversionWarning, match=f"built again without.* {said}"):
        assert kind not in layer_types(to_trt(*case, precision="fp16"))
    refuse(monkeypatch, "MATRIX_MULTIPLY")
    with pytest.raises(BuildError):
        to_trt(case[0], case[1], precision="fp32")


def test_attention_that_is_wrong_on_the_gpu_is_written_out(fake_gpu, monkeypatch):
    compute = ICudaEngine._compute

    def faulty(engine, *given):
        wrong = any(layer.kind in kinds for layer in engine._network.layers)
        return {
            name: value + (wrong and value.is_floating_point())
            for name, value in compute(engine, *given).items()
        }

    monkeypatch.setattr(ICudaEngine, "_compute", faulty)
    kinds = {"ATTENTION_INPUT"}
    with pytest.warns(ConversionWarning, match="attention layer.*does not match"):
        m = to_trt(*LONG_CAUSAL, precision="fp16")
    assert m.report.verification.ran_on == "engine" and "ATTENTION_INPUT" not in layer_types(m)
    kinds.add("SOFTMAX")
    with pytest.raises(VerificationError):
        to_trt(*LONG_CAUSAL, precision="fp16")
