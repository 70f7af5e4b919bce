"""The functions of tensors that generation is made of, written once for all of Transformers' models."""

from __future__ import annotations

import inspect

import torch
from transformers.modeling_outputs import BaseModelOutput

from ...core.aliases import Raw
from ...runtime.torch.generation import cache as caches
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.decoding import CacheLayout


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


def decoder(model: Raw, layout: CacheLayout, **tensors: torch.Tensor) -> Tensors:
    """The logits of the last of some new tokens, whose keys and values are written into the cache."""
    given: Tensors = {name: tensors[name] for name in ("input_ids", "position_ids") if name in tensors}
    # Callers keep to this bound. Verification gives one example of `start` with tokens of every length.
    start = tensors["start"].clamp(max=layout.max_tokens - given["input_ids"].shape[1])
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    own = {*layout.widths, *given, "start", "mask", "source_mask"}
    tensors |= {
        name: tensor.to(dtype) for name, tensor in tensors.items() if name not in own
    }  # the encoder's
    cache = caches.assemble(tensors, start, layout.sliding)
    given["attention_mask"] = tensors["mask"]
    head = model.get_output_embeddings()
    hook = head and head.register_forward_pre_hook(lambda _, args: (args[0][:, -1:], *args[1:]))
    try:
        return {
            "logits": call(model, cache, given, tensors.get("hidden"), tensors.get("source_mask"))[:, -1:]
        }
    finally:
        if hook:
            hook.remove()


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
