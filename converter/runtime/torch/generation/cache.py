"""Transformers' cache interface over tensors of a fixed length, for tracing and for running."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, EncoderDecoderCache

from ....core.aliases import Raw
from ....ir.ops.kv_cache import UPDATE_CACHE

Tensors = dict[str, torch.Tensor]
#: What models and releases of Transformers call the cache.
KEYWORDS = ("past_key_values", "cache", "cache_params")


class Slots(CacheLayerMixin):
    """One layer's keys and values, with room for every token. A sliding window is left to the mask."""

    is_croppable = True
    #: In a trace, how many slots attention reads. They are a few more than there are tokens.
    live: Raw = None

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: Raw, is_sliding: bool) -> None:
        """`length` is a number, or in a trace a tensor."""
        super().__init__()
        self.keys, self.values, self.length, self.is_sliding = keys, values, length, is_sliding
        self.is_initialized = True
        #: Transformers may leave out the mask for any other cache, and would then attend to empty slots.
        self.is_compileable = isinstance(length, torch.Tensor)

    def lazy_initialization(self, *states: torch.Tensor) -> None:
        pass

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: Raw, **kwargs: Raw
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for cache, new in (self.keys, keys), (self.values, values):
            cache.copy_(UPDATE_CACHE(cache, new.to(cache.dtype), torch.as_tensor(self.length)))
        self.length = self.length + keys.shape[2]
        return self._read(self.keys).to(keys.dtype), self._read(self.values).to(values.dtype)

    def _read(self, cache: torch.Tensor) -> torch.Tensor:
        return cache if self.live is None else cache.narrow(2, 0, self.live)

    def get_mask_sizes(self, query: Raw) -> tuple[int, int]:
        return self.keys.shape[2] if self.live is None else self.live, 0

    def get_seq_length(self) -> Raw:
        return self.length

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    get_max_cache_shape = get_max_length

    def activate_past_recording(self, **kwargs: Raw) -> None:
        pass

    def crop(self, tokens: int) -> None:
        self.length = min(self.length, tokens) if tokens > 0 else self.length + tokens

    def reorder_cache(self, rows: torch.Tensor) -> None:
        for cache in (self.keys, self.values):
            used = cache[:, :, : self.length]
            used.copy_(used.index_select(0, rows.to(cache.device)))

    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.keys, self.values = tensors["keys"], tensors["values"]

    def batch_select_indices(self, rows: torch.Tensor) -> None:
        self.replace({kind: tensor[rows] for kind, tensor in held_by(self).items()})

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.replace({kind: tensor.repeat_interleave(repeats, 0) for kind, tensor in held_by(self).items()})


class SourceSlots(Slots):
    """One layer's keys and values for the encoder's output, which all beams of an input have alike."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__(keys, values, 1, False)

    def get_seq_length(self) -> Raw:
        return self.keys.shape[2]

    def reorder_cache(self, rows: torch.Tensor) -> None:
        pass


def assemble(tensors: Mapping[str, torch.Tensor], length: Raw, sliding: Sequence[bool]) -> Cache:
    """The cache that has these tensors, which are named as `flatten` names them."""
    own = []
    for index, slides in enumerate(sliding):
        mine = of_layer(tensors, index)
        if mine.keys() == {"keys", "values"}:
            own.append(Slots(mine["keys"], mine["values"], length, slides))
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
    named = ((*name.partition("_"), tensor) for name, tensor in tensors.items())
    return {kind: tensor for kind, _, number, tensor in named if number == str(index)}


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


def held_by(layer: Raw) -> Tensors:
    """What one of our layers, or one of Transformers', has in it."""
    found = {kind: getattr(layer, kind, None) for kind in ("keys", "values")}
    for kind in ("conv", "recurrent"):
        found |= {f"{kind}{number}": state for number, state in getattr(layer, f"{kind}_states", {}).items()}
    return {kind: tensor for kind, tensor in found.items() if tensor is not None}


def empty(encoder_decoder: bool) -> Cache:
    """Transformers' own growing cache."""
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if encoder_decoder else DynamicCache()


def keyword(function: Callable[..., Raw]) -> str:
    """What a signature calls the cache."""
    return next(
        (name for name in KEYWORDS[::-1] if name in inspect.signature(function).parameters), KEYWORDS[0]
    )
