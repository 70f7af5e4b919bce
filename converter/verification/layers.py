"""Compares a network with its graph node by node, to find the first wrong layer.

The simulator and PyTorch advance together, so neither holds more tensors than a plain run. PyTorch runs
twice: as the original, which gives the error so far, and on the network's own values, which gives the error
that each node makes by itself. In the second, a rounding that tips a quantization step cannot spread.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import fx

from .. import simulator
from ..backend.lowering import NetworkBuilder, Tensor, lower
from ..building.builder import Builder
from ..capture import Capture
from ..core.errors import ConversionWarning
from ..core.options import Options
from ..core.ports import SEED
from ..ir import meta
from ..ir.compat import private
from ..ir.extensions import fp32_sources
from ..ir.graph import called, fake_mode, floats, op_name, origin
from ..ir.ops.generator import SHARED_SEED
from ..ir.traits import Family, attention_mask, in_family, is_random
from ..network import topological
from ..passes.evaluate import Run, in_fp32, widen
from ..passes.named import named_nodes
from ..passes.precision.assign import NAMES
from ..passes.precision.distance import distance
from ..passes.precision.ops import DEQUANTIZE, FAKE_QUANTIZE
from ..passes.precision.summary import dtype_of
from ..simulator.runner import Observer
from .comparison import Comparison, Row
from .judge import MULTIPLE
from .quantized import Read, Value, unquantized
from .randomness import shared_draws
from .reference import Tensors
from .rounding import FORMATS, Rounding

_QDQ = (FAKE_QUANTIZE, DEQUANTIZE)


def compare_layers(captured: Capture, options: Options, tensors: Tensors) -> Comparison:
    """Lower the graph, without building it, and compare it on these inputs."""
    lowered = Lowered(captured, options, tensors)
    return lowered.compare(lambda observe: simulator.run(lowered.read(), lowered.feed, observe))


class Lowered:
    """A graph's network, with the tensors in it that stand for each node, and the inputs for one call."""

    def __init__(self, captured: Capture, options: Options, tensors: Tensors) -> None:
        # Inside a conditional, a layer's result could not be looked at.
        builder = Builder(dataclasses.replace(options, skips_arms=False))
        self.captured, self.builder, self._tensors = captured, builder, tensors
        module, values = captured.graph, dict[fx.Node, object]()
        net = NetworkBuilder(self.builder, fake_mode(module.graph))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConversionWarning)  # conversion gives these
            named = named_nodes(module.graph, captured.model, options.fallback or ())
        failures = lower(
            module, net, list(tensors), captured.signature.output_names, captured.guards, values, named
        )
        self._in_pytorch = {failure.node: values[failure.node] for failure in failures}
        with shared_draws() if any(map(is_random, module.graph.nodes)) else contextlib.nullcontext():
            self.feed = tensors | _placeholder_values(module, tensors, self._in_pytorch)

        network = self.read()
        if any(wire.name == SEED.name for wire in network.inputs):
            self.feed[SEED.name] = torch.tensor([SHARED_SEED])
        makers = {w: layer for layer in network.layers if layer.kind != "RECURRENCE" for w in layer.outputs}
        needed = topological(network.outputs, lambda w: makers[w].sources if w in makers else ())
        live = {wire.name for wire in needed}
        self.wires = {
            node: [wire if (wire := _wire(leaf)) in live else None for leaf in private.tree_leaves(value)]
            for node, value in values.items()
            if node.op != "get_attr"
        }

    def read(self) -> simulator.Network:
        return simulator.read(self.builder.network, self.builder.backend.trt, self.builder.memory)

    def compare(self, run: Callable[[Observer], object], on_gpu: bool = False) -> Comparison:
        """`run` computes the network, and shows each of its tensors to the function that it is given."""
        half_sums = on_gpu and not self.builder.options.fp32_accumulation
        walk = _Walk(self.captured.graph, self._tensors, self.wires, self._in_pytorch, half_sums)
        draws = SEED.name in self.feed or any(map(is_random, self.captured.graph.graph.nodes))
        with shared_draws() if draws else contextlib.nullcontext():
            for wire, value in self.feed.items():
                walk.observe(wire, value)
            run(walk.observe)
        return _table(walk.findings)


def _wire(value: object) -> str | None:
    return value.trt.name if isinstance(value, Tensor) and value.value is None else None


def _placeholder_values(
    module: fx.GraphModule, tensors: Tensors, in_pytorch: dict[fx.Node, object]
) -> Tensors:
    """The results of nodes that have no rule, which the network takes as inputs."""
    found: Tensors = {}
    run = Run(module, tensors.values())
    for node in run if in_pytorch else ():
        for leaf, value in zip(
            private.tree_leaves(in_pytorch.get(node)), private.tree_leaves(run.values[node])
        ):
            if wire := _wire(leaf):
                found[wire] = value.to(leaf.dtype)
    return found


@dataclass(frozen=True)
class _Finding:
    node: fx.Node
    error: float
    own: float
    wrong: bool
    overflows: bool


class _Walk:
    """Runs PyTorch as far as the network's values have arrived."""

    def __init__(
        self,
        module: fx.GraphModule,
        tensors: Tensors,
        wires: dict[fx.Node, list[str | None]],
        in_pytorch: Collection[fx.Node],
        half_sums: bool,
    ) -> None:
        """`wires` names each node's results in the network, with None for those that are not computed."""
        self.findings: list[_Finding] = []
        self._wires, self._in_pytorch, self._half_sums = wires, in_pytorch, half_sums
        self._readers = collections.Counter(filter(None, itertools.chain(*wires.values())))
        self._arrived: Tensors = {}
        self._original = Run(module, tensors.values(), unquantized)
        self._forced = Run(module, tensors.values(), _on_rounded_inputs)
        self._steps, self._pending = zip(self._original, self._forced), collections.deque(wires)

    def observe(self, wire: str, value: torch.Tensor) -> None:
        if self._readers[wire]:
            self._arrived[wire] = value
        while self._pending and all(w is None or w in self._arrived for w in self._wires[self._pending[0]]):
            next(self._steps)
            self._visit(self._pending.popleft())

    def _visit(self, node: fx.Node) -> None:
        forced, layout = private.tree_flatten(self._forced.values[node])
        for index, wire in enumerate(self._wires[node]):
            if wire is not None:
                got = widen(self._arrived[wire])
                if called(node) not in ("", "getitem") and node not in self._in_pytorch:
                    self.findings.append(self._judge(node, index, got, forced[index]))
                forced[index] = got.to(widen(forced[index].dtype))
                self._readers[wire] -= 1
                if not self._readers[wire]:
                    del self._arrived[wire]
        self._forced.values[node] = private.tree_unflatten(forced, layout)

    def _judge(self, node: fx.Node, index: int, got: torch.Tensor, want: torch.Tensor) -> _Finding:
        error = distance(got, private.tree_leaves(self._original.values[node])[index])
        ties = not got.is_floating_point() and in_family(node, Family.TIES)
        own, format = 0.0 if ties else distance(got, want), FORMATS[NAMES[dtype_of(node)]]
        limit = format.floor

        def read(source: fx.Node) -> Value:
            """Rounding leaves indices as they are, so for those the operands are shaken, by a product."""
            value = self._forced.read(source)
            return (
                value * 1
                if not got.is_floating_point() and torch.is_tensor(value) and floats(value)
                else value
            )

        if own > limit and node.target not in _QDQ:
            with Rounding(format.in_kernels() if self._half_sums else format, seed=0):
                shaken = private.tree_leaves(in_fp32(node, read))[index]
            limit = max(limit, MULTIPLE * distance(shaken, want, finite=True))
        overflows = own == torch.inf and dtype_of(node) is torch.float16
        return _Finding(node, error, own, own > limit, overflows)


def _on_rounded_inputs(node: fx.Node, read: Read) -> Value:
    """A node on its inputs as its layers get them, except that none overflows."""

    def rounded(source: fx.Node) -> Value:
        value = read(source)
        if not meta.COMPUTE.on(node) or not isinstance(value, torch.Tensor) or not floats(value):
            return value
        # A product may read the codes of a weight, and never its rounded values.
        if source is attention_mask(node) or source in fp32_sources(node) or source.target is DEQUANTIZE:
            return value
        cast = value.to(meta.COMPUTE.of(node)).float()
        return torch.where(cast.isfinite(), cast, value)

    return in_fp32(node, rounded)


def _table(findings: list[_Finding]) -> Comparison:
    """One row for each stretch of nodes in one module, marked where the error begins."""
    groups = [[*group] for _, group in itertools.groupby(findings, lambda found: origin(found.node).module)]
    ends = [next((f for f in group if f.wrong), group[-1]) for group in groups]
    rows = tuple(
        Row(
            origin(end.node).module,
            op_name(end.node),
            origin(end.node).place,
            origin(end.node).code,
            "quantized" if any(f.node.target in _QDQ for f in group) else NAMES[dtype_of(end.node)],
            end.error,
            max(found.own for found in group),
        )
        for group, end in zip(groups, ends)
    )
    if (at := next((i for i, end in enumerate(ends) if end.wrong), None)) is not None:
        if ends[at].overflows:
            return Comparison(rows, at, True, "overflows fp16", (rows[at], "fp32"))
        cause = "gives another result than PyTorch from the same inputs"
        return Comparison(rows, at, True, cause, (rows[at], None))

    # No layer is wrong, so what error there is comes from rounding. Find the first large step up.
    highest = list(itertools.accumulate((row.error for row in rows), max, initial=0.0))
    rises = [after - before if after > before else 0.0 for before, after in itertools.pairwise(highest)]
    floor = max((FORMATS[NAMES[dtype_of(found.node)]].floor for found in findings), default=0)
    if highest[-1] <= floor:
        return Comparison(rows)
    at = next(i for i, rise in enumerate(rises) if rise >= max(rises) / 2)
    if rows[at].precision == "quantized":
        mend = (rows[at], NAMES[dtype_of(ends[at].node)])
        return Comparison(rows, at, False, "loses accuracy to quantization", mend)
    if rows[at].precision != "fp32":
        return Comparison(rows, at, False, f"loses accuracy in {rows[at].precision}", (rows[at], "fp32"))
    # An fp32 layer only magnifies what an earlier one rounded.
    earlier = next((row for row in reversed(rows[:at]) if row.precision != "fp32"), None)
    return Comparison(
        rows, at, False, "magnifies the rounding before it", (earlier, "fp32") if earlier else None
    )
