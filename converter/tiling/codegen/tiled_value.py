"""A result that stays in the tiles in which it was computed."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from ...ir.graph import val
from ..analysis.halos import Interval
from ..graph_builder import GraphBuilder

#: An interval for each axis that is cut.
Box = dict[int, Interval]


@dataclass
class TiledValue:
    step: fx.Node
    #: By axis, where each tile begins, and last the end.
    edges: dict[int, list[int]]
    #: By their places along those axes.
    parts: dict[tuple[int, ...], fx.Node]

    def take(self, builder: GraphBuilder, box: Box, periods: dict[int, int]) -> fx.Node:
        """A node with `box` of the result. Beyond its ends, an axis repeats with its period."""
        edges = self.edges | {a: [0, val(self.step).shape[a]] for a in box if a not in self.edges}
        runs = {
            axis: list(_runs(own, *box.get(axis, (0, own[-1])), periods.get(axis, own[-1])))
            for axis, own in edges.items()
        }

        def joined(chosen: list[tuple[int, int, int]]) -> fx.Node:
            if len(chosen) < len(edges):
                axis = list(edges)[len(chosen)]
                return builder.cat(self.step, [joined([*chosen, run]) for run in runs[axis]], axis)
            node = self.parts[tuple(place for place, _, _ in chosen[: len(self.edges)])]
            for axis, (_, start, length) in zip(edges, chosen):
                node = builder.narrow(node, axis, start, length)
            return node

        return joined([])


def _runs(edges: list[int], lo: int, hi: int, period: int) -> Iterator[tuple[int, int, int]]:
    """Split an interval at the edges of tiles. Each run says which tile, where in it, and how long."""
    while lo < hi:
        at = lo if 0 <= lo < edges[-1] else lo % period
        place = bisect.bisect(edges, at) - 1
        length = min(edges[place + 1] - at, hi - lo, -lo if lo < 0 else hi - lo)
        if at != lo:
            length = min(length, period - at)
        yield place, at - edges[place], length
        lo += length
