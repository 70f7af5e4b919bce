"""Scaled dot-product attention: TensorRT's fused layer where it applies, else two products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ....core.errors import Unsupported
from ....ir.graph import at_most, statically_known
from ....ir.traits import has_many_scores
from ..layers import iota, reduce, take, take_clamped, where
from ..numerics import is_number
from ..query_blocks import for_loop, in_blocks, is_fused, is_long
from ..registry import rule
from ..tensor import Scalar, Tensor
from .matmul import product
from .normalization import softmax

aten = torch.ops.aten


@rule(aten.scaled_dot_product_attention.default)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise Unsupported("its dropout is random; pass dropout_p=0 when the model is not training")
    scale = _default_scale(q) if scale is None else scale
    prescaled = is_number(scale) and scale == 1
    if not prescaled:
        q = (q.with_rank(max(q.ndim, 5)) * scale).reshape(q.shape)  # see `_just_scaled`
    rows_of = None if causal else q.net.mask_rows
    fused = is_fused(q.dtype, at_most(q.shape[-1]), at_most(v.shape[-1]))
    cut = is_long([*q.shape[:-1], k.shape[-2]]) and (not fused or bool(rows_of and rows_of.is_looked_up))
    mask = _in_dtype_of(q, mask)
    if mask is not None and causal:
        mask, causal = _hide(mask, _past(iota(q.shape[-2]), k)), False
    # Of queries that the model has scaled, the layer holds one more copy than the fused products do.
    leaner = cut or (prescaled and not causal and q.dtype != torch.float32)
    if not leaner and _takes_layer(q, k, mask, causal) and _fuses(q, k, v, mask):
        y = _fused(q, k, v, mask, causal)
    else:
        k, v = (_repeat_heads(x, q.shape[-3]) if enable_gqa else x for x in (k, v))
        if cut:
            return _in_blocks(q, k, v, rows_of or _rows_of(mask), causal)
        y = _written_out(q, k, v, _past(iota(q.shape[-2]), k) if causal else mask)
    return y if mask is None else _zero_hidden_rows(y, mask)


def _in_dtype_of(q: Tensor, mask: Tensor | None) -> Tensor | None:
    """A float mask is cast where it is known to keep its meaning."""
    if mask is None or not mask.is_floating_point():
        return mask
    same = mask.value is not None and torch.equal(mask.value.to(q.dtype).isinf(), mask.value.isinf())
    return mask.to(q.dtype) if same or q.dtype == torch.float32 else mask


def _takes_layer(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """The layer needs its mask whole and in its own type. See `passes/attention.py` for the other way."""
    if q.net.widens_sums(q) or (causal and _causal_is_wrong(k)):
        return False
    if mask is None or q.dtype == torch.float32:
        return True
    large = mask.value is None and has_many_scores(q.shape[-2], k.shape[-2])
    return mask.dtype in (torch.bool, q.dtype) and not large


def _written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = product(q, k, transposed=True)
    if mask is not None and mask.dtype == torch.bool:
        scores = _hide(scores, mask)
    elif mask is not None:
        scores = scores.to(mask.dtype) + mask
    return product(softmax(scores, -1).to(v.dtype), v)


def _rows_of(mask: Tensor | None) -> Callable[[Tensor], Tensor | None]:
    if mask is None or mask.ndim < 2 or statically_known(mask.shape[-2] == 1):
        return lambda rows: mask
    return lambda rows: take_clamped(mask, rows, -2)


def _in_blocks(
    q: Tensor, k: Tensor, v: Tensor, rows_of: Callable[[Tensor], Tensor | None], causal: bool
) -> Tensor:
    def block(rows: Tensor) -> Tensor:
        mask = _in_dtype_of(q, rows_of(rows))
        y = _written_out(
            take(for_loop(q), rows, -2), for_loop(k), for_loop(v), _past(rows, k) if causal else mask
        )
        return y if mask is None else _zero_hidden_rows(y, mask)

    return in_blocks(q.net, q.shape[-2], -2, block)


def _default_scale(q: Tensor) -> Tensor | float:
    width = q.shape[-1]
    if isinstance(width, int):
        return max(width, 1) ** -0.5
    return (q.net.constant(width, torch.float32) ** -0.5).to(q.dtype)


def _past(queries: Tensor, k: Tensor) -> Tensor:
    """Which keys the queries at these positions may see."""
    return queries.to(torch.int32).unsqueeze(1) >= iota(k.shape[-2]).to(torch.int32)


def _hide(x: Tensor, allowed: Tensor) -> Tensor:
    return x & allowed if x.dtype == torch.bool else where(allowed, x, -math.inf)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, tokens, width = x.shape
    return (
        x.unsqueeze(-3).expand(*batch, own, heads // own, tokens, width).reshape(*batch, heads, tokens, width)
    )


def _fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The layer takes (batch, heads, tokens, features), and broadcasts nothing but its mask."""
    net, tensors = q.net, (q, k, v)
    if not (net.backend.has_layer("attention") or net.backend.has_layer("attention_v2")):
        return False
    if not q.ndim == k.ndim == v.ndim <= 4 or (mask is not None and mask.ndim > q.ndim):
        return False
    batches, heads, _, widths = zip(*(_four_axes(x.shape) for x in tensors))
    return (
        net.sizes.fixed([*heads, *widths])
        and not any(statically_known(x.numel() == 0) for x in tensors)
        and all(statically_known(batch == batches[0]) for batch in batches)
        and heads[1] == heads[2]
        and heads[0] % heads[1] == 0
        and widths[0] == widths[2]
        and not any(_just_scaled(x.reshape(_four_axes(x.shape))) for x in (q, k))
        and not _maybe_widened(q)
    )


def _causal_is_wrong(k: Tensor) -> bool:
    """Torch-TensorRT reports so for half precision and long keys, before TensorRT 11 and its new layer."""
    old = not k.net.backend.has_layer("attention_v2")
    return old and k.dtype != torch.float32 and at_most(k.shape[-2]) >= 512


def _maybe_widened(x: Tensor) -> bool:
    """Whether `x` is float32 in a network that casts from half precision.

    TensorRT-RTX 1.7 crashes on an attention layer that reads such a cast. It fuses none in float32 anyway.
    """
    network, trt = x.net.raw, x.net.trt
    return x.dtype == torch.float32 and any(
        trt.ILayer.type.__get__(layer) == trt.LayerType.CAST
        and layer.get_input(0).dtype in (trt.float16, trt.bfloat16)
        for layer in map(network.get_layer, range(network.num_layers))
    )


def _just_scaled(x: Tensor) -> bool:
    """Whether the layer that makes `x` combines a tensor with a number.

    TensorRT-RTX 1.7 absorbs such a layer into the attention layer that follows, and then fails or crashes
    if anything else reads it, as when two attentions share their queries. A reshape in between prevents that.
    """
    network = x.net.raw
    if x.value is not None or x.trt.is_network_input:
        return False
    layers = map(network.get_layer, reversed(range(network.num_layers)))
    maker = next((layer for layer in layers if layer.num_outputs and layer.get_output(0) is x.trt), None)
    if maker is None or x.net.trt.ILayer.type.__get__(maker) != x.net.trt.LayerType.ELEMENTWISE:
        return False
    return any(set(maker.get_input(i).shape) == {1} for i in (0, 1))


def _four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 4 else (*shape[:-2], *[1] * (4 - len(shape)), *shape[-2:])


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    net, trt = q.net, q.net.trt
    if net.backend.has_layer("attention_v2"):
        kind, flag = "attention_v2", trt.CausalMaskKind.UPPER_LEFT if causal else trt.CausalMaskKind.NONE
    else:
        kind, flag = "attention", causal
    tensors = [x.reshape(_four_axes(x.shape)) for x in (q, k, v)]
    # Unless it is decomposable, the build fails wherever there is no fused kernel, as in float32.
    layer = net.layer(kind, *tensors, trt.AttentionNormalizationOp.SOFTMAX, flag, decomposable=True)
    if mask is not None:  # it is documented to broadcast only over batch and heads
        mask = mask.reshape(_four_axes(mask.with_rank(q.ndim).shape))
        layer.mask = mask.expand(*mask.shape[:2], q.shape[-2], k.shape[-2]).trt
    return net.output(layer, tensors[0].shape).reshape(q.shape)


def _zero_hidden_rows(y: Tensor, mask: Tensor) -> Tensor:
    """Where a query may see no key, a softmax gives NaN and PyTorch's attention gives zeros."""
    hidden = False if mask.dtype == torch.bool else -math.inf
    if mask.value is not None:
        seen = (mask.value != hidden).any(-1, keepdim=True)
        return y if seen.all() else where(y.net.constant(seen), y, 0.0)
    seen = mask if mask.dtype == torch.bool else mask != hidden
    return where(reduce("MAX", seen.to(torch.int32), -1, True) > 0, y, 0.0)
