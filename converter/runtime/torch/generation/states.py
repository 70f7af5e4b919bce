"""Cache layers whose memory has a fixed size: convolutions, state spaces and linear attention.

Such a model has one form for a whole prompt and another for a single token. Only the second is converted.
Begun from states of zero, it also computes a prompt, a token at a time.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from transformers.cache_utils import LinearAttentionLayer

from ....core.aliases import Raw
from ....core.errors import InputError
from .slots import Slots, held_by


def with_states(tensors: Mapping[str, torch.Tensor], length: Raw, is_sliding: bool) -> States:
    if "keys" not in tensors:
        return States(tensors, length)
    layer = _StatesAndSlots(tensors, length)
    Slots.__init__(layer, tensors["keys"], tensors["values"], length, is_sliding)
    return layer


class States(LinearAttentionLayer):
    is_croppable = False
    is_compileable = Slots.is_compileable

    def __init__(self, tensors: Mapping[str, torch.Tensor], length: Raw) -> None:
        numbers = [int(number) for kind in tensors for number in re.findall(r"\d+", kind)]
        LinearAttentionLayer.__init__(self, number_of_states=max(numbers, default=0) + 1)
        self.length = length
        self.replace(tensors)
        for number in range(self.number_of_states):
            self.has_previous_state[number] = True
            self.is_recurrent_states_initialized[number] = f"recurrent{number}" in tensors
            self.is_conv_states_initialized[number] = (window := tensors.get(f"conv{number}")) is not None
            self.conv_kernel_size[number] = None if window is None else window.shape[-1]

    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for number in range(self.number_of_states):
            self.conv_states[number] = tensors.get(f"conv{number}")
            self.recurrent_states[number] = tensors.get(f"recurrent{number}")
        if "keys" in tensors:
            self.keys, self.values = tensors["keys"], tensors["values"]

    def get_seq_length(self) -> Raw:
        return self.length

    def activate_past_recording(self, **kwargs: Raw) -> None:
        pass

    def crop(self, tokens: int) -> None:
        if tokens:
            raise InputError("This model's states cannot go back to an earlier token, as a draft would need.")

    def batch_select_indices(self, rows: torch.Tensor) -> None:
        self.replace({kind: tensor[rows.to(tensor.device)] for kind, tensor in held_by(self).items()})

    reorder_cache, batch_repeat_interleave = batch_select_indices, Slots.batch_repeat_interleave


class _StatesAndSlots(States, Slots):
    get_max_length = Slots.get_max_length
