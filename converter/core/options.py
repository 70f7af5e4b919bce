"""The options of a conversion, checked and in one form. `api/options.py` makes them from what users type."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from .program import Engine
from .recipe import BuilderSettings

FLOATS = ("fp32", "fp16", "bf16")
QUANTIZED = ("int8", "fp8")
PRECISIONS = ("auto", *FLOATS, *QUANTIZED)
BACKENDS = ("auto", "tensorrt", "rtx")

#: A module's path, a module, its class, or an operator.
Named = str | Callable[..., object]
#: From the converted model's result and the original's to how far apart they are.
Metric = Callable[[Any, Any], Any]


class EngineCache(Protocol):
    def get(self, key: str) -> Engine | None: ...

    def put(self, key: str, engine: Engine) -> None: ...

    def get_timings(self, key: str) -> bytes: ...

    def put_timings(self, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Options:
    #: One of `PRECISIONS`.
    precision: str = "auto"
    calibration: Iterable[object] | os.PathLike[str] | None = None
    weight_only: str | None = None
    #: One of `FLOATS` for each pattern of module paths.
    module_precision: Mapping[str, str] | None = None
    #: One of `FLOATS`.
    io_dtype: str | None = None
    max_error: float | None = None
    metric: Metric | None = None
    tune: bool = False
    #: No option: what the model's weights are quantized to already, which the target must have.
    own_formats: tuple[str, ...] = ()
    #: No options: they are turned off after a failure. All attention is then written out, and no arm of a
    #: branch goes into a conditional.
    attention_layer: bool = True
    skips_arms: bool = True
    #: No option: whether `gpu_budget` may be met by keeping tensors on the host.
    may_offload: bool = True
    tf32: bool = False
    fp32_accumulation: bool = False
    truncate_double: bool = False
    #: Such as ("sm86", "sm89"); empty for the default.
    target: tuple[str, ...] = ()
    backend: str = "auto"
    builder: BuilderSettings = field(default_factory=BuilderSettings)
    #: The oldest TensorRT that must be able to build it, such as "10.3".
    portable: str | None = None
    verify: bool = True
    cache: EngineCache | None = None
    #: What is named to stay in PyTorch, or None where nothing may.
    fallback: tuple[Named, ...] | None = None
    #: The bound of the lengths that follow from values and have no other.
    max_length: int | None = None
    #: The names of the results to keep, or None for all.
    outputs: tuple[str, ...] | None = None
    #: Patterns for the weights that stay outside the engine.
    swappable: tuple[str, ...] | None = None
    #: In bytes.
    memory_budget: int | None = None
    weight_budget: int | None = None
    gpu_budget: int | None = None
