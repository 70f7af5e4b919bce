"""Whole models. Each conversion verifies itself, and is compared with PyTorch here as well."""

import pytest
import torch

from converter import Input, to_trt
from tests.cases.zoo import ZOO
from tests.support import assert_matches

TEXT = ["lstm_tagger", "bert", "gpt2", "t5_encoder", "llama"]
SMALL = ["pointwise_chain", "conv_residual", "unet", "lstm_tagger", "resnet18", "llama"]
HALF = [*SMALL[:3], "resnet18", "resnet50", "vgg11", "mobilenet_v3_large", "inception_v3"]


def models(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", models(ZOO, [*SMALL, "mobilenet_v3_large", "shufflenet_v2_x1_0", "bert"]))
def test_fp32(name):
    case = ZOO[name]()
    m = to_trt(case.model, list(case.inputs))
    assert not m.report.fallbacks
    assert_matches(m, case.model, *case.inputs, tolerance=1e-3)


@pytest.mark.parametrize("name", models(HALF, SMALL))
def test_fp16(name):
    case = ZOO[name]()
    m = to_trt(case.model, list(case.inputs), precision="fp16")
    assert not m.report.fallbacks
    assert m.report.verification.error <= m.report.verification.limit < 1


@pytest.mark.parametrize("name", models(ZOO, ["conv_residual", "resnet18"]))
def test_dynamic_batch(name):
    case = ZOO[name]()
    most = 2 if name == "whisper_encoder" else 3
    shapes = [
        Input(min=(1, *x.shape[1:]), max=(most, *x.shape[1:]), example=x, axes={0: "batch"})
        for x in case.inputs
    ]
    m = to_trt(case.model, shapes)
    assert not m.report.fallbacks
    assert_matches(m, case.model, *(torch.cat([x[:1], x[:1].flip(-1)]) for x in case.inputs), tolerance=1e-3)


@pytest.mark.parametrize("name", models(TEXT, ["lstm_tagger", "llama"]))
def test_dynamic_batch_and_length(name):
    case = ZOO[name]()
    m = to_trt(
        case.model,
        [Input(min=(1, 1), max=(3, 96), example=x, axes={0: "batch", 1: "length"}) for x in case.inputs],
    )
    assert not m.report.fallbacks
    for length in (1, 37):
        inputs = (torch.cat([x, x.flip(1)])[:, :length] for x in case.inputs)
        assert_matches(m, case.model, *inputs, tolerance=1e-3)


@pytest.mark.parametrize("name", models(["unet", "resnet18", "deeplabv3"], ["resnet18"]))
def test_dynamic_image(name):
    case = ZOO[name]()
    m = to_trt(case.model, Input(min=(1, 3, 32, 32), opt=(1, 3, 64, 64), max=(2, 3, 128, 160)))
    assert_matches(m, case.model, torch.randn(2, 3, 72, 104), tolerance=1e-3)
