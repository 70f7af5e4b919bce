"""Its tensors, weights and layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ..core import spill
from ..core.aliases import Raw, TrtObject
from ..core.errors import SimulationError

T = TypeVar("T")
#: What the bindings gave for an attribute of a layer, as JSON data. The layer's class decides its type.
Attribute = TrtObject

#: Our name (torch's, where torch has the type) for each `DataType`.
DTYPE_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "E8M0": "float8_e8m0fnu",
    "FP4": "float4",
    "INT64": "int64",
    "INT32": "int32",
    "INT8": "int8",
    "INT4": "int4",
    "UINT8": "uint8",
    "BOOL": "bool",
}


def byte_count(dtype: str, count: int) -> int:
    bits = int(re.sub(r"\D", "", dtype.partition("_")[0]) or 8)
    return -(-count * bits // 8)


@dataclass(eq=False)
class Wire:
    """An `ITensor`. In `shape`, -1 is a size known only at run time; None is an unknown rank."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None


@dataclass(eq=False)
class Weights:
    """`count` elements, as the bytes TensorRT was given (`data` is flat uint8)."""

    dtype: str
    count: int
    data: np.ndarray
    #: What owns that memory, where it is a torch tensor's.
    owner: Raw = field(default=None, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Weights, (self.dtype, self.count, self.data)

    def __setstate__(self, old: dict[str, Raw]) -> None:
        """In pickles of formats 1 and 2, `data` is a torch tensor."""
        vars(self).update(old, data=np.asarray(old["data"]))


@dataclass(eq=False)
class Layer:
    """An `ILayer`. `kind` is its `LayerType`, and `attributes` have the names of the Python bindings.

    `region` numbers the loop or conditional that a boundary layer belongs to.
    """

    kind: str
    name: str
    inputs: list[Wire | None]
    outputs: list[Wire]
    attributes: dict[str, Attribute] = field(default_factory=dict)
    weights: dict[str, Weights] = field(default_factory=dict)
    region: int | None = None
    #: Its index in the TensorRT network that it was read from, by which the builder lists it.
    number: int = 0

    def __getitem__(self, attribute: str) -> Attribute:
        return self.attributes[attribute]

    @property
    def sources(self) -> list[Wire]:
        return [wire for wire in self.inputs if wire is not None]


@dataclass(eq=False)
class Network:
    """An `INetworkDefinition`. `layers` are in topological order, but for the back edges of loops."""

    inputs: list[Wire]
    outputs: list[Wire]
    layers: list[Layer] = field(repr=False)
    #: For each dimension name, the (input name, axis) pairs that must be equally long.
    named_axes: dict[str, list[tuple[str, int]]] = field(default_factory=dict)

    @property
    def weights(self) -> list[Weights]:
        return [weights for layer in self.layers for weights in layer.weights.values()]

    def stop_sharing(self, tensors: Iterable[Raw]) -> None:
        """Take copies of the weights that lie in the memory of these tensors, whose owner may change them."""
        foreign = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        groups = grouped(w for w in self.weights if w.owner is not None and w.owner.data_ptr() in foreign)
        originals = [group[0].data for group in groups]
        mapped = spill.mapped([data.data for data in originals])
        copies = (
            map(np.copy, originals) if mapped is None else (np.frombuffer(part, np.uint8) for part in mapped)
        )
        for group, copy in zip(groups, copies):
            for weights in group:
                weights.data, weights.owner = copy, None


def grouped(weights: Iterable[Weights]) -> list[list[Weights]]:
    """Those that are the same memory, together. Empty ones are left out."""
    groups: dict[tuple[int, int], list[Weights]] = {}
    for each in weights:
        if each.count:
            groups.setdefault((each.data.ctypes.data, len(each.data)), []).append(each)
    return list(groups.values())


def topological(nodes: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """`nodes` and all they need, each after its needs and otherwise in the order given."""
    order: list[T] = []
    finished: dict[T, bool] = {}
    for root in nodes:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, iter(needs(root)))]  # Networks are deeper than Python's call stack.
        while stack:
            node, pending = stack[-1]
            need = next(pending, None)
            if need is None:
                finished[node] = True
                order.append(node)
                stack.pop()
            elif need not in finished:
                finished[need] = False
                stack.append((need, iter(needs(need))))
            elif not finished[need]:
                raise SimulationError("The network has a cycle that passes through no recurrence layer.")
    return order
