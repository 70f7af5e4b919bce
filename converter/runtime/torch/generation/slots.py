"""Cache layers of keys and values."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from transformers.cache_utils import CacheLayerMixin

from ....core.aliases import Raw
from ....ir.ops.kv_cache import UPDATE_CACHE

#: Sparse attention keeps summaries of groups of tokens, and the tokens of a group that is not yet whole.
STREAMS = {"summaries": "compressed_states", "tail": "compression_tails"}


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

    @property
    def is_compileable(self) -> bool:
        """Transformers may leave out the mask for any other cache, and would then attend to empty slots.

        In a trace it keeps the mask anyway, and would only branch on the number of tokens.
        """
        return isinstance(self.length, torch.Tensor) and not torch.compiler.is_exporting()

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


def held_by(layer: Raw) -> dict[str, torch.Tensor]:
    """What one of our layers, or one of Transformers', has in it."""
    found = {kind: getattr(layer, kind, None) for kind in ("keys", "values")}
    for kind in ("conv", "recurrent"):
        found |= {f"{kind}{number}": state for number, state in getattr(layer, f"{kind}_states", {}).items()}
    for kind, table in STREAMS.items():
        found |= {f"{kind}.{name}": tensor for name, tensor in getattr(layer, table, {}).items()}
    return {kind: tensor for kind, tensor in found.items() if tensor is not None}
