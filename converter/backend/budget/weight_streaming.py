"""The GPU memory of weights: an estimate before building, and how engines share a budget for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import fx

from ...core.program import Engine, TorchPiece
from ...ir import meta
from ...ir.graph import floats, is_constant, val
from ...passes.precision.ops import DEQUANTIZE

_Step = TypeVar("_Step", Engine, Engine | TorchPiece)


def _sizes(graph: fx.Graph) -> Iterator[int]:
    for node in filter(is_constant, graph.nodes):
        own = val(node).dtype
        dtypes = [(meta.COMPUTE.get(user) or own) if floats(val(node)) else own for user in node.users]
        size = val(node).numel() * max((dtype.itemsize for dtype in dtypes), default=0)
        if node.users and all(user.target is DEQUANTIZE for user in node.users):
            # In the graph, scales are float64 and 4-bit codes have a byte each.
            size //= 2 if own is torch.float64 or next(iter(node.users)).args[3].endswith("4") else 1
        yield size


def estimated_weights(graph: fx.Graph) -> int:
    return sum(_sizes(graph))


def streaming_scratch(graph: fx.Graph) -> int:
    """The buffers for the weight in use and the next one. TensorRT tells its own figure only on a GPU."""
    return 2 * max(_sizes(graph), default=0)


def share_weight_budget(steps: Sequence[_Step], budget: int | None) -> tuple[_Step, ...]:
    """Each engine gets a part of the budget for weights, by their size."""
    if budget is None:
        return tuple(steps)
    total = max(sum(step.weight_bytes for step in steps if isinstance(step, Engine)), 1)
    return tuple(
        dataclasses.replace(step, weight_budget=budget * step.weight_bytes // total)
        if isinstance(step, Engine)
        else step
        for step in steps
    )
