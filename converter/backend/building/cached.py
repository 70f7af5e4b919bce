"""Building through the engine cache.

The key is the network as TensorRT holds it: the graph and the weights after every pass, rule and calibration
has had its say. A hit skips only the builder, so the checks that follow are the same.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import simulator
from ...building.builder import Builder
from ...core import gpu
from ...core.errors import PACKAGE, warn
from ...core.options import EngineCache
from ...core.ports import Binding
from ...core.profile import Profile
from ...core.program import Engine
from ..lowering.registry import RULES


def build(
    cache: EngineCache,
    builder: Builder,
    network: simulator.Network,
    inputs: Sequence[Binding],
    outputs: Sequence[Binding],
    *profiles: Profile,
) -> Engine:
    if opaque := simulator.missing(network):
        warn(f"The engine is not cached, as its {', '.join(opaque)} layers cannot be read back.")
        return builder.build(inputs, outputs, *profiles, data=network)
    digest = hashlib.sha256()
    for part in (inputs, outputs, *profiles, *_settings(builder), *_versions(builder)):
        digest.update(repr(part).encode())
    for part in _contents(network):
        digest.update(part)
    if (engine := cache.get(digest.hexdigest())) is None:
        engine = builder.build(inputs, outputs, *profiles, data=network)
        cache.put(digest.hexdigest(), engine)
    return engine


def _contents(network: simulator.Network) -> Iterator[Any]:
    numbers: dict[Any, int] = {}

    def wires(group: Sequence[Any]) -> list[Any]:
        return [wire and (numbers.setdefault(wire, len(numbers)), wire) for wire in group]

    ends: dict[str, Any] = {
        "inputs": wires(network.inputs),
        "outputs": wires(network.outputs),
        "layers": None,
    }
    yield repr(vars(network) | ends).encode()
    for layer in network.layers:
        weights = {role: (each.dtype, each.count) for role, each in layer.weights.items()}
        ends = {"inputs": wires(layer.inputs), "outputs": wires(layer.outputs), "weights": weights}
        yield repr(vars(layer) | ends).encode()
        yield from (each.data for each in layer.weights.values())


def _settings(builder: Builder) -> Iterator[Any]:
    # Options that are not plain values, such as calibration data, act through the network.
    for option in dataclasses.fields(builder.options):
        value = getattr(builder.options, option.name)
        if option.name != "verify" and isinstance(value, (int, float, str)):
            yield option.name, value
    yield dataclasses.replace(builder.options.builder, timing_cache=None)
    config, trt = builder.config, builder.backend.trt
    yield config.flags, config.builder_optimization_level, config.max_aux_streams
    yield config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)
    yield builder.targets, platform.system(), platform.machine()
    if not builder.backend.compiles_at_run_time:
        yield gpu.current()  # Standard TensorRT picks its kernels by timing them on this very model of GPU.


def _versions(builder: Builder) -> Iterator[Any]:
    yield builder.backend.name, builder.backend.version, torch.__version__, _own_source()
    # A user's rule may set something on a layer that is not read back.
    rules = {getattr(rule, "func", rule) for rule in RULES.values()}  # what a `partial` wraps
    yield sorted(_source(rule) for rule in rules if not _is_ours(rule))


def _is_ours(rule: Any) -> bool:
    return str(getattr(rule, "__module__", "")).startswith("converter.")


def _source(rule: Any) -> str:
    try:
        return inspect.getsource(rule)
    except (OSError, TypeError):
        return getattr(rule, "__qualname__", type(rule).__qualname__)


@functools.cache
def _own_source() -> str:
    """Stands for this package's version, which does not change from one commit to the next."""
    paths = sorted(Path(PACKAGE).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
