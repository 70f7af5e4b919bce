"""float64 is folded where it is constant, and otherwise computed in float32."""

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


def test_a_model_that_needs_float64_fails_verification():
    with pytest.raises(VerificationError, match="float64"):
        to_trt(Fn(lambda x: (x.double() + 1e9 - 1e9).float()).eval(), randn(64))


def test_a_float64_result_keeps_its_dtype(fake_gpu, tmp_path):
    model, x = Fn(lambda x: (x.double().exp(), x + 1)).eval(), randn(5)
    to_trt(model, x).save(tmp_path)
    torch.testing.assert_close(load(tmp_path)(x), model(x), rtol=1e-6, atol=0)
    with runtime.load(tmp_path) as arrays:
        assert [str(y.dtype) for y in arrays.run({"args_0": x.numpy()}).values()] == ["float64", "float32"]


@pytest.mark.parametrize(
    "fn", [lambda x, wide: wide.exp(), lambda x, wide: x.to(wide).exp()], ids=["read", "unread"]
)
def test_a_float64_input_is_refused_or_falls_back(fn):
    with pytest.raises(ConversionError, match="float64"):
        to_trt(Fn(fn).eval(), [randn(5), randn(5).double()])
    with pytest.warns(match="in PyTorch"):
        converts(fn, randn(5), randn(5).double(), fallback=True)
