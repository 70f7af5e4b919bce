"""A language model's `forward`, from the parts that it was converted in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from ....core.aliases import Raw
from ....core.errors import InputError
from . import cache as caches
from .cache import Tensors
from .layout import CacheLayout
from .prompt import encode_items, positions_of, prompt_tensors

#: Takes tensors by name. It gives its results, and under an input's name the new contents of that input.
Part = Callable[[Tensors], Tensors]
#: Arguments that change nothing here.
_IGNORED = ("return_dict", "cache_position", "is_first_iteration")


class Decoding:
    def __init__(
        self,
        layout: CacheLayout,
        parts: Mapping[str, Part],
        device: torch.device,
        limit: int,
        model: Raw = None,
    ) -> None:
        """At most `limit` tokens may be in a cache. The `model` needs no weights: it counts positions."""
        self.layout, self._device, self._limit, self._model = layout, device, limit, model
        self._parts = {
            name: part if name in layout.towers else functools.partial(_in_groups, part, layout.max_batch)
            for name, part in parts.items()
        }

    def encode(self, **given: Raw) -> BaseModelOutput:
        layout = self.layout
        source, mask = given.pop(f"{layout.source}", None), given.pop("attention_mask", None)
        _refuse_others(given)
        if source is None:
            raise InputError(f"The encoder takes {layout.source}, which is missing.")
        self._check_length(source.shape[1] if layout.source == "input_ids" else 0, layout.max_tokens)
        tensors = {"source": source if source.is_floating_point() else source.long()}
        if layout.source_mask == "takes":
            tensors["source_mask"] = self._mask(mask, source.shape)
        elif layout.source_mask == "needs" and mask is not None and not mask.all():
            raise InputError(f"The encoder was converted for {layout.source} without padding.")
        tensors = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        return BaseModelOutput(last_hidden_state=self._parts["encoder"](tensors)["hidden"])

    def forward(self, logits_to_keep: int = 0, use_cache: bool | None = None, **given: Raw) -> Raw:
        layout = self.layout
        name = next((name for name in caches.KEYWORDS if given.get(name) is not None), caches.KEYWORDS[0])
        cache, labels = given.pop(name, None), given.pop("labels", None)
        prefix, fixed = ("decoder_", self._source(given)) if layout.source else ("", {})
        mask, positions = (given.pop(prefix + n, None) for n in ("attention_mask", "position_ids"))
        if layout.position_axes and positions is None:
            positions = positions_of(self._model, given, mask, cache)
        steps = self.for_each_position(given, prefix)
        _refuse_others(given)
        if not isinstance(logits_to_keep, int):
            raise InputError("logits_to_keep must be a number of positions.")
        ids, positions = steps["input_ids"], positions if layout.position_axes else _text_positions(positions)
        alone = use_cache is False and cache is None and mask is None and layout.packs and not layout.source
        if alone and positions is not None and (positions.diff() != 1).any():
            logits = self._packed(steps, positions)[:, -logits_to_keep:]
        else:
            past = int(cache.get_seq_length()) if cache is not None else 0
            self._check_length(past + ids.shape[1], self._limit)
            if not past:
                cache = caches.adopt(cache, self.new_cache(len(ids), fixed))
            elif not hasattr(caches.own(cache).layers[0], "replace"):
                raise InputError(
                    "This cache was filled by another model. Pass one that this model has returned."
                )
            if mask is not None and mask.shape != (expected := (len(ids), past + ids.shape[1])):
                raise InputError(
                    f"{prefix}attention_mask must have the shape {expected}, with a column for each "
                    f"token so far, not {tuple(mask.shape)}."
                )
            logits = self.advance(cache, steps, mask, positions, logits_to_keep, fixed)
        output = Seq2SeqLMOutput if layout.source else CausalLMOutputWithPast
        name = next(field.name for field in dataclasses.fields(output) if field.name in caches.KEYWORDS)
        loss = None if labels is None else _loss(logits, labels, shifts=not layout.source)
        return output(loss=loss, logits=logits, **{} if use_cache is False else {name: cache})

    def for_each_position(self, given: dict[str, Raw], prefix: str = "") -> Tensors:
        return prompt_tensors(self.layout, self._parts, given, prefix, self._device)

    def encode_items(self, tower: str, **given: Raw) -> Raw:
        return encode_items(self.layout, self._parts, tower, given, self._device)

    def advance(
        self,
        cache: Cache,
        steps: Tensors,
        mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        keep: int = 1,
        fixed: Tensors | None = None,
    ) -> torch.Tensor:
        """Add tokens to the cache, and give the logits of the last `keep`, or of all for 0.

        `steps` has a column for each new token, and `mask` one for each token so far.
        """
        layout, (batch, count) = self.layout, steps["input_ids"].shape
        past, keep = caches.own(cache).layers[0].length, min(keep or count, count)
        self._size_mask(cache, batch, past + count)
        cache.mask[:, : past + count] = True if mask is None else mask
        if layout.takes_positions:
            positions = (
                torch.arange(past, past + count, device=self._device) if positions is None else positions
            )
            steps = steps | {"position_ids": self._placed(positions, batch, count)}
        most = max(layout.most_logits, 1)
        ends = [*(range(1, count + 1) if layout.recurs else range(count, count - keep, -most)[::-1])]
        if (marks := steps.get("token_type_ids")) is not None and ends[1:]:
            ends = [end for end in ends if end == count or not marks[:, end - 1 : end + 1].all(1).any()]
            if max(end - max(start, count - keep) for start, end in zip([0, *ends], ends)) > most:
                raise InputError(
                    f"With an image, one call gives the logits of {most} tokens: set logits_to_keep."
                )
        logits = []
        for start, end in zip([0, *ends], ends):
            tensors = (fixed or {}) | {name: tensor[:, start:end] for name, tensor in steps.items()}
            found = self._step(cache, tensors, wanted := end - max(start, count - keep))
            logits += [found] * (wanted > 0)
        return torch.cat(logits, 1) if logits[1:] else logits[0]

    def _placed(self, positions: torch.Tensor, batch: int, count: int) -> torch.Tensor:
        """As the decoder takes them. `generate` puts an axis for the text before those that it takes."""
        if (end := self.layout.positions_end) and int(positions.max()) >= end:
            raise InputError(
                f"From position {end} on the model changes its rotary frequencies, and an engine cannot."
            )
        positions = positions.to(self._device, torch.int64)
        if not (axes := self.layout.position_axes):
            return positions.expand(batch, count)
        return (
            (positions[-axes:] if positions.ndim == 3 else positions).expand(axes, batch, count).movedim(0, 2)
        )

    def _packed(self, steps: Tensors, positions: torch.Tensor) -> torch.Tensor:
        """The logits of rows that each hold several sequences, none of which sees another."""
        rows = []
        for row, places in enumerate(positions.expand_as(steps["input_ids"])):
            starts, pieces = ((places.diff() != 1).nonzero()[:, 0] + 1).tolist(), []
            for start, end in zip([0, *starts], [*starts, len(places)]):
                self._check_length(end - start, self._limit)
                own = {name: tensor[row : row + 1, start:end] for name, tensor in steps.items()}
                pieces.append(self.advance(self.new_cache(1, {}), own, None, places[start:end], 0))
            rows.append(torch.cat(pieces, 1))
        return torch.cat(rows)

    def _source(self, given: dict[str, Raw]) -> Tensors:
        """Take the encoder's arguments out of `given`."""
        source, mask = given.pop(f"{self.layout.source}", None), given.pop("attention_mask", None)
        if (encoded := given.pop("encoder_outputs", None)) is None:
            encoded = self.encode(**{f"{self.layout.source}": source, "attention_mask": mask})
        hidden = encoded[0].to(self._device)
        if self.layout.source_mask != "takes":
            return {"hidden": hidden}
        return {"hidden": hidden, "source_mask": self._mask(mask, hidden.shape[:2])}

    def _mask(self, mask: torch.Tensor | None, shape: torch.Size) -> torch.Tensor:
        if mask is None:
            return torch.ones(shape, dtype=torch.int64, device=self._device)
        return mask.to(self._device, torch.int64)

    def new_cache(self, batch: int, source: Tensors) -> Cache:
        layout, slots = self.layout, self.layout.max_tokens
        if layout.capped and batch > layout.max_batch:
            raise InputError(
                f"This call has {batch} sequences, counting each beam, and gpu_budget= has room for "
                f"max_batch={layout.max_batch}. Pass fewer, or convert the model again with more."
            )
        shapes = {
            name: (layout.dtype, [heads, slots, width]) for name, (heads, width) in layout.widths.items()
        }
        # Zeros, as a masked NaN would still reach the result.
        tensors = {
            name: torch.zeros(batch, *shape, dtype=getattr(torch, dtype), device=self._device)
            for name, (dtype, shape) in (shapes | layout.states).items()
        }
        return caches.assemble(tensors | (self._parts["source"](source) if source else {}), 0, layout.sliding)

    def _size_mask(self, cache: Cache, batch: int, tokens: int) -> None:
        """The engine reads as many slots as the mask has. That seldom changes, so CUDA graphs stay valid."""
        tensors, slots = caches.own_tensors(cache), self.layout.slots_for(tokens)
        if (rows := len(next(iter(tensors.values())))) != batch:
            raise InputError(f"The cache has {rows} sequences, and this call has {batch}.")
        if getattr(cache, "mask", torch.empty(0)).shape != (batch, slots):
            cache.mask = torch.zeros(batch, slots, dtype=torch.bool, device=self._device)

    def _step(self, cache: Cache, tensors: Tensors, wanted: int) -> torch.Tensor:
        """One run of the decoder, for the logits of the last `wanted` of its tokens."""
        length, before = caches.own(cache).layers[0].length, caches.flatten(cache)
        start = torch.full((), length, dtype=torch.int64, device=self._device)
        last = torch.zeros(max(wanted, 1), dtype=torch.bool, device=self._device)
        states = {name: before[name].clone() for name in self.layout.states if self.layout.recurs}
        outputs = self._parts["decoder"](
            {**tensors, **before, "mask": cache.mask, "start": start, "last": last}
        )
        after = {name: outputs.get(name, before[name]) for name in caches.own_tensors(cache)}
        for name, old in states.items():  # Padding leaves a row's states as they were.
            after[name] = torch.where(cache.mask[:, length].view(-1, *[1] * (old.ndim - 1)), after[name], old)
        caches.refill(cache, after, length + tensors["input_ids"].shape[1])
        return outputs["logits"]

    def _check_length(self, tokens: int, limit: int) -> None:
        if tokens > limit:
            raise InputError(
                f"The sequence would go past max_tokens={self.layout.max_tokens}, which counts the prompt "
                "too. Ask for fewer with max_new_tokens=, or convert the model again with more."
            )


def _in_groups(part: Part, most: int, tensors: Tensors) -> Tensors:
    """More sequences than an engine takes, as the beams of a search may be, go through it in several runs."""
    by_row = {name: tensor for name, tensor in tensors.items() if tensor.ndim > 1}
    if (batch := len(next(iter(by_row.values())))) <= most:
        return part(tensors)
    results: dict[str, list[torch.Tensor]] = {}
    for start in range(0, batch, most):
        rows = {name: tensor[start : start + most] for name, tensor in by_row.items()}
        for name, result in part(tensors | rows).items():
            if name in rows and result is not rows[name]:  # the cache, unless it was written in place
                rows[name].copy_(result)
            elif name not in tensors:
                results.setdefault(name, []).append(result.clone())
    return {name: torch.cat(parts) for name, parts in results.items()}


def _text_positions(positions: torch.Tensor | None) -> torch.Tensor | None:
    """A model that also sees images may count positions along several axes, which for text all agree."""
    if positions is None or positions.ndim < 3:
        return positions
    if (positions != positions[:1]).any():
        raise InputError("A model that is converted for generation takes one position for each token.")
    return positions[0]


def _loss(logits: torch.Tensor, labels: torch.Tensor, shifts: bool) -> torch.Tensor:
    """Transformers' mean cross-entropy. Without an encoder, each position predicts the next one's label."""
    if labels.shape != logits.shape[:2]:
        raise InputError(f"labels must have the shape {tuple(logits.shape[:2])}, not {tuple(labels.shape)}.")
    labels = F.pad(labels, (-1, 1), value=-100) if shifts else labels
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten().to(logits.device))


def _refuse_others(given: Mapping[str, Raw]) -> None:
    for name, value in given.items():
        if value is not None and value is not False and name not in _IGNORED:
            raise InputError(
                f"A model that is converted for generation gives only logits, and takes no {name}."
            )
