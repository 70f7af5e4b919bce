"""Choose the float dtype that each node is computed in."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection

import torch
from torch import fx

from ...ir import meta
from ...ir.compat import private
from ...ir.graph import (
    HALF_DTYPES,
    attribute,
    called,
    emit,
    fake_mode,
    faking,
    floats,
    is_constant,
    origin,
    statically_known,
    val,
)
from ...ir.signature import Signature
from ...ir.traits import Access, Family, attention_mask, contraction, in_family, is_matrix, moves, traits
from ...ir.transforms.loop_bodies import loops_in, own_copy
from ..evaluate import needs_own_dtype
from .kinds import STATISTICS, by_kind, updates_of_state
from .ops import DEQUANTIZE, FAKE_QUANTIZE
from .ranges import HEADROOM, Ranges, peak
from .unknown_range import UnknownRange

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
PINNED = "pinned"
INPUTS = "inputs of unknown range"
_WITHIN_RANGE = (Access.PAD, Access.PIXEL_SHUFFLE, Access.POOL, Access.ADAPTIVE_POOL, Access.RESIZE)

#: The dtype that the user chose for a module path, if any.
Pins = Callable[[str], torch.dtype | None]

_FP16 = torch.finfo(torch.float16)


def assign(
    graph: fx.Graph,
    dtype: torch.dtype | None,
    pins: Pins,
    ranges: Ranges,
    half_model: bool,
    signature: Signature,
    state: Collection[str],
    io_dtype: torch.dtype | None,
) -> None:
    """Compute in `dtype` wherever that is safe. With None, only pinned nodes leave their own dtype.

    What a `half_model` computes in fp32, it does so on purpose, as does any model after `.float()`.
    """
    kept: dict[fx.Node, str] = {}
    unfit: dict[fx.Node, str] = {}
    if dtype is torch.float16:
        limit = _FP16.max / HEADROOM
        growing = {
            node
            for node, size in ranges.per_term.items()
            if ranges.peaks[node] <= limit < size * contraction(node)
        }
        unfit = _by_range(graph, ranges)
        kept = unfit | by_kind(graph, dtype, growing)
    elif dtype is torch.bfloat16:
        kept = by_kind(graph, dtype)
    if dtype in HALF_DTYPES:
        kept |= dict.fromkeys(updates_of_state(graph, signature), "carried between calls")
        kept = (
            dict.fromkeys(_on_inputs(graph, UnknownRange(graph, signature, state), io_dtype), INPUTS) | kept
        )

    for node in graph.nodes:
        if node.op != "call_function" or not _has_choice(node):
            continue
        chosen, reason = pins(origin(node).module), PINNED
        if chosen is None:
            reason = kept.get(node, "")
            if dtype in HALF_DTYPES and (meta.WIDENED.get(node) or (half_model and _is_fp32(node))):
                reason = reason or "fp32 in the model"
            chosen = torch.float32 if reason else dtype
        if node.target is operator.getitem:
            chosen, reason = meta.COMPUTE.get(node.args[0]), ""
        if chosen is not None:
            meta.COMPUTE.set(node, chosen)
        if reason:
            meta.KEPT.set(node, reason)
    for node in graph.nodes:
        if node.target in (FAKE_QUANTIZE, DEQUANTIZE):
            _match_readers(node)
        elif dtype in HALF_DTYPES and node not in unfit and _only_its_statistics_are_wide(node):
            if called(node) in ("group_norm", "instance_norm") and _is_between(node, dtype):
                meta.COMPUTE.set(node, dtype)
            else:
                _store_once(node, dtype)
    for loop in loops_in(graph):
        if (chosen := pins(origin(loop).module) or dtype) in HALF_DTYPES and loop not in unfit:
            _assign_in_body(loop, chosen, pins)


def _assign_in_body(loop: fx.Node, dtype: torch.dtype, pins: Pins) -> None:
    """Only the layers with weights. What is carried stays as it is, or each trip would round it again."""
    graph = own_copy(loop).graph
    for node in graph.nodes:
        weighted = node.op == "call_function" and (is_matrix(node) or called(node).endswith("_cell"))
        if weighted and _has_choice(node) and not meta.WIDENED.get(node):
            meta.COMPUTE.set(node, pins(origin(node).module) or dtype)
    for inner in loops_in(graph):
        _assign_in_body(inner, dtype, pins)


def _on_inputs(graph: fx.Graph, unknown: UnknownRange, io_dtype: torch.dtype | None) -> set[fx.Node]:
    """The arithmetic on values of unknown range, and the copies of those among them that are in fp32."""
    wide = {n for n in graph.find_nodes(op="placeholder") if (io_dtype or val(n).dtype) is torch.float32}
    for node in graph.nodes:
        if node.op == "call_function" and (node in unknown or node in unknown.mixing):
            sources = [n for n in node.all_input_nodes if n in unknown and floats(val(n))]
            if not _keeps_range(node) or not sources or wide.intersection(sources):
                wide.add(node)
    return wide


def _keeps_range(node: fx.Node) -> bool:
    """Whether it only rearranges or averages values. A norm has its statistics in fp32 in any case."""
    return moves(node) or traits(node).access in _WITHIN_RANGE or in_family(node, Family.NORM)


def _has_choice(node: fx.Node) -> bool:
    values = [val(node), *val(node.all_input_nodes)]
    tensors = [t for t in private.tree_leaves(values) if isinstance(t, torch.Tensor)]
    exotic = node.target is not DEQUANTIZE and any(
        t.dtype is torch.float64 or t.is_complex() for t in tensors
    )
    return bool(floats(tensors)) and not exotic and not needs_own_dtype(node)


def _is_fp32(node: fx.Node) -> bool:
    return any(t.dtype is torch.float32 for t in floats(val(node)) or floats(val(node.all_input_nodes)))


def _by_range(graph: fx.Graph, ranges: Ranges) -> dict[fx.Node, str]:
    """The nodes that read or make a tensor that is too large or too small for fp16."""
    peaks = dict(ranges.peaks)
    for node in graph.find_nodes(op="get_attr"):
        if is_constant(node):
            peaks[node] = peak(attribute(node))
    kept = {}
    for node in graph.nodes:
        sizes = {
            n: peaks[n]
            for n in (node, *node.all_input_nodes)
            if peaks.get(n) and n is not attention_mask(node)
        }
        sizes |= {node: ranges.scores[node]} if ranges.scores.get(node, 0) > _FP16.max else {}
        if (largest := max(sizes.values(), default=0)) > _FP16.max / HEADROOM:
            kept[node] = f"values reach {largest:.3g}"
        elif any(size < _FP16.smallest_normal for n, size in sizes.items() if not _may_vanish(n, node)):
            kept[node] = "values too small for fp16"
    return kept


def _may_vanish(operand: fx.Node, node: fx.Node) -> bool:
    """A bias does no harm by that, nor does a residual branch whose sum is large enough."""
    if is_constant(operand):
        return is_matrix(node) and val(operand).ndim < 2
    is_term = called(node) == "add" and operand is not node and not node.kwargs
    return is_term and statically_known(val(operand).numel() == val(node).numel())


def _match_readers(node: fx.Node) -> None:
    """A cast between a dequantization and its layer would keep TensorRT from fusing them."""
    wanted = {meta.COMPUTE.get(user) for user in node.users}
    if meta.COMPUTE.on(node) and not meta.KEPT.on(node) and wanted == {torch.float32}:
        meta.COMPUTE.set(node, torch.float32)


def _only_its_statistics_are_wide(node: fx.Node) -> bool:
    whole = in_family(node, Family.NORM) and isinstance(val(node), torch.Tensor)
    return whole and meta.KEPT.get(node) == STATISTICS and not meta.WIDENED.get(node)


def _is_between(norm: fx.Node, dtype: torch.dtype) -> bool:
    """Whether a norm's input is computed in `dtype` and its result is read in it.

    TensorRT's norm layer may then take and give `dtype`, as it keeps its statistics in fp32 by itself. Around
    a layer norm, casts are fused into the norm's kernel. Around these, they would write fp32 tensors to
    memory.
    """
    return all(
        meta.COMPUTE.get(node) is dtype and not meta.KEPT.on(node) for node in (norm.args[0], *norm.users)
    )


def _store_once(norm: fx.Node, dtype: torch.dtype) -> None:
    """Where a norm's result is read in `dtype` anyway, the next norm reads that too, as it does in PyTorch.

    The builder would otherwise keep the fp32 result for as long as either needs it.
    """
    wide = [user for user in norm.users if meta.COMPUTE.get(user) is not dtype]
    fits = any(user not in wide and not meta.KEPT.on(user) for user in norm.users)  # a pin proves nothing
    if wide and fits and all(map(_only_its_statistics_are_wide, wide)):
        with norm.graph.inserting_after(norm):
            stored = _cast(norm, val(norm).dtype, dtype)
        for user in wide:
            user.replace_input_with(norm, stored)


def _cast(source: fx.Node, to: torch.dtype, compute: torch.dtype) -> fx.Node:
    made = emit(source.graph, source, torch.ops.aten._to_copy.default, source, dtype=to)
    meta.reset(made, origin(source), val(made))
    meta.COMPUTE.set(made, compute)
    return made


def set_io_dtype(graph: fx.Graph, dtype: torch.dtype, signature: Signature, state: Collection[str]) -> None:
    """Take and return every float tensor as `dtype`, but for the inputs in `state` and their next values."""
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    for name, node in zip(signature.input_names, inputs):
        if name not in state and floats(val(node)) and (own := val(node).dtype) is not dtype:
            users = list(node.users)
            with faking(fake_mode(graph)):
                meta.VAL.set(node, val(node).to(dtype))
            with graph.inserting_after(inputs[-1]):
                restored = _cast(node, own, dtype)
            for user in users:
                user.replace_input_with(node, restored)
    with graph.inserting_before(output):
        output.args = (
            tuple(
                _cast(n, dtype, dtype)
                if port.target not in state and floats(val(n)) and val(n).dtype is not dtype
                else n
                for port, n in zip(signature.outputs, output.args[0])
            ),
        )
