"""`@rule`, used as a user would."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from converter import (
    ConversionError,
    ConversionWarning,
    Input,
    Unsupported,
    VerificationError,
    check,
    rule,
    to_trt,
    trace_as,
)
from converter.backend.lowering import registry
from converter.ir import extensions
from tests.cases.case import Fn
from tests.support import assert_matches, converts

aten = torch.ops.aten
DYNAMIC = Input(min=(1, 2), max=(6, 9))


@pytest.fixture(autouse=True)
def _own_rules():
    extensions.load_plugins()
    tables = [(table, dict(table)) for table in (registry.RULES, extensions.FP32)]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)


@torch.library.custom_op("custom::leak", mutates_args=())
def leak(x: Tensor, slope: float = 0.25) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@leak.register_fake
def _(x, slope=0.25):
    return torch.empty_like(x)


def _mix(parts, bias, shifts, *, mode="sum"):
    total = sum(part + shift for part, shift in zip(parts, shifts))
    total = total if bias is None else total + bias
    return total, total.amax(1) if mode == "max" else total.sum(1), [part * 2 for part in parts]


torch.library.define(
    "custom::mix",
    '(Tensor[] parts, Tensor? bias, int[] shifts, *, str mode="sum") -> (Tensor, Tensor, Tensor[])',
)
torch.library.impl("custom::mix", "CPU", _mix)
torch.library.register_fake("custom::mix", _mix)


def convert(function, shape=(3, 4), **options):
    return to_trt(Fn(function).eval(), shape, **options)


def by_operators(x, slope):
    return torch.where(x > 0, x, x * slope)


def by_functions(x, slope):
    return F.relu(x) - slope * (-x).clamp(min=0)


def by_a_layer(x, slope):
    return x.net.layer("activation", x, x.net.trt.ActivationType.LEAKY_RELU, alpha=slope).get_output(0)


def by_the_raw_network(x, slope):
    layer = x.net.raw.add_activation(x.trt, x.net.trt.ActivationType.LEAKY_RELU)
    layer.alpha = slope
    return x.net.wrap(layer.get_output(0)) * 1


def by_real_tensors(x, slope):
    slopes = torch.ones(x.shape[1], dtype=x.dtype) * torch.tensor(slope)
    return torch.maximum(torch.tensor([1.0], dtype=x.dtype) * x, x * slopes + torch.zeros_like(x))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("way", [by_operators, by_functions, by_a_layer, by_the_raw_network, by_real_tensors])
def test_ways_to_write_a_rule(way, precision):
    rule(leak)(way)
    m = convert(lambda x: leak(leak(x), 0.5), DYNAMIC, precision=precision)
    assert_matches(m, lambda x: F.leaky_relu(x, 0.125), torch.randn(5, 3), tolerance=2e-3)


def test_lists_optional_tensors_keywords_and_several_results():
    rule(torch.ops.custom.mix)(_mix)

    def model(x):
        first = torch.ops.custom.mix([x, x.exp()], None, [1, 2])
        return first, torch.ops.custom.mix([x], torch.ones(1), [3], mode="max")

    assert_matches(convert(model, DYNAMIC), model, torch.randn(2, 7))


def test_a_rule_overrides_ours():
    rule(aten.gelu.default)(lambda x, approximate="none": x * torch.sigmoid(1.702 * x))
    m = convert(F.gelu, verify=False)
    assert_matches(m, lambda x: x * torch.sigmoid(1.702 * x), torch.randn(3, 4), tolerance=1e-6)


def test_a_rule_that_calls_its_own_operator_gets_ours():
    rule(aten.exp.default)(lambda x: torch.exp(x / 2) ** 2)
    rule(aten.mul.Tensor)(lambda x, y: -(-x * y))
    plain = converts(lambda x: x.exp() * x, torch.randn(3, 4))
    assert plain.report.layers > 4


def test_declining_leaves_the_operator_to_our_rule():
    @rule(aten.exp.default)
    def _(x):
        raise Unsupported("only for matrices")

    converts(torch.exp, torch.randn(3))


def test_a_rule_that_calls_itself_with_nothing_behind_it():
    rule(leak)(lambda x, slope: leak(x, slope))
    with pytest.raises(ConversionError, match="its rule calls the operator itself"):
        convert(leak)


def test_the_reason_for_declining_reaches_the_report():
    @rule(leak)
    def _(x, slope):
        raise Unsupported(f"a slope of {slope} is too gentle")

    (op,) = check(Fn(lambda x: leak(x)).eval(), (3,)).unsupported
    assert (op.op, op.reason, op.file) == ("custom.leak", "a slope of 0.25 is too gentle", __file__)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x, slope: x[:, :2], r"returned shape \(3, 2\), where PyTorch gives \(3, 4\)"),
        (lambda x, slope: x.sum(0), r"returned shape \(4,\)"),
        (lambda x, slope: x > 0, "returned dtype torch.bool, where PyTorch gives torch.float32"),
        (lambda x, slope: (x, x), "where PyTorch gives a tensor"),
        (lambda x, slope: None, "returned None"),
        (lambda x, slope: x.net.layer("identity", x), "IIdentityLayer"),
        (lambda x, slope: x * (1 // 0), r"failed at .*test_custom_rules.py:\d+ with ZeroDivisionError"),
        (lambda x, slope: x.add_(1), "nothing that works in place"),
        (lambda x, slope: x if x.sum() > 0 else -x, "branches on the values"),
        (lambda x, slope: x.net.layer("activaton", x), "no activaton layer"),
        (lambda x: x, r"must take .*Tensor x, float slope"),
    ],
)
def test_a_faulty_rule_is_named_with_the_models_line(wrong, message):
    rule(leak)(wrong)
    with pytest.raises(ConversionError, match=message) as caught:
        convert(lambda x: leak(x))
    assert "custom.leak" in str(caught.value) and "convert(lambda x: leak(x))" in str(caught.value)


def test_a_wrong_dynamic_shape():
    rule(leak)(lambda x, slope: x[1:])
    with pytest.raises(ConversionError, match=r"custom\.leak returned shape \(.*, where PyTorch gives"):
        convert(lambda x: leak(x), Input(min=(2, 4), max=(6, 4)))


def test_a_wrong_number_fails_verification():
    rule(leak)(lambda x, slope: x.relu())
    with pytest.raises(VerificationError):
        convert(leak)


def test_fp32_keeps_an_argument_from_being_rounded():
    seen = []

    @rule(leak, fp32=["x"])
    def _(x, slope):
        seen.append(x.dtype)
        return by_operators(x, slope)

    convert(lambda x: leak(x + 1), precision="fp16")
    assert set(seen) == {torch.float32}
    with pytest.raises(ConversionError, match="'y', which is not an argument"):
        rule(leak, fp32=["y"])


@pytest.mark.parametrize("op", [torch.relu, "custom::leak"])
def test_only_operators_take_rules(op):
    with pytest.raises(ConversionError, match="is not an operator"):
        rule(op)


@torch.library.custom_op("custom::unshaped", mutates_args=())
def unshaped(x: Tensor) -> Tensor:
    return x + 1


torch.library.define("custom::bare", "(Tensor x) -> Tensor")
torch.library.impl("custom::bare", "CPU", lambda x: x + 1)


@pytest.mark.parametrize("name", ["unshaped", "bare"])
def test_an_operator_without_a_fake_implementation(name):
    with pytest.raises(
        ConversionError, match=rf'(?s)test_custom_rules.py.*register_fake\("custom::{name}"\)'
    ):
        convert(lambda x: getattr(torch.ops.custom, name)(x))


def shrink(x, *, by=2):
    return torch.tensor([[value / by for value in row] for row in x.tolist()])


def test_trace_as_replaces_a_function_while_tracing_only():
    trace_as(shrink)(lambda x, *, by: x / by)
    assert_matches(convert(shrink), shrink, torch.randn(3, 4))
    assert shrink.__code__.co_name == "shrink" and shrink.__kwdefaults__ == {"by": 2}


def test_installed_rules_yield_to_the_users_and_a_broken_package_only_warns(tmp_path, monkeypatch):
    (tmp_path / "leak_rules.py").write_text(
        "import torch, converter\nconverter.rule(torch.ops.custom.leak, torch.ops.custom.mix)(print)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    entries = [importlib.metadata.EntryPoint("x", name, "") for name in ("absent_rules", "leak_rules")]
    monkeypatch.setattr(extensions, "_entry_points", lambda: entries)
    rule(leak)(by_operators)
    with pytest.warns(ConversionWarning, match="absent_rules could not be loaded"):
        assert registry.find(torch.ops.custom.mix.default) is print
    assert registry.find(torch.ops.custom.leak.default) is by_operators
