"""Finds rotary embeddings, which models write out, and lowers each as TensorRT's one layer.

The form is `x * cos + turned * sin`. Features turn in pairs, for which the tables hold one angle twice.
Either the halves pair up, as `cat([-second, first])`, or neighbours do, as `stack([-odd, even]).flatten()`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ....ir.analysis.axis_independence import permutation
from ....ir.graph import (
    arguments,
    attribute,
    called,
    compute_dtype,
    is_constant,
    same_shape,
    statically_known,
    val,
)
from ....ir.traits import Access, is_pointwise, is_random, traits
from ..tensor import Tensor, Value

aten = torch.ops.aten


@dataclass(frozen=True)
class Rotation:
    #: `x` is (batch, heads, tokens, features), or if `heads_last` (batch, tokens, heads, features).
    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    dtype: torch.dtype
    interleaved: bool
    heads_last: bool

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor | None:
        x = values[self.x].to(self.dtype)
        # TensorRT-RTX 1.7 loses track of the interleaved layer's sizes, and then fails beside a loop.
        if self.interleaved and (x.net.has_control_flow or not x.net.sizes.fixed(x.shape)):
            return None
        batch, tokens, width = x.shape[0], x.shape[1 if self.heads_last else 2], x.shape[3]
        # The layer wants the heads first. With each token as a batch of its own, they are.
        rows = (batch * tokens, 1) if self.heads_last else (batch, tokens)

        def angles(node: fx.Node) -> Tensor:
            table = values[node].to(self.dtype).with_rank(4)
            table = table[..., ::2] if self.interleaved else table.narrow(3, 0, width // 2)
            table = table.reshape(table.shape[0], table.shape[1] * table.shape[2], width // 2)
            return table.expand(batch, tokens, width // 2).reshape(*rows, width // 2)

        given = x.reshape(rows[0], x.shape[2], 1, width) if self.heads_last else x
        layer = x.net.layer(
            "rotary_embedding", given, angles(self.cos), angles(self.sin), self.interleaved, 0
        )
        return x.net.output(layer, given.shape).reshape(x.shape)


def rotations(graph: fx.Graph) -> dict[fx.Node, Rotation]:
    """By the sum that each ends in."""
    sums = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    return {total: found for total in sums if (found := _rotation(total))}


def _rotation(total: fx.Node) -> Rotation | None:
    if total.kwargs or not all(getattr(term, "target", None) is aten.mul.Tensor for term in total.args):
        return None
    for straight, crossed in itertools.permutations(total.args, 2):
        for (x, cos), (turned, sin) in itertools.product(
            *(itertools.permutations(term.args) for term in (straight, crossed))
        ):
            if all(isinstance(n, fx.Node) for n in (x, cos, turned, sin)) and (turn := _turn(turned, x)):
                inner, dtype = (straight, crossed, *turn), compute_dtype(total)
                interleaved, width = traits(turned).access is Access.RESHAPE, val(x).shape[-1]
                if (
                    dtype in (torch.float32, torch.float16, torch.bfloat16)
                    and all(len(node.users) == 1 and compute_dtype(node) is dtype for node in inner)
                    and same_shape(val(total).shape, val(x).shape)
                    and all(_repeats(table, width, interleaved) for table in (cos, sin))
                    and (heads := next((a for a in (-3, -2) if _is_heads(a, x, cos, sin)), None))
                ):
                    return Rotation(x, cos, sin, dtype, interleaved, heads == -2)
    return None


def _turn(turned: fx.Node, x: fx.Node) -> tuple[fx.Node, ...]:
    """The nodes that put `(-b, a)` in place of each pair `(a, b)` of `x`, if that is what `turned` is."""
    if not torch.is_tensor(val(x)) or val(x).ndim != 4:
        return ()
    if not isinstance(width := val(x).shape[-1], int) or not width or width % 2:
        return ()
    if parts := _woven(turned):
        joins, pairs = [turned, turned.args[0]], (range(0, width, 2), range(1, width, 2))
    elif len(parts := _joined(turned)) == 2:
        joins, pairs = [turned], (range(width // 2), range(width // 2, width))
    else:
        return ()
    if parts[0].target is not aten.neg.default or not same_shape(val(turned).shape, val(x).shape):
        return ()
    sides = parts[1], parts[0].args[0]
    return (*joins, parts[0], *sides) if tuple(_features(side, x) for side in sides) == pairs else ()


def _joined(node: fx.Node, access: Access = Access.CONCAT) -> list[fx.Node]:
    """The parts that it joins along the last axis."""
    along_last = traits(node).access is access and (arguments(node)["dim"] + 1) % val(node).ndim == 0
    return node.args[0] if along_last else []


def _woven(node: fx.Node) -> list[fx.Node]:
    """The two parts whose features it takes in turn."""
    parts = _joined(node.args[0], Access.STACK) if traits(node).access is Access.RESHAPE else []
    return parts if len(parts) == 2 and same_shape(val(node).shape[:-1], val(parts[0]).shape[:-1]) else []


def _features(node: fx.Node, x: fx.Node) -> range | None:
    """Which of the features of `x` it holds."""
    every = range(val(x).shape[-1])
    if node.target is aten.slice.Tensor and node.args[0] is x:
        _, dim, *bounds = arguments(node).values()
        plain = dim % 4 == 3 and not any(isinstance(bound, fx.Node) for bound in bounds)
        return every[slice(*bounds)] if plain else None
    if node.target is aten.select.int:
        pairs, dim, index = node.args
    elif node.target is operator.getitem and called(node.args[0]) == "unbind":
        (pairs, dim), index = arguments(node.args[0]).values(), node.args[1]
    else:
        return None
    of_x = traits(pairs).access is Access.RESHAPE and pairs.args[0] is x
    paired = of_x and same_shape(val(pairs).shape, (*val(x).shape[:-1], len(every) // 2, 2))
    return every[index % 2 :: 2] if paired and dim % 5 == 4 and isinstance(index, int) else None


def _is_heads(axis: int, x: fx.Node, *tables: fx.Node) -> bool:
    """Whether `x` has a fixed size along this axis, and the tables are the same all along it."""
    shared = all(val(t).ndim < -axis or statically_known(val(t).shape[axis] == 1) for t in tables)
    return shared and isinstance(heads := val(x).shape[axis], int) and heads > 0


def _repeats(node: fx.Node, width: int, interleaved: bool) -> bool:
    """Whether a table is the same for both features of each pair."""
    while torch.is_tensor(val(node)) and val(node).ndim and statically_known(val(node).shape[-1] == width):
        if is_constant(node):
            table = attribute(node)
            return torch.equal(*((table[..., ::2], table[..., 1::2]) if interleaved else table.chunk(2, -1)))
        if interleaved and (parts := _joined(node)):  # as for the axes of an image
            widths = [val(part).shape[-1] for part in parts]
            return all(type(n) is int and n % 2 == 0 and _repeats(p, n, True) for p, n in zip(parts, widths))
        if parts := (_woven if interleaved else _joined)(node):
            return len(parts) == 2 and parts[0] is parts[1]
        if node.target is aten.repeat_interleave.self_int:
            given = arguments(node)
            return interleaved and given["repeats"] == 2 and given["dim"] in (-1, val(node).ndim - 1)
        tensors = [source for source in node.all_input_nodes if torch.is_tensor(val(source))]
        if called(node) == "embedding" or (
            called(node) == "index" and len(node.args[1]) < val(tensors[0]).ndim
        ):
            node = node.args[0]
        elif len(tensors) == 1 and not is_random(node) and (is_pointwise(node) or _keeps_rows(node)):
            node = tensors[0]
        else:
            break
    return False


def _keeps_rows(node: fx.Node) -> bool:
    """Given that the last axis is as long before as after, whether its rows stay whole."""
    if traits(node).access is Access.PERMUTE:
        return permutation(node.target, rank := val(node).ndim, node.args[1:])[-1] == rank - 1
    return traits(node).access in (Access.RESHAPE, Access.BROADCAST, Access.SLICE)
