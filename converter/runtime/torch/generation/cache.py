"""Transformers' cache interface over tensors of a fixed length, for tracing and for running."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from ....core.aliases import Raw
from .slots import STREAMS, Slots, SourceSlots, held_by

Tensors = dict[str, torch.Tensor]
#: What models and releases of Transformers call the cache.
KEYWORDS = ("past_key_values", "cache", "cache_params")


def assemble(tensors: Mapping[str, torch.Tensor], length: Raw, sliding: Sequence[bool]) -> Cache:
    """The cache that has these tensors, which are named as `flatten` names them."""
    own = []
    for index, slides in enumerate(sliding):
        mine = of_layer(tensors, index)
        if mine.keys() == {"keys", "values"}:
            own.append(Slots(mine["keys"], mine["values"], length, slides))
        elif any(kind.startswith(tuple(STREAMS)) for kind in mine):
            from .streams import Summaries

            own.append(Summaries(mine, length, slides))
        else:
            from .states import with_states  # which needs a release of Transformers that has such layers

            own.append(with_states(mine, length, slides))
    if "source_keys_0" not in tensors:
        return Cache(layers=own)
    source = [
        SourceSlots(tensors[f"source_keys_{i}"], tensors[f"source_values_{i}"]) for i in range(len(own))
    ]
    both = EncoderDecoderCache(Cache(layers=own), Cache(layers=[]))
    both.cross_attention_cache.layers.extend(source)
    both.is_updated.update(dict.fromkeys(range(len(source)), True))
    return both


def of_layer(tensors: Mapping[str, torch.Tensor], index: int) -> Tensors:
    """{"keys": ...} for {"keys_3": ...} and the index 3."""
    named = ((*name.rpartition("_"), tensor) for name, tensor in tensors.items())
    return {
        kind: tensor
        for kind, _, number, tensor in named
        if number == str(index) and not kind.startswith("source")
    }


def refill(cache: Cache, tensors: Mapping[str, torch.Tensor], length: int) -> None:
    """Give the decoder's own cache these tensors, which hold so many tokens."""
    for index, layer in enumerate(own(cache).layers):
        layer.replace(of_layer(tensors, index))
        layer.length = length


def parts(cache: Cache) -> list[Cache]:
    """The decoder's own cache, and then that for an encoder's output if there is one."""
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def adopt(given: Cache | None, made: Cache) -> Cache:
    """The caller's empty cache, with the layers of ours. A model fills the cache that it is given."""
    if given is None or len(parts(given)) != len(parts(made)):
        return made
    for theirs, ours in zip(parts(given), parts(made)):
        theirs.layers = ours.layers
    if isinstance(given, EncoderDecoderCache):
        given.is_updated = made.is_updated
    return given


def own(cache: Cache) -> Cache:
    return parts(cache)[0]


def own_tensors(cache: Cache) -> Tensors:
    return _named(own(cache), "")


def source_tensors(cache: Cache) -> Tensors:
    return _named(parts(cache)[1], "source_") if parts(cache)[1:] else {}


def flatten(cache: Cache) -> Tensors:
    return own_tensors(cache) | source_tensors(cache)


def _named(cache: Cache, prefix: str) -> Tensors:
    return {
        f"{prefix}{kind}_{index}": tensor
        for index, layer in enumerate(cache.layers)
        for kind, tensor in held_by(layer).items()
    }


def empty(encoder_decoder: bool) -> Cache:
    """Transformers' own growing cache."""
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if encoder_decoder else DynamicCache()


def keyword(function: Callable[..., Raw]) -> str:
    """What a signature calls the cache."""
    return next(
        (name for name in KEYWORDS[::-1] if name in inspect.signature(function).parameters), KEYWORDS[0]
    )
