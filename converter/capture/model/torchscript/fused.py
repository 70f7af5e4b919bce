"""The fast paths of `nn.Transformer`'s layers, which TorchScript has compiled in, as ordinary operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.aliases import Raw

#: The type of a mask that hides keys for each sample.
_KEY_PADDING = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    if mask is not None:  # these kernels hide whatever is not zero, also in a float mask
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    shares = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        shares = (scores if mask is None else torch.where(mask, scores, -math.inf)).softmax(-1)
        y, shares = shares @ v, shares.mean(1) if average else shares
    else:
        y = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), shares


def _encoder_layer(x: Tensor, *args: Raw) -> Tensor:
    width, (gelu, norm_first, epsilon), (mask, mask_type) = args[0], args[6:9], args[17:]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, *args[:6], mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *args[13:15])), *args[15:17])

    for block, affine in (attend, args[9:11]), (feed_forward, args[11:13]):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], *affine, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], *affine, epsilon)
    return x


FUSED: dict[str, Callable[..., Raw]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
