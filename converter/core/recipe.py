"""What TensorRT's builder must be told beside a network, so that it can be built again elsewhere."""

from __future__ import annotations

from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class BuilderSettings:
    """TensorRT's own. None leaves its default."""

    optimization_level: int | None = None
    #: In bytes.
    workspace: int | None = None
    sparse_weights: bool = False
    aux_streams: int | None = None
    #: By default it is kept wherever engines are.
    timing_cache: bool | None = None
    #: "ampere_plus" or "same_compute_capability".
    hardware_compatibility: str | None = None
    version_compatible: bool = False


@dataclass(frozen=True)
class Recipe:
    #: For each optimization profile, the least, usual and greatest shape of each dynamic input.
    profiles: tuple[dict[str, tuple[Shape, Shape, Shape]], ...] = ()
    settings: BuilderSettings = BuilderSettings()
    tf32: bool = False
    streams_weights: bool = False
