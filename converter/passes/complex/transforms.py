"""`torch.fft` and `torch.stft` in terms of one transform along the last axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F

from ...ir.graph import Size, statically_known
from ...ir.ops.aten_extras import DFT
from .arithmetic import Definition
from .parts import Complex

Signal: TypeAlias = Complex | torch.Tensor


def _parts(x: Signal) -> list[torch.Tensor]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def _along(x: Signal, dim: int, length: Size, inverse: bool, half: str = "") -> Signal:
    """One unscaled transform. `half` says which side, "in" or "out", is half of a symmetric spectrum."""
    parts = [part.movedim(dim, -1) for part in _parts(x)]
    used = length // 2 + 1 if half == "in" else length
    if not statically_known(parts[0].shape[-1] <= used):
        parts = [part[..., :used] for part in parts]
    if half == "in":  # each term also stands for its mirror image, unless it is that itself
        index = torch.arange(parts[0].shape[-1])
        parts = [part * torch.where((index == 0) | (2 * index == length), 1, 2) for part in parts]
    count = length // 2 + 1 if half == "out" else length
    joined = torch.cat(parts, -1) if parts[1:] else parts[0]
    y = DFT(joined, length, count, inverse, len(parts) == 2, half != "in")
    if half == "in":
        return y.movedim(-1, dim)
    return Complex(y[..., :count], y[..., count:]).each(lambda part: part.movedim(-1, dim))


def _fft(
    inverse: bool,
    half: str,
    x: Signal,
    sizes: Sequence[Size] | None,
    dims: Sequence[int] | None,
    norm: str | None,
) -> Signal:
    if isinstance(x, torch.Tensor) and not x.is_floating_point():
        x = x.to(torch.float32)
    shape = _parts(x)[0].shape
    dims = range(-len(shape if sizes is None else sizes), 0) if dims is None else dims
    lengths = [
        2 * (shape[d] - 1) if half == "in" and i == len(dims) - 1 else shape[d] for i, d in enumerate(dims)
    ]
    lengths = [own if statically_known(n == -1) else n for own, n in zip(lengths, sizes or lengths)]
    steps = [(dim, length, inverse, "") for dim, length in zip(dims, lengths)]
    if half:
        last = (*steps.pop()[:3], half)
        steps = [last, *steps] if half == "out" else [*steps, last]
    for step in steps:
        x = _along(x, *step)
    if norm != "ortho" and inverse == (norm == "forward"):
        return x
    points = math.prod(lengths)
    points = points if isinstance(points, int) else torch.scalar_tensor(points, dtype=_parts(x)[0].dtype)
    return x / (points**0.5 if norm == "ortho" else points)


def _fft_1d(inverse: bool, half: str, x: Signal, size: Size | None, dim: int, norm: str | None) -> Signal:
    return _fft(inverse, half, x, None if size is None else [size], [dim], norm)


def _stft(
    x: Signal,
    size: int,
    hop: int | None,
    width: int | None,
    window: Signal | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Signal:
    """`torch.stft` has padded the signal already."""
    width, is_complex = width or size, isinstance(x, Complex) or isinstance(window, Complex)
    left = (size - width) // 2

    def framed(part: torch.Tensor) -> torch.Tensor:
        part = F.pad(part, [left, left]) if align_to_window else part
        return part.unfold(-1, size, hop or size // 4)

    def centred(part: torch.Tensor) -> torch.Tensor:
        return F.pad(part, [left, size - width - left]) if width < size else part

    frames = x.each(framed) if isinstance(x, Complex) else framed(x)
    if isinstance(window, Complex):
        frames = window.each(centred) * frames
    elif window is not None or width < size:
        frames = frames * centred(torch.ones(width, dtype=_parts(x)[0].dtype) if window is None else window)
    half = "out" if (not is_complex if onesided is None else onesided) else ""
    z = Complex.of(_fft_1d(False, half, frames, size, -1, "ortho" if normalized else None))
    z = z.each(lambda part: part.transpose(-1, -2))
    return (
        z if (is_complex if return_complex is None else return_complex) else torch.stack([z.real, z.imag], -1)
    )


#: By name, with all of ATen's arguments in order.
TRANSFORMS: dict[str, Definition] = {"stft": _stft}
for _name, _kind in {
    "fft": (False, ""),
    "ifft": (True, ""),
    "rfft": (False, "out"),
    "irfft": (True, "in"),
    "hfft": (False, "in"),
    "ihfft": (True, "out"),
}.items():
    TRANSFORMS[f"fft_{_name}"] = functools.partial(_fft_1d, *_kind)
    TRANSFORMS[f"fft_{_name}2"] = TRANSFORMS[f"fft_{_name}n"] = functools.partial(_fft, *_kind)
