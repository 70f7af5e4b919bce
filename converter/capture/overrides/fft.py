"""Functions around Fourier transforms whose C++ fixes dynamic sizes, as they are traced instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...ir.graph import Size, statically_known


def istft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Any:
    if return_complex or not input.is_complex() or input.ndim not in (2, 3):
        return NotImplemented
    hop, width, bins = hop_length or n_fft // 4, win_length or n_fft, n_fft // 2 + 1
    if input.shape[-2] not in {None: (bins, n_fft), True: (bins,), False: (n_fft,)}[onesided]:
        return NotImplemented
    window = torch.ones(width, dtype=input.dtype.to_real()) if window is None else window
    window = F.pad(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    frames = torch.fft.irfft(input.transpose(-1, -2), n_fft, norm="ortho" if normalized else None) * window
    signal, weight = (_overlap_add(x, hop) for x in (frames, window.square().expand(frames.shape[-2:])))
    start, total = n_fft // 2 * center, n_fft + hop * (frames.shape[-2] - 1)
    kept = total - 2 * start if length is None else torch.sym_min(length, total - start)
    signal = signal.narrow(-1, start, kept) / weight.narrow(-1, start, kept)
    return signal if length is None else F.pad(signal, [0, length - kept])


def _overlap_add(frames: torch.Tensor, hop: int) -> torch.Tensor:
    """The sum of frames that start `hop` apart. Their blocks are gathered by where they go."""
    count, reach = frames.shape[-2], -(-frames.shape[-1] // hop)
    blocks = torch.constant_pad_nd(frames, [0, reach * hop - frames.shape[-1], reach - 1, reach - 1])
    blocks = blocks.unflatten(-1, (reach, hop)).flatten(-3, -2)
    within = torch.arange(reach)
    index = (torch.arange(count + reach - 1)[:, None] + (reach - 1 - within)) * reach + within
    return blocks[..., index, :].sum(-2).flatten(-2)


def frequencies(
    real: bool,
    n: Size,
    d: float = 1.0,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    **placement: Any,
) -> Any:
    """`rfftfreq` or `fftfreq`."""
    if isinstance(n, int) or out is not None:
        return NotImplemented
    index = torch.arange(n // 2 + 1 if real else n, **placement)
    index = index if real else torch.where(2 * index < n, index, index - n)
    return index.to(dtype or torch.get_default_dtype()) / n / d


def to_length(
    transform: Callable[..., torch.Tensor], halved: bool, input: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A transform of a given length, where PyTorch would branch on whether to pad the input or to cut it.

    If `halved`, the last axis holds half of a symmetric spectrum.
    """
    sizes = args[0] if args else kwargs.get("n", kwargs.get("s"))
    dims = args[1] if args[1:] else kwargs.get("dim")
    if sizes is None:
        return NotImplemented
    sizes = list(sizes) if isinstance(sizes, (list, tuple)) else [sizes]
    dims = range(-len(sizes), 0) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim, size in zip(dims, sizes):
        own, wanted = input.shape[dim], size // 2 + 1 if halved and dim == dims[-1] else size
        if not any(map(statically_known, (size <= 0, own == wanted, own < wanted, own > wanted))):
            shape = list(input.shape)
            shape[dim] = wanted
            input = torch.cat([input, input.new_zeros(shape)], dim).narrow(dim, 0, wanted)
    return transform(input, *args, **kwargs)
