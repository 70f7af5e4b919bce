"""A function that cannot be traced, such as one of SciPy's, as a module that takes and gives tensors."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError
from ..compat import private

Function = Callable[..., Raw]

#: These only compute. So a saved model may name their public functions without the user's leave.
_HARMLESS = tuple(f"scipy.{name}" for name in ("fft", "linalg", "ndimage", "optimize", "signal", "special"))


def name_of(function: Function) -> str:
    home, name = (
        getattr(function, "__module__", None) or "",
        getattr(function, "__qualname__", function.__name__),
    )
    public = (module for module in _HARMLESS if getattr(sys.modules.get(module), name, None) is function)
    return f"{next(public, home)}.{name}".lstrip(".")


def named(name: str, allowed: Iterable[Function]) -> Function:
    """A saved name is never simply imported, as the folder could then run any code."""
    home, _, own = name.rpartition(".")
    if found := [function for function in allowed if name_of(function) == name]:
        return found[0]
    if home in _HARMLESS and own in (module := importlib.import_module(home)).__all__:
        return getattr(module, own)
    raise InputError(
        f"This model calls the function {name}. Import it, and pass it: load(folder, functions=[{own}])."
    )


def as_tensors(value: Raw, tensor_of: Function) -> tuple[str, Raw]:
    """With a tensor for each array, and an "a" or a "t" for each of the tensors, to say which it was."""
    kinds = [
        "t" if torch.is_tensor(leaf) else "a" * isinstance(leaf, (np.ndarray, np.generic))
        for leaf in private.tree_leaves(value)
    ]
    return "".join(kinds), private.tree_map_only((np.ndarray, np.generic), tensor_of, value)


def as_arrays(kinds: str, value: Raw, array_of: Function) -> Raw:
    """The inverse."""
    kind = iter(kinds)
    return private.tree_map_only(torch.Tensor, lambda x: array_of(x) if next(kind) == "a" else x, value)


class Foreign(nn.Module):
    """It runs on the CPU, where it has been seen to work."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, kinds: str, given: tuple[Raw, Raw]) -> tuple[str, Raw]:
        device = next(filter(torch.is_tensor, private.tree_leaves(given))).device
        on_cpu = private.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), given)
        args, kwargs = as_arrays(kinds, on_cpu, torch.Tensor.numpy)
        # A number is computed from the values too.
        result = private.tree_map_only((int, float), np.asarray, self.function(*args, **kwargs))
        kinds, result = as_tensors(result, lambda array: torch.from_numpy(np.array(array)))
        return kinds, private.tree_map_only(torch.Tensor, lambda x: x.to(device), result)
