"""Cache layers of sparse attention, which keep summaries of the tokens beside their keys and values."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from transformers.cache_utils import StaticCompressedLayer

from ....core.aliases import Raw
from ....core.errors import InputError
from .slots import STREAMS, Slots


class Summaries(Slots, StaticCompressedLayer):
    """Its tensors have room for the summaries of all tokens."""

    is_croppable = False

    def __init__(self, tensors: Mapping[str, torch.Tensor], length: Raw, is_sliding: bool) -> None:
        self.length, self.is_sliding, self.is_initialized, self.record_past = length, is_sliding, True, False
        self.replace(tensors)

    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().replace(tensors)
        named = [(*key.partition("."), tensor) for key, tensor in tensors.items()]
        for kind, table in STREAMS.items():
            setattr(self, table, {name: tensor for own, _, name, tensor in named if own == kind})

    def update_compressed_states(
        self,
        states: torch.Tensor,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The mask counts each row's real tokens so far. The new summaries follow the last whole group's."""
        if tail is not None:
            self.compression_tails[name].copy_(tail)
        whole = attention_mask.narrow(1, attention_mask.shape[1] - query_length - 1, 1) // group_size
        places = whole + torch.arange(states.shape[1], device=states.device)
        return self.compressed_states[name].scatter_(1, places[..., None].expand_as(states), states)

    def crop(self, tokens: int) -> None:
        if tokens:
            raise InputError(
                "This model's summaries cannot go back to an earlier token, as a draft would need."
            )

    reorder_cache = Slots.batch_select_indices
