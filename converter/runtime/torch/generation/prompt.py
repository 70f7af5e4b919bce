"""From a call's tokens, embeddings, images and audio to what the decoder takes for each position."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ....core.aliases import Raw
from ....core.errors import InputError
from .cache import Tensors
from .layout import CacheLayout

#: The arguments by which Transformers' models are given something else than text.
MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


def prompt_tensors(
    layout: CacheLayout,
    parts: Mapping[str, Callable[[Tensors], Tensors]],
    given: dict[str, Raw],
    prefix: str,
    device: torch.device,
) -> Tensors:
    """Takes what it uses out of `given`. Where `replaced` is true, `embeds` stands in for the token's."""
    ids, embeds = given.pop(f"{prefix}input_ids", None), given.pop(f"{prefix}inputs_embeds", None)
    if embeds is not None and not layout.embeds:
        raise InputError(
            f"This model takes tokens. For {prefix}inputs_embeds, give one among Generation's examples."
        )
    if (ids is None) == (embeds is None):
        raise InputError(
            f"The model takes {prefix}input_ids, which are missing, or embeddings in their place."
        )
    if embeds is not None and embeds.shape[2:] != (layout.embeds,):
        raise InputError(f"{prefix}inputs_embeds must have the shape (batch, tokens, {layout.embeds}).")
    ids = (torch.zeros(embeds.shape[:2]) if ids is None else ids).to(device, torch.int64)
    if ids.ndim != 2 or not ids.numel():
        raise InputError(f"{prefix}input_ids must have the shape (batch, tokens), not {tuple(ids.shape)}.")
    tensors, dtype = {"input_ids": ids}, getattr(torch, layout.dtype)
    if layout.embeds:
        tensors["replaced"] = torch.full_like(ids, embeds is not None, dtype=torch.bool)
        blank = torch.zeros(*ids.shape, layout.embeds, dtype=dtype, device=device)
        tensors["embeds"] = blank if embeds is None else embeds.to(blank)
    encoded = dict(given.pop("mm_encoder_outputs", None) or {})
    for name, (token, arguments) in layout.towers.items():
        own = {argument: given.pop(argument, None) for argument in arguments}
        if any(tensor is not None for tensor in own.values()):
            encoded[name] = encode_items(layout, parts, name, own, device)
        if (found := encoded.pop(name, None)) is not None:
            features, places = torch.cat([x.flatten(0, -2) for x in found.pooler_output]), ids == token
            if (count := int(places.sum())) != len(features):
                raise InputError(
                    f"The prompt has {count} places for the {len(features)} features of {arguments[0]}."
                )
            tensors["embeds"] = tensors["embeds"].masked_scatter(places[..., None], features.to(dtype))
            tensors["replaced"] |= places
    if any(value is not None for value in (*encoded.values(), *map(given.get, MEDIA))):
        raise _no_tower(given)
    if (kinds := given.get("mm_token_type_ids")) is not None and (layout.towers or not kinds.any()):
        del given["mm_token_type_ids"]  # It says where the images are, which the tokens say too.
    return tensors


def encode_items(
    layout: CacheLayout,
    parts: Mapping[str, Callable[[Tensors], Tensors]],
    tower: str,
    given: Mapping[str, Raw],
    device: torch.device,
) -> BaseModelOutputWithPooling:
    """The features of each image or sound. A tower takes one at a time, so a prompt may have any number."""
    if tower not in layout.towers:
        raise _no_tower(given)
    names = layout.towers[tower][1]
    if {name for name, value in given.items() if value is not None} - {"return_dict"} != set(names):
        raise InputError(f"The model takes {' and '.join(names)} for each {tower}, and nothing else.")
    items = ({name: given[name][i : i + 1].to(device) for name in names} for i in range(len(given[names[0]])))
    return BaseModelOutputWithPooling(pooler_output=[parts[tower](item)["features"] for item in items])


def _no_tower(given: Mapping[str, Raw]) -> InputError:
    name = next((name for name in MEDIA if given.get(name) is not None), "such an input")
    return InputError(
        f"This model was converted without what reads {name}. Give Generation an example that has it."
    )
