"""The convolution of a tile at the border, which is padded on one side only."""

from __future__ import annotations

from ....ir.ops.asymmetric_conv import padded_convolution
from ..registry import rule
from ..tensor import Tensor
from .convolution import per_channel


@rule(padded_convolution)
def unevenly_padded(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    before: list[int],
    after: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    net = x.net
    if bias is not None and bias.value is None:
        y = unevenly_padded(x, weight, None, stride, before, after, dilation, groups)
        return y + per_channel(bias, y.ndim)
    if x.ndim == 3:  # TensorRT has no 1D kernels
        settings = [1, *stride], [0, *before], [0, *after], [1, *dilation]
        y = unevenly_padded(x.unsqueeze(2), weight.unsqueeze(2), bias, *settings, groups)
        return y.reshape(*y.shape[:2], y.shape[3])
    kernel = net.weights(None if weight.value is None else weight)
    layer = net.layer(
        "convolution_nd",
        *(x, weight.shape[0], weight.shape[2:], kernel, net.weights(bias)),
        stride_nd=stride,
        pre_padding=before,
        post_padding=after,
        dilation_nd=dilation,
        num_groups=groups,
    )
    if weight.value is None:
        layer.set_input(1, weight.trt)
    axes = zip(x.shape[2:], weight.shape[2:], stride, before, after, dilation)
    sizes = [(n + p + q - d * (k - 1) - 1) // s + 1 for n, k, s, p, q, d in axes]
    return net.output(layer, (x.shape[0], weight.shape[0], *sizes))
