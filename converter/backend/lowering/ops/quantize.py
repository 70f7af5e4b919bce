"""Quantize and dequantize layers."""

from __future__ import annotations

import torch

from ....core.errors import Unsupported
from ....ir.graph import statically_known
from ....ir.spilled import spilled
from ....passes.precision.ops import DEQUANTIZE, FAKE_QUANTIZE, scale_of_scales
from ..layers import activation, unary
from ..registry import rule
from ..tensor import Scalar, Tensor

aten = torch.ops.aten

FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_STORAGE = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def _scale(x: Tensor, scale: torch.Tensor, dtype: torch.dtype, format: str) -> tuple[Tensor, torch.dtype]:
    """The scale, unrounded, and the float dtype of its layers, which is `dtype` where possible."""
    scale, backend = scale.float(), x.net.backend
    # The two factors of a product need scales of one type, so all are fp32 where TensorRT allows that.
    if format != "int4" and backend.capabilities.has("fp32_scales"):
        return x.net.constant(scale), dtype
    dtype = dtype if torch.equal(scale.to(dtype).float(), scale) else torch.float32
    return x.net.constant(scale, dtype), dtype


@rule(FAKE_QUANTIZE)
def fake_quantize(x: Tensor, scale: float, low: int, high: int, format: str) -> Tensor:
    net = x.net
    if statically_known(x.numel() == 0):
        return x
    if format == "int8" and (low < -128 or high > 127):
        steps = unary("ROUND", x.to(torch.float32) / scale)
        return (activation("CLIP", steps, alpha=low, beta=high) * scale).to(x.dtype)
    step, dtype = _scale(x, torch.tensor(scale), x.dtype, format)
    y = x.with_rank(max(x.ndim, 1)).to(dtype)
    if format == "int8" and (low, high) != (-128, 127):
        y = activation("CLIP", y, alpha=low * scale, beta=high * scale)
    codes = net.layer("quantize", y, step, _STORAGE[format]).get_output(0)
    return net.output(net.layer("dequantize", codes, step, dtype), y.shape).reshape(x.shape).to(x.dtype)


@rule(DEQUANTIZE)
def dequantize(codes: Tensor, scale: Tensor, axis: int, format: str, dtype: torch.dtype) -> Tensor:
    net = codes.net
    if codes.value is None or scale.value is None:
        raise Unsupported("its weights must be constants")
    if format in ("int4", "fp4"):
        stored = _packed(codes, codes.value, format)
    else:  # elsewhere 8-bit constants are held as int32, and TensorRT would not fuse past their cast
        stored = net.layer("constant", codes.shape, net.weights(codes)).get_output(0)
    steps = scale.value.reshape(()) if scale.shape == (1,) else scale.value
    if format == "fp4":  # NVFP4: a first layer makes the scales of the blocks from fp8
        unit = scale_of_scales(steps).float()
        blocks = net.constant((steps / unit).to(torch.float8_e4m3fn))
        step, result = _scale(codes, unit, dtype, format)
        step = net.output(net.layer("dequantize", blocks, step, result), blocks.shape)
    else:
        step, result = _scale(codes, steps, dtype, format)
    return net.output(net.layer("dequantize", stored, step, result, axis=axis), codes.shape).to(dtype)


def nibbles_of(values: torch.Tensor, format: str) -> torch.Tensor:
    """The four bits of each code. For fp4 they are a sign, and the place of its size in `FP4_SIZES`."""
    if format != "fp4":
        return values.view(torch.uint8) & 15
    numbers = values.float()
    places = torch.bucketize(numbers.abs(), torch.tensor(FP4_SIZES), out_int32=True)
    return places.to(torch.uint8) + 8 * (numbers < 0).byte()


def _packed(codes: Tensor, values: torch.Tensor, format: str) -> object:
    """A 4-bit constant: two codes to a byte, the first in the low bits."""
    net, nibbles = codes.net, nibbles_of(values.flatten(), format)
    if format == "fp4" and not net.backend.capabilities.has("fp4"):
        raise Unsupported(f"{net.backend.lowers_for} has no fp4")
    packed = spilled(nibbles[0::2] | nibbles[1::2] << 4)
    net.builder.memory.append(packed)
    weights = net.trt.Weights(getattr(net.trt.DataType, format.upper()), packed.data_ptr(), len(nibbles))
    return net.layer("constant", codes.shape, weights).get_output(0)


@rule(aten.fake_quantize_per_tensor_affine.default, aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_quantize_in_floats(
    x: Tensor, scale: Tensor | Scalar, zero: Tensor | Scalar, low: int, high: int
) -> Tensor:
    """For scales that are computed at run time, which a quantize layer cannot fuse."""
    scale, zero = (x.net.constant(part, torch.float32) for part in (scale, zero))
    codes = unary("ROUND", x.to(torch.float32) * (1 / scale)) + zero
    return ((activation("CLIP", codes, alpha=low, beta=high) - zero) * scale).to(x.dtype).reshape(x.shape)


@rule(aten.fake_quantize_per_channel_affine.default)
def fake_quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Tensor:
    """TensorRT quantizes only weights by channel."""
    if zero.is_floating_point():
        raise Unsupported("its zero points are floats")
    shape = (-1, *[1] * (x.ndim - x.axis(axis) - 1))
    return fake_quantize_in_floats(x, scale.reshape(shape), zero.reshape(shape), low, high)
