"""Joins the checks of each kind into one output, so that a call copies them from the GPU at once."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch
from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...core.ports import Port, Role
from ...core.text import unique
from ...ir import meta
from ...ir.analysis.values import ancestors
from ...ir.graph import (
    Size,
    at_most,
    attribute,
    called,
    copy_module,
    emit,
    finish,
    is_constant,
    readers,
    smallest,
    statically_known,
    val,
)
from ...ir.ops.kv_cache import UPDATE_CACHE
from ...ir.traits import Access, traits
from .assumptions import emit_plain, has_rows, separate_rows

aten = torch.ops.aten

#: Tensors of up to so many elements are joined before they are searched, which takes one kernel for all.
_SMALL = 2**18


def join_checks(captured: Capture, options: Options) -> Capture:
    if not captured.signature.checks:
        return captured
    module = copy_module(captured.graph)
    graph, output = module.graph, module.graph.output_node()
    kept, checks = dict[Port, fx.Node](), dict[fx.Node, tuple[str, ...]]()
    for port, node in zip(captured.signature.outputs, output.args[0]):
        if port.role is not Role.CHECK:
            kept[port] = node
        elif not (is_constant(node) and attribute(node).all()):
            checks.setdefault(node, port.messages)
    if checks:
        with graph.inserting_before(output):
            parts = [emit(graph, node, aten.reshape.default, node, [-1]) for node in checks]
            joined = emit(graph, parts[0], aten.cat.default, parts)
        taken = {*captured.signature.input_names, *captured.inputs.axes, *(port.name for port in kept)}
        name = unique("checks", taken)
        kept[Port(name, role=Role.CHECK, messages=sum(checks.values(), ()))] = joined
    output.args = (tuple(kept.values()),)
    signature = dataclasses.replace(captured.signature, outputs=tuple(kept))
    return dataclasses.replace(captured, graph=finish(module), signature=signature)


def join_assumptions(captured: Capture, options: Options) -> Capture:
    """One output with the number of an assumption that fails, from 1, or else 0.

    It has an element for each row of the batch, so that Triton's own backend can cut it like any other.
    """
    if not any(port.role is Role.ASSUMPTION for port in captured.signature.outputs):
        return captured
    module, batch = copy_module(captured.graph), separate_rows(captured)
    graph, output = module.graph, module.graph.output_node()
    kept, failures = dict[Port, fx.Node](), dict[fx.Node, str]()
    for port, node in zip(captured.signature.outputs, output.args[0]):
        if port.role is not Role.ASSUMPTION:
            kept[port] = node
        elif not is_constant(node) or attribute(node).any():
            failures.setdefault(node, port.messages[0])
    if failures:
        like = next((node for node in failures if not is_constant(node)), None) or next(iter(kept.values()))
        # The greatest number wins, and a failure early in the model may well be the cause of later ones.
        ordered = sorted(failures, reverse=True)
        inputs = dict(zip(captured.signature.input_names, graph.find_nodes(op="placeholder")))
        # As early as can be, so that only a pointwise step follows each result, which its tiles can take.
        with graph.inserting_before(max(*ordered, *inputs.values(), like).next):
            number = _number_of_failure(like, ordered, batch)
            spoiler = _Spoiler(like, number, batch)
            number = _for_each_row(like, number)
        with graph.inserting_before(output):
            kept = {port: spoiler.output(port, node, inputs) for port, node in kept.items()}
        name = unique("failed_check", {*inputs, *captured.inputs.axes, *(port.name for port in kept)})
        kept[Port(name, role=Role.ASSUMPTION, messages=tuple(map(failures.__getitem__, ordered)))] = number
    output.args = (tuple(kept.values()),)
    signature = dataclasses.replace(captured.signature, outputs=tuple(kept))
    return dataclasses.replace(captured, graph=finish(module), signature=signature)


def _number_of_failure(like: fx.Node, failures: list[fx.Node], batch: Size | None) -> fx.Node:
    """Of shape `(batch,)` or `(1,)`. Each reduction is a launch, so the small ones are made as one."""
    call, found, small = functools.partial(emit_plain, like), [], dict[bool, list[fx.Node]]()
    for number, failure in enumerate(failures, 1):
        by_row, source = has_rows(failure, batch), failure
        if failure.target is aten.any.dims and at_most(count := val(failure.args[0]).numel()) <= _SMALL:
            source = failure.args[0] if smallest(count) else failure
        numbers = call(aten.mul.Tensor, call(aten._to_copy.default, source, dtype=torch.int32), number)
        numbers = numbers if by_row else call(aten.unsqueeze.default, numbers, 0)
        if source is failure:
            found.append(numbers)
        else:
            small.setdefault(by_row, []).append(call(aten.flatten.using_ints, numbers, 1))
    for parts in small.values():
        found.append(
            call(aten.amax.default, call(aten.cat.default, parts, 1) if parts[1:] else parts[0], [1])
        )
    return functools.reduce(functools.partial(call, aten.maximum.default), found)


def _for_each_row(like: fx.Node, number: fx.Node) -> fx.Node:
    first = next(iter(like.graph.find_nodes(op="placeholder")), None)
    rows = val(first).shape[0] if first is not None and val(first).ndim else 1
    if isinstance(rows, int) or not smallest(rows):
        return number
    return emit_plain(like, aten.expand.default, number, [emit_plain(like, aten.sym_size.int, first, 0)])


class _Spoiler:
    """Makes the outputs of a failed call unmistakable: NaN, or the lowest integer. State stays as it was."""

    def __init__(self, like: fx.Node, number: fx.Node, batch: Size | None) -> None:
        self._call, self._batch = functools.partial(emit_plain, like), batch
        self._failed = self._call(aten.ne.Scalar, number, 0)
        self._checked = set(ancestors([number]))

    def output(self, port: Port, node: fx.Node, inputs: dict[str, fx.Node]) -> fx.Node:
        dtype = val(node).dtype
        if port.role is Role.WRITE and node.target is not UPDATE_CACHE:
            return self._like(node, aten.where.self, self._flag(node), inputs[port.target], node)
        if port.role is not Role.RESULT or dtype is torch.bool:
            return node
        if not dtype.is_floating_point:
            worst = torch.iinfo(dtype).min if dtype.is_signed else torch.iinfo(dtype).max
            return self._call(aten.masked_fill.Scalar, node, self._flag(node), worst)
        return self._with_nan(node)

    def _with_nan(self, node: fx.Node) -> fx.Node:
        """NaN passes through a linear layer, so it is put into the smallest tensor on the way to the result.

        For a language model that is the last hidden state, and not the logits.
        """
        way = [node]
        while self._passes_nan(way[-1]):
            way.append(way[-1].args[0])
        start = min(way, key=lambda step: at_most(val(step).numel()))
        made = self._like(start, aten.masked_fill.Scalar, start, self._flag(start), math.nan)
        for step in reversed(way[: way.index(start)]):
            copy = node.graph.node_copy(step, lambda source: source)
            copy.update_arg(0, made)
            made = copy
        return made

    def _passes_nan(self, node: fx.Node) -> bool:
        if node.op != "call_function" or node in self._checked or len(readers(node)) > 1:
            return False
        is_layer = called(node) == "linear"
        is_view = traits(node).access is Access.RESHAPE or called(node) == "_to_copy"
        if not (is_layer or is_view) or not val(source := node.args[0]).is_floating_point():
            return False
        quantized = getattr(source.target, "namespace", "") == "trt_converter"
        return not quantized and has_rows(source, self._batch) == has_rows(node, self._batch)

    def _flag(self, node: fx.Node) -> fx.Node:
        """Whether the call has failed, in a shape that broadcasts to that of `node`."""
        with node.graph.inserting_after(self._failed):
            if has_rows(node, self._batch):
                return self._call(aten.reshape.default, self._failed, [-1, *[1] * (val(node).ndim - 1)])
            if statically_known(val(self._failed).numel() == 1):
                return self._call(aten.reshape.default, self._failed, [])
            return self._call(aten.any.default, self._failed)

    def _like(self, node: fx.Node, op: fx.node.Target, *args: object) -> fx.Node:
        made = self._call(op, *args)
        if meta.COMPUTE.on(node) and op is not aten.where.self:
            meta.COMPUTE.set(made, meta.COMPUTE.of(node))
        return made
