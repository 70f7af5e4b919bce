"""Checks that what comes from the inputs fits fp16 at the point where it enters it."""

from __future__ import annotations

import functools

import torch
from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...ir import meta
from ...ir.analysis.intervals import Intervals
from ...ir.graph import floats, origin, statically_known, val
from ...ir.traits import Access, attention_mask, is_softmax, only_copies, traits
from ..precision.ops import FAKE_QUANTIZE
from ..precision.unknown_range import UnknownRange
from .assumptions import Assumptions, emit_plain

aten = torch.ops.aten

_LARGEST = torch.finfo(torch.float16).max


def check_half_range(captured: Capture, options: Options) -> Capture:
    if not any(meta.COMPUTE.get(node) is torch.float16 for node in captured.graph.graph.nodes):
        return captured
    checks, intervals = Assumptions(captured), Intervals()
    graph = checks.module.graph
    unknown, entering = (
        UnknownRange(graph, captured.signature, captured.inputs.state_names),
        dict[fx.Node, fx.Node](),
    )
    for source in filter(unknown.__contains__, graph.nodes):
        if not isinstance(val(source), torch.Tensor) or not floats(val(source)) or _is_fp16(source):
            continue
        for reader in (user for user in source.users if _narrows(user, source, unknown)):
            if not intervals(source).within(-_LARGEST, _LARGEST):
                entering.setdefault(_before_reshaping(source), reader)
    for source, reader in entering.items():
        with graph.inserting_before(_next_call(source) if not meta.TAKEN.on(reader) else reader):
            call = functools.partial(emit_plain, reader)
            size = call(aten.abs.default, source)
            size = call(
                aten.masked_fill.Scalar, size, call(aten.eq.Scalar, size, torch.inf), 0
            )  # which is exact
            if (axes := checks.within_rows(size)) and statically_known(val(size).numel() > 0):
                size = call(aten.amax.default, size, axes)  # under a budget, this can be found tile by tile
            checks.add(
                call(aten.gt.Scalar, size, _LARGEST),
                f"A value that comes from the inputs is beyond {_LARGEST:,.0f}, the largest in fp16, "
                f"{origin(reader)}\nConvert with such inputs as the example, which keeps in fp32 what needs "
                "it, or with precision='bf16'.",
                reader,
            )
    return checks.result()


def _is_fp16(node: fx.Node) -> bool:
    return (meta.COMPUTE.get(node) or val(node).dtype) is torch.float16


def _narrows(user: fx.Node, source: fx.Node, unknown: UnknownRange) -> bool:
    """Whether `user` reads `source` in fp16, or mixes it into values that are read so."""
    if user.op != "call_function" or user.target is FAKE_QUANTIZE or source is attention_mask(user):
        return False
    if meta.COMPUTE.get(user) is torch.float16:
        return bool(floats(val(user)))
    mixed = user in unknown.mixing and user not in unknown and not is_softmax(user)
    return mixed and any(meta.COMPUTE.get(reader) is torch.float16 for reader in user.users)


def _before_reshaping(node: fx.Node) -> fx.Node:
    """The same values at an earlier point, so that one check serves all their readers."""
    while only_copies(node) and traits(node).access in (Access.RESHAPE, Access.PERMUTE, Access.BROADCAST):
        node = node.args[0]
    return node


def _next_call(source: fx.Node) -> fx.Node:
    """The first call after `source`. A check there does not part the layers that tiles could run through."""
    return next(node for node in source.graph.nodes if node > source and node.op != "placeholder")
