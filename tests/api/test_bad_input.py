"""Each mistake gets a ConversionError that names its cause, and nothing else is printed."""

import numpy as np
import pytest
import torch
from torch import nn

from converter import ConversionError, Input, UnsupportedError, check, to_trt
from tests.cases.case import Fn

MODEL = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()
SHAPE = (1, 3, 8, 8)


def branching(x):
    while x.sum() > 0:
        x = torch.cat([x, x[:1]]) - 1
    return x


MISTAKES = {
    "a function": (lambda: to_trt(branching, SHAPE), "must be a torch.nn.Module"),
    "a class": (lambda: to_trt(nn.ReLU, SHAPE), "Create an instance"),
    "a state dict": (lambda: to_trt(MODEL.state_dict(), SHAPE), "load_state_dict"),
    "meta weights": (lambda: to_trt(nn.Linear(2, 2, device="meta").eval(), (1, 2)), "without values"),
    "rank": (lambda: to_trt(MODEL, (3, 8)), r"(?s)\(3, 8\).*in 0\n.*Expected 3D"),
    "channels": (lambda: to_trt(MODEL, (1, 5, 8, 8)), "to have 3 channels, but got 5"),
    "dtype": (lambda: to_trt(MODEL, torch.ones(SHAPE, dtype=torch.int64)), "fails in PyTorch itself"),
    "too many inputs": (lambda: to_trt(MODEL, [SHAPE, SHAPE]), "gives 2 input"),
    "no inputs": (lambda: to_trt(MODEL, []), "gives 0 input"),
    "no input_shape": (lambda: to_trt(MODEL, None), "input_shape"),
    "unknown keyword": (lambda: to_trt(MODEL, {"image": SHAPE}), r"forward\(input\)"),
    "text": (lambda: to_trt(MODEL, "1x3x8x8"), "Give a shape such as"),
    "zero": (lambda: to_trt(MODEL, (0, 3, 8, 8)), "zero or negative"),
    "negative": (lambda: to_trt(MODEL, (-1, 3, 8, 8)), r"Input\(min="),
    "None as a size": (lambda: to_trt(MODEL, (None, 3, 8, 8)), "whole numbers"),
    "a fraction": (lambda: to_trt(MODEL, (1, 3, 8.5, 8)), "whole numbers"),
    "too large": (lambda: to_trt(MODEL, (10**6, 3, 10**4, 10**4)), "too large to allocate"),
    "too large inside": (
        lambda: to_trt(Fn(lambda x: x[:, None] * x).eval(), (2_000_000,)),
        "too large to allocate",
    ),
    "too small": (lambda: to_trt(MODEL, Input(min=(1, 3, 1, 1), max=SHAPE)), r"fails in PyTorch"),
    "min above max": (lambda: Input(min=(4, 3), max=(2, 3)), "min <= opt <= max"),
    "ranks differ": (lambda: Input(min=(1,), max=(2, 3)), "one rank"),
    "no max": (lambda: Input(min=(1, 3)), "both min= and max="),
    "example outside": (lambda: Input((2, 3), example=torch.ones(3)), "outside"),
    "unknown dtype": (lambda: to_trt(MODEL, Input(SHAPE, dtype="float7")), "float7"),
    "precision": (lambda: to_trt(MODEL, SHAPE, precision="fp17"), "Unknown precision 'fp17'.*'fp16'"),
    "target": (lambda: to_trt(MODEL, SHAPE, target="rtx4090"), "Unknown target.*sm86"),
    "target not built": (lambda: to_trt(MODEL, SHAPE, target="sm52", backend="rtx"), "Unknown target.*sm86"),
    "backend": (lambda: to_trt(MODEL, SHAPE, backend="tvm"), "Unknown backend"),
    "option": (lambda: check(MODEL, SHAPE, fp16=True), "Unknown option 'fp16'"),
    "no output": (lambda: to_trt(Fn(lambda x: None).eval(), SHAPE), "returns no tensor"),
    "control flow": (
        lambda: to_trt(nn.Sequential(Fn(branching)).eval(), SHAPE),
        r"(?s)in 0 at test_bad_input.py:\d+: while x.sum\(\) > 0:.*torch.cond",
    ),
    "numpy": (
        lambda: to_trt(Fn(lambda x: torch.from_numpy(np.unwrap(x.numpy()))).eval(), SHAPE),
        r"cannot be traced at test_bad_input.py",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_names_the_cause(mistake, capfd):
    attempt, message = MISTAKES[mistake]
    with pytest.raises(ConversionError, match=message):
        attempt()
    assert capfd.readouterr() == ("", "")


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x)


def test_every_unsupported_operator_is_named_at_once_with_its_module_and_line(capfd):
    model = nn.Sequential(Spectrum(), nn.ReLU(), Spectrum(), Fn(lambda x: torch.poisson(x) + x)).eval()
    found = check(model, (2, 4, 16))
    assert not found.ok
    assert [(op.op, op.module, op.count) for op in found.unsupported] == [
        ("aten.special_airy_ai", "0", 2),
        ("aten.poisson", "3", 1),
    ]
    assert found.unsupported[0].code == "return torch.special.airy_ai(x)"
    with pytest.raises(
        UnsupportedError, match=r"(?s)special_airy_ai \(×2\).*poisson.*fallback=True"
    ) as raised:
        to_trt(model, (2, 4, 16))
    assert raised.value.unsupported == found.unsupported
    assert check(MODEL, SHAPE).ok
    assert capfd.readouterr() == ("", "")
