"""Complex arithmetic between real inputs and real outputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import Input, check, to_trt
from tests.backend.lowering.ops.networks import randn
from tests.cases.case import Fn, Net
from tests.support import assert_matches, converts


class Rotary(nn.Module):
    def __init__(self, stored):
        super().__init__()
        self.stored, self.angles = stored, torch.arange(64.0)[:, None] * torch.rand(4)
        self.turns = torch.polar(torch.ones(64, 4), self.angles)

    def forward(self, x):
        turns = self.turns if self.stored else torch.polar(torch.ones_like(self.angles), self.angles)
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[: x.shape[1]].view(1, pairs.shape[1], 1, -1)).flatten(3)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 4e-3)])
def test_rotary_embedding(stored, precision, tolerance):
    model = Rotary(stored).eval()
    m = to_trt(model, Input(min=(1, 1, 2, 8), max=(3, 40, 2, 8)), precision=precision)
    assert_matches(m, model, torch.randn(2, 7, 2, 8), tolerance=tolerance)


def test_arithmetic():
    def fn(x, y):
        a, b = torch.view_as_complex(x), torch.polar(y.abs(), y)
        z = torch.cat([a * b.conj() - a, y * (a + b) * 2])[1:].transpose(0, 1)
        return z.real, z.imag, z.abs(), z.angle()

    converts(fn, torch.randn(3, 4, 2), torch.randn(4))


def written(z, w):
    y = torch.zeros(3, 6, dtype=torch.cfloat)
    y[:2, 1:5] = z[1:]
    y[2] = 2 - 1j
    y[:, :4] *= w
    return y


OPERATORS = {
    "numbers": lambda z, w: [
        z * 1j + 2,
        1 - z,
        (2 + 1j) / z,
        z / 2j,
        z.real + 1j,
        torch.sub(z, w.real, alpha=2j),
    ],
    "quotients": lambda z, w: [z / w, z.real / w, z / w.real, z.reciprocal(), z.sgn(), z * 1e25 / (w * 1e25)],
    "functions": lambda z, w: [
        z.exp(),
        z.log(),
        z.sqrt(),
        z.rsqrt(),
        z.sin(),
        z.cos(),
        z.tanh(),
        z.sigmoid(),
    ],
    "powers": lambda z, w: [z**2, z**-1, z**0.3, z**w, 2**z, z**0, z.square()],
    "products": lambda z, w: [
        z @ z.mH,
        torch.einsum("ij,kj,j->ik", z, z, w),
        F.linear(z, z, z[:, 0]),
        torch.outer(w.real, w),
    ],
    "convolution": lambda z, w: [F.conv1d(z[None], z[:2, :, None].expand(2, 4, 2)[:, :3], w[:2], padding=1)],
    "reductions": lambda z, w: [
        z.sum(0),
        z.mean(),
        z.cumsum(1),
        z.var(0),
        z.std(),
        z.norm(),
        torch.linalg.vector_norm(z, 1),
    ],
    "moves": lambda z, w: [
        *z.chunk(2, 1),
        *z.unbind(),
        torch.cat([z, z.real]),
        F.pad(z, [1, 2], value=3),
        z.roll(1, 0),
        z[[2, 0]],
    ],
    "choices": lambda z, w: [
        torch.where(z.real > 0, z, 2),
        z.masked_fill(w.real > 0, 1j),
        z == z.conj(),
        z.isfinite(),
    ],
    "factories": lambda z, w: [
        torch.ones_like(z) + z,
        z.new_full((4,), 2j) * w,
        w.real.to(torch.cfloat),
        written(z, w),
    ],
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    def fn(x, y):
        results = OPERATORS[name](torch.view_as_complex(x), torch.view_as_complex(y))
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]

    converts(fn, randn(3, 4, 2), randn(4, 2), tolerance=1e-5)


@pytest.mark.slow
def test_a_fourier_neural_operator():
    def fn(m, x):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros(x.shape[0], 4, *spectrum.shape[2:], dtype=torch.cfloat)
        kept[:, :, :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :3], m.weight)
        return torch.fft.irfft2(kept, s=x.shape[2:])

    model = Net(fn, weight=nn.Parameter(torch.randn(2, 4, 3, 3, dtype=torch.cfloat))).eval()
    m = to_trt(model, Input(min=(1, 2, 6, 6), max=(3, 2, 20, 24)))
    assert_matches(m, model, randn(2, 2, 9, 13))


def test_an_operator_without_a_real_form_is_named_and_falls_back():
    model, x = Fn(lambda x: (torch.view_as_complex(x) * 2j).acos().real + 1).eval(), randn(3, 4, 2)
    assert [op.op for op in check(model, x).unsupported] == ["aten.acos"]
    with pytest.warns(match="will run in PyTorch"):
        converts(model, x, fallback=True)


def test_a_complex_result_is_converted_at_the_door_or_falls_back():
    model, x = Fn(torch.fft.rfft).eval(), randn(3, 4)
    converts(model, x)
    with pytest.warns(match="will run in PyTorch"):
        torch.testing.assert_close(to_trt(model, x, fallback=True).simulate(x), model(x))
