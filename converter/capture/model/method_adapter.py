"""A function that uses a module, as a module with the same layers under the same names."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable

from torch import nn

from ...core.aliases import Raw


class Adapter(nn.Module):
    """Its `forward` is `function` with `owner` as the first argument."""

    def __init__(self, owner: nn.Module, function: Callable[..., Raw]) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        self.__dict__.update({name: vars(owner)[name] for name in shared})
        # Not a submodule, or each layer would have two names.
        self.__dict__.update(owner=owner, forward=types.MethodType(function, owner))

    def train(self, mode: bool = True) -> Adapter:
        self.training = self.owner.train(mode).training
        return self


def as_module(model: Raw) -> Raw:
    """`model`, or a module for it if it is a module's method, such as `vae.decode`."""
    if not inspect.ismethod(model) or not isinstance(owner := model.__self__, nn.Module):
        return model
    if model.__func__ is type(owner).__call__:
        return owner
    return _named(f"{type(owner).__name__}.{model.__name__}")(owner, model.__func__)


@functools.cache
def _named(name: str) -> type[Adapter]:
    """Reports and errors call a model by the name of its class."""
    return type(name, (Adapter,), {})
