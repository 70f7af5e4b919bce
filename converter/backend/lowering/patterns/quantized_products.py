"""Products of int8 or fp8 factors, in the form for which TensorRT-RTX writes half precision to memory.

Given a scale for each output channel, it writes the product's sums in fp32 and scales them in a second
kernel. With scales in fp16 it writes the unscaled sums in fp16, where they overflow. Given one fp32 scale for
all channels, the product's own kernel applies it. So the weights get one, small enough that no input can
overflow the result, and the kernel that follows anyway applies what is left of each channel's:

    product(x, codes * scales) + bias    becomes    product(x, codes * one) * (scales / one) + bias
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ....ir.graph import HALF_DTYPES, arguments, attribute, called, compute_dtype, is_constant, val
from ....ir.ops.asymmetric_conv import padded_convolution
from ....ir.ops.experts import EXPERTS
from ....passes.precision.channels import outputs_first
from ....passes.precision.ops import DEQUANTIZE, FAKE_QUANTIZE
from ..dispatch import call
from ..tensor import Tensor, Value

_LARGEST_RESULT = 2**15


@dataclass(frozen=True)
class QuantizedProduct:
    layer: fx.Node
    #: The node that quantizes its input.
    quantizer: fx.Node

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor:
        given, (x, weight), dtype = arguments(self.layer), self.layer.args[:2], compute_dtype(self.layer)
        (codes, scales), (step, low, high) = map(attribute, weight.args[:2]), self.quantizer.args[1:4]
        sizes = codes.flatten(1).float().abs()
        # Both the results and the scaled weights must fit in half precision.
        most = max(float(sizes.sum(1).max()) * step * max(-low, high), float(sizes.max()), 1)
        one = 2.0 ** math.floor(math.log2(_LARGEST_RESULT / most))
        net = values[x].net
        scaled = call(
            DEQUANTIZE, values[weight.args[0]], net.constant(torch.tensor([one])), *weight.args[2:4], dtype
        )
        operand = values[x].to(dtype)
        if x is not self.quantizer:  # This changes no value, and tells the builder that they are codes.
            operand = call(FAKE_QUANTIZE, operand, *self.quantizer.args[1:])
        operands = {**given, "input": operand, "weight": scaled, "bias": None}
        y = call(self.layer.target, *fx.map_arg(tuple(operands.values()), values.__getitem__))
        by_channel = (-1, *[1] * (codes.ndim - 2))
        y = y.to(torch.float32) * net.constant((scales / one).float().reshape(by_channel))
        if given["bias"] is not None:
            y = y + values[given["bias"]].to(torch.float32).reshape(by_channel)
        return y.to(dtype)


def quantized_products(graph: fx.Graph) -> dict[fx.Node, QuantizedProduct]:
    layers = (node for node in graph.nodes if outputs_first(node) or node.target is padded_convolution)
    layers = (node for node in layers if node.target is not EXPERTS)
    found = (QuantizedProduct(node, quantizer) for node in layers if (quantizer := _quantizer(node.args[0])))
    return {product.layer: product for product in found if _is_scaled_by_channel(product)}


def _quantizer(x: fx.Node) -> fx.Node | None:
    """The node that has quantized `x`, or a tensor from which `x` is cut as a tile."""
    while called(x) in ("slice", "narrow", "index_select") or (called(x) == "masked_fill" and x.args[2] == 0):
        x = x.args[0]
    return x if x.target is FAKE_QUANTIZE else None


def _is_scaled_by_channel(product: QuantizedProduct) -> bool:
    node, weight = product.layer, product.layer.args[1]
    if weight.target is not DEQUANTIZE or product.quantizer.args[4] != weight.args[3]:
        return False
    codes, scales, axis = weight.args[:3]
    by_channel = is_constant(codes) and is_constant(scales) and axis == 0 and val(scales).ndim == 1
    bias = arguments(node)["bias"]
    plain = val(codes).ndim > 1 and (bias is None or val(bias).ndim == 1)
    return by_channel and val(scales).numel() > 1 and plain and compute_dtype(node) in HALF_DTYPES
