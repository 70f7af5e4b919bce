"""Which nodes need fp32 for what they are, whatever values the examples happen to hold."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import torch
from torch import fx

from ...ir.analysis.values import ancestors
from ...ir.extensions import fp32_sources
from ...ir.graph import arguments, at_most, attribute, called, floats, is_constant, val
from ...ir.signature import Signature
from ...ir.traits import (
    Access,
    Family,
    attention_mask,
    contraction,
    in_family,
    is_matrix,
    is_pointwise,
    moves,
    traits,
)
from .ranges import HEADROOM, peak

#: From this many terms, the result of a sum may not fit. Sums and means always accumulate in fp32.
LONG = 1024
MASK = "mask or large constant"
_EPSILON = "tiny constant"
STATISTICS = "norm statistics"


def by_kind(graph: fx.Graph, dtype: torch.dtype, growing: Collection[fx.Node] = ()) -> dict[fx.Node, str]:
    """The nodes to keep out of `dtype`, with the reason. `growing` may overflow at larger shapes."""
    kept: dict[fx.Node, str] = {}
    #: Results that may not fit `dtype`, so that what reads them must be in fp32 too.
    wide: dict[fx.Node, str] = {}
    for node in graph.nodes:
        if is_constant(node) and floats(val(node)) and any(map(_takes_masks, node.users)):
            if peak(attribute(node)) > torch.finfo(dtype).max / HEADROOM:
                wide[node] = MASK
        elif node.op == "call_function":
            reason, is_wide = _own_reason(node, dtype)
            if node in growing:
                reason, is_wide = "may overflow at the largest shape", True
            if reason == _EPSILON or not is_wide:
                inherited, stays_wide = _inherited(node, wide)
                reason, is_wide = inherited or reason, is_wide or stays_wide
            if reason:
                kept[node] = reason
            if is_wide and floats(val(node)):
                wide[node] = reason
    return dict.fromkeys(_coordinates(graph), "positions and coordinates") | kept


def updates_of_state(graph: fx.Graph, signature: Signature) -> set[fx.Node]:
    """The nodes that update an fp32 tensor which is carried from call to call, or compute from it alone.

    Their rounding would add up: in bf16, `n + 1` stops at 256. What passes through a matrix product is left
    out, as that is most of the work, and its result is made anew on each call.
    """
    inputs = dict(zip(signature.input_names, graph.find_nodes(op="placeholder")))
    ends = dict(zip(signature.output_names, graph.output_node().args[0]))
    writes = {inputs[old]: ends[new] for old, new in signature.writes.items()}
    carried = {old for old in writes if val(old).dtype is torch.float32}
    updates = set(ancestors([writes[old] for old in carried], is_matrix))
    for node in graph.nodes if carried else ():
        operands = {n for n in node.all_input_nodes if floats(val(n)) and not is_constant(n)}
        follows = operands & carried and (node in updates or operands <= carried)
        if follows and node.op == "call_function" and not is_matrix(node) and floats(val(node)):
            carried.add(node)
    return carried - writes.keys()


def _takes_masks(node: fx.Node) -> bool:
    return in_family(node, Family.PASSES_CONSTANTS) or traits(node).access is Access.ATTENTION or moves(node)


def _keeps_magnitudes(node: fx.Node) -> bool:
    return is_pointwise(node) or in_family(node, Family.PASSES_CONSTANTS)


def _own_reason(node: fx.Node, dtype: torch.dtype) -> tuple[str, bool]:
    """Why a node needs fp32, if it does, and whether its result may be out of range."""
    op, limits = called(node), torch.finfo(dtype)
    if in_family(node, Family.NORM) or (op == "batch_norm" and arguments(node)["training"]):
        return STATISTICS, False
    if in_family(node, Family.STATISTIC):
        return STATISTICS, True
    if in_family(node, Family.GROWING) or (op == "mul" and node.args[0] is node.args[1]):
        summed = all(in_family(user, Family.SUM) for user in node.users) and "exp" not in op
        return STATISTICS if summed else "exponential or power", True
    if in_family(node, Family.TAILED):
        return "random numbers", True
    if in_family(node, Family.BOUNDED):
        return "exponential or logarithm", False
    if in_family(node, Family.ACCUMULATION) or (op in ("sum", "nansum") and _terms(node) >= LONG):
        return "long sum or product", True
    numbers = _numbers(node) if _keeps_magnitudes(node) else []
    if any(limits.max / HEADROOM < n < math.inf for n in numbers):
        return MASK, in_family(node, Family.PASSES_CONSTANTS)
    if any(0 < n < limits.smallest_normal for n in numbers):
        return _EPSILON, in_family(node, Family.FLOOR)
    return "", False


def _terms(node: fx.Node) -> float:
    return at_most(val(node.args[0]).numel()) / max(at_most(val(node).numel()), 1)


def _numbers(node: fx.Node) -> list[float]:
    """The sizes of a node's scalar operands."""
    found = []
    for operand in (*node.args, *node.kwargs.values()):
        if isinstance(operand, (int, float)):
            found.append(abs(operand))
        elif isinstance(operand, fx.Node) and isinstance(val(operand), torch.SymInt):
            found.append(at_most(val(operand)))
        elif is_constant(operand) and floats(val(operand)) and val(operand).numel() == 1:
            found.append(peak(attribute(operand)))
    return found


def _inherited(node: fx.Node, wide: dict[fx.Node, str]) -> tuple[str, bool]:
    reasons = [
        wide[source]
        for source in node.all_input_nodes
        if source in wide and source is not attention_mask(node)
    ]
    if MASK in reasons:
        return MASK, moves(node) or in_family(node, Family.PASSES_CONSTANTS)
    # Matrix products are most of the FLOPs, and only a range that was seen takes them out of half precision.
    if not reasons or is_matrix(node):
        return "", False
    # A statistic stays wide until it is applied to something that is not one.
    operands = [n for n in node.all_input_nodes if floats(val(n)) and not is_constant(n)]
    ratio = called(node) == "div" and len(operands) == 2
    carried = _keeps_magnitudes(node) or in_family(node, Family.SUM)
    stays = (
        carried and all(n in wide for n in operands) and not in_family(node, Family.SQUASHING) and not ratio
    )
    return reasons[0], moves(node) or stays


def _coordinates(graph: fx.Graph) -> set[fx.Node]:
    """Angles, indices and thresholds need their absolute precision: fp16 cannot tell 2049 from 2048."""
    learned: set[fx.Node] = set()
    for node in graph.nodes:
        mixes = in_family(node, Family.LEARNED) or (is_matrix(node) and contraction(node) > 4)
        if mixes or any(source in learned and floats(val(source)) for source in node.all_input_nodes):
            learned.add(node)

    found: set[fx.Node] = set()

    def add(nodes: Iterable[fx.Node], through_learned: bool) -> None:
        pending, seen = list(nodes), set()
        while pending:
            node = pending.pop()
            simple = through_learned and not is_matrix(node)
            if node not in seen and node.op == "call_function" and (node not in learned or simple):
                seen.add(node)
                pending += [source for source in node.all_input_nodes if floats(val(source))]
        found.update(seen)

    calls = [node for node in graph.nodes if node.op == "call_function"]
    samplers = [node for node in calls if in_family(node, Family.SAMPLER)]
    to_integers = [n for n in calls if called(n) == "_to_copy" and val(n).dtype in (torch.int32, torch.int64)]
    stepped = [node for node in calls if in_family(node, Family.STEPPED)]
    add([node for node in calls if in_family(node, Family.PERIODIC)], through_learned=False)
    asked = [source for node in calls for source in fp32_sources(node)]
    add([*stepped, *to_integers, *asked, *(node.args[1] for node in samplers)], through_learned=True)
    return found | {*samplers}
