"""Every model of diffusers, made small, with random weights.

Their signatures do not say what shapes they take, so the usual ones are tried until PyTorch accepts some.
"""

from __future__ import annotations

import inspect
import itertools
import re

import torch

from .denoiser_settings import SETTINGS
from .libraries import Unsuited, _or_unsuited

_FIRST = ("sample", "hidden_states", "x")
_TEXT = ("caption_channels", "cross_attention_dim", "joint_attention_dim", "text_embed_dim", "text_dim")
_TEXT += ("context_in_dim", "cap_feat_dim", "text_feat_dim", "cross_attention_input_dim")
#: A base class, and a holder of weights whose `forward` does nothing.
_NO_MODELS = ("ModelMixin", "MotionAdapter")


def families() -> list[str]:
    import diffusers

    found = {
        name: getattr(diffusers.models, name, None) for name in dir(diffusers.models) if name[0].isupper()
    }
    models = [
        n for n, kind in found.items() if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
    ]
    return sorted(name for name in models if hasattr(found[name], "config_name") and name not in _NO_MODELS)


def _small(name: str, default):
    if type(default) is int and re.search(r"layers|depth|num_res_blocks|num_\w*blocks", name):
        return min(default, 1)
    if type(default) is int and name in ("num_attention_heads", "num_heads"):
        return min(default, 2)
    if isinstance(default, (tuple, list)) and name.endswith("layers_per_block"):
        return (1,) * len(default)
    if type(default) is int and name in ("base_dim", "ffn_dim"):
        return 32
    is_widths = name.endswith("block_out_channels") and isinstance(default, (tuple, list))
    return (32,) * len(default) if is_widths else default


def denoiser(family: str):
    """A model, and a function from a batch size and the side of an image to its keyword arguments."""
    import diffusers

    kind = getattr(diffusers.models, family)
    defaults = {
        n: p.default for n, p in inspect.signature(kind).parameters.items() if p.default is not p.empty
    }
    config = {name: _small(name, default) for name, default in defaults.items()}
    if "Transformer" in family and "cross_attention_dim" in config and "caption_channels" in config:
        config["cross_attention_dim"] = config["num_attention_heads"] * config["attention_head_dim"]
    changes, more = SETTINGS.get(family, ({}, None))
    config |= changes
    with _or_unsuited():
        with torch.device("meta"):
            assert sum(p.numel() for p in kind(**config).parameters()) < 60e6, "too large"
        torch.manual_seed(0)
        model = kind(**config).eval()
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # which would hide all that comes before it
            torch.nn.init.normal_(weight, std=0.02)
    errors = {}
    for layout, mask in itertools.product(("bchw", "bcfhw", "bfchw", "blc", "bcl"), (False, True)):
        arguments = _arguments(model, layout, mask, more)
        try:
            with torch.no_grad():
                model(**arguments(2, 16))
            return model, arguments
        except Exception as error:
            errors[str(error)] = None
    raise Unsuited(f"none of the usual arguments fit: {'; '.join(errors)}")


def _arguments(model, layout: str, masked: bool, more):
    config, takes = model.config, inspect.signature(model.forward).parameters
    channels = config.get("in_channels") or config.get("num_channels_latents") or 3

    def arguments(batch: int, side: int) -> dict:
        sizes = {"b": batch, "c": channels, "f": 1, "h": side, "w": side, "l": 4 * side}
        text = next((config[name] for name in _TEXT if isinstance(config.get(name), int)), 0)
        known = dict.fromkeys(_FIRST, torch.randn([sizes[axis] for axis in layout]))
        known |= dict.fromkeys(("timestep", "timesteps"), torch.full((batch,), 0.5))  # as Flux takes 0 to 1
        known |= {"img_ids": torch.rand(4 * side, 3).mul(8).floor(), "txt_ids": torch.zeros(5, 3)}
        if text:
            known["encoder_hidden_states"] = torch.randn(batch, 5, text)
        if masked:
            names = ("encoder_attention_mask", "encoder_hidden_states_mask")
            known |= dict.fromkeys(names, torch.ones(batch, 5, dtype=torch.bool))
        if width := config.get("pooled_projection_dim"):
            known["pooled_projections"] = torch.randn(batch, width)
        if config.get("guidance_embeds"):
            known["guidance"] = torch.full((batch,), 3.5)
        if config.get("num_embeds_ada_norm") and not text:
            known["class_labels"] = torch.arange(batch)
        hint = torch.randn(batch, 3, 8 * side, 8 * side)
        known["controlnet_cond"] = hint if "conditioning_channels" in config else known["x"].flip(-1)
        known |= more(batch, side) if more else {}
        return {name: known[name] for name in takes if name in known}

    return arguments
