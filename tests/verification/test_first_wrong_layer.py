import pytest
import torch
import torchvision
from torch import nn

from converter import Input, VerificationError, compare, to_trt
from converter.backend.lowering import registry
from converter.cli import main
from converter.passes.precision import scheme
from tests.cases.case import Fn
from tests.passes.precision.models import SHAPE, Loud, Net, batches
from trt_plugins.vision import padded_nms

aten = torch.ops.aten


def plant(monkeypatch, op, fault, where):
    """Make the rule for `op` wrong for the calls that `where` picks."""
    right = registry.RULES[op]
    monkeypatch.setitem(registry.RULES, op, lambda *a: fault(right(*a), *a) if where(*a) else right(*a))


def test_a_fault_in_one_layer_of_resnet18_is_traced_to_it(monkeypatch):
    model = torchvision.models.resnet18().eval()
    plant(
        monkeypatch,
        aten.convolution.default,
        lambda y, *_: y * 1.01,
        lambda x, w, *_: w.shape == (256, 128, 3, 3),
    )
    with pytest.raises(VerificationError) as caught:
        to_trt(model, (1, 3, 32, 32))
    message, table = str(caught.value), caught.value.comparison
    assert table.wrong and table.first.module == "layer3.0.conv1"
    assert ">  layer3.0.conv1" in message and "out = self.conv1(x)" in message and "resnet.py:" in message
    assert "fallback=['layer3.0.conv1']" in message
    assert [row.module for row in table.rows if row.own_error > 1e-5] == ["layer3.0.conv1"]
    assert max(row.error for row in table.rows[: table.index]) < 1e-5 < table.rows[-1].error
    assert (table.rows[0].module, table.rows[-1].module) == ("conv1", "fc")


def test_the_suggested_fallback_mends_the_fault(monkeypatch):
    plant(monkeypatch, aten.convolution.default, lambda y, *_: -y, lambda x, w, *_: w.shape[-1] == 1)
    options = {"precision": "int8", "calibration": batches()}
    assert compare(Net(), SHAPE, **options).mend == "fallback=['last']"
    assert to_trt(Net(), SHAPE, fallback=["last"], **options).report.verification.distance < 0.05


def test_a_rule_that_adds_no_layer_is_judged_too(monkeypatch):
    plant(monkeypatch, aten.relu.default, lambda y, x: x, lambda x: True)
    table = compare(Net(), SHAPE)
    assert (table.first.operator, table.mend) == ("aten.relu", "fallback=[torch.ops.aten.relu]")


def test_the_table_is_for_the_shape_that_failed(monkeypatch):
    plant(monkeypatch, aten.linear.default, lambda y, *_: y * (y.shape[0] // 4 + 1), lambda *_: True)
    with pytest.raises(VerificationError, match=r"\(4, 3, 12, 12\)(.|\n)*first grows in head"):
        to_trt(Net(), Input(min=(1, 3, 12, 12), opt=SHAPE, max=(4, 3, 12, 12)))


def test_an_overflow_is_traced_and_the_suggested_pin_mends_it():
    model, pins = Loud(), {"up": "fp16"}
    with pytest.raises(VerificationError, match=r"first grows in up: aten.linear overflows fp16") as caught:
        to_trt(model, (4, 16), precision="fp16", module_precision=pins)
    assert caught.value.comparison.mend == "module_precision={'up': 'fp32'}"
    assert not compare(model, (4, 16), precision="fp16", module_precision={"up": "fp32"}).wrong


def test_the_layer_that_suffers_from_int8_is_found(monkeypatch):
    monkeypatch.setattr(scheme, "smooth", lambda *args: None)  # which would mend it
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4))).eval()
    model[1].weight.data[0] *= 100  # one loud channel leaves the others few steps
    model[2].weight.data[:, 0] /= 100
    options = {"precision": "int8", "calibration": batches((64, 16))}
    table = compare(model, (64, 16), **options)
    assert not table.wrong and table.mend == "module_precision={'2': 'fp16'}"
    mended = compare(model, (64, 16), module_precision={"2": "fp16"}, **options)
    assert mended.rows[-1].error < table.rows[-1].error / 5


@pytest.mark.slow
def test_a_fault_that_only_the_gpu_has_is_called_that(fake_gpu):
    with fake_gpu.do_nothing(), pytest.raises(VerificationError, match=r"GPU. The simulator shows no fault"):
        to_trt(Net(), SHAPE)


def test_a_fault_in_the_network_is_found_when_the_engine_ran(monkeypatch, device):
    plant(monkeypatch, aten.linear.default, lambda y, *_: y + 1, lambda *_: True)
    with pytest.raises(VerificationError, match="first grows in head"):
        to_trt(Net(), SHAPE)


def test_the_command(monkeypatch, capsys):
    command = ["compare", "tests.passes.precision.models:Net", "-i", "2x3x12x12"]
    assert main(command) == 0
    assert "every layer matches" in capsys.readouterr().out
    plant(monkeypatch, aten.linear.default, lambda y, *_: y + 1, lambda *_: True)
    assert main(command) == 1
    out = capsys.readouterr().out
    assert "block.conv2" in out and ">  head" in out and "models.py:" in out


def test_operands_that_a_rule_takes_in_fp32_are_not_rounded_for_its_check():
    boxes = torch.tensor([0.0, 0, 1, 1]) + 2 * torch.arange(8.0)[:, None]
    scores = 0.5 + torch.arange(8) * 1e-5  # all equal in fp16
    model = Fn(lambda boxes, scores: padded_nms(boxes, scores, 0.5, 8)).eval()
    assert [row.own_error for row in compare(model, [boxes, scores], precision="fp16").rows] == [0]
