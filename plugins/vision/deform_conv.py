"""Deformable convolution: sample what each tap of the kernel sees, then multiply by the weights."""

from __future__ import annotations

import torch
import torchvision  # noqa: F401 (defines the operator)

from converter import Tensor, rule

from .sampling import Images


@rule(torch.ops.torchvision.deform_conv2d, fp32=["offset"])
def deform_conv2d(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    batch, channels, height, width = x.shape
    filters, _, kernel_h, kernel_w = weight.shape
    out_h, out_w = offset.shape[2:]
    # Each offset group is sampled as an image of its own.
    count, taps = batch * offset_groups, kernel_h * kernel_w
    images = Images(x.reshape(count, channels // offset_groups, height, width))
    dy, dx = offset.to(torch.float32).reshape(count, kernel_h, kernel_w, 2, out_h, out_w).unbind(3)
    rows = torch.arange(kernel_h).reshape(-1, 1, 1, 1) * dilation_h + torch.arange(out_h)[:, None] * stride_h
    columns = torch.arange(kernel_w).reshape(-1, 1, 1) * dilation_w + torch.arange(out_w) * stride_w
    image = torch.arange(count, dtype=torch.int32).reshape(count, 1, 1, 1, 1)
    seen = images.sample(x.net.constant(image), dy + (rows - pad_h), dx + (columns - pad_w))
    if use_mask:
        seen = seen * mask.reshape(count, kernel_h, kernel_w, out_h, out_w, 1)
    seen = seen.to(x.dtype).permute(0, 5, 1, 2, 3, 4)
    seen = seen.reshape(batch, groups, channels // groups * taps, out_h * out_w)
    result = weight.reshape(1, groups, filters // groups, channels // groups * taps) @ seen
    return result.reshape(batch, filters, out_h, out_w) + bias.reshape(filters, 1, 1)
