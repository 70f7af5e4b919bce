"""A language model's `forward`, from the parts that it was converted in."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from ....core.aliases import Raw
from ....core.errors import InputError
from . import cache as caches
from .cache import Slots, Tensors

#: Takes tensors by name. It gives its results, and under an input's name the new contents of that input.
Part = Callable[[Tensors], Tensors]
#: Arguments that change nothing here.
_IGNORED = ("return_dict", "cache_position", "is_first_iteration")


@dataclass(frozen=True)
class CacheLayout:
    """What the parts take. It is saved as JSON data."""

    max_batch: int
    max_tokens: int
    dtype: str
    #: For each of the decoder's cache tensors, its heads and their width.
    widths: dict[str, list[int]]
    sliding: list[bool]
    takes_positions: bool
    #: For an encoder: the name of its input, and whether it "takes" a mask, "ignores" it or "needs" it.
    source: str | None = None
    source_mask: str = "takes"
    #: Whether, with no cache and no mask, positions that start again begin a sequence of their own.
    packs: bool = True


class Decoding:
    def __init__(
        self, layout: CacheLayout, parts: Mapping[str, Part], device: torch.device, limit: int
    ) -> None:
        """At most `limit` tokens may be in a cache."""
        self._layout, self._parts, self._device, self._limit = layout, parts, device, limit

    def encode(self, **given: Raw) -> BaseModelOutput:
        layout = self._layout
        source, mask = given.pop(f"{layout.source}", None), given.pop("attention_mask", None)
        _refuse_others(given)
        if source is None:
            raise InputError(f"The encoder takes {layout.source}, which is missing.")
        self._check_size(
            len(source), source.shape[1] if layout.source == "input_ids" else 0, layout.max_tokens
        )
        tensors = {"source": source if source.is_floating_point() else source.long()}
        if layout.source_mask == "takes":
            tensors["source_mask"] = self._mask(mask, source.shape)
        elif layout.source_mask == "needs" and mask is not None and not mask.all():
            raise InputError(f"The encoder was converted for {layout.source} without padding.")
        tensors = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        return BaseModelOutput(last_hidden_state=self._parts["encoder"](tensors)["hidden"])

    def forward(self, logits_to_keep: int = 0, use_cache: bool | None = None, **given: Raw) -> Raw:
        layout, cache = self._layout, given.pop("cache", None)
        cache = given.pop("past_key_values", cache)
        prefix, fixed = ("decoder_", self._source(given)) if layout.source else ("", {})
        ids, mask, positions = (
            given.pop(prefix + n, None) for n in ("input_ids", "attention_mask", "position_ids")
        )
        _refuse_others(given)
        if ids is None:
            raise InputError(f"The model takes {prefix}input_ids, which are missing.")
        if not isinstance(logits_to_keep, int):
            raise InputError("logits_to_keep must be a number of positions.")
        if ids.ndim != 2 or not ids.numel():
            raise InputError(
                f"{prefix}input_ids must have the shape (batch, tokens), not {tuple(ids.shape)}."
            )
        alone = use_cache is False and cache is None and mask is None
        if (
            alone
            and layout.packs
            and not layout.source
            and positions is not None
            and (positions.diff() != 1).any()
        ):
            return CausalLMOutputWithPast(logits=self._packed(ids, positions)[:, -logits_to_keep:])
        (batch, count), past = ids.shape, int(cache.get_seq_length()) if cache is not None else 0
        self._check_size(batch, past + count, self._limit)
        if not past:
            cache = caches.adopt(cache, self._new_cache(batch, fixed))
        elif not isinstance(caches.own(cache).layers[0], Slots):
            raise InputError("This cache was filled by another model. Pass one that this model has returned.")
        if mask is not None and mask.shape != (batch, past + count):
            raise InputError(
                f"{prefix}attention_mask must have the shape {(batch, past + count)}, with a column for each "
                f"token so far, not {tuple(mask.shape)}."
            )
        cache.mask[:, past : past + count] = True if mask is None else mask[:, past:]
        steps = {"input_ids": ids.to(self._device, torch.int64)}
        if layout.takes_positions:
            positions = (
                torch.arange(past, past + count, device=self._device) if positions is None else positions
            )
            steps["position_ids"] = positions.to(self._device, torch.int64).expand(batch, count)
        # The engine gives the logits of its last token, so each further position takes a call of its own.
        ends = range(count - min(logits_to_keep or count, count) + 1, count + 1)
        logits = [
            self._step(cache, fixed | {name: tensor[:, start:end] for name, tensor in steps.items()})
            for start, end in zip([0, *ends], ends)
        ]
        output = Seq2SeqLMOutput if layout.source else CausalLMOutputWithPast
        name = (
            "cache" if "cache" in {field.name for field in dataclasses.fields(output)} else "past_key_values"
        )
        joined = torch.cat(logits, 1) if logits[1:] else logits[0]
        return output(logits=joined, **{} if use_cache is False else {name: cache})

    def _packed(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The logits of rows that each hold several sequences, none of which sees another."""
        rows = []
        for row, places in zip(ids, positions.expand_as(ids)):
            starts = ((places.diff() != 1).nonzero()[:, 0] + 1).tolist()
            parts = zip(row[None].tensor_split(starts, 1), places[None].tensor_split(starts, 1))
            rows.append(torch.cat([self.forward(input_ids=i, position_ids=p).logits for i, p in parts], 1))
        return torch.cat(rows)

    def _source(self, given: dict[str, Raw]) -> Tensors:
        """Take the encoder's arguments out of `given`."""
        source, mask = given.pop(f"{self._layout.source}", None), given.pop("attention_mask", None)
        if (encoded := given.pop("encoder_outputs", None)) is None:
            encoded = self.encode(**{f"{self._layout.source}": source, "attention_mask": mask})
        hidden = encoded[0].to(self._device)
        if self._layout.source_mask != "takes":
            return {"hidden": hidden}
        return {"hidden": hidden, "source_mask": self._mask(mask, hidden.shape[:2])}

    def _mask(self, mask: torch.Tensor | None, shape: torch.Size) -> torch.Tensor:
        if mask is None:
            return torch.ones(shape, dtype=torch.int64, device=self._device)
        return mask.to(self._device, torch.int64)

    def _new_cache(self, batch: int, source: Tensors) -> Cache:
        layout = self._layout
        dtype, length = getattr(torch, layout.dtype), layout.max_tokens
        # Zeros, as a masked NaN would still reach the result.
        tensors = {
            name: torch.zeros(batch, heads, length, width, dtype=dtype, device=self._device)
            for name, (heads, width) in layout.widths.items()
        }
        cache = caches.assemble(
            tensors | (self._parts["source"](source) if source else {}), 0, layout.sliding
        )
        cache.mask = torch.zeros(batch, length, dtype=torch.bool, device=self._device)
        return cache

    def _step(self, cache: Cache, tensors: Tensors) -> torch.Tensor:
        layers = caches.own(cache).layers
        start = torch.full((), layers[0].length, dtype=torch.int64, device=self._device)
        outputs = self._parts["decoder"](
            {**tensors, **caches.flatten(cache), "mask": cache.mask, "start": start}
        )
        for index, layer in enumerate(layers):
            layer.keys, layer.values = outputs[f"keys_{index}"], outputs[f"values_{index}"]
            layer.length += tensors["input_ids"].shape[1]
        return outputs["logits"]

    def _check_size(self, batch: int, tokens: int, limit: int) -> None:
        layout = self._layout
        if batch > layout.max_batch:
            raise InputError(
                f"This call has {batch} sequences, counting each beam, and the model was converted with "
                f"max_batch={layout.max_batch}. Pass fewer, or convert it again with more."
            )
        if tokens > limit:
            raise InputError(
                f"The sequence would go past max_tokens={layout.max_tokens}, which counts the prompt too. "
                "Ask for fewer with max_new_tokens=, or convert the model again with more."
            )


def _refuse_others(given: Mapping[str, Raw]) -> None:
    for name, value in given.items():
        if value is not None and value is not False and name not in _IGNORED:
            raise InputError(
                f"A model that is converted for generation gives only logits, and takes no {name}."
            )
