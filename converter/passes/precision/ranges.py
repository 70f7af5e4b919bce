"""The sizes of the values in a graph, as seen on some inputs."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.fx.node import Argument

from ...core.errors import InputError
from ...ir.graph import floats, op_name, origin
from ...ir.ops.own_draws import OwnDraws
from ...ir.traits import attention_mask, contraction, is_matrix
from ..evaluate import Run
from .histogram import Histogram

#: Other inputs will give larger values than those seen, so a range must fit this many times over.
HEADROOM = 4


def peak(value: Argument) -> float:
    """The largest finite magnitude in a result."""
    found = 0.0
    for tensor in floats(value):
        if tensor.numel():
            low, high = map(float, tensor.detach().aminmax())
            if not math.isfinite(high - low):
                low, high = map(float, tensor.detach().nan_to_num(0, 0, 0).aminmax())
            found = max(found, -low, high)
    return found


@dataclass
class Ranges:
    peaks: dict[fx.Node, float] = field(default_factory=dict)
    #: For matrix products, the peak divided by the number of terms in each sum.
    per_term: dict[fx.Node, float] = field(default_factory=dict)
    histograms: dict[fx.Node, Histogram] = field(default_factory=dict)
    #: How many inputs were seen.
    count: int = 0
    #: For attention with a mask, which may be written out, a bound on its scores.
    scores: dict[fx.Node, float] = field(default_factory=dict)

    def moved(self, source: fx.Graph, target: fx.Graph) -> Ranges:
        """The ranges for another trace of the same model, such as one at a larger shape."""
        theirs = _identities(target)
        matching = {node: theirs[key] for key, node in _identities(source).items() if key in theirs}
        peaks, per_term, scores = (
            {matching[node]: size for node, size in found.items() if node in matching}
            for found in (self.peaks, self.per_term, self.scores)
        )
        return Ranges(peaks, per_term, count=self.count, scores=scores)


def _identities(graph: fx.Graph) -> dict[Hashable, fx.Node]:
    counts: collections.Counter[Hashable] = collections.Counter()
    found: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "call_function"):
            key = (origin(node), op_name(node)) if node.op == "call_function" else None
            counts[key] += 1
            found[key, counts[key]] = node
    return found


def measure(
    module: fx.GraphModule, samples: Iterable[Iterable[torch.Tensor]], detailed: Collection[fx.Node] = ()
) -> Ranges:
    """Run the graph once on each sample. The `detailed` nodes also get a histogram."""
    ranges = Ranges(histograms={node: Histogram() for node in detailed})
    for sample in samples:
        ranges.count += 1
        run = Run(module, sample)
        try:
            with OwnDraws():
                for node in run:
                    _record(ranges, node, run)
        except InputError as error:
            raise InputError(f"On batch {ranges.count} of the data for measuring ranges, {error}") from None
    return ranges


def _record(ranges: Ranges, node: fx.Node, run: Run) -> None:
    size = peak(run.values[node])
    ranges.peaks[node] = max(size, ranges.peaks.get(node, 0))
    if is_matrix(node):
        terms = max(contraction(node, lambda source: run.read(source).shape), 1)
        ranges.per_term[node] = max(size / terms, ranges.per_term.get(node, 0))
    if attention_mask(node):
        queries, keys = (run.read(x) for x in node.args[:2])
        scale = node.kwargs.get("scale")
        scale = run.read(scale) if isinstance(scale, fx.Node) else scale or max(queries.shape[-1], 1) ** -0.5
        bound = abs(scale) * peak(queries.norm(dim=-1)) * peak(keys.norm(dim=-1))
        ranges.scores[node] = max(bound, ranges.scores.get(node, 0))
    if node in ranges.histograms:
        ranges.histograms[node].add(run.read(node), size)
