"""Resizing: by TensorRT's layer where that reads the same pixels as PyTorch, else one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch.fx.node import Argument

from ....capture import rescale
from ....core.aliases import TrtObject
from ....ir.graph import Size, largest, same_shape, statically_known
from ..layers import elementwise, full, take
from ..registry import rule
from ..tensor import Scalar, Tensor
from .resize_bytes import resized_axis
from .spatial import table, weighted_sum

aten = torch.ops.aten

Scale: TypeAlias = float | torch.SymFloat | None
#: Up to this sum of output sizes, PyTorch's CPU kernel ignores a scale that keeps or doubles a size.
_SMALL = 128


def _number(value: Scalar) -> torch.Tensor:
    return torch.scalar_tensor(value, dtype=torch.float32)


def _step(old: Size, new: Size, scale: Scale, corners: bool = False) -> torch.Tensor:
    """How far apart the output's pixels lie in the input. It is rounded to float32, as in PyTorch."""
    if corners:
        return _number(old - 1) / _number(new - 1).clamp(min=1) * _number(new - 1).clamp(max=1)
    return _number(1 / scale) if scale is not None else _number(old) / _number(new)


def _nearest_pixels(
    old: Size, new: Size, scale: Scale, exact: bool, total: Size | None = None
) -> torch.Tensor:
    step = _step(old, new, scale)
    if scale is not None and not exact and total is not None:
        plain = ((_number(new) == old) | (_number(new) == 2 * old)) & (_number(total) <= _SMALL)
        step = torch.where(plain, _step(old, new, None), step)
    position = torch.arange(new).float() + (0.5 if exact else 0)
    return (position * step).int().clamp(max=old - 1)


def _linear(distance: torch.Tensor) -> torch.Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: torch.Tensor, a: float) -> torch.Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))


def _lanczos(distance: torch.Tensor) -> torch.Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0.0)


#: By how many pixels they span: the filters of plain interpolation, and those that PIL antialiases with.
_FILTERS: dict[int, Callable[..., torch.Tensor]] = {2: _linear, 4: functools.partial(_cubic, a=-0.75)}
_SMOOTHING: dict[int, Callable[..., torch.Tensor]] = {
    2: _linear,
    4: functools.partial(_cubic, a=-0.5),
    6: _lanczos,
}


def _taps(old: Size, new: Size, scale: Scale, corners: bool, span: int) -> tuple[torch.Tensor, torch.Tensor]:
    position, step = torch.arange(new).float()[:, None], _step(old, new, scale, corners)
    if scale is not None and span == 2:  # linear interpolation copies an axis that keeps its size
        step = torch.where(_number(new) == old, 1.0, step)
    centre = position * step if corners else (position + 0.5) * step - 0.5
    index = centre.floor() + torch.arange(1 - span // 2, 1 + span // 2)
    return index.int().clamp(0, old - 1), _FILTERS[span]((index - centre).abs())


def _smoothing_taps(
    old: Size, new: Size, scale: Scale, corners: bool, span: int, width: Size
) -> tuple[torch.Tensor, torch.Tensor]:
    step = torch.where(_number(new) == old, 1.0, _step(old, new, scale, corners))
    centre, stretch = (torch.arange(new).float()[:, None] + 0.5) * step, step.clamp(min=1)
    start = (centre - stretch * (span / 2) + 0.5).int().clamp(min=0)
    end = (centre + stretch * (span / 2) + 0.5).int().clamp(max=old)
    index = start + torch.arange(width).int()
    weights = _SMOOTHING[span](((index - centre + 0.5) / stretch).abs()) * (index < end)
    return index.clamp(max=old - 1), weights / weights.sum(1, keepdim=True)


def _target(
    x: Tensor, sizes: Sequence[Size] | None, scales: Sequence[Argument]
) -> tuple[list[Size], list[Scale]]:
    """The output's shape, and each spatial axis's scale if that differs from the ratio of its sizes."""
    if len(scales) == 1 and not isinstance(scales[0], float):  # the `vec` overloads take them as one list
        scales = scales[0] or [None] * (x.ndim - 2)
    if sizes and any(isinstance(scale, torch.SymFloat) for scale in scales):
        return [*x.shape[:2], *sizes], list(scales)
    olds = x.shape[2:]
    sizes = sizes or [n * int(s) if s % 1 == 0 else torch.sym_int(n * s) for n, s in zip(olds, scales)]

    def implied(old: Size, new: Size, scale: float) -> bool:
        return (
            statically_known(old * int(scale) == new)
            if scale % 1 == 0
            else isinstance(old, int) and old * scale == new
        )

    sizes = x.net.sizes.simplify(sizes)
    kept = [
        s if s and s > 0 and not implied(old, new, s) else None for old, new, s in zip(olds, sizes, scales)
    ]
    return [*x.shape[:2], *sizes], kept


def _unscaled(scales: Sequence[Scale]) -> bool:
    return all(scale is None for scale in scales)


def _layer(x: Tensor, shape: Sequence[Size], mode: str, coordinates: str, **attributes: TrtObject) -> Tensor:
    if same_shape(shape, x.shape):
        return x
    trt = x.net.trt
    layer = x.net.layer(
        "resize",
        x,
        resize_mode=getattr(trt.InterpolationMode, mode),
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, coordinates),
        **attributes,
    )
    if mode != "NEAREST" and any(map(x.net.sizes.seems_negative, shape)):
        # The builder refuses such a size. It would drop a clamp in integers, as one that changes nothing.
        sizes = elementwise("MAX", x.net.sizes.vector(shape).to(torch.float32), x.net.constant([0.0]))
        layer.set_input(1, sizes.to(torch.int64).trt)
    else:
        x.net.sizes.assign(layer, "shape", 1, shape)
    return x.net.output(layer, shape)


def _repeats(old: Size, new: Size, exact: bool) -> bool:
    """Whether each pixel is just repeated. With some factors, float32 picks a neighbour now and then."""
    factor, most = largest(new) // largest(old), largest(new)
    if not factor or not statically_known(new == old * factor):
        return False
    return _nearest_pixels(largest(old), most, None, exact).equal(torch.arange(most).int() // factor)


def _nearest(exact: bool, x: Tensor, sizes: Sequence[Size] | None, *given: Argument) -> Tensor:
    shape, scales = _target(x, sizes, given)
    if statically_known(x.numel() == 0):
        return full(shape, 0, x.dtype)
    pairs = list(zip(x.shape[2:], shape[2:]))
    if x.is_floating_point() and _unscaled(scales) and all(_repeats(*pair, exact) for pair in pairs):
        return _layer(x, shape, "NEAREST", "ASYMMETRIC", nearest_rounding=x.net.trt.ResizeRoundMode.FLOOR)
    y, total = x if x.is_floating_point() else x.to(torch.int32), sum(shape[2:]) if x.ndim == 4 else None
    for axis, ((old, new), scale) in enumerate(zip(pairs, scales), 2):
        if scale is not None or not statically_known(old == new):
            y = take(y, table(_nearest_pixels, old, new, scale, exact, total), axis)
    return y.to(x.dtype)


def _interpolate(
    span: int, smooth: bool, x: Tensor, sizes: Sequence[Size] | None, corners: bool, *given: Argument
) -> Tensor:
    shape, scales = _target(x, sizes, given)
    if statically_known(x.numel() == 0):
        return full(shape, 0, x.dtype)
    if x.dtype == torch.uint8:
        x = x.to(torch.int32)
        for axis in reversed(range(2, x.ndim)):
            old, new, scale = x.shape[axis], shape[axis], scales[axis - 2]
            if not statically_known(old == new):
                width = _width(old, new, scale, corners, span) if smooth else None
                x = resized_axis(x, axis, new, scale, corners, span, width)
        return x.as_bytes(torch.uint8)
    after_loop = x.net.has_control_flow and x.net.backend.capabilities.suffers("resize_after_loop")
    buildable = not after_loop or x.net.sizes.fixed(x.shape)
    if not smooth and buildable and (corners or _unscaled(scales)):
        selector = x.net.trt.ResizeSelector
        return _layer(
            *(x, shape, "LINEAR" if span == 2 else "CUBIC", "ALIGN_CORNERS" if corners else "HALF_PIXEL"),
            selector_for_single_pixel=selector.UPPER if corners else selector.FORMULA,
        )
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], shape[2:], scales), 2):
        if scale is None and statically_known(old == new):
            continue
        if smooth:
            taps = table(
                _smoothing_taps, old, new, scale, corners, span, _width(old, new, scale, corners, span)
            )
        else:
            taps = table(_taps, old, new, scale, corners, span)
        x = weighted_sum(x, axis, *taps)
    return x


def _width(old: Size, new: Size, scale: Scale, corners: bool, span: int) -> Size:
    """The most pixels that an antialiasing filter covers."""
    if scale is not None and not corners:
        return math.ceil(span * torch.sym_max(1 / scale, 1.0)) + 1
    return torch.sym_max(span * old // torch.sym_max(new - corners, 1), span) + 2


@rule(rescale)
def rescale_(x: Tensor, sizes: Sequence[Size], mode: str, antialias: bool, *given: Scale) -> Tensor:
    scales = list(given[: len(sizes)])
    if mode.startswith("nearest"):
        return _nearest(mode != "nearest", x, sizes, scales)
    return _interpolate(4 if mode == "bicubic" else 2, antialias, x, sizes, False, scales)


for _name, _function in {
    **{f"upsample_nearest{rank}d": functools.partial(_nearest, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, True) for rank in (1, 2, 3)},
    "upsample_linear1d": functools.partial(_interpolate, 2, False),
    "upsample_bilinear2d": functools.partial(_interpolate, 2, False),
    "upsample_trilinear3d": functools.partial(_interpolate, 2, False),
    "upsample_bicubic2d": functools.partial(_interpolate, 4, False),
    "_upsample_bilinear2d_aa": functools.partial(_interpolate, 2, True),
    "_upsample_bicubic2d_aa": functools.partial(_interpolate, 4, True),
    "_upsample_lanczos2d_aa": functools.partial(_interpolate, 6, True),
}.items():
    if hasattr(aten, _name):  # older releases of PyTorch have no Lanczos filter
        rule(getattr(aten, _name).default, getattr(aten, _name).vec)(_function)
