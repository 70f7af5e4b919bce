"""Resizing."""

from __future__ import annotations

import torch

from ...errors import Unsupported
from ..registry import rule

aten = torch.ops.aten


def _resize(x, sizes, scales, mode, coordinates):
    if scales and any(s % 1 for s in scales):
        raise Unsupported("its scale is fractional")
    trt = x.net.trt
    shape = (*x.shape[:2], *(sizes or [n * int(s) for n, s in zip(x.shape[2:], scales)]))
    layer = x.net.layer(
        "resize",
        x,
        resize_mode=getattr(trt.InterpolationMode, mode),
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, coordinates),
    )
    x.net.sizes.assign(layer, "shape", 1, shape)
    return x.net.output(layer, shape)


@rule(aten.upsample_nearest2d.vec)
def nearest(x, sizes, scales):
    return _resize(x, sizes, scales, "NEAREST", "ASYMMETRIC")


@rule(aten.upsample_bilinear2d.vec)
def bilinear(x, sizes, corners, scales):
    return _resize(x, sizes, scales, "LINEAR", "ALIGN_CORNERS" if corners else "HALF_PIXEL")
