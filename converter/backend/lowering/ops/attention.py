"""Scaled dot-product attention, mostly as two products and a softmax, which the builder fuses into one.

TensorRT's own attention layer gives the same kernel, and then one more to move the heads. It is used only for
long attention of two kinds. Causal: only the layer is told that half of the scores need not be computed. And
with a single head of keys in a batch of one, as in a VAE, which the builder does not always fuse by itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ....core.errors import Unsupported
from ....ir.graph import at_most, statically_known
from ....ir.traits import has_many_scores
from ..chunked_attention import for_loop, in_blocks, is_fused, is_long
from ..layers import iota, reduce, take, take_clamped, where
from ..numerics import is_number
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
    net, scale = q.net, _default_scale(q) if scale is None else scale
    if not (is_number(scale) and scale == 1):
        q = (q.with_rank(max(q.ndim, 5)) * scale).reshape(q.shape)  # see `_just_scaled`
    computed = None if causal else net.mask_rows
    guarded = mask is not None and (causal or not net.hides_no_row)
    fused = is_fused(q.dtype, at_most(q.shape[-1]), at_most(v.shape[-1]))
    looked_up = bool(computed and computed.is_looked_up)
    cut = is_long([*q.shape[:-1], k.shape[-2]]) and (not fused or looked_up)
    mask = _in_dtype_of(q, mask)
    if mask is not None and causal:
        mask, causal = _hide(mask, _past(iota(q.shape[-2]), k)), False
    single = mask is None and statically_known(math.prod(k.shape[:-2]) == 1)
    if (causal or single) and fused and _takes_layer(q, k, v):
        return _by_layer(q, k, v, causal)
    rows_of = computed or _rows_of(mask)
    by_head = mask is not None and not _is_for_all_heads(mask)
    if enable_gqa and ((cut and by_head) or not _can_stack(q, k, v, mask)):
        k, v, enable_gqa = _repeat_heads(k, q.shape[-3]), _repeat_heads(v, q.shape[-3]), False
    if cut:
        return _in_blocks(q, k, v, rows_of, causal, guarded, q.shape[-3] // k.shape[-3] if enable_gqa else 1)
    if mask is not None and guarded and mask.value is None and _is_one_row(mask) and not enable_gqa:
        return _with_values_guarded(q, k, v, mask)
    if enable_gqa:
        y = _stacked(q, k, v, mask, rows_of, causal)
    else:
        y = _written_out(q, k, v, _past(iota(q.shape[-2]), k) if causal else mask)
    return _zero_hidden_rows(y, mask) if mask is not None and guarded else y


def _in_dtype_of(q: Tensor, mask: Tensor | None) -> Tensor | None:
    """A float mask is cast where it is known to keep its meaning."""
    if mask is None or not mask.is_floating_point():
        return mask
    same = mask.value is not None and torch.equal(mask.value.to(q.dtype).isinf(), mask.value.isinf())
    return mask.to(q.dtype) if same or q.dtype == torch.float32 else mask


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, hidden: Tensor | float = -math.inf
) -> Tensor:
    scores = product(q, k, transposed=True)
    if mask is not None and mask.dtype == torch.bool:
        scores = where(mask, scores, hidden)
    elif mask is not None:
        scores = scores.to(mask.dtype) + mask
    return product(softmax(scores, -1).to(v.dtype), v)


def _can_stack(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Stacked, a mask that differs from head to head has to be stored whole."""
    shared = mask is None or _is_for_all_heads(mask)
    fixed = q.net.sizes.fixed([x.shape[-3] for x in (q, k, v)]) and k.shape[-3] == v.shape[-3] < q.shape[-3]
    return (
        fixed
        and statically_known(q.shape[-2] > 0)
        and (shared or not has_many_scores(q.shape[-2], k.shape[-2]))
    )


def _stacked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rows_of: Callable[[Tensor], Tensor | None],
    causal: bool,
) -> Tensor:
    """The queries of all the heads that share keys, one below the other, as one head of more tokens."""
    *batch, heads, tokens, width = q.shape
    own, length = k.shape[-3], heads // k.shape[-3] * tokens

    def rows() -> Tensor:
        return iota(tokens).to(torch.int32).expand(heads // own, tokens).reshape(length)

    if causal:
        mask = _past(rows(), k)
    elif mask is not None and not _is_for_all_heads(mask):
        *outer, _, _, keys = mask.shape
        mask = mask.expand(*outer, heads, tokens, keys).reshape(*outer, own, length, keys)
    elif mask is not None and not _is_one_row(mask):
        key = (mask, heads // own)  # Layers that share a mask share its rows.
        if key not in q.net.stacked_masks:
            q.net.stacked_masks[key] = _in_dtype_of(q, rows_of(rows()))
        mask = q.net.stacked_masks[key]
    y = _written_out(q.reshape(*batch, own, length, width), k, v, mask)
    return y.reshape(*y.shape[:-3], heads, tokens, y.shape[-1])


def _is_for_all_heads(mask: Tensor) -> bool:
    return mask.ndim < 3 or statically_known(mask.shape[-3] == 1)


def _is_one_row(mask: Tensor) -> bool:
    return mask.ndim < 2 or statically_known(mask.shape[-2] == 1)


def _rows_of(mask: Tensor | None) -> Callable[[Tensor], Tensor | None]:
    if mask is None or _is_one_row(mask):
        return lambda rows: mask
    return lambda rows: take_clamped(mask, rows, -2)


def _in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows_of: Callable[[Tensor], Tensor | None],
    causal: bool,
    guarded: bool,
    group: int,
) -> Tensor:
    """So many heads as `group` share their keys, and are stacked as in `_stacked`."""

    def block(rows: Tensor) -> Tensor:
        queries, (count,) = take(for_loop(q), rows, -2), rows.shape
        if group > 1:
            queries = queries.reshape(*q.shape[:-3], k.shape[-3], group * count, q.shape[-1])
            rows = rows.expand(group, count).reshape(group * count)
        mask = _in_dtype_of(q, rows_of(rows))
        y = _written_out(queries, for_loop(k), for_loop(v), _past(rows, k) if causal else mask)
        y = _zero_hidden_rows(y, mask) if mask is not None and guarded else y
        return y.reshape(*y.shape[:-3], q.shape[-3], count, y.shape[-1]) if group > 1 else y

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


def _takes_layer(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The layer takes (batch, heads, tokens, features), and broadcasts nothing."""
    net, tensors = q.net, (q, k, v)
    if (
        not net.builder.options.attention_layer
        or not net.backend.has_layer("attention_v2")
        or net.backend.capabilities.suffers("long_causal_attention")
        or net.widens_sums(q)
    ):
        return False
    if not q.ndim == k.ndim == v.ndim <= 4 or not has_many_scores(q.shape[-2], k.shape[-2]):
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
    )


def _just_scaled(x: Tensor) -> bool:
    """Whether the layer that makes `x` combines a tensor with a number.

    TensorRT-RTX 1.7 absorbs such a layer into the attention layer that follows, and then fails or crashes
    if anything else reads it, as when two attentions share their queries. A reshape in between prevents that.
    """
    network = x.net.raw
    if (
        x.value is not None
        or x.trt.is_network_input
        or not x.net.backend.capabilities.suffers("absorbed_scale")
    ):
        return False
    layers = map(network.get_layer, reversed(range(network.num_layers)))
    maker = next((layer for layer in layers if layer.num_outputs and layer.get_output(0) is x.trt), None)
    if maker is None or x.net.trt.ILayer.type.__get__(maker) != x.net.trt.LayerType.ELEMENTWISE:
        return False
    return any(set(maker.get_input(i).shape) == {1} for i in (0, 1))


def _four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 4 else (*shape[:-2], *[1] * (4 - len(shape)), *shape[-2:])


def _by_layer(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    net, trt = q.net, q.net.trt
    tensors = [x.reshape(_four_axes(x.shape)) for x in (q, k, v)]
    settings = (
        trt.AttentionNormalizationOp.SOFTMAX,
        getattr(trt.CausalMaskKind, "UPPER_LEFT" if causal else "NONE"),
    )
    # Unless it is decomposable, the build fails wherever there is no fused kernel.
    layer = net.layer("attention_v2", *tensors, *settings, decomposable=True)
    return net.output(layer, tensors[0].shape).reshape(q.shape)


def _sees_a_key(mask: Tensor) -> Tensor:
    """For each query. Where it sees none, a softmax gives NaN and PyTorch's attention gives zeros."""
    hidden = False if mask.dtype == torch.bool else -math.inf
    if mask.value is not None:
        return mask.net.constant((mask.value != hidden).any(-1, keepdim=True))
    seen = mask if mask.dtype == torch.bool else mask != hidden
    return reduce("MAX", seen.to(torch.int32), -1, True) > 0


def _zero_hidden_rows(y: Tensor, mask: Tensor) -> Tensor:
    seen = _sees_a_key(mask)
    return y if seen.value is not None and seen.value.all() else where(seen, y, 0.0)


def _with_values_guarded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """For a mask that is the same for all queries. If it hides every key, the values and scores become zeros.

    That joins the kernel before attention, where a guard on the result would be a kernel of its own.
    """
    seen = _sees_a_key(mask)
    v = where(seen, v, 0.0)
    if mask.dtype != torch.bool:
        return _written_out(q, k, v, where(seen, mask, 0.0))
    return _written_out(q, k, v, mask, where(seen, q.net.constant(-math.inf, q.dtype), 0.0))
