"""Quantize and dequantize layers."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

from ...network import Layer
from .. import dtypes
from .kernel import along, computes, require

#: Is shown each quantize layer with its input and its scale, also within loops.
ON_QUANTIZE: ContextVar[Callable[[Layer, Tensor, Tensor], None] | None] = ContextVar(
    "on_quantize", default=None
)


def quantized(x: Tensor, dtype: str) -> Tensor:
    """The nearest value of `dtype`, ties to even, saturating."""
    return dtypes.convert(x if dtypes.held(dtype).is_floating_point else x.round(), dtype)


def _scales(layer: Layer, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Per-tensor, per-channel or block scales, shaped to broadcast over `x`."""
    require(zero is None or not zero.any(), "its zero point is not zero, and TensorRT has no other.")
    require((scale > 0).all(), "its scales are not all positive.")
    if scale.numel() == 1:
        return scale.reshape(())
    problem = f"scales of shape {tuple(scale.shape)} do not fit an input of shape {tuple(x.shape)}."
    if scale.ndim == 1 and x.ndim > 1:
        require(0 <= layer["axis"] < x.ndim, "per-channel scales need an axis.")
        require(len(scale) == x.shape[layer["axis"]], problem)
        return along(scale, layer["axis"], x.ndim)
    require(scale.ndim == x.ndim, problem)
    for axis, (size, blocks) in enumerate(zip(x.shape, scale.shape)):
        if blocks in (1, size):
            continue
        block = layer["block_shape"][axis] if layer["block_shape"] else size // blocks
        require(block > 0 and -(-size // block) == blocks, problem)
        scale = scale.repeat_interleave(block, axis).narrow(axis, 0, size)
    return scale


@computes("QUANTIZE")
def quantize(layer: Layer, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if watch := ON_QUANTIZE.get():
        watch(layer, x, scale)
    return quantized(x / _scales(layer, x, scale, zero), layer.outputs[0].dtype)


@computes("DEQUANTIZE")
def dequantize(layer: Layer, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return x.float() * _scales(layer, x, scale, zero)
