"""Builds engines within a memory budget, and says what was done or what is in the way."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import fx

from ...core.errors import BudgetError, warn
from ...core.options import Options
from ...core.report import Memory, Split
from ...core.text import memory
from ...ir import meta
from ...ir.graph import called, op_name, origin, val
from ...ir.guards import Guards
from ...ir.traits import total_flops
from ...tiling.analysis import sizes_in_bytes
from ...tiling.analysis.dependencies import SUMMED, reduced
from ...tiling.schedule import Schedule, Stage
from ..building.engine import Built, Piece
from .search import Attempt, Search, layer_name

#: Extra FLOPs beyond this fraction of the model's get a warning.
COSTLY = 0.25


def build_within_budget(
    whole: Piece, pieces: Sequence[Piece], options: Options, guards: Guards, reserved: int = 0
) -> Built:
    """An engine for each piece of `whole`. Each has its own memory, so they share what `reserved` leaves."""
    assert options.memory_budget is not None
    searches = [Search(piece, options, guards) for piece in pieces]
    found = _share(searches, options.memory_budget - reserved)
    total = reserved + sum(attempt.size for attempt in found)
    if total > options.memory_budget:
        raise _refusal(options.memory_budget, total, reserved, searches, found)
    return built_from(whole, guards, list(zip(searches, found)), options.memory_budget, reserved)


def built_from(
    whole: Piece, guards: Guards, pairs: Sequence[tuple[Search, Attempt]], budget: int, reserved: int = 0
) -> Built:
    graph = whole.graph.graph
    usage = Memory(
        budget,
        reserved + sum(search.before for search, _ in pairs),
        reserved + sum(attempt.size for _, attempt in pairs),
        reserved,
        *ends(graph),
        steps=tuple(step for search, attempt in pairs for step in search.steps(attempt)),
    )
    return Built(
        tuple(attempt.engine for _, attempt in pairs),
        guards.axes,
        splits=tuple(
            describe(attempt.planner.schedule, stage) for _, attempt in pairs for stage in attempt.plan.stages
        ),
        extra_flops=max(sum(attempt.extra_flops for _, attempt in pairs), 0) / max(total_flops(graph), 1),
        memory=usage,
    )


def warn_if_costly(built: Built) -> None:
    if (extra := built.extra_flops) > COSTLY:
        warn(f"To fit the budget, tiles add {extra:.0%} to the model's FLOPs. A larger one would be faster.")


def _share(searches: list[Search], available: int) -> list[Attempt]:
    """From the smallest engine up, each gets an equal share of what is left. Failing that, the leanest."""
    found: dict[Search, Attempt] = {}
    left = available
    fits = sum(search.before for search in searches) <= available
    for search in sorted(searches, key=lambda search: search.before):
        found[search] = search.fit(available if fits else left // (len(searches) - len(found)))
        left -= found[search].size
    return [found[search] if left >= 0 else search.leanest(0) for search in searches]


def _refusal(
    budget: int, smallest: int, reserved: int, searches: list[Search], found: list[Attempt]
) -> BudgetError:
    lines = [
        f"The memory budget of {memory(budget)} cannot be met. "
        f"The smallest that can is {rounded_up(smallest)} ({smallest} bytes)."
    ]
    layer = ""
    if reserved:
        lines.append(f"Of that, {memory(reserved)} is tensors that pass between engines and PyTorch.")
    search = max(zip(searches, found), key=lambda pair: pair[1].size)[0] if searches else None
    if search and search.schedule.steps:
        node, why = search.obstacle()
        if node is not None:
            layer, line = in_the_way(node)
            lines.append(line)
        lines.append(why)
        if scratch := search.planner.scratch:
            lines.append(f"The builder adds about {memory(scratch)} of workspace.")
    lines.append(f"Pass memory_budget='{rounded_up(smallest)}', or use smaller inputs or a lower precision.")
    return BudgetError("\n".join(lines), smallest, layer)


def rounded_up(size: int) -> str:
    unit, scale = ("MiB", 2**20) if size >= 2**20 else ("KiB", 2**10)
    return f"{math.ceil(size * 10 / scale) / 10}{unit}"


def in_the_way(node: fx.Node) -> tuple[str, str]:
    """A layer's name, and a line that blames it."""
    return layer_name(node), f"In the way is {meta.PART_OF.get(node) or op_name(node)} {origin(node)}"


def ends(graph: fx.Graph) -> tuple[int, int]:
    """The bytes of the inputs and of the outputs, at their largest."""
    inputs, outputs = (
        sum(sizes_in_bytes.elements(node) * val(node).element_size() for node in nodes)
        for nodes in (graph.find_nodes(op="placeholder"), graph.output_node().args[0])
    )
    return inputs, outputs


def _real(axis: int) -> int:
    return reduced(axis) if axis < SUMMED else axis


def describe(schedule: Schedule, stage: Stage) -> Split:
    steps = schedule.steps[stage.start : stage.stop]
    node = next((node for node in steps if called(node) == "convolution"), steps[0])
    rank = val(node).ndim
    spatial = ["length"] if rank == 3 else ["depth", "height", "width"][max(5 - rank, 0) :]
    names = {0: "batch", SUMMED: "channels"}
    if called(node) == "convolution" or rank in (4, 5):
        names |= dict(enumerate(["channels", *spatial], 1))
    axes = sorted((_real(schedule.axes[node][dimension]), count) for dimension, count in stage.cuts)
    along = tuple(names.get(axis, f"axis {axis}") for axis, _ in axes)
    return Split(layer_name(steps[0]), layer_name(steps[-1]), along, tuple(count for _, count in axes))
