"""The kernels that an engine launches, and their sums by module. This needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .aliases import Json
from .text import memory, plural, quantity, table


@dataclass(frozen=True)
class Kernel:
    """One launch on the GPU. Where shapes are dynamic, its figures are for the `opt` shapes."""

    #: TensorRT's name for it, under which its profiler and Nsight Systems report it, and TensorRT's type.
    name: str
    kind: str
    #: The modules whose work it does, and the user's lines in them. The main one comes first.
    modules: tuple[str, ...]
    lines: tuple[str, ...]
    #: The size of each tensor and weight that it takes, and of each that it gives. Of one that it only picks
    #: from or updates, such as an embedding or a cache, only that part counts.
    read_bytes: int
    written_bytes: int
    #: What it gives, such as "float16 (1, 64, 56, 56)". TensorRT's -1 stands for a dynamic size.
    results: tuple[str, ...] = ()
    #: Two for each multiply-add in its convolutions, matrix products and attention.
    flops: int = 0
    #: Whether it is in a loop. It is then launched on every trip, and its figures are for one.
    looped: bool = False
    #: Which of the model's engines launches it.
    engine: int = 0
    #: Its time in one call, where a GPU has measured that.
    ms: float | None = None

    @property
    def bytes(self) -> int:
        return self.read_bytes + self.written_bytes


def totals(kernels: Sequence[Kernel]) -> str:
    """Such as "24 launches, which read and write 41.2 MiB"."""
    looped = sum(kernel.looped for kernel in kernels)
    launches = f"{len(kernels):,} launch{'es' * (len(kernels) != 1)}"
    moved = memory(sum(kernel.bytes for kernel in kernels))
    return f"{launches}, {moved} read and written" + f"; {looped:,} of them repeat in loops" * bool(looped)


@dataclass(frozen=True)
class ModuleCost:
    """The sums over the kernels whose main module this is."""

    module: str
    launches: int
    bytes: int
    flops: int
    ms: float | None
    lines: tuple[str, ...]

    @classmethod
    def of(cls, module: str, kernels: Sequence[Kernel]) -> ModuleCost:
        times = [kernel.ms for kernel in kernels if kernel.ms is not None]
        return cls(
            module,
            len(kernels),
            sum(kernel.bytes for kernel in kernels),
            sum(kernel.flops for kernel in kernels),
            sum(times) if times else None,
            tuple(dict.fromkeys(line for kernel in kernels for line in kernel.lines[:1])),
        )


def by_module(kernels: Iterable[Kernel]) -> list[ModuleCost]:
    """The costliest first: by time where that was measured, else by bytes."""
    groups: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        module = (kernel.modules[0] or "(top)") if kernel.modules else "(TensorRT's own)"
        groups.setdefault(module, []).append(kernel)
    costs = (ModuleCost.of(module, group) for module, group in groups.items())
    return sorted(costs, key=lambda cost: (cost.ms or 0, cost.bytes), reverse=True)


@dataclass(frozen=True)
class KernelProfile:
    """What `to-trt profile` shows."""

    #: Such as "ResNet in fp16, built by tensorrt-rtx 1.7.1 for sm86".
    title: str
    kernels: tuple[Kernel, ...]
    #: The GPU that timed the kernels. If none did, `note` says why.
    gpu: str | None = None
    note: str = ""

    @property
    def modules(self) -> list[ModuleCost]:
        return by_module(self.kernels)

    def to_dict(self) -> dict[str, Json]:
        return {
            "launches": len(self.kernels),
            "bytes": sum(kernel.bytes for kernel in self.kernels),
            "modules": [dataclasses.asdict(cost) for cost in self.modules],
            **dataclasses.asdict(self),
        }

    def __str__(self) -> str:
        timed = self.gpu is not None
        rows = [["module", *["time"] * timed, "launches", "bytes", "FLOPs", "lines"]]
        for cost in self.modules:
            time = "" if cost.ms is None else f"{cost.ms:.3f} ms"
            more = f" and {plural(len(cost.lines) - 3, 'more line')}" * (len(cost.lines) > 3)
            figures = [str(cost.launches), memory(cost.bytes), quantity(cost.flops) if cost.flops else ""]
            rows.append([cost.module, *[time] * timed, *figures, ", ".join(cost.lines[:3]) + more])
        total = totals(self.kernels)
        if timed:
            total += f"; {sum(kernel.ms or 0 for kernel in self.kernels):.3f} ms on {self.gpu}"
        return "\n".join([self.title, "", *table(rows), "", f"{total}.", self.note]).strip()
