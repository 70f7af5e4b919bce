"""Pooling."""

from __future__ import annotations

import torch

from ...errors import Unsupported
from ...graph import surely
from ..layers import reduce
from ..registry import rule
from ..tensor import Tensor
from .convolution import per_axis

aten = torch.ops.aten


def _pool(kind, x, kernel, stride, padding, **attributes):
    kernel = per_axis(kernel, 2)
    stride, padding = per_axis(stride or kernel, 2), per_axis(padding, 2)
    layer = x.net.layer(
        "pooling_nd",
        x,
        getattr(x.net.trt.PoolingType, kind),
        kernel,
        stride_nd=stride,
        pre_padding=padding,
        post_padding=padding,
        **attributes,
    )
    sizes = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(x.shape[2:], kernel, stride, padding)]
    return x.net.output(layer, (*x.shape[:2], *sizes))


@rule(aten.max_pool2d.default)
def max_pool(x, kernel, stride, padding, dilation, ceil_mode):
    if ceil_mode or max(dilation) > 1 or x.ndim != 4:
        raise Unsupported("only plain pooling has a rule")
    return _pool("MAX", x, kernel, stride, padding)


@rule(aten.avg_pool2d.default)
def avg_pool(x, kernel, stride, padding, ceil_mode, count_padding, divisor):
    if ceil_mode or divisor or x.ndim != 4:
        raise Unsupported("only plain pooling has a rule")
    return _pool("AVERAGE", x, kernel, stride, padding, average_count_excludes_padding=not count_padding)


@rule(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
def adaptive(x: Tensor, sizes: list[int]) -> Tensor:
    if all(surely(a == b) for a, b in zip(x.shape[2:], sizes)):
        return x
    if max(sizes) > 1:
        raise Unsupported("only global pooling has a rule")
    return reduce("AVG", x, range(-len(sizes), 0), True)
