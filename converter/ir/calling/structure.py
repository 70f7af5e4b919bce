"""Nested arguments and results as JSON trees whose leaves are named tensors and literals.

A tree is a dict with a "kind":
    tensor  "name", and "contiguous" if the model depends on its strides; "promotes" if a narrower dtype may
            be cast; "number" if Python has a "float" or an "int" for it, or its length as a "size"
    value   "value": null, a boolean, a number or a string; "dropped" if it stands for unwanted results
    torch   "name": a dtype
    device  wherever the tensors are
    generator  any torch.Generator: a model that draws from it is refused
    type    "class"
    enum    "class", "name"
    tuple, list, dict, namedtuple, record, object
            "items": [key, tree] pairs, and "class" unless it is the builtin container;
            "unread": keys that the model adds and never reads, which a later call may therefore have
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import importlib
import numbers
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...core.errors import InputError
from ...core.spec import Input
from ...core.text import dtype_name

Tree = dict[str, Any]
Path = tuple[str | int, ...]

#: Classes met in this process, so that local ones, which cannot be imported, are found again.
_SEEN: dict[str, type] = {}
#: A saved file may have these imported. Any other class is used only if its module is already loaded.
IMPORTABLE = ("collections", "torch", "torchvision", "transformers", "diffusers", "peft", "timm")
_MAX_DEPTH = 32
#: The largest Python integer that is passed as the length of a tensor.
MAX_SIZE = 2**24
#: For each kind of tree, the keys that it must have and their types.
_KEYS: dict[str, dict[str, type]] = {
    **{kind: {"name": str} for kind in ("tensor", "torch", "enum")},
    **{kind: {"items": list} for kind in ("tuple", "namedtuple", "list", "dict", "record", "object")},
    "value": {"value": object},
    "type": {"class": str},
    "device": {},
    "generator": {},
}


def describe(value: Any, name_leaf: Callable[[Any, Path], str | None], path: Path = ()) -> Tree:
    """The tree of `value`. `name_leaf(item, path)` names each tensor, and gives None for the rest."""
    if (name := name_leaf(value, path)) is not None:
        return {"kind": "tensor", "name": name}
    if isinstance(value, enum.Enum):
        return {"kind": "enum", "class": _class_name(type(value)), "name": value.name}
    if value is None or isinstance(value, (bool, str)):
        return {"kind": "value", "value": value}
    if isinstance(value, numbers.Real):
        return {"kind": "value", "value": int(value) if isinstance(value, numbers.Integral) else float(value)}
    if isinstance(value, torch.dtype):
        return {"kind": "torch", "name": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"kind": "device"}
    if type(value) is torch.Generator:
        return {"kind": "generator"}
    if isinstance(value, type):
        return {"kind": "type", "class": _class_name(value)}
    kind, items = _open(value)
    if kind is None or len(path) > _MAX_DEPTH or not all(isinstance(key, (str, int)) for key in items):
        raise InputError(
            f"{_path_text(path)} is a {type(value).__name__}, which an engine can neither take nor return. "
            "Use tensors, numbers, strings, and tuples, lists, dicts or dataclasses of them."
        )
    tree: Tree = {"kind": kind, "items": [[k, describe(v, name_leaf, (*path, k))] for k, v in items.items()]}
    if type(value) not in (tuple, list, dict) and not type(value).__module__.startswith("torch.fx"):
        tree["class"] = _class_name(type(value))
    return tree


def entries(container: Any) -> Mapping[Any, Any]:
    """The items or attributes of a container, by key."""
    return _open(container)[1]


def _open(value: Any) -> tuple[str | None, Mapping[Any, Any]]:
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):  # named tuples, torch.return_types
        return "namedtuple", dict(zip(value.__match_args__, value))
    if isinstance(value, (tuple, list)):
        return "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    if isinstance(value, Mapping):  # Hugging Face outputs are both mappings and dataclasses
        return "record" if dataclasses.is_dataclass(value) else "dict", value
    if dataclasses.is_dataclass(value):
        return "object", {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__dict__") and not callable(value):
        return "object", vars(value)
    return None, {}


def build(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    """The value that `tree` describes, with these tensors as its leaves."""
    kind = tree["kind"]
    if kind == "tensor":
        found = tensors[tree["name"]]
        if "number" not in tree or not isinstance(found, torch.Tensor):
            return found
        return found.shape[0] if tree["number"] == "size" else found.item()
    if kind == "value":
        return tree["value"]
    if kind == "torch":
        return getattr(torch, tree["name"])
    if kind == "device":
        return next((t.device for t in tensors.values() if isinstance(t, torch.Tensor)), torch.device("cpu"))
    if kind == "generator":
        return torch.Generator()
    cls = _find_class(tree["class"]) if "class" in tree else None
    if kind == "type":
        return cls
    if kind == "enum":
        return cls[tree["name"]] if cls and issubclass(cls, enum.Enum) else tree["name"]
    return _container(kind, cls, {key: build(item, tensors) for key, item in tree["items"]})


def _container(kind: str, cls: Any, items: dict[Any, Any]) -> Any:
    """Where the class is not to be had, a plain substitute that is read in the same way."""
    if kind == "list":
        return list(items.values())
    if kind == "tuple":
        return tuple(items.values())
    if kind == "namedtuple":
        if not (cls and issubclass(cls, tuple)):
            return collections.namedtuple("Output", items, rename=True)(*items.values())
        return cls._make(items.values()) if hasattr(cls, "_make") else cls(items.values())
    if kind == "object":
        made = object.__new__(cls) if cls and cls.__new__ is object.__new__ else types.SimpleNamespace()
        for key, item in items.items():
            object.__setattr__(made, key, item)
        return made
    if not (cls and issubclass(cls, Mapping)):
        return _Record(items) if kind == "record" else items
    if kind == "record":
        return cls(**items)
    return items if issubclass(cls, collections.defaultdict) else cls(items)


class _Record(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def match(tree: Tree, value: Any, tensors: dict[str, Any], path: Path) -> None:
    """Collect into `tensors` the leaves of `value`, which must be laid out as `tree` with equal literals."""
    if "dropped" in tree:
        return
    if tree["kind"] == "tensor":
        tensors[tree["name"]] = value
        if "number" in tree and not isinstance(value, Input):
            tensors[tree["name"]] = number_as_tensor(value, tree["number"], path)
        if "contiguous" in tree and isinstance(value, torch.Tensor):
            _check_contiguous(value, tree["contiguous"], path)
    elif "items" in tree:
        items, keys = entries(value), [key for key, _ in tree["items"]]
        if isinstance(value, torch.Tensor) or set(items).difference(tree.get("unread", ())) != set(keys):
            raise InputError(
                f"{_path_text(path)} was converted as a {tree['kind']} with the entries {keys}, "
                f"but is now a {type(value).__name__} with {list(items)}."
            )
        for key, item in tree["items"]:
            match(item, items[key], tensors, (*path, key))
    elif isinstance(value, torch.Tensor) or not _same(describe(value, lambda *_: None, path), tree):
        now = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
        varying = ", or with Input(value=..., varies=True)" * (type(tree.get("value")) in (int, float))
        raise InputError(
            f"{_path_text(path)} was {build(tree, {})!r} when the model was converted, and that is built "
            f"into the engine; it cannot be {now}. Convert again with the new value{varying}."
        )


def number_as_tensor(value: Any, kind: str, path: Path) -> torch.Tensor:
    """What an engine takes for a Python number that varies."""
    value = value.item() if isinstance(value, torch.Tensor) and not value.ndim else value
    wanted: Any = numbers.Real if kind == "float" else numbers.Integral
    if not isinstance(value, wanted) or (kind == "size" and not 0 <= int(value) <= MAX_SIZE):
        what = {"float": "a number", "int": "a whole number", "size": "a size"}[kind]
        raise InputError(f"{_path_text(path)} must be {what}, not {value!r}.")
    if kind == "size":
        return torch.zeros(int(value), dtype=torch.bool)
    return torch.tensor(value, dtype=torch.float32 if kind == "float" else torch.int64)


def tensor_trees(tree: Tree) -> Iterator[Tree]:
    """Those of its tensors, in order."""
    if tree["kind"] == "tensor":
        yield tree
    for _, item in tree.get("items", ()):
        yield from tensor_trees(item)


def _check_contiguous(tensor: torch.Tensor, layout: Tree, path: Path) -> None:
    if not tensor.is_contiguous() or (layout["at_start"] and tensor.storage_offset()):
        raise InputError(
            f"The model depends on how {_path_text(path)} lies in memory {layout['source']}\n"
            "The engine is right only for a contiguous tensor. Pass one, as "
            "clone(memory_format=torch.contiguous_format) gives."
        )


def _same(a: Tree, b: Tree) -> bool:
    return a == b or repr(a) == repr(b)  # NaN does not equal itself


def leaves(tree: Tree) -> Iterator[str]:
    """The names of the tensors in `tree`, in order."""
    return (leaf["name"] for leaf in tensor_trees(tree))


def is_tree(tree: object) -> bool:
    """Whether JSON data is something that `describe` could have given."""
    if not isinstance(tree, dict) or not isinstance(kind := tree.get("kind"), str) or kind not in _KEYS:
        return False
    if not all(key in tree and isinstance(tree[key], wanted) for key, wanted in _KEYS[kind].items()):
        return False
    if not isinstance(tree.get("class", ""), str) or (kind == "torch" and not hasattr(torch, tree["name"])):
        return False
    return all(
        isinstance(item, list) and len(item) == 2 and isinstance(item[0], (str, int)) and is_tree(item[1])
        for item in (tree["items"] if "items" in _KEYS[kind] else ())
    )


def _path_text(path: Path) -> str:
    return f"{path[0]}" + "".join(f"[{key!r}]" for key in path[1:]) if path else "The result"


def _class_name(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _SEEN[name] = cls
    return name


def _find_class(name: str) -> Any:
    if name not in _SEEN:
        module, _, qualified = name.partition(":")
        found: Any = sys.modules.get(module)
        if found is None and module.partition(".")[0] in IMPORTABLE and "__" not in module:
            try:
                found = importlib.import_module(module)
            except ImportError:
                return None
        for part in qualified.split("."):
            found = getattr(found, part, None)
        return found if isinstance(found, type) and _is_plain_data(found) else None
    return _SEEN[name]


def _is_plain_data(cls: type) -> bool:
    """Whether it is harmless to make one from a file's contents. `shelve`'s mappings would open files."""
    mapping = issubclass(cls, Mapping) and not dataclasses.is_dataclass(cls)
    return not hasattr(cls, "__del__") and (not mapping or issubclass(cls, (dict, collections.UserDict)))
