"""A module's attributes as JSON data: plain values, configs, and libraries' small objects."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import json
import types
from collections.abc import Container, Mapping

import torch
import torch.nn.functional as F
from torch import nn

from ...core.aliases import Json, Raw
from ...core.errors import InputError
from ...core.text import dtype_name
from ...ir.calling import structure
from ...ir.calling.convention import LITERALS

_MODULE = {*dir(nn.Module()), "device"}
_PLAIN = (*LITERALS, tuple, list, Mapping, enum.Enum, torch.dtype, torch.device, types.SimpleNamespace)
_MAX_ITEMS, _MAX_ELEMENTS = 50_000, 256
#: A saved model does not say where on the converting machine its weights were.
_PATHS = ("_name_or_path", "name_or_path")


def describe(module: nn.Module, without: Container[str] = ()) -> tuple[dict[str, Json], list[str]]:
    """Its own attributes by name, and the names of those that are left out."""
    found, missing = {}, []
    for name, value in vars(module).items():
        if name not in _MODULE:
            try:
                if name in without:
                    raise InputError("left out")
                found[name] = _describe("" if name in _PATHS else value)
            except (InputError, AttributeError, TypeError):
                missing.append(name)
    return found, missing


def of_class(model: nn.Module) -> dict[str, Json]:
    """The public constants of its class, and its config, for where that class is not to be had."""
    classes = [kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.nn")]
    names = {name for kind in classes for name in vars(kind) if not name.startswith("_")} - _MODULE
    holder = nn.Module()
    for name in sorted(names):
        if name == "config" or not hasattr(getattr(type(model), name, None), "__get__"):
            vars(holder)[name] = getattr(model, name, None)
    return describe(holder)[0]


def _describe(value: Raw) -> Json:
    if hasattr(value, "to_json_string") and hasattr(type(value), "from_dict"):  # Transformers' configs
        values = json.loads(value.to_json_string(use_diff=False), object_hook=_without_paths)
        return {"kind": "config", "of": _class_of(value), "values": values}
    count, leaves = itertools.count(), dict[str, Json]()

    def name_leaf(item: Raw, path: structure.Path) -> str | None:
        if next(count) > _MAX_ITEMS:
            raise InputError("too large")
        if isinstance(item, _PLAIN) or (dataclasses.is_dataclass(item) and _is_a_librarys(item)):
            return None
        leaves[name := str(len(leaves))] = _leaf(item)
        return name

    tree = structure.describe(_without_paths(value) if isinstance(value, dict) else value, name_leaf)
    return tree | ({"leaves": leaves} if leaves else {})


def _leaf(item: Raw) -> Json:
    """What `structure` has no tree for."""
    name = getattr(item, "__name__", "_")
    if type(item) is torch.Tensor and item.numel() <= _MAX_ELEMENTS and not item.is_complex():
        return {"tensor": item.flatten().tolist(), "dtype": dtype_name(item.dtype), "shape": list(item.shape)}
    if isinstance(item, set) and all(isinstance(each, str) for each in item):
        return {"set": sorted(item)}
    if isinstance(name, str) and _function(name) is item:
        return {"function": name}
    if _is_a_librarys(item) and type(item).__name__.endswith(("Processor", "Processor2_0")):
        return {"object": _class_of(item), "attributes": _describe(vars(item))}
    raise InputError("not plain data")


def _function(name: str) -> Raw:
    """An activation or the like. A saved file can name no other function."""
    found = None if name.startswith("_") else getattr(F, name, None)
    return found if isinstance(found, (types.FunctionType, types.BuiltinFunctionType)) else None


def _is_a_librarys(item: object) -> bool:
    return type(item).__module__.partition(".")[0] in structure.IMPORTABLE


def _class_of(value: object) -> Json:
    return structure.describe(type(value), lambda *_: None)


def _without_paths(values: dict[str, Raw]) -> dict[str, Raw]:
    return type(values)({**values, "_name_or_path": ""}) if "_name_or_path" in values else values


def build(tree: Json) -> Raw:
    if tree["kind"] != "config":
        return structure.build(tree, _Leaves(tree.get("leaves", {})))
    kind = structure.build(tree["of"], {})
    if kind is None or not hasattr(kind, "to_json_string"):
        return types.SimpleNamespace(**tree["values"])
    return kind.from_dict(json.loads(json.dumps(tree["values"]), object_hook=_special_float))


class _Leaves(dict[str, Json]):
    def __getitem__(self, name: str) -> Raw:
        leaf = super().__getitem__(name)
        if "tensor" in leaf:
            return torch.tensor(leaf["tensor"], dtype=getattr(torch, leaf["dtype"])).reshape(leaf["shape"])
        if "object" in leaf:
            given = build(leaf["attributes"])
            items = [[key, {"kind": "tensor", "name": key}] for key in given]
            return structure.build(
                {"kind": "object", "class": leaf["object"]["class"], "items": items}, given
            )
        return set(leaf["set"]) if "set" in leaf else _function(leaf["function"])

    def values(self) -> Raw:
        return ()


def _special_float(values: dict[str, Raw]) -> Raw:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values
