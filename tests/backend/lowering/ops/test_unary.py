import pytest
import torch

from tests.backend.lowering.ops.values import FLOATS, agrees

NAMES = [
    "abs",
    "neg",
    "sign",
    "floor",
    "ceil",
    "round",
    "trunc",
    "frac",
    "reciprocal",
    "sqrt",
    "rsqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "sigmoid",
    "deg2rad",
    "square",
    "angle",
    "logit",
]


@pytest.mark.parametrize("name", NAMES)
def test_floats(name):
    agrees(getattr(torch, name), torch.cat([FLOATS, torch.linspace(-1, 1, 201)]), rtol=2e-6)


@pytest.mark.parametrize(
    ("dtype", "rtol"), [(torch.int64, 2e-6), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_other_types(dtype, rtol):
    agrees(
        lambda x: [getattr(torch, name)(x) for name in NAMES if name != "frac"],
        torch.arange(-3, 9).to(dtype),
        rtol=rtol,
    )


def test_logarithms_of_powers_are_whole():
    twos, tens = 2.0 ** torch.arange(-60, 60), 10.0 ** torch.arange(10)
    agrees(lambda a, b: (a.log2(), b.log10()), twos, tens, rtol=0)


def test_rounding_to_decimals():
    agrees(lambda x: [x.round(decimals=n) for n in (0, 2, -1)], torch.randn(50) * 100, rtol=0)


def test_frexp():
    twos = 2.0 ** torch.arange(-140, 128, 3)
    agrees(torch.frexp, torch.cat([FLOATS, twos, twos * 0.99999994, twos * 1.5]), rtol=0, atol=0)
