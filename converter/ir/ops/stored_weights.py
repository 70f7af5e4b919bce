"""A quantized weight as plain tensors, in operators that the precision pass turns into Q/DQ."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

_library = torch.library.Library("trt_converter", "FRAGMENT")
# `scale` has the rank of `codes`, with one value for each block.
_library.define("scaled_codes(Tensor codes, Tensor scale, str format, ScalarType dtype) -> Tensor")
# The nearest values of "int8" or "fp8", saturating.
_library.define("nearest_codes(Tensor x, str format) -> Tensor", tags=[torch.Tag.pointwise])
SCALED_CODES = torch.ops.trt_converter.scaled_codes.default
NEAREST_CODES = torch.ops.trt_converter.nearest_codes.default
FP8 = torch.float8_e4m3fn


def over_blocks(values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    for axis, size in enumerate(shape):
        values = values.repeat_interleave(size // values.shape[axis], axis)
    return values


def _scaled_codes(codes: torch.Tensor, scale: torch.Tensor, format: str, dtype: torch.dtype) -> torch.Tensor:
    return (codes.float() * over_blocks(scale.float(), codes.shape)).to(dtype)


def _nearest_codes(x: torch.Tensor, format: str) -> torch.Tensor:
    return x.clamp(-448, 448).to(FP8).to(x.dtype) if format == "fp8" else x.round().clamp(-128, 127)


_library.impl("scaled_codes", _scaled_codes, "CompositeExplicitAutograd")
_library.impl("nearest_codes", _nearest_codes, "CompositeExplicitAutograd")
torch.library.register_fake(NEAREST_CODES, lambda x, format: torch.empty_like(x), lib=_library)
torch.library.register_fake(
    SCALED_CODES, lambda codes, scale, format, dtype: torch.empty_like(codes, dtype=dtype), lib=_library
)


@dataclass(frozen=True)
class Activations:
    """How a layer quantizes its input, with a scale that it finds on each call unless one is `fixed`."""

    format: str
    per_row: bool
    symmetric: bool = True
    low: int = -128
    high: int = 127
    #: The least scale, and for fp8 the bounds of the largest magnitude.
    least: float = torch.finfo(torch.float32).eps
    bounds: tuple[float | None, float | None] = (None, None)
    fixed: tuple[float, int] | None = None

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """The codes, in the dtype of `x`, and their scale."""
        axes = [-1] if self.per_row else list(range(x.ndim))
        scale: torch.Tensor | float
        if self.fixed:
            scale, zero = self.fixed
        elif self.symmetric:
            peak, zero = x.abs().amax(axes, keepdim=True), 0
            peak = peak.clamp(*self.bounds) if any(self.bounds) else peak
            scale = (peak / ((self.high - self.low) / 2)).float().clamp(min=self.least)
        else:
            low, high = x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)
            scale = ((high - low) / (self.high - self.low)).float().clamp(min=self.least)
            zero = (self.low - (low / scale.to(x.dtype)).nan_to_num(0).round()).clamp(self.low, self.high)
        if self.format == "fp8":
            codes = NEAREST_CODES(x.float() / scale, "fp8").to(x.dtype)
            return codes if x.dtype is torch.float32 else NEAREST_CODES(codes, "fp8"), scale
        codes = (((x.float() * (1 / scale)).round() + zero).clamp(self.low, self.high) - zero).to(x.dtype)
        # Rounded already, they lose nothing, and TensorRT then multiplies in int8.
        return NEAREST_CODES(codes, "int8") if self.symmetric else codes, scale


class Stored(nn.Module):
    """A weight of `codes * scale + offset`."""

    codes: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor | None
    pre_scale: torch.Tensor | None

    def __init__(
        self, format: str, dtype: torch.dtype, activations: Activations | None, **parts: torch.Tensor | None
    ) -> None:
        super().__init__()
        self.format, self.activations = format, activations
        #: Only for its dtype, which follows the model's.
        self.like = nn.Parameter(torch.zeros(1, dtype=dtype), requires_grad=False)
        for name, tensor in parts.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().cpu().contiguous())
        self.eval()

    def dense(self) -> torch.Tensor:
        weight = SCALED_CODES(self.codes, self.scale, self.format, self.like.dtype)
        return (
            weight
            if self.offset is None
            else weight + over_blocks(self.offset, weight.shape).to(weight.dtype)
        )

    def times(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x = x if self.pre_scale is None else x * self.pre_scale.to(x.dtype)
        x, scale = (x, None) if self.activations is None else self.activations(x)
        y = F.linear(
            x, SCALED_CODES(self.codes, self.scale, self.format, x.dtype), bias if scale is None else None
        )
        if (
            self.offset is not None
        ):  # TensorRT has no zero points, and adding them would make the weight dense
            y = y + F.linear(x.unflatten(-1, (self.offset.shape[1], -1)).sum(-1), self.offset.to(x.dtype))
        if scale is None:
            return y
        y = (y.float() * scale).to(y.dtype)
        return y if bias is None else y + bias
