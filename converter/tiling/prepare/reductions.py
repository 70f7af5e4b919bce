"""Statistics over a whole image as plain reductions, to which each tile adds its part in fp32."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from ...core.spec import MAX_RANK
from ...ir import meta
from ...ir.analysis.axis_independence import pooled_axes
from ...ir.graph import HALF_DTYPES, arguments, called, fake_mode, floats, largest, op_name, val
from ...ir.traits import Access, traits
from ..analysis import sizes_in_bytes
from ..graph_builder import GraphBuilder

aten = torch.ops.aten


@dataclass(frozen=True)
class Exposed:
    """A call, such as of a group norm, and the nodes that now stand for it, from the last to the first."""

    call: fx.Node
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]
    operands: list[fx.Node]
    nodes: list[fx.Node]

    def restored(self, graph: fx.Graph, operand: Callable[[fx.Node], fx.Node]) -> fx.Node:
        made = graph.call_function(self.call.target, *fx.map_arg((self.args, self.kwargs), operand))
        meta.inherit(made, self.call, val(self.call))
        return made


def expose_reductions(graph: fx.Graph, least: float) -> list[Exposed]:
    """Rewrite in place each statistic of a tensor of at least these bytes."""
    builder, exposed = GraphBuilder(graph, fake_mode(graph)), []
    found: tuple[Argument, ...] | None
    for node in list(graph.nodes):
        call = node.args[0] if node.target is operator.getitem else node
        x = next(iter(call.args), None)
        if not isinstance(x, fx.Node) or not isinstance(val(node), Tensor) or not isinstance(val(x), Tensor):
            continue
        if (
            floats(val(node))
            and floats(val(x))
            and val(x).ndim
            and sizes_in_bytes.tensor_bytes(x) >= max(least, 1)
        ):
            centred = _centred(node)
            with graph.inserting_before(centred or node):
                if centred:
                    found = _reduce, centred.args[0], "var", _dims(node), val(node).ndim == val(x).ndim, 0
                else:
                    found = _rewritten(call, node.args[1] if call is not node else 0)
                if found:
                    before = len(graph.nodes)
                    made = builder.apply(call, *found)
                    nodes = builder.last(made, len(graph.nodes) - before)
                    for new in nodes:
                        meta.COMPUTE.set(new, torch.float32)
                        meta.PART_OF.set(new, op_name(call))
                    node.replace_all_uses_with(builder.cast(call, made, val(node).dtype, torch.float32))
                    if call is node and not centred and val(made).dtype is val(node).dtype:
                        exposed.append(Exposed(node, node.args, node.kwargs, node.all_input_nodes, nodes))
    return exposed


def _dims(node: fx.Node) -> list[int]:
    rank, dims = val(node.args[0]).ndim, arguments(node).get("dim")
    return sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank)))


def _centred(node: fx.Node) -> fx.Node | None:
    """If a node is the mean of `(x - x.mean()) ** 2`, the node of that difference.

    The mean and the variance can then be gathered in one pass over the tiles.
    """
    if called(node) != "mean" or sizes_in_bytes.elements(node) ** 2 > sizes_in_bytes.elements(node.args[0]):
        return None
    square = node.args[0]
    name, second = called(square), next(iter(square.args[1:]), None)
    if not (
        name == "square" or (name == "pow" and second == 2) or (name == "mul" and second is square.args[0])
    ):
        return None
    difference = square.args[0]
    if difference.target is not aten.sub.Tensor or arguments(difference)["alpha"] != 1:
        return None
    x, mean = difference.args
    if isinstance(mean, fx.Node) and called(mean) == "mean" and mean.args[0] is x:
        return difference if val(mean).ndim == val(x).ndim and _dims(mean) == _dims(node) else None
    return None


def _rewritten(node: fx.Node, item: int) -> tuple[Argument, ...] | None:
    """A function that gives this item of a node's results, and its arguments."""
    name, x = called(node), node.args[0]
    if getattr(node.target, "namespace", "") != "aten":
        return None
    given, rank = arguments(node), val(x).ndim
    affine = given.get("weight"), given.get("bias"), given.get("eps")
    if name == "group_norm" and rank > 2 and isinstance(val(x).shape[1], int):
        return _group_norm, x, given["num_groups"], *affine
    if name == "instance_norm" and given["use_input_stats"] and given["running_mean"] is None:
        return _group_norm, x, None, *affine
    if name == "layer_norm":
        first = rank - len(given["normalized_shape"])
        terms = largest(math.prod(val(x).shape[first:]))
        by_rows = first == rank - 1 and terms**2 <= sizes_in_bytes.elements(x) * 64
        return None if by_rows else (_layer_norm, x, list(range(first, rank)), *affine)
    if traits(node).access is Access.ADAPTIVE_POOL and item == 0 and set(given["output_size"]) == {1}:
        dims = list(range(rank - pooled_axes(node), rank))
        return _reduce, x, "amax" if "max" in name else "mean", dims, True, 0
    if name in ("max", "min") and "other" not in given and item == 0:
        name = f"a{name}"
    elif name in ("var_mean", "std_mean"):
        name = name.split("_")[item]
    elif name == "linalg_vector_norm" and given["ord"] == 2:
        name = "norm"
    elif name != "std":
        return None
    return _reduce, x, name, _dims(node), given.get("keepdim", False), correction(node)


def correction(node: fx.Node) -> float:
    given = arguments(node)
    found = given.get("correction", given.get("unbiased"))
    return 1 if found is None else float(found)


def _reduce(x: Tensor, name: str, dims: list[int], keep: bool, correction: float) -> Tensor:
    if name == "norm":
        return x.square().sum(dims, keep).sqrt()
    if name in ("var", "std"):
        variance = x.var(dims, correction=correction, keepdim=keep)
        return variance if name == "var" else variance.sqrt()
    return getattr(x, name)(dims, keep)


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    return x.mean(dims, keepdim=True), x.var(dims, correction=0, keepdim=True)


def _group_norm(
    x: Tensor, groups: int | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    mean, variance = _moments(x, list(range(2, x.ndim)))
    if groups not in (None, x.shape[1]):
        shape, grouped = mean.shape, (mean.shape[0], groups, x.shape[1] // groups)
        means = mean.reshape(grouped)
        mean = means.mean(2, keepdim=True)
        variance = (variance.reshape(grouped) + (means - mean).square()).mean(2, keepdim=True)
        mean, variance = (moment.expand(grouped).reshape(shape) for moment in (mean, variance))
    scale, channels = (variance + eps).rsqrt(), (-1, *[1] * (x.ndim - 2))
    scale = scale if weight is None else scale * weight.reshape(channels)
    y = (x - mean) * scale
    return y if bias is None else y + bias.reshape(channels)


def _layer_norm(x: Tensor, dims: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    mean, variance = _moments(x, dims)
    scale = (variance + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def merging(node: fx.Node) -> str:
    """How the partial results of a reduction are merged: one of `core.sweep.MERGES`."""
    if traits(node).access is Access.ATTENTION:
        return "softmax"
    return {"var": "moments", "amax": "max", "amin": "min"}.get(called(node), "sum")


def partial_result(
    builder: GraphBuilder,
    node: fx.Node,
    operands: list[fx.Node],
    inside: fx.Node | None,
    terms: fx.Node | float,
) -> fx.Node:
    """A tile's part of a reduction over this many terms in all. `inside` marks the elements that count."""
    if traits(node).access is Access.ATTENTION:
        before = len(builder.graph.nodes)
        scale = arguments(node)["scale"] or largest(val(node.args[0]).shape[-1]) ** -0.5
        made = builder.apply(node, _partial_attention, *operands[:3], inside, scale)
        for new in builder.last(made, len(builder.graph.nodes) - before):
            if traits(new).access is Access.MATMUL:
                meta.COMPUTE.set(new, sizes_in_bytes.stored_dtype(node))
        return made
    if traits(node).access is Access.MATMUL:
        return builder.apply(node, _partial_product, *operands, inside)
    return builder.apply(node, _partial, *_views(builder, operands[0]), inside, terms, *_settings(node))


def is_widened(node: fx.Node) -> bool:
    """Whether a step takes a mean or variance in fp32 of what is stored in half precision."""
    if called(node) not in ("mean", "var") or not floats(val(node.args[0])):
        return False
    return (
        sizes_in_bytes.stored_dtype(node) is torch.float32
        and sizes_in_bytes.stored_dtype(node.args[0]) in HALF_DTYPES
    )


def whole_result(builder: GraphBuilder, node: fx.Node, x: fx.Node) -> fx.Node:
    """The result of such a step, computed at once from an `x` that has all the terms."""
    made = builder.apply(node, _whole, *_views(builder, x), *_settings(node))
    return builder.cast(node, made, val(node).dtype, torch.float32)


def _settings(node: fx.Node) -> tuple[str, list[int], bool, float]:
    rank = val(node.args[0]).ndim
    return called(node), [dim - rank for dim in _dims(node)], val(node).ndim == rank, correction(node)


def _views(builder: GraphBuilder, x: fx.Node) -> tuple[fx.Node, fx.Node, int]:
    """`x` under two other shapes, and its rank.

    The builder stores a cast to fp32 that has several readers. That of a view has one, and is fused into it.
    """
    shape = val(x).shape
    if len(shape) + 2 > MAX_RANK or sizes_in_bytes.stored_dtype(x) not in HALF_DTYPES:
        return x, x, len(shape)
    return builder.reshape(x, [1, *shape]), builder.reshape(x, [1, 1, *shape]), len(shape)


def _squeezed(x: Tensor, rank: int, dims: list[int], keep: bool) -> Tensor:
    """A reduction of a view, in the shape of the step's result."""
    return x.reshape([n for axis, n in enumerate(x.shape[-rank:], -rank) if keep or axis not in dims])


def _whole(
    x: Tensor, again: Tensor, rank: int, name: str, dims: list[int], keep: bool, fewer: float
) -> Tensor:
    found = x.float().mean(dims, True)
    if name == "var":
        centred, terms = again.float() - found, torch.scalar_tensor(math.prod(x.shape[dim] for dim in dims))
        found = (centred * centred).sum(dims, True) / (terms - fewer)
    return _squeezed(found, rank, dims, keep)


def reduced_sizes(node: fx.Node) -> list[int | torch.SymInt]:
    shape = val(node.args[0]).shape
    return [shape[dim] for dim in _dims(node)] if called(node) in ("mean", "var") else []


def _partial_attention(query: Tensor, key: Tensor, value: Tensor, inside: Tensor, scale: float) -> Tensor:
    """The result for these keys alone, and last the logarithm of the sum of their weights."""
    scores = torch.where(inside.mT, ((query * scale) @ key.mT).float(), -math.inf)
    top = scores.amax(-1, True)
    weights = (scores - top).exp()
    total = weights.sum(-1, True)
    values = (weights / total).to(value.dtype) @ torch.where(inside, value, 0)
    return torch.cat([values.float(), top + total.log()], -1)


def _partial_product(left: Tensor, right: Tensor, inside: Tensor | None) -> Tensor:
    if inside is not None:
        inside = inside.reshape(-1)
        left, right = torch.where(inside, left, 0), torch.where(inside[:, None], right, 0)
    return left.float() @ right.float()


def _partial(
    x: Tensor,
    again: Tensor,
    rank: int,
    inside: Tensor | None,
    terms: Tensor | float,
    name: str,
    dims: list[int],
    keep: bool,
    fewer: float,
) -> Tensor:
    def counted(values: Tensor, neutral: float = 0.0) -> Tensor:
        return values if inside is None else torch.where(inside, values, neutral)

    shaped = functools.partial(_squeezed, rank=rank, dims=dims, keep=keep)
    if name in ("amax", "amin"):
        return shaped(
            getattr(counted(x.float(), math.inf if name == "amin" else -math.inf), name)(dims, True)
        )
    total = counted(x.float()).sum(dims, True)
    if name != "var":
        return shaped(total / terms if name == "mean" else total)
    # Squares are taken about the tile's own mean, so a large mean costs no precision.
    count = torch.scalar_tensor(
        math.prod(x.shape[d] for d in dims if inside is None or _is_one(inside.shape[d]))
    )
    count = count if inside is None else count * inside.float().sum()
    mean = total / count.clamp(min=1)
    centred = counted(again.float() - mean)
    squares = (centred * centred).sum(dims, True) / (terms - fewer)
    return torch.stack(
        [shaped(torch.zeros_like(mean) + count / (terms - fewer)), shaped(mean), shaped(squares)]
    )


def _is_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size == 1


def merged(builder: GraphBuilder, node: fx.Node, parts: list[fx.Node] | fx.Node) -> fx.Node:
    """The result of a reduction from its tiles' parts, as a list or stacked."""
    if isinstance(parts, list):
        parts = builder.add(parts[0], [len(parts), *val(parts[0]).shape], aten.stack.default, parts)
        meta.COMPUTE.pop(parts)
    return builder.cast(
        node, builder.apply(node, _merge, parts, merging(node)), val(node).dtype, torch.float32
    )


def _merge(parts: Tensor, how: str) -> Tensor:
    if how != "moments":
        return {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[how](parts, 0)
    weights, means, squares = parts[:, 0], parts[:, 1], parts[:, 2]
    apart = means - (weights * means).sum(0) / weights.sum(0)
    return (squares + weights * apart * apart).sum(0)
