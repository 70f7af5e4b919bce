"""What keeps a graph from fitting in less memory than its leanest tiling takes."""

from __future__ import annotations

import operator

from torch import fx

from ...core.text import memory
from ...ir.graph import val
from ..analysis import sizes_in_bytes
from ..analysis.dependencies import SUMMED
from ..schedule import Schedule
from .planner import Planner, Tiling

_ON_HOST = "gpu_budget= keeps such tensors in host memory."


def obstacle(planner: Planner, tiling: Tiling) -> tuple[fx.Node | None, str]:
    """The step in the way, if it is one, and why."""
    schedule, estimate = planner.schedule, planner.estimate
    profile = planner.profile(tiling.stages) - planner.scratch
    if profile.max() <= planner.scratch / 2:
        return None, "Most of it is the builder's own workspace, which no tiles remove."
    # Limits on the number of tiles level the peaks, so a cause may lie at any of the high ones.
    high = [i for i in range(len(profile)) if profile[i] >= 0.75 * profile.max()]
    tiled = {i: stage for stage in tiling.stages for i in range(stage.start, stage.stop)}
    uncut = [
        i
        for i in high
        if i not in tiled
        and not _has_tiles(schedule, schedule.steps[i])
        and _touched(schedule.steps[i]) >= profile[i] / 4
    ]
    if uncut:
        place = max(uncut, key=profile.__getitem__)
        why = f"It cannot be computed in tiles, and {memory(profile[place])} of tensors are alive at it."
        return call_of(schedule.steps[place]), why
    ends = {end for i in high for end in ((tiled[i].start, tiled[i].stop) if i in tiled else (i, i + 1))}
    waiting = max(sorted(ends), key=estimate.held.__getitem__)
    if (held := estimate.held[waiting]) >= profile.max() / 4:
        if (barrier := _barrier(planner, waiting)) is not None:
            why = f"It needs all of its input, so {memory(held)} of tensors must be whole beside it."
            return call_of(barrier), f"{why} {_ON_HOST}"
        why = f"{memory(held)} of tensors are whole there, as tiles through more layers would be mostly halo."
        return schedule.steps[min(waiting, len(profile) - 1)], f"{why} {_ON_HOST}"
    stage = tiled.get(int(profile.argmax()))
    place = (
        max(range(stage.start, stage.stop), key=planner.whole.__getitem__) if stage else int(profile.argmax())
    )
    return call_of(schedule.steps[place]), "Smaller tiles save no more there."


def call_of(node: fx.Node) -> fx.Node:
    return node.args[0] if node.target is operator.getitem else node


def _touched(node: fx.Node) -> int:
    return sum(sizes_in_bytes.tensor_bytes(x) for x in (node, *node.all_input_nodes) if x.op != "get_attr")


def _has_tiles(schedule: Schedule, node: fx.Node) -> bool:
    return not set(schedule.axes[node].values()) <= {1, SUMMED}


def _barrier(planner: Planner, boundary: int) -> fx.Node | None:
    """The step that keeps the largest tensor at a boundary whole: the nearest one that no tile can pass."""
    schedule, estimate = planner.schedule, planner.estimate
    alive = max(
        (i for i in range(boundary) if schedule.last_use[i] >= boundary), key=estimate.kept.__getitem__
    )
    found = []
    for place in range(alive, min(schedule.last_use[alive] + 1, len(schedule.steps))):
        node = schedule.steps[place]
        if _touched(node) > 4 * schedule.small:
            sources = [
                x
                for x in node.all_input_nodes
                if x in schedule.place and sizes_in_bytes.tensor_bytes(x) > schedule.small
            ]
            # Every axis that it can be cut along either ends here, or leaves one of its operands whole.
            passes = [
                axis >= 0 and all(x in schedule.dependencies[node][axis].sources for x in sources)
                for axis in schedule.axes[node].values()
                if axis not in (0, 1, SUMMED) or val(node).ndim < 4
            ]
            found += [] if any(passes) else [place]
    return schedule.steps[min(found, key=lambda place: abs(place - boundary))] if found else None
