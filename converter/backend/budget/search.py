"""The builds of one graph in tiles: plan from an estimate, ask the builder, and correct the plan."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import fx

from ...core import progress
from ...core.errors import BuildError
from ...core.options import Options
from ...core.program import Engine
from ...core.report import Step
from ...ir.graph import called, origin
from ...ir.guards import Guards
from ...ir.ops.asymmetric_conv import merge_padding
from ...ir.traits import total_flops
from ...tiling.codegen.apply import split
from ...tiling.planning.bottleneck import obstacle
from ...tiling.planning.planner import Planner, Tiling
from ...tiling.schedule import Schedule, Stage
from ..building.engine import Piece, build_engine

_T = TypeVar("_T")

#: Builds that aim at the budget, before the leanest plans are tried.
_CORRECTIONS = 6
#: The share of the model's FLOPs that may be spent again, so that tensors need not wait for a statistic.
_MOST_RECOMPUTED = 0.5
#: A first plan is tried at this fraction of the limit.
_MARGIN = 0.9
#: The leanest plans, as multiples of the least estimate: that very plan is not always the builder's least.
_LEANEST = (1.3, 1.05)
#: A hopeful plan is among them if its estimate is below this share of theirs.
_WORTH_A_TRY = 0.8
#: Where the builder needs this many times the estimate, something other than the tiles holds the memory up.
#: Finer ones are then not worth a build of this many nodes.
_FAR_OFF, _SLOW_TO_BUILD = 1.4, 500
#: Builds after one that fits, each to save at least this fraction of the model's FLOPs.
_LOOSENINGS, _WORTH_A_BUILD = 2, 0.02


@dataclass(frozen=True)
class Attempt:
    planner: Planner
    plan: Tiling
    engine: Engine
    extra_flops: int = 0

    @property
    def size(self) -> int:
        return self.engine.activation_bytes


class Search:
    """The builds of one piece."""

    def __init__(self, piece: Piece, options: Options, guards: Guards) -> None:
        self.piece, self.options, self.guards = piece, options, guards
        self.schedule = Schedule(piece.graph)
        self.attempts: dict[tuple[Stage, ...], Attempt] = {}
        try:
            engine = build_engine(piece, options, guards)
        except BuildError:  # which may be for its very size
            self.planner, self.whole = Planner(self.schedule), None
            self.before = int(self.planner.whole.max(initial=0))
            if self.before <= (options.memory_budget or 0):
                raise
        else:
            self.before = engine.activation_bytes
            self.planner = Planner(self.schedule, self.before)
            self.whole = Attempt(self.planner, self.planner.unsplit(), engine)

    def fit(self, budget: int) -> Attempt:
        """The cheapest build found within `budget`, or else the leanest."""
        return self.cheapest(budget) or self.leanest(budget)

    def cheapest(self, budget: int) -> Attempt | None:
        if self.whole and self.whole.size <= budget:
            return self.whole
        found = self._or_without_loops(lambda: self._aim(budget))
        return found or (self._recomputing.cheapest(budget) if self._recomputing else None)

    @functools.cached_property
    def _recomputing(self) -> Search | None:
        """The search in which tensors are computed again after their statistics, if that saves much."""
        left = _MOST_RECOMPUTED * self.planner.total_flops

        def pays(flops: int, size: int) -> bool:
            nonlocal left
            affordable = flops <= left
            left -= flops * affordable
            return affordable

        if (
            self.schedule.recomputes
            or not (schedule := Schedule(self.piece.graph, recomputing=pays)).recomputes
        ):
            return None
        other = copy.copy(self)
        other.schedule, other.planner, other.attempts = (
            schedule,
            Planner(schedule, self.before if self.whole else None),
            {},
        )
        return other if other._floor()[0] < 0.75 * self._floor()[0] else None

    def _floor(self) -> tuple[float, bool]:
        return min((self.planner.floor(strips), strips) for strips in (False, True))

    def _or_without_loops(self, search: Callable[[], _T]) -> _T:
        """The builder refuses some loops whose tiles it takes when they are written out."""
        try:
            return search()
        except BuildError:
            if not self.planner.loops:
                raise
            self.planner.loops = False
            return search()

    def _aim(self, budget: int) -> Attempt | None:
        limit, nodes = min(budget, 0.98 * self.planner.unsplit().peak), 0.0
        # The estimate errs differently for strips and for other tiles, so each has its own limit.
        plans = {strips: self._with_margin(limit, strips) for strips in (True, False)}
        for _ in range(_CORRECTIONS):
            plan = min(filter(None, plans.values()), key=lambda plan: plan.cost, default=None)
            if plan is None or nodes > 2 * self.planner.max_nodes:
                break
            attempt, nodes = self._build(plan), nodes + plan.nodes
            if attempt.size <= budget:
                return self._loosen(attempt, budget)
            for strips in [
                strips for strips, other in plans.items() if other and _steps(other) == _steps(plan)
            ]:
                plans[strips] = self._with_margin(self._corrected(attempt, budget), strips)
        # Corrections can overshoot all plans, though the builder is much nearer the estimate for finer tiles.
        floor, strips = self._floor()
        if nodes and floor <= _MARGIN * budget and (plan := self.planner.plan(floor * _LEANEST[-1], strips)):
            return attempt if (attempt := self._build(plan)).size <= budget else None
        return None

    def _with_margin(self, limit: float, strips: bool) -> Tiling | None:
        """The estimate tends to be low, so it is kept well under `limit` where that costs little."""
        for planner in (self.planner, self.planner.hopeful) if strips else (self.planner,):
            if cheapest := planner.plan(limit, strips):
                safer = planner.plan(_MARGIN * limit, strips) or cheapest
                return safer if safer.cost < cheapest.cost + _WORTH_A_BUILD else cheapest
        return None

    def leanest(self, enough: int) -> Attempt:
        """The plans tried here do not depend on the budget, so a budget of their least size is always met."""

        def search() -> Attempt:
            tried = [self.whole] if self.whole else []
            for plan in self._lean_plans():
                if plan.nodes > _SLOW_TO_BUILD and any(a.size > _FAR_OFF * a.plan.peak for a in tried):
                    continue
                tried.append(self._build(plan))
                if tried[-1].size <= enough:
                    break
            return min(tried, key=lambda attempt: attempt.size)

        return self._recomputing.leanest(enough) if self._recomputing else self._or_without_loops(search)

    def _lean_plans(self) -> list[Tiling]:
        floor, strips = self._floor()
        plans = [self.planner.plan(floor * factor, strips) for factor in _LEANEST]
        if (hoped := (hopeful := self.planner.hopeful).floor(strips=True)) < _WORTH_A_TRY * floor:
            plans.insert(0, hopeful.plan(hoped * _LEANEST[-1], strips=True))
        return [*filter(None, [*plans, self.planner.cautious if self.schedule.dynamic else None])]

    def _corrected(self, attempt: Attempt, budget: int) -> float:
        """The estimate at which the builder should give `budget`, if it errs as it did for this attempt."""
        scratch, estimate = self.planner.scratch, attempt.plan.peak
        limit = scratch + (estimate - scratch) * (budget - scratch) / max(attempt.size - scratch, 1)
        return limit if attempt.size <= budget else 0.98 * min(limit, estimate)

    def _loosen(self, best: Attempt, budget: int) -> Attempt:
        """A correction may have gone too far. Try larger tiles, where they would save enough."""
        limit = self._corrected(best, budget)
        for _ in range(_LOOSENINGS):
            plan = self.planner.plan(limit)
            while plan and plan.stages in self.attempts and plan != best.plan:
                limit = 0.995 * min(limit, plan.peak)
                plan = self.planner.plan(limit)
            if plan is None or plan.cost > best.plan.cost - _WORTH_A_BUILD * (1 + plan.nodes / 100):
                break
            if (attempt := self._build(plan)).size <= budget:
                return attempt
        return best

    def _build(self, plan: Tiling) -> Attempt:
        if plan.stages not in self.attempts:
            with progress.step("Splitting"):
                module = split(self.schedule, plan.stages)
                extra = total_flops(module.graph) - total_flops(self.piece.graph.graph)
                merge_padding(module.graph)
                module.recompile()
            piece = dataclasses.replace(self.piece, graph=module, serial=True)
            self.attempts[plan.stages] = Attempt(
                self.planner, plan, build_engine(piece, self.options, self.guards), extra
            )
        return self.attempts[plan.stages]

    def obstacle(self) -> tuple[fx.Node | None, str]:
        if self._recomputing:
            return self._recomputing.obstacle()
        return obstacle(self.planner, [self.planner.unsplit(), *self._lean_plans()][-1])

    def steps(self, attempt: Attempt) -> list[Step]:
        before, after = attempt.planner.whole, attempt.planner.profile(attempt.plan.stages)
        return [
            Step(layer_name(node), int(a), int(b))
            for node, a, b in zip(attempt.planner.schedule.steps, before, after)
        ]


def _steps(tiling: Tiling) -> list[tuple[int, int]]:
    return [(stage.start, stage.stop) for stage in tiling.stages]


def layer_name(node: fx.Node) -> str:
    return origin(node).module or called(node)
