"""TensorRT's data types: how each is stored, held while computing, and rounded to."""

from __future__ import annotations

import torch

from ..network import DTYPE_NAMES, Weights

# Callers see 4-bit values unpacked, one to an element.
_PUBLIC = {"int4": torch.int8, "float4": torch.float32}
_PUBLIC |= {name: getattr(torch, name) for name in DTYPE_NAMES.values() if name not in _PUBLIC}
# torch has few kernels for 8-bit floats, so between layers they travel as float32.
_HELD = _PUBLIC | {"float8_e4m3fn": torch.float32, "float8_e8m0fnu": torch.float32}
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def public(dtype: str) -> torch.dtype:
    """The torch dtype of an input or output of this type."""
    return _PUBLIC[dtype]


def held(dtype: str) -> torch.dtype:
    """The torch dtype that carries this type from layer to layer."""
    return _HELD[dtype]


def decode(weights: Weights) -> torch.Tensor:
    """The weights' values, flat. They share the bytes' memory where the type allows."""
    dtype = weights.dtype
    if weights.count == 0:
        return torch.empty(0, dtype=held(dtype))
    data = torch.from_numpy(weights.data)
    if dtype not in ("int4", "float4"):
        return data.view(public(dtype)).to(held(dtype))
    codes = torch.stack([data & 15, data >> 4], dim=1).flatten()[: weights.count]
    if dtype == "int4":
        return (codes.to(torch.int8) ^ 8) - 8
    return torch.tensor([*_FP4, *(-value for value in _FP4)])[codes.long()]


def widen(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def convert(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """Round to `dtype`. 16-bit floats overflow to infinity; narrower floats and integers saturate."""
    target = held(dtype)
    if dtype == "float8_e4m3fn":
        return x.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()
    if dtype == "float8_e8m0fnu":
        return x.to(public(dtype)).float()
    if dtype == "float4":
        x = x.float().clamp(-6, 6)
        spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
        return (x / spacing).round() * spacing
    if dtype == "int4":
        return convert(x, "int8").clamp(-8, 7)
    if x.is_floating_point() and not target.is_floating_point and target != torch.bool:
        return _truncate(x, target)
    return x.to(target)


def _truncate(x: torch.Tensor, target: torch.dtype) -> torch.Tensor:
    """Toward zero and saturating, as on a GPU. A CPU's own conversion wraps."""
    limits = torch.iinfo(target)
    x = x.double().nan_to_num(0.0)
    # int64's maximum is not a double, so clamping alone would overflow.
    return x.clamp(limits.min, limits.max).to(target).masked_fill(x >= limits.max, limits.max)
