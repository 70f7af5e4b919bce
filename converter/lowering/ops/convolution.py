"""Convolutions."""

from __future__ import annotations

import torch

from ...errors import Unsupported
from ..layers import activation
from ..registry import rule
from ..tensor import Tensor

aten = torch.ops.aten


@rule(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    if transposed or x.ndim == 3:
        raise Unsupported("only plain 2D and 3D convolutions have a rule")
    net, kernel = x.net, weight.shape[2:]
    layer = net.layer(
        "convolution_nd",
        *(x, weight.shape[0], kernel, net.weights(weight), net.weights(bias)),
        stride_nd=stride,
        pre_padding=padding,
        post_padding=padding,
        dilation_nd=dilation,
        num_groups=groups,
    )
    axes = zip(x.shape[2:], kernel, stride, padding, dilation)
    sizes = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    return net.output(layer, (x.shape[0], weight.shape[0], *sizes))


@rule(aten.relu.default)
def relu(x: Tensor) -> Tensor:
    return activation("RELU", x)
