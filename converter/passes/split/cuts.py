"""Where the tiles of a stage begin and end along one dimension."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import fx

from ...graph import val
from .layout import Layout, Sliding, Stage
from .spans import Call, Interval


class Cut:
    """The tiles of a stage along one dimension of fixed size."""

    def __init__(self, layout: Layout, stage: Stage, dimension: int, count: int) -> None:
        self.layout, self.dimension, self.count = layout, dimension, count
        self.needs = layout.needs(stage.start, stage.stop, dimension, np.arange(count), count)

    def size(self, node: fx.Node) -> Any:
        return self.layout.size(node, self.layout.axes[node][self.dimension])

    def adapt(self, call: Call, node: fx.Node, i: int) -> Interval:
        """Fit the call to tile `i`, and return the interval that it computes."""
        lo, hi = self.layout.link(node, self.dimension).span.adapt(call, *self._need(node, i))
        return int(lo), int(hi)

    def hull(self, source: fx.Node, axis: int, i: int) -> Interval:
        """What the whole tile reads of `source`."""
        return self._need(source, i)

    def wanted(self, node: fx.Node, source: fx.Node, axis: int, i: int) -> Interval:
        """What `node` reads of `source`."""
        lo, hi = self.layout.link(node, self.dimension).span.needs(*self._need(node, i))
        return int(lo), int(hi)

    def share(self, node: fx.Node, i: int) -> Interval:
        """What tile `i` gives to the whole result."""
        return self.size(node) * i // self.count, self.size(node) * (i + 1) // self.count

    def _need(self, node: fx.Node, i: int) -> Interval:
        return int(self.needs[node][0][i]), int(self.needs[node][1][i])


class _SlidingCut(Cut):
    """Along a dynamic dimension, tiles have one length. At small sizes they overlap more, or coincide."""

    def __init__(self, layout: Layout, sliding: Sliding, dimension: int, count: int) -> None:
        self.layout, self.dimension, self.count, self.sliding = layout, dimension, count, sliding
        each = (sliding.free + count - 1) // count
        self.windows: dict[Any, Interval] = {}
        self.removed = sliding.free - each
        self.starts = [0, *(torch.sym_min(i * each, self.removed) for i in range(1, count))]

    def adapt(self, call: Call, node: fx.Node, i: int) -> Interval:
        return self._window(node, self.size(node), i)

    def hull(self, source: fx.Node, axis: int, i: int) -> Interval:
        return self._window(source, val(source).shape[axis], i)

    def wanted(self, node: fx.Node, source: fx.Node, axis: int, i: int) -> Interval:
        return self.hull(source, axis, i)

    def share(self, node: fx.Node, i: int) -> Interval:
        unit, margin, size = self.sliding.unit[node], self.sliding.margin[node], self.size(node)
        seams = [0, *(torch.sym_min(start * unit + margin, size) for start in self.starts[1:]), size]
        return seams[i], seams[i + 1]

    def _window(self, node: fx.Node, size: Any, i: int) -> Interval:
        unit = self.sliding.unit[node]
        key = size.node.expr, unit, i
        if key not in self.windows:  # symbolic arithmetic is slow, and many nodes have one size
            self.windows[key] = self.starts[i] * unit, self.starts[i] * unit + (size - self.removed * unit)
        return self.windows[key]


def cut_along(layout: Layout, stage: Stage, dimension: int, count: int) -> Cut:
    sliding = layout.sliding(stage.start, stage.stop, dimension)
    return _SlidingCut(layout, sliding, dimension, count) if sliding else Cut(layout, stage, dimension, count)
