"""Keeps all that a model puts on the GPU within a budget: by tiles, by streaming weights, and on the host."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from ...building.builder import choose_backend
from ...core.errors import BudgetError
from ...core.options import Options
from ...core.program import Engine
from ...core.report import GpuMemory
from ...core.text import memory
from ...ir.guards import Guards
from ...ir.ops.kv_cache import overwrites_input
from ...ir.traits import total_flops
from ...tiling.analysis import sizes_in_bytes
from ...tiling.codegen.offload import smaller_inputs
from ...tiling.planning.cost_model import MAX_SCRATCH
from ...tiling.planning.planner import Planner
from ...tiling.schedule import Schedule
from ..building.engine import Built, Piece
from .activations import COSTLY, built_from, describe, ends, in_the_way, rounded_up
from .offload import Sweeps, Swept
from .search import Search
from .weight_streaming import estimated_weights, share_weight_budget, streaming_scratch

#: A refusal tries budgets that grow by this factor, this often, to name one that can be met.
_GROWTH, _TRIES = 1.5, 5


@dataclass(frozen=True)
class OnHost:
    """How a model was cut for the host, so that it can be cut alike at a size that can be verified."""

    schedule: Schedule
    sweeps: Sequence[Swept]

    def smaller_inputs(self) -> list[tuple[int, ...]]:
        return smaller_inputs(self.schedule, {swept.stage: swept.lengths for swept in self.sweeps})


def build_within_gpu_budget(
    whole: Piece, options: Options, guards: Guards, state: int = 0, like: OnHost | None = None
) -> tuple[Built, OnHost | None]:
    """`state` is the bytes that the runtime keeps on the GPU besides the graph's inputs and outputs."""
    budget = options.gpu_budget or 0
    build = _Build(whole, options, guards, sum(ends(whole.graph.graph)) + state - _in_place(whole, options))
    if not options.may_offload:
        return build.in_engine(budget, float("inf")) or build.refuse_in_engine(budget), None
    if like is None and (built := build.in_engine(budget, COSTLY)):
        return built, None
    sweeps = Sweeps(whole, options, guards)
    found = (like and sweeps.like(like.schedule, like.sweeps)) or build.on_host(sweeps, budget)
    if found:
        return build.described(sweeps, found, budget), OnHost(sweeps.schedule, found)
    if built := build.in_engine(budget, float("inf")):
        return built, None
    raise build.refusal(sweeps, budget)


def _in_place(whole: Piece, options: Options) -> int:
    """The bytes of the outputs that are a KV cache, which the engine writes over its input."""
    backend = dataclasses.replace(choose_backend(options), portable=options.portable)
    caches = filter(overwrites_input, whole.graph.graph.nodes if backend.has_layer("kv_cache_update") else ())
    return sum(map(sizes_in_bytes.tensor_bytes, caches))


class _Build:
    def __init__(self, whole: Piece, options: Options, guards: Guards, tensors: int) -> None:
        self.whole, self.options, self.guards, self.tensors = whole, options, guards, tensors
        self.weights, self.scratch = (
            estimated_weights(whole.graph.graph),
            streaming_scratch(whole.graph.graph),
        )
        self._searches: dict[bool, Search] = {}
        self._planner: Planner | None = None

    def _ways(self) -> Iterator[bool]:
        """Whether weights are streamed, in the order to try."""
        if self.options.weight_budget is None:
            yield False
        if self.options.weight_budget is not None or self.scratch < self.weights:
            yield True

    def _capped(self, available: int) -> int:
        return min(available, self.options.memory_budget or available)

    def _resident(self, engines: Sequence[Engine], left: int) -> tuple[tuple[Engine, ...], int | None]:
        """Streaming engines that keep on the GPU what fits in `left`, and how much that is."""
        wanted = self.options.weight_budget
        budget = max(min(left, sum(e.weight_bytes for e in engines), left if wanted is None else wanted), 0)
        return share_weight_budget(engines, budget), budget

    def in_engine(self, budget: int, most_cost: float) -> Built | None:
        for streamed in self._ways():
            weights = self.scratch if streamed else self.weights
            for _ in range(2):  # the builder's figure for the weights may be above the estimate
                available = self._capped(budget - self.tensors - weights)
                if not self._promising(available, most_cost):
                    break
                if streamed not in self._searches:
                    options = dataclasses.replace(
                        self.options, weight_budget=0 if streamed else None, memory_budget=available
                    )
                    self._searches[streamed] = Search(self.whole, options, self.guards)
                if (attempt := self._searches[streamed].cheapest(available)) is None:
                    break
                engines: tuple[Engine, ...] = (dataclasses.replace(attempt.engine, capped=True),)
                resident = None
                if streamed:
                    engines, resident = self._resident(
                        engines, budget - self.tensors - weights - attempt.size
                    )
                weights = weights + resident if resident is not None else attempt.engine.weight_bytes
                if self.tensors + weights + attempt.size <= budget:
                    built = built_from(
                        self.whole, self.guards, [(self._searches[streamed], attempt)], available
                    )
                    used = GpuMemory(budget, weights, attempt.size, self.tensors)
                    return dataclasses.replace(built, steps=engines, gpu=used, weight_budget=resident)
        return None

    def _promising(self, available: int, most_cost: float) -> bool:
        """Whether the estimate leaves a build any chance. What is far too large is never built whole."""
        if available <= 0:
            return False
        planner = self._planner = self._planner or Planner(Schedule(self.whole.graph), measured=1)
        if planner.unsplit().peak <= available:
            return True
        limit = available - min(MAX_SCRATCH, available // 4)
        return any(
            (plan := planner.plan(limit, strips)) and plan.cost <= most_cost for strips in (True, False)
        )

    def on_host(self, sweeps: Sweeps, budget: int) -> list[Swept] | None:
        # Weights that leave little for the tiles are streamed at once.
        for streamed in sorted(self._ways(), key=lambda streamed: streamed != (self.weights > 0.6 * budget)):
            weights = 0 if streamed else int(1.02 * self.weights)
            for _ in range(2):
                if (found := sweeps.within(self._capped(budget - weights), streamed)) is None:
                    break
                weights = 0 if streamed else sum(swept.engine.weight_bytes for swept in found)
                if weights + max(swept.size for swept in found) <= budget:
                    return found
        return None

    def described(self, sweeps: Sweeps, found: list[Swept], budget: int) -> Built:
        most = max(found, key=lambda swept: swept.size)
        engines, resident = tuple(swept.engine for swept in found), None
        if any(swept.streamed for swept in found):
            engines, resident = self._resident(engines, budget - most.size)
        weights = sum(engine.weight_bytes for engine in engines) if resident is None else resident
        host, copied = sweeps.traffic(engines)
        activations = most.engine.activation_bytes
        used = GpuMemory(
            budget, weights + most.scratch, activations, most.size - most.scratch - activations, host, copied
        )
        total = max(total_flops(self.whole.graph.graph), 1)
        extra = max(sum(swept.flops for swept in found) / total - 1, 0)
        splits = tuple(describe(sweeps.schedule, swept.stage) for swept in found if swept.stage.cuts)
        return Built(
            engines, self.guards.axes, splits=splits, extra_flops=extra, gpu=used, weight_budget=resident
        )

    def refuse_in_engine(self, budget: int) -> NoReturn:
        raise BudgetError(
            f"The GPU budget of {memory(budget)} cannot be met. The cache, inputs and outputs take "
            f"{memory(self.tensors)}, and the weights {memory(min(self.weights, self.scratch))} even if "
            "they are streamed. The activations of the longest prompt come on top. "
            "Lower max_tokens or max_batch.",
            0,
            "",
        )

    def refusal(self, sweeps: Sweeps, budget: int) -> BudgetError:
        floor, stage = sweeps.planner.floor()
        enough = max(int(floor) + min(self.weights, self.scratch) + MAX_SCRATCH // 2, budget)
        tried = (int(enough * _GROWTH**i) for i in range(1, _TRIES + 1))
        smallest = next((size for size in tried if self.on_host(sweeps, size)), 0)
        lines, layer = [f"The GPU budget of {memory(budget)} cannot be met."], ""
        if min(self.weights, self.scratch) >= max(floor, budget / 2):
            lines.append(
                f"The weights take {memory(min(self.weights, self.scratch))}, also when they are streamed."
            )
        elif floor < MAX_SCRATCH / 2:
            lines.append(f"The builder adds up to {memory(MAX_SCRATCH)} of workspace, which no tiles remove.")
        else:
            steps = sweeps.schedule.steps[stage.start : stage.stop]
            node = max(
                steps, key=lambda node: sum(map(sizes_in_bytes.tensor_bytes, [node, *node.all_input_nodes]))
            )
            layer, line = in_the_way(node)
            how = "Its smallest tiles need" if stage.cuts else "It cannot be computed in tiles, and needs"
            lines += [line, f"{how} about {memory(floor)}."]
        cure = f"Pass gpu_budget='{rounded_up(smallest)}', which can be met, or use" if smallest else "Use"
        return BudgetError(
            "\n".join([*lines, f"{cure} smaller inputs or a lower precision."]), smallest, layer
        )
