"""From a call's tokens, embeddings, images and audio to what the decoder takes for each position."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ....core.aliases import Raw
from ....core.errors import InputError
from .cache import Tensors, keyword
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
        if own[arguments[0]] is not None:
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
    if layout.marks_images:
        marks = given.pop("token_type_ids", None)
        tensors["token_type_ids"] = ids * 0 if marks is None else marks[:, -ids.shape[1] :].to(ids)
    return tensors


def positions_of(model: Raw, given: Mapping[str, Raw], mask: Raw, cache: Raw) -> torch.Tensor | None:
    """For a model whose images have positions of their own, those that it would work out for this call."""
    count = model.base_model.compute_3d_position_ids
    ids, embeds = given.get("input_ids"), given.get("inputs_embeds")
    if ids is None and embeds is None:
        return None
    known = {**given, "attention_mask": mask, keyword(count): cache}
    known["inputs_embeds"] = given["input_ids"][..., None].float() if embeds is None else embeds
    positions = count(**{name: known.get(name) for name in inspect.signature(count).parameters})
    return None if positions is None else positions[..., -known["inputs_embeds"].shape[1] :]


def items_of(layout: CacheLayout, names: Sequence[str], given: Mapping[str, Raw]) -> list[list[Tensors]]:
    """For each image or sound, the arguments of each run of its tower.

    That is one run, unless each row holds several tiles. Those of only zeros pad the shorter rows.
    """
    for name in filter(layout.fixed.__contains__, names):
        if any(row != layout.fixed[name] for row in given[name].tolist()):
            raise InputError(
                f"The model was converted for a {name} of {layout.fixed[name]}, and this call has "
                f"{given[name].tolist()}. Resize each image to the size of Generation's example."
            )
    parts = {n: given[n].split(layout.rows.get(n, 1)) for n in names if n not in layout.fixed}
    items = [dict(zip(parts, tensors)) for tensors in zip(*parts.values())]
    if given[names[0]].ndim < 5 or len(parts) < len(names):
        return [[item] for item in items]
    return [
        [
            {n: x[:, i : i + 1] for n, x in item.items()}
            for i, tile in enumerate(item[names[0]][0])
            if tile.any()
        ]
        for item in items
    ]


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
    features = []
    for runs in items_of(layout, names, given):
        found = [parts[tower]({name: x.to(device) for name, x in run.items()})["features"] for run in runs]
        features.append(torch.cat(found) if found else torch.zeros(0, layout.embeds, device=device))
    return BaseModelOutputWithPooling(pooler_output=features)


def _no_tower(given: Mapping[str, Raw]) -> InputError:
    name = next((name for name in MEDIA if given.get(name) is not None), "such an input")
    return InputError(
        f"This model was converted without what reads {name}. Give Generation an example that has it."
    )
