"""`F.interpolate` with a scale that is worked out from a dynamic size, which PyTorch would fix."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ...core.aliases import Raw
from ...ir.graph import SYMBOLIC, Size

_LIBRARY = torch.library.Library("trt_converter", "FRAGMENT")
# A list of floats could not hold symbolic ones.
_LIBRARY.define(
    "rescale(Tensor x, SymInt[] sizes, str mode, bool antialias, Scalar a, Scalar b=1, Scalar c=1) -> Tensor"
)
rescale = torch.ops.trt_converter.rescale.default

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")


def _rescale(x: torch.Tensor, sizes: Sequence[int], mode: str, antialias: bool, *scales: float) -> Raw:
    given = [*map(float, scales), 1.0, 1.0][: len(sizes)]
    return F.interpolate(x, scale_factor=given, mode=mode, antialias=antialias).contiguous()


def _shape(x: torch.Tensor, sizes: Sequence[Size], *rest: Raw) -> torch.Tensor:
    for size in sizes:
        torch._check(size > 0)
    return x.new_empty((*x.shape[:2], *sizes))


_LIBRARY.impl("rescale", _rescale, "CompositeExplicitAutograd")
torch.library.register_fake(rescale, _shape, lib=_LIBRARY)


def interpolate(
    input: torch.Tensor,
    size: Raw = None,
    scale_factor: Raw = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Raw:
    olds = input.shape[2:]
    scales = list(scale_factor) if isinstance(scale_factor, (list, tuple)) else [scale_factor] * len(olds)
    if size is not None or len(scales) != len(olds) or not any(isinstance(s, SYMBOLIC) for s in scales):
        return NotImplemented
    sizes = [torch.sym_int(old * scale) for old, scale in zip(olds, scales)]
    resized = F.interpolate(input, sizes, None, mode, align_corners, None, antialias)
    if recompute_scale_factor or align_corners or mode not in _MODES:  # the scale then only gives the size
        return resized
    return rescale(input, sizes, mode, antialias, *map(torch.sym_float, scales))
