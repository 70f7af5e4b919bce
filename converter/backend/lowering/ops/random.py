"""Random numbers, computed from a seed that the engine takes as an input.

TensorRT's own random fill is seeded by a constant in the plan, so it would draw the same on every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch.fx.node import Argument

from ....core.errors import Unsupported
from ....ir.graph import Size, statically_known
from ....ir.ops.generator import draw
from ....ir.ops.random import DEFINITIONS
from ..dispatch import call
from ..layers import full
from ..registry import rule
from ..tensor import Tensor, Value, current

aten = torch.ops.aten


def drawn(shape: Sequence[Size], normal: bool) -> Tensor:
    if any(statically_known(size == 0) for size in shape):
        return full(shape, 0, torch.float32)
    return call(draw, *current().streams.take(), list(shape), normal)


def _traced(shape: Sequence[Size], normal: bool = False) -> torch.Tensor:
    return (aten.randn.default if normal else aten.rand.default)(list(shape))


def _rule(op: object, definition: Callable[..., torch.Tensor]) -> Callable[..., Value]:
    defined = functools.partial(definition, _traced)

    def drawing(*args: Argument, generator: object = None, **kwargs: Value) -> Value:
        if generator is not None:
            raise Unsupported("it has a generator of its own, which an engine cannot follow")
        if op in (aten.rand.default, aten.randn.default) and kwargs.get("dtype") in (None, torch.float32):
            return drawn(args[0], op is aten.randn.default)
        return call(defined, *args, **kwargs)

    return drawing


for _op, _definition in DEFINITIONS.items():
    rule(_op)(_rule(_op, _definition))
