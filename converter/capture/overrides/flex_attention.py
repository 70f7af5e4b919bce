"""`flex_attention` as the attention that it describes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.nn.attention import flex_attention as theirs

from ...core.aliases import Raw
from ...ir.compat import private

ORIGINAL = theirs.flex_attention


def _at_each_place(
    function: Callable[..., torch.Tensor], shape: torch.Size, *scores: torch.Tensor
) -> torch.Tensor:
    """`function` takes a score, if there are any, and one index for each axis."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if i == axis else None for i in range(4))))
    with private.TransformGetItemToIndex():
        return function(*scores, *map(torch.arange, shape))


def written_out(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Raw = None,
    block_mask: Raw = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Raw = None,
    *,
    return_aux: Raw = None,
) -> Raw:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = _at_each_place(score_mod, scores.shape, scores)
    if block_mask is not None:
        scores = torch.where(_at_each_place(block_mask.mask_mod, scores.shape), scores, -math.inf)
    largest = scores.amax(-1)
    weights = torch.where(largest[..., None] == -math.inf, 0, scores.softmax(-1))
    result = weights.to(value.dtype) @ value
    if return_aux is not None:
        wanted = scores.logsumexp(-1) if return_aux.lse else None, largest if return_aux.max_scores else None
        return result, theirs.AuxOutput(*wanted)
    return (result, scores.logsumexp(-1)) if return_lse else result
