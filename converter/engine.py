"""A built TensorRT plan, and what must be known about it without deserializing it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .sizes import Size


@dataclass(frozen=True)
class Binding:
    """An input or output tensor."""

    name: str
    #: As torch spells it: "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool".
    dtype: str
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Engine:
    #: A plain serialized engine, which C++ or an inference server can deserialize.
    plan: bytes = field(repr=False)
    #: Named as in the plan.
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    #: "rtx" or "tensorrt", and the full version of the builder.
    backend: str
    version: str
    #: The GPUs it was built for, such as ("sm86",). Empty for TensorRT-RTX's default: SM 80 and later.
    targets: tuple[str, ...]
    #: As the builder reports them.
    activation_bytes: int
    weight_bytes: int
    layers: int
    #: How many bytes of weights may stay on the GPU, for an engine that streams the rest from the host.
    weight_budget: int | None = None
    #: JSON text for each plugin that calls an operator in PyTorch, which must be defined again to load it.
    plugins: tuple[str, ...] = ()
    #: The `simulator.Network` read back from TensorRT, where it was kept.
    network: Any = field(default=None, repr=False, compare=False)
