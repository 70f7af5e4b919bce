"""Joins linear layers that read one tensor into one matrix product."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import fx

from ..capture import Capture
from ..core import spill
from ..core.options import Options
from ..core.spec import MAX_RANK
from ..ir import meta
from ..ir.graph import (
    arguments,
    attribute,
    compute_dtype,
    copy_module,
    emit,
    emit_constant,
    finish,
    is_constant,
    origin,
    val,
)
from ..ir.spilled import spilled
from ..ir.traits import is_pointwise
from .named import is_named
from .precision.ops import DEQUANTIZE

aten = torch.ops.aten


def join_gates(captured: Capture, options: Options) -> Capture:
    """In a large model, the two layers of each gated unit become one.

        silu(linear(x, a)) * linear(x, b)

    becomes `y = linear(x, cat([a, b])).unflatten(-1, (2, -1))`, and `silu(y[..., 0, :]) * y[..., 1, :]`.

    The builder would make the same kernels by itself, but would hold its joined copies in memory until it
    ends. They are half of a language model's weights.
    """
    weights = captured.graph.graph.find_nodes(op="get_attr")
    if (
        sum(val(w).nbytes for w in weights if is_constant(w) and val(w).layout is torch.strided)
        < spill.LARGE_BYTES
    ):
        return captured
    module = copy_module(captured.graph)
    for product in module.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        pair = sorted({linear for factor in product.all_input_nodes if (linear := _linear_before(factor))})
        if len(pair) != 2 or any(is_named(linear, captured.model, options.fallback or ()) for linear in pair):
            continue
        if len({(n.args[0], compute_dtype(n), val(n).dtype, val(n).shape[-1]) for n in pair}) == 1:
            whole, add = join_linears(pair), functools.partial(emit, module.graph, pair[0])
            with module.graph.inserting_before(pair[0]):
                # Given slices of the last axis, the builder takes the product apart again.
                halves = add(aten.unflatten.int, whole, -1, [2, val(pair[0]).shape[-1]])
                for index, linear in enumerate(pair):
                    linear.replace_all_uses_with(add(aten.select.int, halves, -2, index))
    return dataclasses.replace(captured, graph=finish(module))


def _linear_before(node: fx.Node) -> fx.Node | None:
    """The layer that gives `node`, perhaps through an activation, if its weights are floats of its own."""
    while is_pointwise(node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    joinable = node.target is aten.linear.default and kind_of_weights(node) == ()
    return node if joinable and len(node.args[1].users) == 1 and val(node).ndim < MAX_RANK else None


def kind_of_weights(linear: fx.Node) -> tuple[object, ...] | None:
    """Layers of one kind can be joined. None if the weights are computed, or share a scale."""
    weight, bias = linear.args[1], arguments(linear)["bias"]
    if val(weight).ndim != 2 or not (
        bias is None or (is_constant(_stored(bias)) and val(bias).shape == val(weight).shape[:1])
    ):
        return None
    if is_constant(weight):
        return ()
    by_rows = weight.target is DEQUANTIZE and val(weight.args[1]).shape[:1] == val(weight).shape[:1]
    if not by_rows or weight.args[3] == "fp4" or (val(weight.args[1]).ndim == 1 and weight.args[2] != 0):
        return None
    return *weight.args[2:], val(weight.args[1]).shape[1:], meta.EXACT.on(weight), compute_dtype(weight)


def _stored(node: fx.Node) -> fx.Node:
    """A bias that quantization has corrected is an alias of its constant."""
    return node.args[0] if node.target is aten.alias.default else node


def join_linears(linears: Sequence[fx.Node]) -> fx.Node:
    """Add a layer that gives their results side by side. They are of one kind, and in the graph's order."""
    first, graph = linears[0], linears[0].graph
    weights, lengths = [linear.args[1] for linear in linears], [val(linear).shape[-1] for linear in linears]

    def joined(parts: Sequence[fx.Node | None], exact: bool = False) -> torch.Tensor:
        """With `exact`, as they were before quantization."""
        values = (
            part
            and (meta.EXACT.get(part) if exact and meta.EXACT.on(part) else attribute(_stored(part)).detach())
            for part in parts
        )
        whole = [torch.zeros(n, dtype=val(first).dtype) if v is None else v for v, n in zip(values, lengths)]
        return spilled(torch.cat(whole))

    def stored(name: str, parts: Sequence[fx.Node | None]) -> fx.Node:
        return emit_constant(graph, f"joined_{first.name}_{name}", joined(parts))

    with graph.inserting_before(first):
        if is_constant(weights[0]):
            weight = stored("weight", weights)
        else:
            codes, scales = (
                stored(name, [w.args[i] for w in weights]) for i, name in enumerate(("codes", "scale"))
            )
            weight = emit(graph, weights[0], DEQUANTIZE, codes, scales, *weights[0].args[2:])
        biases = [arguments(linear)["bias"] for linear in linears]
        bias = stored("bias", biases) if any(biases) else None
        if meta.EXACT.on(weights[0]):
            meta.EXACT.set(weight, joined(weights, exact=True))
        if any(part and meta.EXACT.on(part) for part in biases):
            bias = emit(graph, first, aten.alias.default, bias)
            meta.EXACT.set(bias, joined(biases, exact=True))
        product = emit(graph, first, aten.linear.default, first.args[0], weight, bias)
        paths = zip(*(origin(linear).module.split(".") for linear in linears))
        common = ".".join(names[0] for names in itertools.takewhile(lambda names: len({*names}) == 1, paths))
        meta.ORIGIN.set(product, dataclasses.replace(origin(first), module=common))
    return product
