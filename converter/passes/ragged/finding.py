"""Which nodes of a graph have to do with lengths that depend on data."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.extensions import PADDED_FORMS
from ...ir.graph import SYMBOLIC, arguments, attribute, called, val
from ...ir.symbolic.arithmetic import operation_of

aten = torch.ops.aten

ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_SOURCES = {"nonzero", "nonzero_numpy", "argwhere", "masked_select", "bincount"}
_SOURCES |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}


def symbols(value: Raw) -> set[sympy.Symbol]:
    """The symbols from data in numbers and shapes, also those that PyTorch has since replaced."""
    found: set[sympy.Symbol] = set()
    for leaf in private.tree_leaves(value):
        for size in leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]:
            if isinstance(size, SYMBOLIC):
                found.update(free_unbacked_symbols([private.original_expression(size), size.node.expr]))
    return found


def is_number(node: fx.Node) -> bool:
    return isinstance(val(node), (*SYMBOLIC, int, float))


def is_mask(node: fx.Node | None) -> bool:
    return node is not None and val(node).dtype in (torch.bool, torch.uint8)


def is_source(node: fx.Node) -> bool:
    """Whether the values of a node's operands decide the shape of its result."""
    if node.target is aten.index.Tensor:
        return any(map(is_mask, node.args[1]))
    if called(node) == "repeat_interleave":
        given = arguments(node)
        return isinstance(val(given["repeats"]), torch.Tensor) and given["output_size"] is None
    if node.target in PADDED_FORMS:
        return bool(symbols(val(node)) - symbols(val(node.all_input_nodes)))
    return called(node) in _SOURCES or node.target is aten.where.default


def _inner_nodes(node: fx.Node) -> Iterator[fx.Node]:
    for side in node.args[1:3] if node.target is torch.ops.higher_order.cond else ():
        for inner in attribute(side).graph.nodes:
            yield inner
            yield from _inner_nodes(inner)


def _is_ragged(node: fx.Node) -> bool:
    return not is_number(node) and (is_source(node) or bool(symbols(val(node))))


def groups(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """The nodes to rewrite, in order, each with all that it shares a length with.

    A number from `.item()` is among them only if a shape depends on it, as an engine can compute with one.
    """
    calls = [node for node in graph.nodes if node.op == "call_function"]
    ragged = {node for node in calls if _is_ragged(node) or any(map(_is_ragged, _inner_nodes(node)))}
    if not ragged:
        return {}
    carriers, members = set(ragged), set(ragged)
    for node in calls:
        if not carriers.isdisjoint(node.all_input_nodes):
            members.add(node)
            if not isinstance(val(node), torch.Tensor):
                carriers.add(node)
    for node in reversed(calls):
        if node in members:
            numbers = [n for n in node.all_input_nodes if is_number(n) and symbols(val(n))]
            members.update(numbers)
    group: dict[object, set[object]] = {}
    for node in members:
        links = [source for source in node.all_input_nodes if source in carriers]
        parts = [
            group.setdefault(key, {key})
            for key in (node, *links, *symbols(val([node, *node.all_input_nodes])))
        ]
        largest = max(parts, key=len)
        for key in {key for part in parts if part is not largest for key in part}:
            largest.add(key)
            group[key] = largest
    distinct = {id(part): part for part in group.values()}
    # PyTorch also has a new symbol for a slice whose length it cannot simplify, and an engine computes that.
    starts = {
        node for node in members if is_source(node) or node.target in (*ITEMS, torch.ops.higher_order.cond)
    }
    nodes = {number: part & members for number, part in distinct.items() if part & starts}
    return {node: nodes[id(group[node])] for node in calls if node in members and id(group[node]) in nodes}


def takes_all(given: Mapping[str, Raw]) -> bool:
    """Whether these are the arguments of the slice `[:]`."""
    return not given["start"] and given["end"] in (None, sys.maxsize) and given["step"] == 1


def rows_read(node: fx.Node) -> int | None:
    """The most rows that the model reads of a result, if every use of it ends in a slice `[:k]`.

    NMS can then stop after `k` boxes.
    """
    own = symbols(val(node))

    def within(number: fx.Node, limit: int) -> bool:
        """Whether a number is the same for all lengths from `limit` on, or only leads to such numbers."""
        if not isinstance(val(number), SYMBOLIC):
            return False
        rest = val(number).node.expr.replace(
            lambda e: operation_of(e).name == "min" and any(a.is_Integer and a <= limit for a in e.args),
            lambda e: e.func(*(a for a in e.args if a not in own)),
        )
        return own.isdisjoint(rest.free_symbols) or all(
            is_number(u) and within(u, limit) for u in number.users
        )

    numbers: list[fx.Node] = []

    def read(source: fx.Node) -> int | None:
        limits: list[int | None] = []
        for user in source.users:
            given = arguments(user) if user.target is aten.slice.Tensor else {}
            if is_number(user):
                numbers.append(user)
            elif given and takes_all(given):
                limits.append(read(user))
            elif given.get("dim") == 0 and all(
                isinstance(n, int) and n >= 0 for n in (given["start"] or 0, given["end"])
            ):
                limits.append(given["end"])
            elif (
                user.target is aten.index.Tensor
                and user.args[0] is not source
                and [*user.args[1]] == [source]
            ):
                limits.append(read(user))
            else:
                return None
        return None if None in limits else max(filter(None, limits), default=None)

    limit = read(node)
    return limit if limit is not None and all(within(number, limit) for number in numbers) else None
