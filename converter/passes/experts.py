"""Products in which each row has a weight matrix of its own, out of a few, as in a mixture of experts.

TensorRT-RTX builds no grouped product, and a gather would copy a matrix for every row. So each expert becomes
a linear layer over all the rows, and each row keeps the answer of its own expert.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import fx

from ..capture import Capture
from ..core.options import Options
from ..ir import meta
from ..ir.graph import (
    arguments,
    at_most,
    called,
    copy_module,
    fake_mode,
    finish,
    is_constant,
    statically_known,
    val,
)
from ..ir.traits import flops, total_flops
from ..ir.transforms.subgraph import splice, trace_function
from .named import is_named

aten = torch.ops.aten

_GROUPED = ("_grouped_mm", "transformers.grouped_mm_fallback")
#: A larger table, such as one with a matrix for each relation of a knowledge graph, is gathered from.
_MOST = 1024
#: A function of the rows, the weights and the choices; those three; and how many rows' products are needed.
_Rewrite = tuple[Callable[..., torch.Tensor], list[fx.Node], float]


def experts_as_layers(captured: Capture, options: Options) -> Capture:
    def rewrite_of(node: fx.Node) -> _Rewrite | None:
        found = _grouped(node) or _gathered(node, bool(options.weight_only))
        return found if found and not is_named(node, captured.model, options.fallback or ()) else None

    if not any(map(rewrite_of, captured.graph.graph.nodes)):
        return captured
    module = copy_module(captured.graph)
    graph = module.graph
    for node in list(graph.nodes):
        if rewrite := rewrite_of(node):
            function, operands, needed = rewrite
            part = trace_function(function, val(operands), fake_mode(graph))
            for call in part.nodes:
                meta.inherit(call, node, val(call))
                if call.target is aten.linear.default:
                    rows = at_most(math.prod(val(call).shape[:-1])) * val(operands[1]).shape[0]
                    meta.SPARE.set(call, 1 - needed / rows if 0 < rows < math.inf else 0.0)
            with graph.inserting_before(node):
                node.replace_all_uses_with(splice(graph, part, operands))
    return dataclasses.replace(captured, graph=finish(module))


def extra_flops(graph: fx.Graph) -> float:
    """The arithmetic whose results are thrown away, as a fraction of the model's own."""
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
        choices = (torch.arange(x.shape[0])[:, None] >= ends).sum(1)
        return _chosen("ti", "t", "io", "to", x, weights, choices)

    return products, [x, weights, ends], at_most(val(x).shape[0])


def _gathered(node: fx.Node, quantizing: bool) -> _Rewrite | None:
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
        # For fewer rows than experts, the copies are smaller than the weights, and save most of the work.
        if at_most(val(choices).numel()) < val(weights).shape[0] and not quantizing:
            continue
        needed = at_most(val(node).numel()) / val(picked).shape[labels.index(outer)]
        return functools.partial(_chosen, own, batch, matrix, result), [x, weights, choices], needed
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
    rows, weights = own.replace(inner, ""), weights if matrix[0] == outer else weights.mT
    x, choices = arranged(x, own, rows + inner), arranged(choices % len(weights), batch, result)
    y, given = x.new_zeros(()), x
    for expert in range(len(weights)):
        y = torch.where(
            choices == expert, arranged(F.linear(given, weights[expert]), rows + outer, result), y
        )
        # The builder would join the products of one input, and hold all their results at once. This
        # condition always holds, but makes each product wait for the result before it.
        last = arranged(y, result, rows + inner)
        last = last[tuple(slice(1 if statically_known(size == 1) else None) for size in x.shape)]
        given = torch.where((last <= 0) | (last > 0) | last.isnan(), x, 0)
    return y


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
