"""Faults that a loose measure would miss, and right conversions that a careless check would refuse."""

import pytest
import torch
from torch import nn

from converter import ConversionWarning, Input, InputError, VerificationError, load, to_trt, verify
from converter.backend.lowering import registry
from converter.capture.diagnostics import allocation_check
from converter.passes.precision.distance import result_distance
from converter.runtime.torch.loaded_program import LoadedProgram
from tests.cases.case import Fn, Net
from tests.support import assert_matches


def detector(seed=0, transposed=False):
    """As in YOLO, boxes in pixels and mostly tiny scores are in one tensor."""

    def fn(m, x):
        y = m.head(m.body(x).relu()).flatten(2)
        y = torch.cat([y[:, :4].sigmoid() * 640, (y[:, 4:] * 20 - 6).sigmoid()], 1)
        return y.mT if transposed else y

    torch.manual_seed(seed)
    return Net(fn, body=nn.Conv2d(3, 16, 3), head=nn.Conv2d(16, 10, 1)).eval()


FAULTS = {
    "lost": lambda values: values.where(values < values.max() / 2, 2e-4),
    "one lost": lambda values: values.where(values < values.max(), 2e-4),
    "scaled": lambda values: values * 0.7,
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_in_any_one_channel_of_a_mixed_output_is_caught(precision, transposed, monkeypatch):
    model, x = detector(transposed=transposed), torch.randn(1, 3, 18, 18)
    m, compute = to_trt(model, x, precision=precision), LoadedProgram.compute
    for channel in range(10):
        for fault in FAULTS.values():

            def faulty(loaded, tensors, channel=channel, fault=fault):
                values = (outputs := compute(loaded, tensors))["output"].select(
                    2 if transposed else 1, channel
                )
                values.copy_(fault(values))
                return outputs

            monkeypatch.setattr(LoadedProgram, "compute", faulty)
            with pytest.raises(VerificationError, match="differs"):
                verify(m, model, x)


def test_a_near_tie_excuses_only_its_own_element(monkeypatch):
    model = Net(lambda m, x: (m.a(x) > 0).float(), a=nn.Linear(64, 512)).eval()
    x = torch.randn(64, 64)
    m, compute = to_trt(model, x, precision="bf16"), LoadedProgram.compute
    assert "near-ties" in str(m.report)
    clearest = model.a(x).argmax()

    def faulty(loaded, tensors):
        (outputs := compute(loaded, tensors))["output"].view(-1)[clearest] = 0
        return outputs

    monkeypatch.setattr(LoadedProgram, "compute", faulty)
    with pytest.raises(VerificationError, match="in 1 of"):
        verify(m, model, x)


def test_losing_a_few_detections_is_a_large_distance():
    want = torch.cat([torch.rand(1, 4, 8400) * 640, torch.rand(1, 80, 8400) * 1e-4], 1)
    want[0, 7, :5] = 0.9
    assert result_distance(want.masked_fill(want == 0.9, 2e-4), want) > 0.1
    assert result_distance(want * (1 + 0.004 * torch.randn(want.shape)), want) < 0.01


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


DATA = [torch.randn(4, 16, generator=torch.Generator().manual_seed(seed)) for seed in range(20)]
quantized = pytest.mark.filterwarnings("ignore:NVIDIA lists int8")


@quantized
def test_the_distance_is_measured_on_data_that_calibration_has_not_seen():
    usual = to_trt(classifier(), (4, 16), precision="int8", calibration=DATA).report.verification
    assert 0 < usual.distance < usual.worst_distance < 0.05 and "held out" in str(usual)
    loud = [*DATA[:19], DATA[19] * 8]
    assert (
        to_trt(classifier(), (4, 16), precision="int8", calibration=loud).report.verification.worst_distance
        > 0.2
    )
    assert "too little" in str(to_trt(classifier(), (4, 16), precision="int8", calibration=DATA[:1]).report)


@quantized
def test_verify_names_the_layers_that_clip(tmp_path, fake_gpu):
    m = to_trt(model := classifier(), (4, 16), precision="int8", calibration=DATA)
    assert "clipping" not in str(verify(m, model, DATA[0]))
    with pytest.raises(VerificationError, match=r"clipping, in .*0 \(\d+%\)"):
        verify(m, model, DATA[0] * 10)
    m.save(tmp_path)
    assert "simulation=True" in str(verify(load(tmp_path), model, DATA[0]))


@quantized
def test_the_users_own_metric_limits_and_tunes():
    def largest(got, want):
        return (got - want).abs().max()

    options = {"precision": "int8", "calibration": DATA, "metric": largest}
    loose = to_trt(classifier(), (4, 16), max_error=1, **options).report.verification.distance
    with pytest.raises(VerificationError, match="too far"):
        to_trt(classifier(), (4, 16), max_error=loose / 2, **options)
    tuned = to_trt(classifier(), (4, 16), max_error=loose / 2, tune=True, **options).report
    assert tuned.pins and tuned.verification.distance <= loose / 2
    with pytest.raises(InputError, match="one number"):
        to_trt(classifier(), (4, 16), max_error=1, metric=lambda got, want: got - want)


@pytest.mark.slow
def test_an_error_offers_a_mend_only_if_it_works(monkeypatch):
    relu = registry.find(torch.ops.aten.relu.default)
    monkeypatch.setitem(registry.RULES, torch.ops.aten.relu.default, lambda x: relu(x) * 2)
    with pytest.raises(VerificationError, match=r"fallback=\['1'\], which was tried"):
        to_trt(classifier(), (4, 16))
    with pytest.raises(VerificationError) as caught:
        to_trt(nn.Sequential(classifier(), nn.ReLU()).eval(), (4, 16))
    assert "To mend" not in str(caught.value)


def test_multiples():
    model = Fn(lambda x: x + x[..., ::16, ::16].repeat_interleave(16, -1).repeat_interleave(16, -2)).eval()
    m = to_trt(model, Input(min=(1, 16, 32), max=(1, 160, 160), multiple_of={1: 16, -1: 32}))
    assert (
        m.report.guards == ("args_0_1 % 16 == 0", "args_0_2 % 32 == 0") and m.report.verification.shapes == 3
    )
    assert_matches(m, model, torch.randn(1, 48, 96))
    with pytest.raises(InputError, match="axis 2 must be a multiple of 32"):
        m.simulate(torch.randn(1, 48, 48))
    with pytest.raises(InputError, match="multiples of 16, but its max is 77"):
        Input(min=(16,), opt=(16,), max=(77,), multiple_of={0: 16})


def test_offsets_stay_sorted_at_other_sizes():
    model = Net(
        lambda m, ids, offsets, weights: m.sums(ids, offsets, weights) + m.means(ids, offsets),
        sums=nn.EmbeddingBag(20, 4, mode="sum"),
        means=nn.EmbeddingBag(20, 4, padding_idx=0),
    ).eval()
    examples = torch.randint(20, (9,)), torch.tensor([0, 2, 6]), torch.rand(9)
    ranges = ((2, 40, "ids"), (1, 8, "bags"), (2, 40, "ids"))
    shapes = [Input(min=(a,), max=(b,), axes={0: n}, example=x) for x, (a, b, n) in zip(examples, ranges)]
    m = to_trt(model, shapes)
    assert m.report.verification.shapes == 4
    assert_matches(m, model, torch.randint(20, (33,)), torch.tensor([0, 0, 5, 20, 33]), torch.rand(33))


def test_a_range_that_is_too_large_to_run_is_verified_as_far_as_fits(monkeypatch):
    monkeypatch.setattr(allocation_check, "host_memory", lambda: 2**26)
    seen = []
    model = nn.Conv2d(3, 16, 3).eval()
    compute = LoadedProgram.compute
    monkeypatch.setattr(
        LoadedProgram, "compute", lambda m, t: seen.append(t["input"].numel()) or compute(m, t)
    )
    m = to_trt(model, Input(min=(1, 3, 32, 32), max=(8, 3, 1333, 1333)), precision="fp16")
    assert 3 * 64 * 64 < max(seen) < 2**17 and "run up to" in str(m.report)


def test_fp16_that_leaves_the_products_in_fp32_warns():
    with pytest.warns(ConversionWarning, match="100% of the matrix work is in fp32"):
        to_trt(nn.Linear(16, 16).eval(), torch.randn(4, 16) * 1e6, precision="fp16")


def test_the_report_says_that_observers_were_frozen():
    model = nn.Sequential(
        torch.ao.quantization.FakeQuantize(quant_min=0, quant_max=255), nn.Linear(4, 4)
    ).eval()
    model(torch.rand(9, 4))
    assert "1 observer frozen" in str(to_trt(model, torch.rand(2, 4)).report)
