"""A model's tree of layers as data, from which the converted model gets layers of its own.

Pipelines look into a model: they read `unet.conv_in.in_channels`, or call a child that `forward` never
uses. So each layer is described by its class, its attributes, and its weights. A weight that the engine
holds is described by its shape alone. The others go into one safetensors file.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping

import safetensors.torch
import torch
from torch import nn

from ...core.aliases import Json, Raw
from ...core.errors import InputError
from ...core.text import dtype_name
from ...ir.calling import structure
from . import attributes
from .guarded import BuiltIn, Swappable, Watch, WatchedTable

Tensors = dict[str, torch.Tensor]
TABLES = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
#: The attribute in which the class of a converted model has the model's own.
STANDS_FOR = "_stands_for"
_UNSAVED = "_non_persistent_buffers_set"
#: Where a layer that was not rebuilt whole keeps its description.
_PARTIAL = "_partial_outline"


def describe(model: nn.Module, held: Collection[str], changing: Collection[str]) -> tuple[Json, bytes]:
    """The outline, and the bytes of the weights that are not `held`.

    `changing` names the attributes that calls write to. They may hold the user's data, and are left out.
    """
    kept, firsts, shared = Tensors(), dict[int, str](), dict[str, int]()

    def weight(path: str, tensor: Raw) -> Json:
        if tensor is None or firsts.setdefault(id(tensor), path) != path:
            return None if tensor is None else {"same": firsts[id(tensor)]}
        plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        if plain and path not in held and path not in changing and not tensor.is_quantized:
            kept[path] = tensor.detach().to("cpu", copy=True).contiguous()
        return {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype)}

    def layer(prefix: str, module: Raw) -> Json:
        if module is None or firsts.setdefault(id(module), prefix) != prefix:
            return None if module is None else {"same": firsts[id(module)]}
        own, partial = vars(module), vars(module).get(_PARTIAL, {})
        kind = getattr(type(module), STANDS_FOR, type(module))
        without = {name for name in own if prefix + name in changing} if prefix else own
        found, missing = attributes.describe(module, without)
        found = {name: _shared(tree, shared) for name, tree in found.items() if name != _PARTIAL}
        missing += ["forward hooks"] * any(own[hooks] for hooks in _HOOKS) + ["forward"] * ("forward" in own)
        tree = {
            "class": partial.get("class") or structure.describe(kind, lambda *_: None)["class"],
            "attributes": found,
            "lacks": partial.get("lacks") or missing * bool(prefix),
            "unsaved": sorted(own[_UNSAVED]),
            **{table: {n: weight(prefix + n, t) for n, t in own[table].items()} for table in TABLES[1:]},
            "_modules": {name: layer(f"{prefix}{name}.", child) for name, child in own["_modules"].items()},
        }
        return {key: value for key, value in tree.items() if value}

    root = layer("", model)
    return root | {"configs": list(map(json.loads, shared))}, safetensors.torch.save(kept) if kept else b""


def _shared(tree: Json, configs: dict[str, int]) -> Json:
    """Most layers of Transformers hold the model's config, which is stored once."""
    return (
        {"config": configs.setdefault(json.dumps(tree), len(configs))} if tree["kind"] == "config" else tree
    )


def class_of(tree: Json) -> type[nn.Module] | None:
    """If it can be had safely, and is a module of plain Python."""
    kind = structure.build({"kind": "type", "class": tree["class"]}, {})
    usable = kind and issubclass(kind, nn.Module) and kind.__new__ is object.__new__
    return kind if usable and not issubclass(kind, torch.jit.ScriptModule) else None


class Outlined:
    """Fills the tables of `root` with the layers and weights of an outline."""

    def __init__(
        self, root: nn.Module, tree: Json, kept: bytes, swappable: Mapping[str, torch.Tensor]
    ) -> None:
        self.watch, self._swappable = Watch(), swappable
        self._kept = safetensors.torch.load(kept) if kept else {}
        self._config = functools.cache(lambda index: attributes.build(tree["configs"][index]))
        #: Each layer by its path and a dot, and each weight by its name.
        self.made: dict[str, Raw] = {}
        self._fill("", root, tree)
        self.made.pop("")

    def _fill(self, prefix: str, module: nn.Module, tree: Json) -> None:
        self.made[prefix], own = module, vars(module)
        for table in TABLES[1:]:
            weights = {n: self._weight(prefix + n, t, table) for n, t in tree.get(table, {}).items()}
            own[table] = WatchedTable(weights, self.watch)
        children = {name: self._layer(f"{prefix}{name}.", t) for name, t in tree.get("_modules", {}).items()}
        own["_modules"], own[_UNSAVED] = WatchedTable(children, self.watch), set(tree.get("unsaved", ()))

    def _layer(self, prefix: str, tree: Json) -> nn.Module | None:
        if tree is None or "same" in tree:
            return tree and self.made[tree["same"]]
        nn.Module.__init__(module := object.__new__((kind := class_of(tree)) or nn.Module))
        own = vars(module)
        for name, value in tree.get("attributes", {}).items():
            if name not in own and name != "forward":
                own[name] = self._config(value["config"]) if "config" in value else attributes.build(value)
        own["training"] = False
        if lacks := tree.get("lacks") or ([] if kind else [f"class {tree['class']}, which is not imported"]):
            own[_PARTIAL] = {"class": tree["class"], "lacks": tree.get("lacks")}
            own["forward"] = functools.partial(_refuse, prefix[:-1], lacks)
        self._fill(prefix, module, tree)
        return module

    def _weight(self, name: str, tree: Json, table: str) -> torch.Tensor | None:
        if tree is None or "same" in tree:
            return tree and self.made[tree["same"]]
        dtype = getattr(torch, tree["dtype"])
        with torch.inference_mode(False):
            if name in self._swappable:
                made = Swappable(self._swappable[name].to(dtype, copy=True), False)
                made.watch = self.watch
            elif name in self._kept:
                made = (
                    self._kept[name].clone()
                    if table == "_buffers"
                    else nn.Parameter(self._kept[name].clone(), False)
                )
            else:
                made = BuiltIn.of(name, tree["shape"], dtype, self.watch)
        self.made[name] = made
        return made


def is_partial(module: nn.Module) -> bool:
    return _PARTIAL in vars(module)


def _refuse(path: str, lacks: list[str], /, *args: Raw, **kwargs: Raw) -> None:
    raise InputError(
        f"The layer {path!r} of the converted model cannot be called by itself, as it was kept without its "
        f"{', '.join(lacks[:3])}. Call it in the original model."
    )
