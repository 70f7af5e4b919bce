"""What is known of a node's value without running the model: that it equals another's, or what it is."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

import torch
from torch import fx
from torch.fx.node import Argument

from ...core.aliases import Raw
from ..compat import private
from ..graph import Operator, called
from ..traits import is_random

_LITERALS = (type(None), bool, int, float, complex, str, slice, torch.dtype, torch.device)


def is_pure(node: fx.Node) -> bool:
    """Whether a call gives the same result whenever its arguments are the same.

    Other libraries' operators may keep state, so only ATen's count.
    """
    if getattr(node.target, "namespace", "") != "aten":
        return called(node) == "getitem"
    return not is_random(node) and "empty" not in called(node)


def call_key(op: Operator, args: Sequence[Raw], kwargs: Mapping[str, Raw]) -> Hashable:
    """Equal for two calls of one operator on the same operands, which is the basis of value numbering.

    Operands are whatever stands for a value, such as nodes or their numbers. Literals go by their text, as
    Python takes 1, 1.0 and True to be equal, and NaN to differ from itself.
    """

    def key(value: Raw) -> Hashable:
        if isinstance(value, (list, tuple)):
            return tuple(map(key, value))
        if isinstance(value, Mapping):
            return frozenset((name, key(item)) for name, item in value.items())
        return repr(value) if isinstance(value, _LITERALS) else value

    return op, key(args), key(kwargs)


def same_value(a: Argument, b: Argument, depth: int = 4) -> bool:
    """Whether two arguments are one value, though perhaps computed twice, as in `x[x < 0] = -x[x < 0]`.

    Only the last `depth` calls of each are compared.
    """

    def key(node: fx.Node, depth: int) -> Hashable:
        if not depth or not is_pure(node):
            return node
        return call_key(node.target, *fx.map_arg((node.args, node.kwargs), lambda x: key(x, depth - 1)))

    first, second = (call_key("", [fx.map_arg(x, lambda node: key(node, depth))], {}) for x in (a, b))
    return first == second


def ancestors(
    nodes: Iterable[fx.Node], is_leaf: Callable[[fx.Node], bool] = lambda _: False
) -> list[fx.Node]:
    """These nodes and all that they are computed from, in the graph's order. The search ends at a leaf."""
    found, pending = set[fx.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if is_leaf(node) else node.all_input_nodes
    return sorted(found)


def evaluate(wanted: Collection[fx.Node], known: Callable[[fx.Node], Raw | None]) -> dict[fx.Node, Raw]:
    """The real values of some nodes, from those that are `known`. It gives None for a node to be computed.

    What is computed on the way is freed after its last use, as it may be as large as a weight.
    """
    nodes = ancestors(wanted, lambda node: known(node) is not None)
    calls = [node for node in nodes if known(node) is None]
    uses = collections.Counter(source for node in calls for source in node.all_input_nodes)
    values: dict[fx.Node, Raw] = {}

    def read(node: fx.Node) -> Raw:
        return values[node] if node in values else known(node)

    with torch.no_grad(), private.disable_current_modes():
        for node in calls:
            args, kwargs = fx.map_arg((node.args, node.kwargs), read)
            values[node] = node.target(*args, **kwargs)
            uses.subtract(node.all_input_nodes)
            for source in node.all_input_nodes:
                if not uses[source] and source not in wanted:
                    values.pop(source, None)
    return {node: read(node) for node in wanted}
