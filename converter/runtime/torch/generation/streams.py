"""Cache layers of sparse attention, which keep summaries of the tokens beside their keys and values."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from transformers.cache_utils import StaticCompressedLayer

from ....core.aliases import Raw
from ....core.errors import InputError
from .slots import STREAMS, Slots


class Streams(Slots, StaticCompressedLayer):
    """Transformers' own method writes the summaries, into tensors that have room for all of them."""

    is_croppable = is_compileable = False

    def __init__(self, tensors: Mapping[str, torch.Tensor], length: Raw, is_sliding: bool) -> None:
        self.length, self.is_sliding, self.is_initialized, self.record_past = length, is_sliding, True, False
        self.is_compileable = isinstance(length, torch.Tensor)
        self.replace(tensors)

    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().replace(tensors)
        named = [(*key.partition("."), tensor) for key, tensor in tensors.items()]
        for kind, table in STREAMS.items():
            setattr(self, table, {name: tensor for own, _, name, tensor in named if own == kind})

    def crop(self, tokens: int) -> None:
        if tokens:
            raise InputError(
                "This model's summaries cannot go back to an earlier token, as a draft would need."
            )

    reorder_cache = Slots.batch_select_indices
