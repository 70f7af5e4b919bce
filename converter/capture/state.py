"""Finds models that remember something between calls in plain attributes, which an engine would forget."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import structure
from ..calling import Inputs
from ..errors import CaptureError
from .copying import private_copy

_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_buffers", "_parameters"}


@contextlib.contextmanager
def restoring(model: nn.Module, changed: list[str]) -> Iterator[None]:
    """Undo assignments to the model's attributes and to its lists and dicts, noting each in `changed`."""
    saved: list[tuple[str, Any, Any]] = []
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        saved.append((prefix, vars(module), dict(vars(module))))
        for name, value in vars(module).items():
            if type(value) in (list, dict) and name not in _BOOKKEEPING:
                saved.append(
                    (
                        prefix if name in ("_buffers", "_parameters") else f"{prefix}{name}.",
                        value,
                        value.copy(),
                    )
                )
    try:
        yield
    finally:
        for prefix, now, before in saved:
            old, new = (dict(enumerate(c)) if isinstance(c, list) else c for c in (before, now))
            keys = [key for key in {**old, **new} if old.get(key) is not new.get(key)]
            if keys:
                changed += [f"{prefix}{key}" for key in keys if key not in _BOOKKEEPING]
                now.clear()
                now.extend(before) if isinstance(now, list) else now.update(before)


def check_stateless(model: nn.Module, inputs: Inputs, changed: list[str]) -> None:
    """Attributes that only cache something are fine: earlier calls must not change a later result."""

    def run(instance: nn.Module, earlier: bool) -> list[Any]:
        tensors = inputs.examples(inputs.sizes("min"))
        if earlier:
            tensors = {name: t * 0.75 + 0.125 if t.is_floating_point() else t for name, t in tensors.items()}
        found: list[Any] = []

        def collect(value: Any, path: structure.Path) -> str | None:
            return found.append(value) or "" if isinstance(value, torch.Tensor) else None  # type: ignore[func-returns-value]

        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            tree = structure.describe(inputs.calling.call(instance, tensors), collect)
        return [repr(tree), *(tensor.clone() for tensor in found)]

    first, used = run(private_copy(model), earlier=False), private_copy(model)
    for _ in range(2):
        run(used, earlier=True)
    later = run(used, earlier=False)
    if first[0] != later[0] or not all(
        a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True)
        for a, b in zip(first[1:], later[1:])
    ):
        raise CaptureError(
            f"The model keeps state between calls in {', '.join(map(repr, changed[:5]))}, and its result "
            "depends on it.\nAn engine keeps no state. Pass the state in as an input and return the new one."
        )
