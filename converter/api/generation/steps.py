"""The functions of tensors that generation is made of, written once for all of Transformers' models."""

from __future__ import annotations

import contextlib
import inspect

import torch
from transformers.modeling_outputs import BaseModelOutput

from ...core.aliases import Raw
from ...runtime.torch.generation import cache as caches
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.layout import CacheLayout


def encoder(model: Raw, source: torch.Tensor, source_mask: torch.Tensor | None = None) -> Tensors:
    given = {model.main_input_name: source, "attention_mask": source_mask}
    return {"hidden": model.get_encoder()(**given, return_dict=True)[0]}


def source(
    model: Raw, layout: CacheLayout, hidden: torch.Tensor, source_mask: torch.Tensor | None = None
) -> Tensors:
    """The keys and values for cross-attention. The rest of the step that fills them is dead code."""
    cache, ids = caches.empty(True), hidden.new_zeros(hidden.shape[0], 1, dtype=torch.int64)
    call(model, cache, {"input_ids": ids}, hidden, source_mask)
    return {
        name: tensor.to(getattr(torch, layout.dtype)) for name, tensor in caches.source_tensors(cache).items()
    }


def tower(model: Raw, name: str, fixed: Tensors, **tensors: torch.Tensor) -> Tensors:
    """A row of features for each token that stands for a part of one image, or of one sound."""
    found = getattr(model, f"get_{name}_features")(**tensors, **fixed)
    found = getattr(found, "pooler_output", found)
    parts = [found] if isinstance(found, torch.Tensor) else found
    return {"features": torch.cat([part.flatten(0, -2) for part in parts])}


def decoder(model: Raw, layout: CacheLayout, **tensors: torch.Tensor) -> Tensors:
    """The logits of the last of some new tokens, which are written into the cache.

    Only the length of the input `last` matters: it says of how many.
    """
    given: Tensors = {name: tensors[name] for name in ("input_ids", "position_ids") if name in tensors}
    count = given["input_ids"].shape[1]
    if layout.widths:  # or there is no attention, and padding is the caller's business
        given["attention_mask"] = tensors["mask"]
    if layout.position_axes:
        given["position_ids"] = given["position_ids"].movedim(2, 0)
    # Callers keep to this bound. Verification gives one example of `start` with tokens of every length.
    start = tensors["start"].clamp(0, tensors["mask"].shape[1] - count)
    if layout.marks_images:  # The model wants one for each slot, and reads those of the new tokens.
        places = torch.arange(tensors["mask"].shape[1], device=start.device) - start
        marks = tensors["token_type_ids"].index_select(1, places.clamp(0, count - 1))
        given["token_type_ids"] = marks * ((places >= 0) & (places < count))
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    tensors |= {
        name: tensor.to(dtype)
        for name, tensor in tensors.items()
        if name.startswith(("hidden", "source_k", "source_v"))
    }
    cache, was_cut = caches.assemble(tensors, start, layout.sliding), []

    for layer in caches.own(cache).layers if layout.growth else ():
        layer.live = tensors["mask"].shape[1]

    def last(x: torch.Tensor) -> torch.Tensor:
        was_cut.append(True)
        if layout.most_logits < 2:
            return x[:, -1:]
        wanted = tensors["last"].shape[0]
        return x.index_select(1, (torch.arange(wanted, device=x.device) + count - wanted).clamp(0, count - 1))

    def replace(module: Raw, args: Raw, own: torch.Tensor) -> torch.Tensor:
        return torch.where(tensors["replaced"][..., None], tensors["embeds"].to(own.dtype), own)

    with contextlib.ExitStack() as hooks:
        if head := model.get_output_embeddings():
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: (last(args[0]), *args[1:])))
        if layout.embeds:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace))
        logits = call(model, cache, given, tensors.get("hidden"), tensors.get("source_mask"))
    return {"logits": logits if was_cut else last(logits)}


def call(
    model: Raw,
    cache: Raw,
    given: Tensors,
    hidden: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """The logits. `given` are the decoder's arguments, and `hidden` and `mask` are from the encoder."""
    arguments: dict[str, Raw] = dict(given)
    if hidden is not None:
        arguments = {f"decoder_{name}": tensor for name, tensor in given.items()}
        arguments |= {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden), "attention_mask": mask}
    arguments[caches.keyword(model.forward)] = cache
    return model(**arguments, use_cache=cache is not None, return_dict=True).logits


def takes_positions(model: Raw) -> bool:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    return f"{prefix}position_ids" in inspect.signature(model.forward).parameters
