"""Fourier transforms. A short one is a matrix product, and a long one is made of short ones."""

from __future__ import annotations

import functools
import math

import torch

from ....ir.graph import Size, statically_known, upper_bound
from ....ir.ops.aten_extras import DFT
from ..layers import concat, full
from ..registry import rule
from ..tensor import Tensor, current
from .matmul import product
from .spatial import padded, table

#: Up to this many points, a transform is one product.
_SHORT = 512


@rule(DFT)
def dft(x: Tensor, length: Size, count: Size, inverse: bool, complex_in: bool, complex_out: bool) -> Tensor:
    shape = (*x.shape[:-1], count * (1 + complex_out))
    if statically_known(x.numel() == 0):
        return full(shape, 0, x.dtype)
    length, count = x.net.sizes.simplify([length, count])
    rows = x.to(torch.float32).reshape(
        math.prod(x.shape[:-1]), 1 + complex_in, x.shape[-1] // (1 + complex_in)
    )
    return _transform(rows, length, count, 1 if inverse else -1, 1 + complex_out).reshape(shape).to(x.dtype)


def _transform(x: Tensor, length: Size, count: Size, sign: int, parts: int = 2) -> Tensor:
    """From (rows, parts, points) to (rows, `parts`, `count`). One part is a real number, two are complex."""
    rows, given, points = x.shape
    if upper_bound(length) <= _SHORT:
        fixed = x.net.sizes.fixed([length, points, count])
        sizes = (*x.net.sizes.simplify([length, points, count]), sign, given, parts)
        matrix = x.net.constant(_stored_matrix(*sizes)) if fixed else table(_matrix, *sizes)
        return product(x.reshape(rows, given * points), matrix).reshape(rows, parts, count)
    if isinstance(length, int) and isinstance(count, int):
        outer = max(n for n in range(1, min(math.isqrt(length), _SHORT) + 1) if length % n == 0)
        if outer > 1:
            return _factored(x, outer, length // outer, count, sign, parts)
    return _as_convolution(x, length, count, sign).narrow(1, 0, parts)


def _factored(x: Tensor, outer: int, inner: int, count: int, sign: int, parts: int) -> Tensor:
    """Cooley and Tukey's step: transform every `inner`-th point, turn the results, and transform across."""
    (rows, given, points), length = x.shape, outer * inner
    x = padded(x, [0], [length - points]).reshape(rows, given, outer, inner).permute(0, 3, 1, 2)
    x = _transform(x.reshape(rows * inner, given, outer), outer, outer, sign)
    x = x.reshape(rows, inner, 2, outer).permute(0, 3, 2, 1)
    x = _times(x, current().constant(_twiddles(outer, inner, sign)))
    needed = -(-count // outer)
    x = _transform(x.reshape(rows * outer, 2, inner), inner, needed, sign, parts)
    x = x.reshape(rows, outer, parts, needed).permute(0, 2, 3, 1)
    return x.reshape(rows, parts, needed * outer).narrow(2, 0, count)


def _as_convolution(x: Tensor, length: Size, count: Size, sign: int) -> Tensor:
    """Bluestein's way, for a length that is prime or dynamic: a convolution with a chirp, of a fixed size."""
    points, most = x.shape[2], upper_bound(count)
    size = 1 << (upper_bound(points) + most - 2).bit_length()
    x = padded(_times(x, table(_chirp, length, points, sign)), [0], [size - points])
    kernel = table(_chirp_kernel, length, points, count, most, size, -sign).unsqueeze(0)
    spectrum = _times(_transform(x, size, size, -1), _transform(kernel, size, size, -1))
    return _times(_transform(spectrum, size, most, 1).narrow(2, 0, count), table(_chirp, length, count, sign))


def _times(x: Tensor, z: Tensor) -> Tensor:
    """The product with a complex `z`. The parts lie along the last axis but one."""
    if x.shape[-2] == 1:
        return x * z
    (a, b), (c, d) = ([t.narrow(-2, part, 1) for part in (0, 1)] for t in (x, z))
    return concat([a * c - b * d, a * d + b * c], -2)


def _turned(steps: torch.Tensor, length: Size, sign: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The cosine and sine of `steps / length` of a turn. Whole turns go first, which keeps the precision."""
    steps = (steps + length // 2) % length - length // 2
    angle = steps.double() * (sign * 2 * math.pi) / length
    # The phase of a real term is 0 or pi only if its imaginary part is exactly zero.
    return angle.cos() * ((4 * steps).abs() != length), angle.sin() * ((2 * steps).abs() != length)


def _matrix(length: Size, points: Size, count: Size, sign: int, given: int, parts: int) -> torch.Tensor:
    cos, sin = _turned(torch.arange(points)[:, None] * torch.arange(count), length, sign)
    return torch.cat([torch.cat(row[:parts], 1) for row in ([cos, sin], [-sin, cos])[:given]]).float()


_stored_matrix = functools.lru_cache(maxsize=8)(_matrix)


def _twiddles(outer: int, inner: int, sign: int) -> torch.Tensor:
    steps = torch.arange(outer)[:, None] * torch.arange(inner)
    return torch.stack(_turned(steps, outer * inner, sign), 1).float()


def _chirp(length: Size, count: Size, sign: int) -> torch.Tensor:
    index = torch.arange(count)
    return torch.stack(_turned(index * index, 2 * length, sign)).float()


def _chirp_kernel(length: Size, points: Size, count: Size, most: int, size: int, sign: int) -> torch.Tensor:
    """The chirp at each lag that is used, with the negative lags at the end, and divided by `size`."""
    lag = torch.arange(size)
    lag = torch.where(lag < most, lag, lag - size)
    used = (lag < count) & (lag > -points)
    return (torch.stack(_turned(lag * lag, 2 * length, sign)) * used / size).float()
