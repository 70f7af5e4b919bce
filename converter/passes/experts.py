"""Products in which each row has a weight matrix of its own, out of a few, as in a mixture of experts.

However the model writes such a product, it becomes the operator `experts`. As it was written, a gather would
copy a matrix for every row.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import fx

from ..capture import Capture
from ..core.options import Options
from ..ir import meta
from ..ir.graph import (
    arguments,
    called,
    copy_module,
    fake_mode,
    finish,
    is_constant,
    val,
)
from ..ir.ops.experts import EXPERTS
from ..ir.traits import flops, total_flops
from ..ir.transforms.subgraph import splice, trace_function
from .named import is_named

aten = torch.ops.aten

_GROUPED = ("_grouped_mm", "transformers.grouped_mm_fallback")
#: A larger table, such as one with a matrix for each relation of a knowledge graph, is gathered from.
_MOST = 1024
#: A function of the rows, the weights and the choices, and those three.
_Rewrite = tuple[Callable[..., torch.Tensor], list[fx.Node]]


def recognise_experts(captured: Capture, options: Options) -> Capture:
    def rewrite_of(node: fx.Node) -> _Rewrite | None:
        found = _grouped(node) or _gathered(node)
        return found if found and not is_named(node, captured.model, options.fallback or ()) else None

    if not any(map(rewrite_of, captured.graph.graph.nodes)):
        return captured
    module = copy_module(captured.graph)
    graph = module.graph
    for node in list(graph.nodes):
        if rewrite := rewrite_of(node):
            function, operands = rewrite
            part = trace_function(function, val(operands), fake_mode(graph))
            for call in part.nodes:
                meta.inherit(call, node, val(call))
            with graph.inserting_before(node):
                node.replace_all_uses_with(splice(graph, part, operands))
    return dataclasses.replace(captured, graph=finish(module))


def extra_flops(graph: fx.Graph) -> float:
    """What experts that are modules compute for rows that did not choose them, over the model's own work."""
    spare = sum(flops(node) * meta.SPARE.of(node) for node in graph.nodes if meta.SPARE.on(node))
    return spare and spare / max(total_flops(graph) - spare, 1)


def _grouped(node: fx.Node) -> _Rewrite | None:
    """Rows that are sorted by expert, with the end of each expert's rows."""
    if called(node) not in _GROUPED:
        return None
    x, weights, ends, *rest = arguments(node).values()
    if any(rest) or ends is None or (val(x).ndim, val(weights).ndim) != (2, 3):
        return None
    if not isinstance(val(weights).shape[0], int):
        return None

    def products(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        choices = (torch.arange(x.shape[0])[:, None] >= ends[:-1]).sum(1)
        return EXPERTS(x, weights.mT.flatten(0, 1), choices, len(weights))

    return products, [x, weights, ends]


def _gathered(node: fx.Node) -> _Rewrite | None:
    """A product with `weights[choices]`."""
    if (product := _as_einsum(node)) is None:
        return None
    terms, result = product
    for (picked, labels), (x, own) in (terms, terms[::-1]):
        if (lookup := _lookup(picked)) is None:
            continue
        (weights, choices), batch, matrix = lookup, labels[:-2], labels[-2:]
        inner = next((label for label in matrix if label not in result), "")
        outer, rows = matrix.replace(inner, ""), own.replace(inner, "")
        plain = (
            inner and inner in own and outer in result and outer not in own and {*rows, *batch} <= {*result}
        )
        if not plain or val(x).shape[own.index(inner)] != val(picked).shape[labels.index(inner)]:
            continue
        return functools.partial(_chosen, own, batch, matrix, result), [x, weights, choices]
    return None


def _chosen(
    own: str,
    batch: str,
    matrix: str,
    result: str,
    x: torch.Tensor,
    weights: torch.Tensor,
    choices: torch.Tensor,
) -> torch.Tensor:
    """The strings label the axes of `x`, of `choices`, of one expert's weight and of the result."""

    def arranged(y: torch.Tensor, labels: str, wanted: str) -> torch.Tensor:
        y = y[tuple(slice(None) if label in wanted else 0 for label in labels)]
        labels = "".join(label for label in labels if label in wanted)
        y = y.permute([labels.index(label) for label in wanted if label in labels])
        return y[tuple(slice(None) if label in labels else None for label in wanted)]

    outer, inner = sorted(matrix, key=lambda label: label not in result)
    rows, weights = result.replace(outer, ""), weights if matrix[0] == outer else weights.mT
    x, choices = arranged(x, own, rows + inner), arranged(choices % len(weights), batch, rows)
    x, choices = torch.broadcast_tensors(x, choices[..., None])
    y = EXPERTS(x.reshape(-1, x.shape[-1]), weights.flatten(0, 1), choices[..., 0].flatten(), len(weights))
    return arranged(y.reshape(*x.shape[:-1], weights.shape[1]), rows + outer, result)


def _as_einsum(node: fx.Node) -> tuple[list[tuple[fx.Node, str]], str] | None:
    """The two factors of a product with their labels, and the result's labels."""
    if called(node) in ("bmm", "matmul") and min(val(factor).ndim for factor in node.args) >= 2:
        letters = "abcdef"[: val(node).ndim - 2]
        a, b = (letters[len(letters) + 2 - val(factor).ndim :] for factor in node.args)
        return [(node.args[0], a + "xy"), (node.args[1], b + "yz")], letters + "xz"
    if called(node) == "einsum" and len(node.args[1]) == 2:
        given, arrow, result = node.args[0].replace(" ", "").partition("->")
        if arrow and "." not in given and all(len({*term}) == len(term) for term in given.split(",")):
            return list(zip(node.args[1], given.split(","))), result
    return None


def _lookup(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The table and the index, if `node` picks whole matrices from a constant table."""
    if called(node) == "index" and len(node.args[1]) == 1:
        table, (index,) = node.args
    elif called(node) == "index_select" and node.args[1] == 0:
        table, _, index = node.args
    else:
        return None
    fits = (
        is_constant(table)
        and val(table).ndim == 3
        and len(val(table)) <= _MOST
        and val(table).is_floating_point()
    )
    return (
        (table, index)
        if fits and val(node).ndim == val(index).ndim + 2 and val(index).dtype in (torch.int64, torch.int32)
        else None
    )
