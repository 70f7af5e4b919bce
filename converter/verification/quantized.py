"""The reference for a quantized conversion: the quantized graph itself, run in PyTorch.

Two correct runs of such a graph differ, because a value near the middle of two steps may round either way.
So the graph is run again with such values pushed to the other step. The limit is twice as far as it then
strays from itself, or four times for a result of under 256 elements.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import fx

from ..core.program import Method
from ..ir import meta
from ..passes.evaluate import Compute, Run, in_fp32, widen
from ..passes.precision.distance import distance
from ..passes.precision.ops import FAKE_QUANTIZE
from . import sets
from .judge import FEW, MULTIPLE, Verdict, weakness
from .reference import Reference, Tensors
from .rounding import Format, Rounding

_TIPPED_RUNS = 6

#: What a node gives, and a way to read it from the nodes before.
Value: TypeAlias = torch.Tensor | Sequence[torch.Tensor] | float
Read = Callable[[fx.Node], Value]


def unquantized(node: fx.Node, read: Read) -> Value:
    """Computes a graph without the quantization that conversion added."""
    if not meta.EXACT.on(node):
        return in_fp32(node, read)
    return read(node.args[0]) if node.target is FAKE_QUANTIZE else widen(meta.EXACT.of(node))


class Quantized:
    label = "the quantized graph in PyTorch"

    def __init__(
        self, module: fx.GraphModule, outputs: Sequence[str], method: Method, original: Reference
    ) -> None:
        self._module, self._outputs, self._method, self._original = module, outputs, method, original

    def __call__(self, tensors: Tensors, rounding: Rounding | None = None) -> Tensors:
        return self._run(tensors, in_fp32)

    def verdicts(
        self, run: Callable[[Tensors], Tensors], tensors: Tensors, format: Format
    ) -> dict[str, Verdict]:
        """On each output: whether the graph is the model but for quantization, and `run` is the graph."""
        traced = self._judge(self._original(tensors), unquantized, tensors, format)
        if any(verdict.problem for verdict in traced.values()):
            return traced
        return self._judge(run(tensors), in_fp32, tensors, format)

    def tipped(self, tensors: Tensors, format: Format, seed: int) -> Tensors:
        return self._run(tensors, _tipping(in_fp32, format, seed))

    def _run(self, tensors: Tensors, compute: Compute) -> Tensors:
        values = dict(zip(self._outputs, Run(self._module, tensors.values(), compute).outputs()))
        self._method.trim(values)
        return {output.name: values[output.name] for output in self._method.outputs}

    def _judge(self, got: Tensors, compute: Compute, tensors: Tensors, format: Format) -> dict[str, Verdict]:
        wanted = self._run(tensors, compute)
        tipped = functools.cache(lambda seed: self._run(tensors, _tipping(compute, format, seed)))
        subject = "" if compute is in_fp32 else ", before quantization,"
        verdicts: dict[str, Verdict] = {}
        for group in sets.of_varying_length(self._method, wanted):
            verdicts |= sets.judge_rows(
                group, got, wanted, lambda seed: tipped(1 if seed is None else seed), format
            )
        for name, want in wanted.items():
            if name in verdicts:
                continue
            error, limit = distance(got[name], want), format.floor if want.is_floating_point() else 0.0
            for seed in range(_TIPPED_RUNS):
                if limit < error < torch.inf:
                    strays = distance(tipped(seed)[name], want, finite=True)
                    limit = max(limit, strays * (2 if want.numel() >= FEW else MULTIPLE))
            problem = f"differs{subject} by {error:.2g} (limit {limit:.2g})" if error > limit else ""
            verdicts[name] = Verdict(
                error, limit, problem, weakness(want, limit, format) if want.numel() else ""
            )
        return verdicts


def _tipping(compute: Compute, format: Format, seed: int) -> Compute:
    """Rounds as `format` does, and tips near-ties the other way: all with seed 0, else half of them."""
    rounding, generator = Rounding(format, seed or None), torch.Generator().manual_seed(seed)

    def tipped(node: fx.Node, read: Read) -> Value:
        if node.target is not FAKE_QUANTIZE or (compute is unquantized and meta.EXACT.on(node)):
            with rounding:
                return compute(node, read)
        x, settings = torch.as_tensor(read(node.args[0])), node.args[1:]
        margin = (x.abs() + x.abs().nan_to_num(0, 0).mean()) * format.epsilon
        if seed:
            margin = margin * (torch.rand(x.shape, generator=generator) < 0.5)
        below, nearest, above = (FAKE_QUANTIZE(x + side * margin, *settings) for side in (-1, 0, 1))
        return torch.where(below != nearest, below, above)

    return tipped
