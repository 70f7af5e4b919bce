"""What the report says about precision."""

from __future__ import annotations

import collections
from typing import TypedDict

import torch
from torch import fx

from ...core.errors import warn
from ...core.options import Options
from ...core.report import Kept
from ...core.text import plural
from ...ir import meta
from ...ir.graph import called, floats, in_float64, op_name, origin, val
from ...ir.traits import factors, flops, is_matrix, moves, total_flops
from ...ir.transforms.loop_bodies import nodes_within
from .assign import NAMES, PINNED
from .kinds import STATISTICS
from .ops import DEQUANTIZE, FAKE_QUANTIZE

_COARSEST_FIRST = (torch.bfloat16, torch.float16, torch.float32)


def dtype_of(node: fx.Node) -> torch.dtype:
    """The coarsest float dtype that a node reads, computes in or gives."""
    own = [tensor.dtype for tensor in floats([val(node), *val(node.all_input_nodes)])]
    own += filter(None, map(meta.COMPUTE.get, nodes_within(node)))
    return meta.COMPUTE.get(node) or min(own, key=_COARSEST_FIRST.index, default=torch.float32)


def float_format(module: fx.GraphModule, tf32: bool) -> str:
    """The coarsest rounding that any node was told to use, which verification must allow for."""
    used = {meta.COMPUTE.get(each) for node in module.graph.nodes for each in nodes_within(node)}
    products = (node for node in module.graph.nodes if is_matrix(node) and not meta.COMPUTE.on(node))
    used |= {tensor.dtype for node in products for tensor in floats(val(node))}  # under the model's autocast
    return next((NAMES[dtype] for dtype in _COARSEST_FIRST[:2] if dtype in used), "tf32" if tf32 else "fp32")


class Summary(TypedDict):
    """Fields of the `Report`."""

    kept: tuple[Kept, ...]
    matrix_flops: dict[str, float]
    float_format: str
    quantized: tuple[str, ...]


def summarize(module: fx.GraphModule, tf32: bool) -> Summary:
    """A loop's body counts once."""
    nodes = [each for node in module.graph.nodes for each in nodes_within(node) if each.op == "call_function"]
    counts: collections.Counter[str] = collections.Counter()
    for node in nodes:
        if count := flops(node):
            counts[_multiplies_in(node)] += count
    kept = (
        Kept(
            origin(node).module,
            op_name(node),
            origin(node).place,
            "fp32" if reason == STATISTICS else NAMES[dtype_of(node)],
            reason,
        )
        for node in nodes
        if node.target not in (FAKE_QUANTIZE, DEQUANTIZE) and (reason := _why_kept(node))
    )
    quantized = collections.Counter(
        (node.args[3], "weight") if node.target is DEQUANTIZE else (node.args[4], "activation")
        for node in nodes
        if node.target in (FAKE_QUANTIZE, DEQUANTIZE)
    )
    return {
        "kept": tuple(kept),
        "matrix_flops": {format: count / counts.total() for format, count in counts.most_common()},
        "float_format": float_format(module, tf32),
        "quantized": tuple(f"{plural(n, what)} in {format}" for (format, what), n in quantized.items()),
    }


def warn_if_mostly_fp32(module: fx.GraphModule, options: Options) -> None:
    """The user who asks for half precision expects its speed. What they have pinned is their own choice."""
    if options.precision not in ("fp16", "bf16"):
        return
    reasons: collections.Counter[str] = collections.Counter()
    for node in module.graph.nodes:
        if flops(node) and _multiplies_in(node) == "fp32" and meta.KEPT.get(node) != PINNED:
            reasons[_why_kept(node) or "within a branch or a loop"] += flops(node)
    if 2 * reasons.total() > (total := total_flops(module.graph)):
        warn(
            f"{reasons.total() / total:.0%} of the matrix work is in fp32 ({reasons.most_common(1)[0][0]}), "
            f"so the engine lacks the speed of {options.precision}. `report.kept` lists those layers."
        )


def _why_kept(node: fx.Node) -> str | None:
    if in_float64(node) and (not moves(node) or called(node) == "_to_copy"):
        return "float64 in the model"
    if (format := meta.NO_KERNEL.get(node)) and not meta.KEPT.on(node):
        return f"no {format} kernel for its shape"
    return None if moves(node) else meta.KEPT.get(node)


def _multiplies_in(node: fx.Node) -> str:
    if factors(node):
        x, weight = factors(node)
        if x.target is FAKE_QUANTIZE and weight.target is DEQUANTIZE and x.args[4] == weight.args[3]:
            return weight.args[3]
    return NAMES[dtype_of(node)]
