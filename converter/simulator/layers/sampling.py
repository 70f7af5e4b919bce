"""Layers that read their input between its pixels."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...network import Layer
from .kernel import along, computes, require, setting


@computes("RESIZE")
def resize(layer: Layer, x: Tensor, dims: Tensor | None = None) -> Tensor:
    sizes = setting(layer, "shape", dims)
    if sizes is None:
        spans = [
            Fraction(float(np.float32(size) * np.float32(s))) for size, s in zip(x.shape, layer["scales"])
        ]
        sizes = [math.floor(span) for span in spans]
    else:
        spans = [Fraction(size) for size in sizes]
    require(len(sizes) == x.ndim and min(sizes) >= 0, f"it cannot resize {tuple(x.shape)} to {sizes}.")
    if 0 in sizes:
        return x.new_empty(sizes)
    require(x.numel(), f"it cannot resize an empty tensor to {sizes}.")
    for axis in reversed(range(x.ndim)):
        if spans[axis] == x.shape[axis]:
            continue
        numerator, denominator = _origins(layer, x.shape[axis], spans[axis])
        if layer["resize_mode"] == "NEAREST":
            index = _round(numerator, denominator, layer["nearest_rounding"])
            x = x.index_select(axis, index.clamp(0, x.shape[axis] - 1))
        else:
            x = _interpolate(layer, x.float(), axis, numerator.double() / denominator)
    return x


def _origins(layer: Layer, old: int, span: Fraction) -> tuple[Tensor, int]:
    """Where each output pixel lies in the input, as a fraction, so that ties round exactly.

    `span` is the output's length before it is rounded down, which only a scale makes fractional.
    """
    new = math.floor(span)
    index = torch.arange(new)
    if new == 1 and layer["selector_for_single_pixel"] == "UPPER":
        return index, 1
    if layer["coordinate_transformation"] == "ALIGN_CORNERS":
        return index * (old - 1), max(new - 1, 1)
    if layer["coordinate_transformation"] == "ASYMMETRIC":
        return index * old * span.denominator, span.numerator
    return (2 * index + 1) * old * span.denominator - span.numerator, 2 * span.numerator


def _round(numerator: Tensor, denominator: int, mode: str) -> Tensor:
    if mode == "HALF_UP":
        return (2 * numerator + denominator) // (2 * denominator)
    if mode == "HALF_DOWN":
        return -((denominator - 2 * numerator) // (2 * denominator))
    return numerator // denominator if mode == "FLOOR" else -(-numerator // denominator)


def _interpolate(layer: Layer, x: Tensor, axis: int, origins: Tensor) -> Tensor:
    linear = layer["resize_mode"] == "LINEAR"
    taps = origins.floor() + torch.tensor([0, 1] if linear else [-1, 0, 1, 2]).unsqueeze(1)
    d, a = (taps - origins).abs(), layer["cubic_coeff"]
    if linear:
        shares = 1 - d
    else:
        shares = torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
    clamped = taps.clamp(0, x.shape[axis] - 1)
    if layer["exclude_outside"]:
        shares = shares * (taps == clamped)
        shares = shares / shares.sum(0)
    terms = zip(clamped.long(), shares.float())
    return sum(x.index_select(axis, index) * along(share, axis, x.ndim) for index, share in terms)


@computes("GRID_SAMPLE")
def grid_sample(layer: Layer, x: Tensor, grid: Tensor) -> Tensor:
    mode = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}[layer["interpolation_mode"]]
    outside = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}.get(layer["sample_mode"])
    require(outside, f"grid sampling has no {layer['sample_mode']} mode.")
    return F.grid_sample(x, grid, mode, outside, layer["align_corners"])
