"""The texts that int4 weights are calibrated on, as calls of the decoder."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import torch

from ...capture import restoring
from ...core import progress
from ...core.aliases import Raw
from ...core.errors import InputError
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.layout import CacheLayout
from .parts import ModelPart, on_axes
from .probing import random_tokens

#: A model that is given no texts writes so many of this length. Longer ones that are given are cut to it.
_TEXTS, _LENGTH = 40, 128
_MOST_TEXTS = 256


def decoder_calls(model: Raw, layout: CacheLayout, decoder: ModelPart, given: Raw) -> list[Tensors] | None:
    """Each reads one text into an empty cache. None where a whole text cannot go through one call."""
    if layout.source or layout.recurs:
        if given is not None:
            raise InputError("calibration= is for decoders that have no encoder and no recurrent layers.")
        return None
    length = min(_LENGTH, layout.max_tokens)
    texts = _written(model, length) if given is None else _read(given)
    pieces = itertools.islice((piece for text in texts for piece in text.split(length)), _MOST_TEXTS)
    return [_call(layout, decoder, piece[None]) for piece in pieces if len(piece)]


def with_whole_text(layout: CacheLayout, decoder: ModelPart) -> ModelPart:
    """With one more real call, which scores the example. One token says little of a quantized model."""
    if layout.source or layout.recurs:
        return decoder
    whole = _call(layout, decoder, decoder.inputs["input_ids"].example[:1, -_LENGTH:])
    return dataclasses.replace(decoder, calls=[*decoder.calls, whole])


def _written(model: Raw, length: int) -> Iterable[torch.Tensor]:
    """Sampled from the model itself, each after a random token. That needs no data and no tokenizer."""
    first = random_tokens(model, _TEXTS, 1)
    settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "num_beams": 1}
    settings |= {"min_new_tokens": length - 1, "max_new_tokens": length - 1, "return_dict_in_generate": False}
    with progress.step("Writing texts to calibrate on"), torch.random.fork_rng([]), restoring(model):
        torch.default_generator.manual_seed(0)
        return model.generate(first, attention_mask=torch.ones_like(first), **settings)


def _read(given: Raw) -> Iterable[torch.Tensor]:
    for item in [given] if isinstance(given, (Mapping, torch.Tensor)) else given:
        item = item if isinstance(item, Mapping) else {"input_ids": item}
        try:
            ids = torch.atleast_2d(torch.as_tensor(item["input_ids"], dtype=torch.int64)).cpu()
        except (KeyError, TypeError, ValueError):
            raise InputError(
                "For Generation, calibration= is a list of what a tokenizer makes of texts."
            ) from None
        real = torch.as_tensor(item.get("attention_mask", torch.ones_like(ids))).cpu().bool().view_as(ids)
        yield from (row[keep] for row, keep in zip(ids, real))


def _call(layout: CacheLayout, decoder: ModelPart, ids: torch.Tensor) -> Tensors:
    count = ids.shape[1]
    sizes = {"tokens": count, "slots": layout.slots_for(count), "scored": min(count, layout.most_logits)}
    call = {}
    for name, spec in decoder.inputs.items():
        shape = [sizes.get(spec.axes.get(axis, ""), least) for axis, least in enumerate(spec.min)]
        call[name] = torch.zeros((), dtype=spec.dtype or spec.example.dtype).expand(shape)
    call |= {"input_ids": ids, "mask": torch.arange(sizes["slots"])[None] < count}
    return call | (
        {"position_ids": on_axes(layout, torch.arange(count)[None])} if layout.takes_positions else {}
    )
