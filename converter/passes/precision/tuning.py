"""`tune=True`: leaves as little of a model unquantized as keeps it within `max_error`."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch.fx.node import Argument

from ...capture import Capture
from ...core import progress
from ...core.errors import InputError
from ...core.options import Metric
from ...core.program import Method
from ...ir import meta
from ...ir.graph import floats, origin, val
from ...ir.ops.own_draws import OwnDraws
from ...ir.traits import factors, flops
from ..evaluate import Compute, Run, in_fp32, widen
from .distance import result_distance
from .metric import by_metric
from .ops import DEQUANTIZE, FAKE_QUANTIZE
from .quantize import with_activation

Sample = Sequence[torch.Tensor]
#: The distance between the outputs of two runs.
Measure = Callable[[Sample, Sample], float]
#: How many rows rank the modules, and how many others then decide how many are pinned.
RANKING_ROWS, HELD_OUT_ROWS = 8, 32
#: What any pin costs, even of a residual sum alone, as a share of the average module.
_PIN = 0.25
#: The engine rounds otherwise than the graph, which may move its distance by this much.
_MARGIN = 1.1


def divide(
    samples: Sequence[Sample], held_out: Sequence[Sample]
) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Those that rank the modules, and those that decide how many are pinned."""
    if held_out:
        return spaced(samples, RANKING_ROWS), held_out
    if len(samples) < 2:
        raise InputError(
            "tune=True needs at least two batches of calibration data: one to rank the layers, and another "
            "to check the choice. Give a few hundred real inputs."
        )
    return spaced(samples[::2], RANKING_ROWS), spaced(samples[1::2], HELD_OUT_ROWS)


def modules_to_pin(
    module: fx.GraphModule,
    ranking: Sequence[Sample],
    held_out: Sequence[Sample],
    limit: float,
    measure: Measure,
) -> list[str]:
    """From the most harmful for its size on. `module` is fully quantized."""
    harm, size = _harm(module, ranking, measure), _sizes(module.graph)
    ranked = sorted(
        harm, key=lambda path: [h / (size[path] + _PIN / len(harm)) for h in harm[path]], reverse=True
    )
    wanted = [Run(module, sample, _quantizing()).outputs() for sample in held_out]

    def meets_limit(count: int) -> bool:
        def left(owners: list[str]) -> bool:
            return not any(covers(pin, path) for pin in ranked[:count] for path in owners)

        runs = (Run(module, sample, _quantizing(left, rounded=True)).outputs() for sample in held_out)
        sums = itertools.accumulate(map(measure, runs, wanted))
        return all(total <= limit / _MARGIN * len(held_out) for total in sums)

    with progress.step("Choosing the layers to pin"), OwnDraws():
        return ranked[: bisect.bisect_left(range(len(ranked)), True, key=meets_limit)]


def covers(pin: str, path: str) -> bool:
    return not pin or f"{path}.".startswith(f"{pin}.")


def spaced(samples: Sequence[Sample], rows: int) -> Sequence[Sample]:
    """About this many rows, from all over the data."""
    each = max(next((len(tensor) for tensor in samples[0] if tensor.ndim), 1), 1)
    return samples[:: math.ceil(len(samples) / math.ceil(rows / each))]


def _harm(
    module: fx.GraphModule, samples: Sequence[Sample], measure: Measure
) -> dict[str, tuple[float, float]]:
    """For each module, the squared distance of the outputs when it alone is quantized.

    A metric such as the share of changed labels is 0 for most modules. Their order is then by the second
    number, which is the usual distance.
    """
    starts: dict[str, fx.Node] = {}
    for node in module.graph.nodes:
        if node.target in (FAKE_QUANTIZE, DEQUANTIZE) and meta.EXACT.on(node):
            for reader in node.users:
                starts.setdefault(_owners(reader)[0], node)
    harm = dict.fromkeys(starts, (0.0, 0.0))
    for sample in progress.bar("Ranking layers", samples):
        with OwnDraws():
            wanted, run = Run(module, sample, _quantizing()).outputs(), Run(module, sample, _quantizing())
            for node in run:
                for path in [path for path, start in starts.items() if start is node]:
                    got = run.branch(node, _quantizing(functools.partial(_is_first, path))).outputs()
                    own, usual = measure(got, wanted), max(map(result_distance, got, wanted))
                    harm[path] = harm[path][0] + own**2, harm[path][1] + usual**2
    return harm


def _is_first(path: str, owners: list[str]) -> bool:
    return owners[0] == path


def _sizes(graph: fx.Graph) -> defaultdict[str, float]:
    """What a pin gives up: each module's share of the weights plus its share of the arithmetic."""
    layers = [node for node in graph.nodes if factors(node) and factors(node)[1].target is DEQUANTIZE]
    sizes = defaultdict[str, float](float)
    for amounts in ([val(factors(node)[1]).numel() for node in layers], [flops(node) for node in layers]):
        total = max(sum(amounts), 1)
        for node, amount in zip(layers, amounts):
            sizes[origin(node).module] += amount / total
    return sizes


def outputs_distance(captured: Capture, metric: Metric | None, got: Sample, wanted: Sample) -> float:
    """Between two runs of the graph."""
    if metric is None:
        return max(map(result_distance, got, wanted))
    method = Method(captured.signature.outputs, ())
    results = [method.trim(dict(zip(captured.signature.output_names, run))) for run in (got, wanted)]
    return by_metric(metric, captured.inputs.calling.result, *results)


def _owners(reader: fx.Node) -> list[str]:
    """The modules whose pins spare this reader, from the one that gives up least.

    A residual sum is quantized for its convolution's sake. Pinning its activation leaves that in int8.
    """
    if factors(reader):
        return [origin(reader).module]
    layer = origin(next(operand for operand in reader.all_input_nodes if factors(operand))).module
    after = (origin(node).module for node in with_activation(reader)[1:])
    return [*(path for path in after if not covers(path, layer)), layer]


def _quantizing(chosen: Callable[[list[str]], bool] = lambda owners: False, rounded: bool = False) -> Compute:
    """Computes with only the readers quantized whose owners are `chosen`. Each applies its own quantizers."""

    def compute(node: fx.Node, read: Callable[[fx.Node], Argument]) -> Argument:
        if meta.EXACT.on(node):
            return read(node.args[0]) if node.target is FAKE_QUANTIZE else None

        def operand(source: fx.Node) -> Argument:
            if not meta.EXACT.on(source):
                return read(source)
            if source.target is FAKE_QUANTIZE:
                return in_fp32(source, lambda _: read(source)) if chosen(_owners(node)) else read(source)
            return in_fp32(source, read) if chosen(_owners(node)) else widen(meta.EXACT.of(source))

        result = in_fp32(node, operand)
        if rounded and meta.COMPUTE.on(node) and torch.is_tensor(result) and floats(result):
            return result.to(meta.COMPUTE.of(node)).float()
        return result

    return compute
