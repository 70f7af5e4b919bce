"""float64 is folded where it is constant, and otherwise computed in float32."""

import warnings

import pytest
import torch

from converter import ConversionError, VerificationError, load, runtime, to_trt
from tests.backend.lowering.ops.networks import randn
from tests.cases.case import Fn
from tests.support import assert_matches, converts


def test_a_large_constant_is_folded_in_float64():
    def fn(x):
        angles = torch.arange(4096, dtype=torch.float64)[:, None] * torch.linspace(1, 99, 64).double()
        return x * angles.cos().float()

    assert not converts(fn, randn(64), tolerance=1e-6).report.kept


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_rest_is_computed_in_float32_and_listed(precision):
    model = Fn(lambda x, n: (x.double() * n).softmax(0, torch.float64).cumsum(0).float()).eval()
    m = to_trt(model, [randn(6), torch.arange(6)], precision=precision)
    assert {"aten.mul", "aten.softmax"} <= {k.operator for k in m.report.kept if "float64" in k.reason}
    assert "float64 in the model" in str(m.report)
    assert_matches(m, model, randn(6), torch.arange(6), tolerance=1e-6)


TIMES = torch.tensor([0, 10, 30]) + 1_700_000_000


@pytest.mark.parametrize(
    "fn",
    [
        lambda t: t.double().diff(),
        lambda t: (t.double()[1:] - t.double()[0]) / 60,
        lambda t: (t.double() - 1.7e9).float(),
        lambda t: t.double() > 1_700_000_005,
        lambda t: t.double().cumsum(0) % 86_400,
    ],
)
def test_sums_and_comparisons_of_integers_are_exact(fn):
    assert_matches(to_trt(Fn(fn).eval(), TIMES - TIMES[0]), fn, TIMES, tolerance=1e-7)


CANCELLING = [
    lambda x: (x.double().square().mean() - x.double().mean().square()).float(),
    lambda x: (x.double() + 1e9 - 1e9).float(),
    lambda x: x.double().sum().float(),
    lambda x: (x.double() * 3).diff().float(),
    lambda x: (x.double() * 1.1).floor().float(),
    lambda x: x.double() * 3 > x.double().flip(0),
]


@pytest.mark.parametrize("fn", CANCELLING)
def test_what_could_lose_its_digits_is_refused_or_stays_in_pytorch(fn):
    model = Fn(fn).eval()
    with pytest.raises(ConversionError, match=r"(?s)test_float64.py.*float64.*truncate_double=True"):
        to_trt(model, randn(64), verify=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_matches(to_trt(model, randn(64), fallback=True), model, randn(64) + 5000, tolerance=1e-6)


def test_fp32_can_be_accepted_and_is_then_verified():
    to_trt(Fn(CANCELLING[0]).eval(), randn(64), truncate_double=True)
    with pytest.raises(VerificationError, match="float64"):
        to_trt(Fn(CANCELLING[1]).eval(), randn(64), truncate_double=True)


def test_a_rotary_embedding_in_float64_converts():
    def fn(x, positions):
        angles = positions.double()[:, None] * 100.0 ** -torch.linspace(0, 1, 4, dtype=torch.float64)
        a, b = x.double().chunk(2, -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
        ).float()

    converts(fn, randn(5, 8), torch.arange(5))


def test_a_float64_result_keeps_its_dtype(fake_gpu, tmp_path):
    model, x = Fn(lambda x: (x.double().exp(), x + 1)).eval(), randn(5)
    to_trt(model, x).save(tmp_path)
    torch.testing.assert_close(load(tmp_path)(x), model(x), rtol=1e-6, atol=0)
    with runtime.load(tmp_path) as arrays:
        assert [str(y.dtype) for y in arrays.run({"args_0": x.numpy()}).values()] == ["float64", "float32"]


@pytest.mark.parametrize(
    "fn", [lambda x, wide: wide.exp(), lambda x, wide: x.to(wide).exp()], ids=["read", "unread"]
)
def test_a_float64_input_is_converted_at_the_door_or_falls_back(fn):
    converts(fn, randn(5), randn(5).double())
    with pytest.warns(match="in PyTorch"):
        converts(fn, randn(5), randn(5).double(), fallback=True)
