"""The table of kernels, and what they share.

A kernel takes the layer and then its inputs by index, None where one is not connected. It never
writes to them. The runner rounds what it returns to the layer's output type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from ...core.errors import SimulationError
from ...network import Attribute, Layer
from .. import dtypes

Results: TypeAlias = Tensor | Sequence[Tensor]
Kernel = Callable[..., Results]
KERNELS: dict[str, Kernel] = {}


def moves(*kinds: str) -> Callable[[Kernel], Kernel]:
    """Register a kernel that takes its inputs in their own types."""

    def register(kernel: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(kinds, kernel))
        return kernel

    return register


def computes(kind: str) -> Callable[[Kernel], Kernel]:
    """Register a kernel that takes its 16-bit floats as float32."""

    def register(kernel: Kernel) -> Kernel:
        def widened(layer: Layer, *inputs: Tensor | None) -> Results:
            return kernel(layer, *(None if x is None else dtypes.widen(x) for x in inputs))

        KERNELS[kind] = widened
        return kernel

    return register


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SimulationError(problem)


def setting(layer: Layer, name: str, tensor: Tensor | None) -> Attribute:
    """A parameter that is an attribute unless an input replaces it."""
    return layer[name] if tensor is None else tensor.tolist()


def weights(layer: Layer, role: str) -> Tensor | None:
    """A layer's own flat weights, widened. None if it has none."""
    given = layer.weights[role]
    return dtypes.widen(dtypes.decode(given)) if given.count else None


def axes_of(mask: int, rank: int) -> list[int]:
    require(mask >> rank == 0, f"axes mask {mask:#b} does not fit rank {rank}.")
    return [axis for axis in range(rank) if mask >> axis & 1]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a vector to broadcast along one axis."""
    return vector.reshape([len(vector) if i == axis % rank else 1 for i in range(rank)])


def check_broadcast(*shapes: tuple[int, ...]) -> None:
    """TensorRT stretches sizes of 1, but never adds axes."""
    if len(set(map(len, shapes))) > 1 or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes)):
        raise SimulationError(f"shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast.")
