"""`hf:NAME`: a model of Transformers, Sentence Transformers, diffusers or PEFT, and its usual inputs."""

from __future__ import annotations

import importlib
import inspect
import json
import os
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from ..core.aliases import Json, Raw
from ..core.errors import InputError
from ..core.spec import Input

_BATCH, _TOKENS, _SECONDS = 8, 512, 10


def load(name: str, arguments: dict[str, Raw]) -> nn.Module:
    """A component of a pipeline is named as `owner/repository/unet`, or with the argument `subfolder`."""
    if not os.path.isdir(name) and name.count("/") > 1:
        owner, repository, folder = name.split("/", 2)
        name, arguments = f"{owner}/{repository}", {"subfolder": folder, **arguments}
    folder = arguments.get("subfolder", "")
    if adapter := _json(name, folder, "adapter_config.json"):
        base = load(adapter["base_model_name_or_path"], {})
        return _library("peft").PeftModel.from_pretrained(base, name, **arguments).merge_and_unload()
    if _json(name, folder, "modules.json"):
        return Embedding(
            _library("sentence_transformers").SentenceTransformer(name, device="cpu", **arguments)
        )
    if (config := _json(name, folder, "config.json")) and "_diffusers_version" in config:
        return getattr(_library("diffusers"), config["_class_name"]).from_pretrained(name, **arguments)
    if not config and (pipeline := _json(name, folder, "model_index.json")):
        parts = ", ".join(key for key, value in pipeline.items() if isinstance(value, list) and value[0])
        raise InputError(
            f"{name} is a whole pipeline. Name one of its models, as in hf:{name}/unet. It has: {parts}."
        )
    library = _library("transformers")
    architectures = library.AutoConfig.from_pretrained(name, subfolder=folder).architectures or ["AutoModel"]
    return getattr(library, architectures[0], library.AutoModel).from_pretrained(name, **arguments)


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"This model needs a package: pip install {name.replace('_', '-')}") from None


def _json(name: str, folder: str, file: str) -> Json:
    """None if the repository has no such file."""
    lenient = dict.fromkeys(
        ("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False
    )
    path = _library("transformers").utils.cached_file(name, file, subfolder=folder, **lenient)
    return path and json.loads(Path(path).read_bytes())


class Embedding(nn.Module):
    """A sentence transformer with its pooling and its norm, from tokens to what `encode` gives."""

    def __init__(self, model: Raw) -> None:
        super().__init__()
        self.model, self.config = model, model[0].auto_model.config

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.model({"input_ids": input_ids, "attention_mask": attention_mask})
        return {"sentence_embedding": features["sentence_embedding"]}


def usual_inputs(model: Raw) -> dict[str, Raw]:
    """Up to 8 texts of 512 tokens, images of the model's size, or sounds of ten seconds."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text, vision = (getattr(config, name, None) or config for name in ("text_config", "vision_config"))
    found, noise = dict[str, Raw](), torch.Generator().manual_seed(0)

    def batch(example: torch.Tensor, axis: str = "", least: int = 1, most: int = 0) -> Input:
        low, high = (
            [size, *(end if axis else n for n in example.shape[1:])]
            for size, end in ((1, least), (_BATCH, most))
        )
        return Input(min=low, max=high, example=example, axes={0: "batch", **({1: axis} if axis else {})})

    if "input_ids" in takes:
        most = min(getattr(text, "max_position_embeddings", _TOKENS), _TOKENS)
        most -= 2 * (most < _TOKENS)  # Some models count positions from 2.
        ids = torch.randint(text.vocab_size, (1, min(most, 128)), generator=noise)
        found = {"input_ids": batch(ids, "tokens", 1, most)}
        found |= (
            {"attention_mask": batch(torch.ones_like(ids), "tokens", 1, most)}
            if "attention_mask" in takes
            else {}
        )
        if "token_type_ids" in takes and getattr(text, "type_vocab_size", 1) > 1:
            found["token_type_ids"] = batch(torch.zeros_like(ids), "tokens", 1, most)
    if "pixel_values" in takes and isinstance(side := getattr(vision, "image_size", 224), int):
        found["pixel_values"] = batch(
            torch.randn(1, getattr(vision, "num_channels", 3), side, side, generator=noise)
        )
    if "input_values" in takes:
        found["input_values"] = batch(
            torch.randn(1, 16000, generator=noise), "samples", 1600, 16000 * _SECONDS
        )
    if not found or (getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes):
        raise InputError(
            f"{type(model).__name__} has no usual inputs. Give them with --input, or --max-tokens for "
            "generation."
        )
    return found | ({"use_cache": False} if "use_cache" in takes else {})
