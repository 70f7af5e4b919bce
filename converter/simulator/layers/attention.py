"""Attention, and the layers that go with it."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor

from ...network import Layer
from .kernel import check_broadcast, computes, moves, require
from .quantization import quantized

#: Heads are taken a few at a time, so that about this many scores are in memory.
_SCORES = 2**20


@computes("ATTENTION_INPUT")
def attention(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """All of `IAttention`, whose output layer only passes this on. It does not scale the scores."""
    require(key.shape[:-1] == value.shape[:-1], f"keys are {tuple(key.shape)}, values {tuple(value.shape)}.")
    require(query.shape[1] % key.shape[1] == 0, f"{key.shape[1]} key heads cannot serve {query.shape[1]}.")
    # Packed tokens beyond the last length are never written.
    result = torch.full((*query.shape[:-1], value.shape[-1]), math.nan)
    packed = layer["query_form"] == "PACKED_NHD"
    queries, outputs = (_items(x, packed, query_lengths if packed else None) for x in (query, result))
    keys, values = (_items(x, layer["key_value_form"] == "PACKED_NHD", key_lengths) for x in (key, value))
    require(len(queries) == len(keys), f"queries have a batch of {len(queries)}, keys of {len(keys)}.")
    if mask is not None:
        if query.ndim == key.ndim == 4:
            check_broadcast(mask.shape, (*query.shape[:3], key.shape[2]))
            mask = mask.expand(*query.shape[:3], key.shape[2])
        mask = mask.expand(len(queries), -1, -1, -1)
    for item, (q, k, v, output) in enumerate(zip(queries, keys, values, outputs)):
        own = None if mask is None else mask[item, :, : q.shape[1], : k.shape[1]]
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        step = max(_SCORES // max(q.shape[1] * k.shape[1], 1), 1)
        for heads in (slice(first, first + step) for first in range(0, len(q), step)):
            part = None if own is None else own.expand(len(q), -1, -1)[heads]
            output[heads] = _attend(layer, q[heads], k[heads], v[heads], part, scale)
    return result


def _items(x: Tensor, packed: bool, lengths: Tensor | None) -> list[Tensor]:
    """A view of each batch item, as (heads, tokens, features)."""
    if lengths is None:
        require(not packed, "a packed input needs its lengths.")
        return list(x)
    ends = lengths.tolist()
    if packed:
        require(ends[0] == 0, "cumulative lengths must start at 0.")
        return [x.narrow(0, start, end - start).transpose(0, 1) for start, end in pairwise(ends)]
    return [item.narrow(1, 0, end) for item, end in zip(x, ends, strict=True)]


def _attend(
    layer: Layer, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: Tensor | None
) -> Tensor:
    scores = q @ k.mT
    if layer["causal_kind"] != "NONE":
        require(mask is None, "it is causal and also has a mask.")
        rows, columns = scores.shape[1:]
        diagonal = columns - rows if layer["causal_kind"] == "LOWER_RIGHT" else 0
        mask = torch.ones(rows, columns, dtype=torch.bool).tril(diagonal)
    if mask is not None:
        scores = scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)
    if layer["norm_op"] == "SOFTMAX":
        scores = scores.softmax(-1)
    if scale is not None:
        scores = quantized(scores / scale, layer["quantize_to"]) * scale
    return scores @ v


@computes("ROTARY_EMBEDDING")
def rotary_embedding(
    layer: Layer, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    """`x` is (batch, heads, tokens, features)."""
    if positions is not None:
        require(((positions >= 0) & (positions < len(cos))).all(), f"a position is not below {len(cos)}.")
        cos, sin = cos[positions.long()], sin[positions.long()]
    width = layer["rotary_embedding_dim"] or x.shape[-1]
    require(cos.shape[-1] * 2 == width, f"turning {width} features takes caches {width // 2} wide.")
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    pairs, axis = ((width // 2, 2), -1) if layer["interleaved"] else ((2, width // 2), -2)
    real, imaginary = x[..., :width].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)


@moves("KV_CACHE_UPDATE")
def kv_cache_update(
    layer: Layer, cache: Tensor, update: Tensor, starts: Tensor, lengths: Tensor | None = None
) -> Tensor:
    result = cache.clone()
    updates = _items(update, layer["update_form"] == "PACKED_NHD", lengths)
    for item, tokens, start in zip(result, updates, starts.tolist(), strict=True):
        require(0 <= start <= item.shape[1] - tokens.shape[1], f"a write at {start} is out of bounds.")
        item.narrow(1, start, tokens.shape[1]).copy_(tokens)
    return result
