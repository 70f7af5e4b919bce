"""A model's plain attributes and its config, which pipelines read from whatever is in its place."""

from __future__ import annotations

import contextlib
import enum
import itertools
import json
import types
from collections.abc import Mapping

import torch
from torch import nn

from ...core.aliases import Json, Raw
from ...core.errors import InputError
from ...ir.calling import structure
from ...ir.calling.convention import LITERALS

_MODULE = {*dir(nn.Module()), "device", "name_or_path"}
_MAX_ITEMS = 50_000


def describe(model: nn.Module) -> dict[str, Json]:
    """As JSON data, by name. What is not plain data is left out."""
    found = {}
    classes = [kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.nn")]
    for name in dict.fromkeys(itertools.chain(vars(model), *map(vars, classes))):
        computed = hasattr(getattr(type(model), name, None), "__get__")
        if not name.startswith("_") and name not in _MODULE and (name == "config" or not computed):
            with contextlib.suppress(InputError, AttributeError, TypeError):
                found[name] = _describe(getattr(model, name))
    return found


def _describe(value: Raw) -> Json:
    if hasattr(value, "to_json_string") and hasattr(type(value), "from_dict"):  # Transformers' configs
        values = json.loads(value.to_json_string(use_diff=False), object_hook=_without_paths)
        return {"kind": "config", "of": structure.describe(type(value), lambda *_: None), "values": values}
    count = itertools.count()

    def refuse_objects(item: Raw, path: structure.Path) -> None:
        plain = isinstance(
            item, (*LITERALS, tuple, list, Mapping, enum.Enum, torch.dtype, types.SimpleNamespace)
        )
        if next(count) > _MAX_ITEMS or not plain:
            raise InputError("not plain data")

    return structure.describe(_without_paths(value) if isinstance(value, dict) else value, refuse_objects)


def _without_paths(values: dict[str, Raw]) -> dict[str, Raw]:
    """A saved model does not say where on the converting machine its weights were."""
    return type(values)({**values, "_name_or_path": ""}) if "_name_or_path" in values else values


def build(tree: Json) -> Raw:
    if tree["kind"] != "config":
        return structure.build(tree, {})
    kind = structure.build(tree["of"], {})
    if kind is None or not hasattr(kind, "to_json_string"):
        return types.SimpleNamespace(**tree["values"])
    return kind.from_dict(json.loads(json.dumps(tree["values"]), object_hook=_special_float))


def _special_float(values: dict[str, Raw]) -> Raw:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def outline(model: nn.Module) -> dict[str, Raw]:
    """The layers by name, each with only its numbers and its own layers, as in `unet.conv_in.in_channels`."""
    found: dict[str, Raw] = {}
    for name, layer in model.named_children():
        if isinstance(layer, (nn.Sequential, nn.ModuleList)):
            found[name] = list(outline(layer).values())
        else:
            plain = {k: v for k, v in vars(layer).items() if k not in _MODULE and _is_numbers(v)}
            found[name] = types.SimpleNamespace(**plain | outline(layer))
    return found


def _is_numbers(value: object) -> bool:
    return all(map(_is_numbers, value)) if type(value) is tuple else type(value) in LITERALS
