"""Fourier transforms between real inputs and real outputs."""

import pytest
import torch
from torch import nn

from converter import Input, load, to_trt
from tests.backend.lowering.ops.exact import at_every_size
from tests.backend.lowering.ops.networks import randn
from tests.cases.case import Fn, Net
from tests.support import assert_matches, converts

fft, CLOSE = torch.fft, 3e-6


def real(*results):
    return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_one_axis(norm):
    def fn(x):
        z = torch.complex(x, x.flip(0))
        given = [(fft.fft, x), (fft.ifft, z), (fft.rfft, x), (fft.irfft, z), (fft.hfft, z), (fft.ihfft, x)]
        sizes = {None: (None, -1), "ortho": (3, 0), "forward": (11, 1)}[norm]
        return real(*(transform(signal, *sizes, norm) for transform, signal in given))

    converts(fn, randn(5, 6, 7), tolerance=CLOSE)


def test_several_axes():
    def fn(x):
        z = fft.rfftn(x, norm="ortho")
        shifted = fft.ifft2(fft.fftshift(fft.fft2(x), -1), (3, 9))
        return real(
            z, shifted, fft.irfftn(z, (4, -1)), fft.hfft2(z, dim=(2, 0)), fft.ihfftn(x.long(), dim=[1])
        )

    converts(fn, randn(5, 6, 7) * 3, tolerance=CLOSE)


@pytest.mark.parametrize("length", [1200, 1031, 2 * 521], ids=["factored", "prime", "with a prime factor"])
def test_long_transforms(length):
    def fn(x):
        z = fft.rfft(x, length)
        return real(z, fft.irfft(z * z, length))

    converts(fn, randn(2, 1100), tolerance=CLOSE)


def test_a_very_long_transform_needs_no_square_matrix():
    m = converts(lambda x: real(fft.fft(x)), randn(1, 65536), tolerance=CLOSE)
    assert m.report.weight_bytes < 4 * 2**20


@pytest.mark.parametrize(
    "sizes", [pytest.param([2, 7, 30], marks=pytest.mark.slow), [2, 37, 700]], ids=["short", "long"]
)
def test_a_dynamic_length(sizes):
    def fn(x):
        length = x.shape[1]
        z = fft.rfft(x, 2 * length, norm="ortho") * fft.rfftfreq(2 * length)
        return real(
            z, fft.irfft(z, length), fft.fft(x, 16), fft.irfft2(z, s=(3, 20)), fft.fftfreq(length, 0.5)
        )

    at_every_size(fn, lambda n: [randn(2, n)], sizes, tolerance=1e-5)


def test_a_real_term_has_a_phase_of_zero_or_pi():
    converts(lambda x: fft.rfft(x).angle(), randn(40, 12), tolerance=1e-4)


STFTS = [
    {"n_fft": 16},
    {"n_fft": 15, "hop_length": 4, "normalized": True, "window": torch.hamming_window(15)},
    {"n_fft": 16, "win_length": 11, "window": torch.hamming_window(11), "onesided": False},
    {"n_fft": 16, "hop_length": 16, "center": False},
]


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize(
    "options", [STFTS[1], *(pytest.param(STFTS[i], marks=pytest.mark.slow) for i in (0, 2, 3))]
)
def test_short_time_transforms(options):
    def fn(x):
        z = torch.stft(x, return_complex=True, **options)
        lengths = (None, x.shape[1] + 9 if options.keys() == {"n_fft"} else 10)
        return real(z, *(torch.istft(z * (1 + 2j), length=length, **options) for length in lengths))

    model = Fn(fn).eval()
    m = to_trt(model, Input(min=(1, 32), max=(2, 90)), verify=False)
    for shape in [(1, 32), (2, 53), (2, 90)]:
        assert_matches(m, model, randn(*shape), tolerance=1e-5)


def test_a_spectrum_stays_in_fp32_up_to_its_logarithm():
    def fn(m, wave):
        power = torch.stft(wave, 32, 8, window=m.window, return_complex=True).abs() ** 2
        return m.conv((m.bank @ power).clamp(min=1e-10).log10())

    model = Net(fn, window=torch.hann_window(32), bank=torch.rand(6, 17), conv=nn.Conv1d(6, 4, 3)).eval()
    m = to_trt(model, randn(1, 200), precision="fp16")
    assert set(m.report.matrix_flops) == {"fp32", "fp16"}
    assert_matches(m, model, randn(1, 200) * 1e-5, tolerance=3e-3)


def test_a_transform_that_is_named_stays_in_pytorch(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: fft.rfft(x).abs()), nn.Linear(5, 2)).eval()
    m = converts(model, randn(3, 8), fallback=["aten.fft_rfft"])
    assert "aten.fft_rfft" in [op.op for piece in m.report.fallbacks for op in piece.ops]
    m.save(tmp_path, simulation=True)
    assert_matches(load(tmp_path), model, randn(3, 8))


def test_a_transform_within_a_memory_budget():
    model = Fn(lambda x: fft.irfft(fft.rfft(x.exp()) ** 2).sum(-1)).eval()
    whole = to_trt(model, (8192, 400), verify=False).report.activation_bytes
    assert to_trt(model, (8192, 400), memory_budget=whole // 2).report.activation_bytes <= whole // 2
