"""Quantizing a graph, in order: smoothing, calibration, Q/DQ, bias correction."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from ...core import progress
from ...core.errors import InputError, warn
from ...ir import meta
from ...ir.graph import floats, is_constant, op_name, origin, val
from ...ir.traits import factors
from . import quantize
from .assign import Pins
from .channels import channel_axis, measure_channels
from .correction import Means, correct_bias
from .ops import DEQUANTIZE, FAKE_QUANTIZE
from .ranges import Ranges, measure
from .smoothing import smooth
from .tuning import HELD_OUT_ROWS, Sample, spaced

#: This much of the calibration data is held in memory, for the steps that read it again.
_KEPT_BYTES = 2**29
#: How many rows of that give the statistics of each channel.
_CHANNEL_ROWS = 32
#: One batch in so many is held out from calibration.
_HOLD_EVERY = 5


@dataclass(frozen=True)
class Observed:
    """What running the graph has shown."""

    ranges: Ranges
    samples: Sequence[Sample] = ()
    means: Mapping[fx.Node, Means] = field(default_factory=dict)
    #: The inputs that no scale was chosen on, so that they show what new data will do.
    held_out: Sequence[Sample] = ()

    def moved(self, to: Mapping[fx.Node, fx.Node]) -> Observed:
        """For a copy of the graph."""
        tables = (self.ranges.peaks, self.ranges.per_term, self.ranges.histograms, self.means)
        *ranges, means = ({to[node]: found for node, found in table.items()} for table in tables)
        return Observed(Ranges(*ranges), self.samples, means, self.held_out)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Scheme:
    #: Their format, or None if nothing is to be quantized.
    weights: str | None
    activations: bool
    #: Whether a node is to stay in PyTorch.
    named: Callable[[fx.Node], object]

    def observe(self, module: fx.GraphModule, samples: Iterator[Sample], pins: Pins) -> Observed:
        """Calibrate. For int8 the graph is smoothed first, in a way that does not depend on the pins."""
        kept, size = [], 0
        while self.weights and size < _KEPT_BYTES and (sample := next(samples, None)):
            # A loader may fill one buffer again. An empty cache is one zero, expanded.
            kept.append([tensor.clone() if any(tensor.stride() or [1]) else tensor for tensor in sample])
            size += sum(tensor.untyped_storage().nbytes() for tensor in kept[-1])
        spare = kept[_HOLD_EVERY - 1 :: _HOLD_EVERY]
        held_out = spaced(spare, HELD_OUT_ROWS) if spare else []
        kept = [sample for sample in kept if not any(sample is other for other in held_out)]
        few = spaced(kept, _CHANNEL_ROWS) if kept and self.weights != "int4" else []  # GPTQ leaves no bias
        if self.weights == "int8" and self.activations:
            every = self._place(module.graph, lambda path: None)
            readers = {*itertools.chain(*every.activations.values())}
            # `measure` says better which data the model refuses.
            with progress.step("Smoothing"), contextlib.suppress(InputError):
                smooth(module, [layer for layer in every.weights if layer in readers], few)
        placement = self._place(module.graph, pins)
        ranges = measure(
            module, itertools.chain(progress.bar("Calibrating", kept), samples), placement.activations
        )
        for node, peak in measure(
            module, held_out
        ).peaks.items():  # what must not overflow is no matter of fit
            ranges.peaks[node] = max(peak, ranges.peaks[node])
        for source, histogram in ranges.histograms.items():
            if histogram.peak == 0:
                reader = placement.activations[source][0]
                raise InputError(
                    f"The calibration data gives only zeros or NaN as the input {origin(reader)}\n"
                    "No scale follows from that. Use real data, or pass "
                    f"module_precision={{{origin(reader).module!r}: 'fp16'}}."
                )

        def beside_quantized(layer: fx.Node, x: torch.Tensor) -> torch.Tensor:
            rounded, histogram = x, ranges.histograms.get(factors(layer)[0])
            if histogram is not None and self.weights:
                rounded = FAKE_QUANTIZE(x, *quantize.grid(histogram, self.weights, torch.float32))
            return torch.cat([x, rounded], channel_axis(layer))

        with progress.step("Correcting biases"):
            both = measure_channels(module, few, placement.weights, beside_quantized)
        means = {layer: Means(*found.mean.chunk(2)) for layer, found in both.items()}
        return Observed(ranges, kept, means, held_out)

    def apply(self, graph: fx.Graph, seen: Observed, pins: Pins) -> None:
        assert self.weights is not None
        placement = self._place(graph, pins)
        quantize.quantize_activations(placement, seen.ranges.histograms, self.weights)
        calibrates = self.weights == "int4" and seen.samples
        rounded = (
            quantize.calibrated_int4(graph.owning_module, placement.weights, seen.samples)
            if calibrates
            else {}
        )
        quantize.quantize_weights(placement.weights, self.weights, rounded)
        for layer in placement.without_kernel:
            meta.NO_KERNEL.set(layer, self.weights)
        for layer in filter(seen.means.__contains__, placement.weights):
            correct_bias(layer, seen.means[layer])

    def warn_of_reach(self, graph: fx.Graph, pins: Pins) -> None:
        """Where most of the weights stay floats, the engine is not as small as the user expects."""
        left: collections.Counter[str] = collections.Counter()
        for node in filter(is_constant, graph.nodes):
            if node.users and floats(val(node)) and val(node).ndim > 1:
                reader = next(iter(node.users))
                left["pinned modules" if pins(origin(reader).module) else op_name(reader)] += val(
                    node
                ).numel()
        stored = {node.args[0] for node in graph.find_nodes(op="call_function", target=DEQUANTIZE)}
        reached = sum(val(codes).numel() for codes in stored)
        layers = "convolution or linear layer" if self.activations else "linear layer"
        use = "that TensorRT has such kernels for" if any(map(meta.NO_KERNEL.on, graph.nodes)) else "for it"
        if not reached and "pinned modules" not in left:
            warn(f"Nothing is quantized: the model has no {layers} {use}.")
        elif reached < left.total():
            warn(
                f"{self.weights} reaches only {reached / (reached + left.total()):.0%} of the weights, "
                f"as it is for {layers.replace(' or', 's and')}s. "
                f"Most of the rest are in {left.most_common(1)[0][0]}."
            )

    def _place(self, graph: fx.Graph, pins: Pins) -> quantize.Placement:
        if self.weights is None:
            return quantize.Placement()
        return quantize.place(
            graph,
            self.weights,
            not self.activations,
            spared=lambda node: pins(origin(node).module) or self.named(node),
        )
