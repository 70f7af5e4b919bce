"""Between a Python call of the model and its named input tensors."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.aliases import Json
from ...core.errors import InputError
from ...core.spec import UNSET
from . import structure
from .structure import Tree

_Parameter = inspect.Parameter
LITERALS = (type(None), bool, int, float, str)


@dataclass
class Calling:
    """The model's signature, with the layout of the arguments it was converted for and of its result."""

    #: The parameters that can be passed by position, in order; `*args` appear as `args_0`, `args_1`.
    parameters: list[str]
    #: How many of `parameters` were passed by position.
    positional: int
    arguments: dict[str, Tree]
    #: The defaults that are literals, and as trees those of other plain values that were not passed.
    defaults: dict[str, Any]
    result: Tree = field(default_factory=dict)

    @property
    def assigns(self) -> list[Json]:
        """What the model assigns into its arguments (see `argument_writes.py`)."""
        return self.result.get("assigns", [])

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args)), **kwargs}

    def tensors(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors of a call by name. The call must have the layout and literals that were converted."""
        given = self.by_name(args, kwargs)
        if len(given) != len(args) + len(kwargs):
            raise InputError(f"Too many arguments, or one given twice: the model takes {self._described()}.")
        tensors: dict[str, Any] = {}
        for name, tree in self.arguments.items():
            value = given.pop(name, self.defaults.get(name, UNSET))
            if value is UNSET or (value is None and tree["kind"] == "tensor"):
                raise InputError(f"The argument {name!r} is missing: the model takes {self._described()}.")
            structure.match(tree, value, tensors, (name,))
        for name, value in given.items():
            if not _is_default(value, self.defaults.get(name, UNSET)):
                raise InputError(
                    f"The model was converted without the argument {name!r}: it takes {self._described()}. "
                    "Convert again with that argument in input_shape."
                )
        return tensors

    def call(self, function: Callable[..., Any], tensors: Mapping[str, Any]) -> Any:
        """Call `function` as the model is called, with these tensors."""
        given = {name: structure.build(tree, tensors) for name, tree in self.arguments.items()}
        args = [given.pop(name) for name in self.parameters[: self.positional]]
        return function(*args, **given)

    def require_contiguous(self, name: str, place: object, at_start: bool = False) -> None:
        """Have each call check that this input is contiguous, which the model's line at `place` relies on."""
        if name in (trees := self.tensor_trees()):
            trees[name]["contiguous"] = {"source": str(place), "at_start": at_start}

    def tensor_trees(self) -> dict[str, Tree]:
        """By name, the tree of each tensor among the arguments."""
        return {
            leaf["name"]: leaf for tree in self.arguments.values() for leaf in structure.tensor_trees(tree)
        }

    def with_numbers(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs by name, with the engine's tensor for each Python number."""
        kinds = {name: tree["number"] for name, tree in self.tensor_trees().items() if "number" in tree}
        plain = {name for name in kinds if isinstance(given.get(name), (int, float))}
        return {
            **given,
            **{name: structure.number_as_tensor(given[name], kinds[name], (name,)) for name in plain},
        }

    @property
    def numbers(self) -> list[str]:
        """The tensors that stand for Python numbers."""
        return [name for name, tree in self.tensor_trees().items() if "number" in tree]

    def signature(self) -> inspect.Signature:
        """The converted arguments, as far as Python can name them."""
        last = max((i + 1 for i, name in enumerate(self.parameters) if name in self.arguments), default=0)
        kinds: dict[str, Any] = dict.fromkeys(self.parameters[:last], _Parameter.POSITIONAL_OR_KEYWORD)
        kinds |= {n: _Parameter.KEYWORD_ONLY for n in self.arguments if n not in kinds and _is_name(n)}
        return inspect.Signature([_Parameter(name, kind) for name, kind in kinds.items()])

    def _described(self) -> str:
        return f"({', '.join(self.arguments)})"


def positional_names(signature: inspect.Signature, count: int) -> list[str]:
    """`Calling.parameters`, for a call with so many positional arguments."""
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "")
    return names + [f"{rest}_{i}" for i in range(count - len(names))]


def describe_default(value: Any) -> Any:
    """As `Calling.defaults` has it, or UNSET for a value that holds a tensor."""
    try:
        tree = structure.describe(value, lambda item, _: "" if isinstance(item, torch.Tensor) else None)
    except InputError:
        return UNSET
    return tree["value"] if tree["kind"] == "value" else UNSET if list(structure.leaves(tree)) else tree


def _is_default(value: Any, default: Any) -> bool:
    return default is not UNSET and describe_default(value) == default


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)
