"""Puts the matrix work in an arm of a branch into a TensorRT conditional, so that it runs only when taken.

Capture turns a Python branch into a select between the results of both arms:

    y = where(c, relu(linear(x)), x)    becomes    y = where(c, (relu(linear(x)) if c else zeros), x)

A node's *guard* is the set of conditions under which its result is used. Above, it is `c` for `linear` and
`relu`, and empty for `x`. An arm inside another has both their conditions as its guard, so conditionals are
never nested, which TensorRT-RTX cannot build for dynamic shapes. Arms with no matrix work stay selects: a
conditional makes the host wait for the GPU, which costs more than they do.
"""

from __future__ import annotations

import collections
import functools
import graphlib
import heapq
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import fx

from ....core.aliases import TrtObject
from ....core.options import Options
from ....ir.compat import private
from ....ir.graph import SYMBOLIC, called, val
from ....ir.ops.kv_cache import UPDATE_CACHE
from ....ir.traits import Access, is_matrix, traits
from ..layers import full
from ..tensor import BYTES, Net, Tensor, Value

aten = torch.ops.aten

#: Each item is a node that gives one bool, and the value that it must have.
Guard = frozenset[tuple[fx.Node, bool]]
_ALWAYS: Guard = frozenset()


def skippable(graph: fx.Graph, options: Options) -> dict[fx.Node, Guard]:
    """For the nodes that go into conditionals, when they must run.

    Under a budget there are none, as tiles take the layers of both arms together.
    """
    if not options.skips_arms or options.memory_budget is not None or options.gpu_budget is not None:
        return {}
    needed: dict[fx.Node, Guard] = {}
    for node in reversed(graph.nodes):
        uses = [needed[user] | _picks(user, node) for user in node.users if not _reads_only_shape(user)]
        needed[node] = frozenset.intersection(*uses) if uses and _can_be_skipped(node) else _ALWAYS
    costly = {guard for node, guard in needed.items() if guard and _is_costly(node)}
    # A light arm runs whenever the costly one around it does.
    found = {node: _ALWAYS.union(*filter(guard.issuperset, costly)) for node, guard in needed.items()}
    return {node: guard for node, guard in found.items() if guard and _adds_layers(node)}


def _adds_layers(node: fx.Node) -> bool:
    return node.op == "call_function" and not isinstance(val(node), SYMBOLIC)


def _is_costly(node: fx.Node) -> bool:
    return is_matrix(node) and traits(node).access is not Access.LOOKUP


def _reads_only_shape(node: fx.Node) -> bool:
    return called(node).startswith("sym_") and isinstance(node.target, private.OpOverload)


def _picks(user: fx.Node, node: fx.Node) -> Guard:
    """The condition on which `user`, if it is a select with one flag for all elements, takes `node`."""
    if user.target is not aten.where.self or user.args.count(node) > 1 or node is user.args[0]:
        return _ALWAYS
    flag = user.args[0]
    if val(flag).ndim:
        return _ALWAYS
    # Each select of one branch has a tensor of its own, made from the same number.
    shared = flag.target is aten.scalar_tensor.default and isinstance(flag.args[0], fx.Node)
    return frozenset([(flag.args[0] if shared else flag, node is user.args[1])])


def _can_be_skipped(node: fx.Node) -> bool:
    """Not so a write to the cache, or a number that may be a size, which must be valid on every call."""
    if isinstance(val(node), SYMBOLIC):
        users = node.users
        return all(u.target is aten.scalar_tensor.default or _is_skipped_number(u) for u in users)
    return node.op != "placeholder" and node.target is not UPDATE_CACHE


def _is_skipped_number(node: fx.Node) -> bool:
    return isinstance(val(node), SYMBOLIC) and _can_be_skipped(node)


@dataclass(eq=False)
class _Conditional:
    """Nodes of one guard. Once a result is read from outside, later nodes go into another."""

    guard: Guard
    layer: TrtObject
    is_read: bool = False
    entered: dict[Tensor, Tensor] = field(default_factory=dict)
    exported: dict[Tensor, Tensor] = field(default_factory=dict)


class Conditionals:
    """The values of a graph's nodes, as the conditional that each reader is in, or none, must see them."""

    def __init__(self, net: Net, values: dict[fx.Node, Value], guarded: Mapping[fx.Node, Guard]) -> None:
        self._net, self._values, self._guards = net, values, guarded
        self._open: dict[Guard, _Conditional] = {}
        self._homes: dict[fx.Node, _Conditional] = {}

    def order(self, graph: fx.Graph) -> Iterator[fx.Node]:
        """The graph's nodes, each after its inputs and the conditions of its guard.

        Nodes of one guard follow each other where they can, and then share a conditional.
        """
        nodes = list(graph.nodes)
        position = {node: index for index, node in enumerate(nodes)}
        sorter = graphlib.TopologicalSorter(
            {node: [*node.all_input_nodes, *(flag for flag, _ in self._sorted(node))] for node in nodes}
        )
        sorter.prepare()
        ready: dict[Guard, list[int]] = collections.defaultdict(list)
        guard = _ALWAYS
        for _ in nodes:
            for node in sorter.get_ready():
                heapq.heappush(ready[self._guards.get(node, _ALWAYS)], position[node])
            if not guard or not ready[guard]:
                guard = min(filter(ready.get, ready), key=lambda guard: ready[guard][0])
            yield (node := nodes[heapq.heappop(ready[guard])])
            sorter.done(node)

    def _sorted(self, node: fx.Node) -> list[tuple[fx.Node, bool]]:
        return sorted(self._guards.get(node, _ALWAYS), key=lambda item: (item[0].name, item[1]))

    def place(self, node: fx.Node) -> Mapping[fx.Node, Value]:
        """Decide where a node goes, and give the values as it must read them."""
        if not self._guards:
            return self._values
        if (guard := self._guards.get(node)) is None:
            return _View(self, None)
        if guard not in self._open or self._open[guard].is_read:
            flags = [
                (self._net.constant(self.read(flag, None), torch.bool), wanted)
                for flag, wanted in self._sorted(node)
            ]
            layer = self._net.layer("if_conditional")
            layer.set_condition(functools.reduce(operator.and_, (f if on else ~f for f, on in flags)).trt)
            self._open[guard] = _Conditional(guard, layer)
        self._homes[node] = self._open[guard]
        return _View(self, self._open[guard])

    def read(self, node: fx.Node, reader: _Conditional | None) -> Value:
        value, home = self._values[node], self._homes.get(node)
        if home is not reader and home is not None:
            value = private.tree_map_only(Tensor, functools.partial(self._export, home), value)
        if home is not reader and reader is not None:
            value = private.tree_map_only(Tensor, functools.partial(self._enter, reader), value)
        return value

    def _enter(self, conditional: _Conditional, x: Tensor) -> Tensor:
        """TensorRT skips only what reads an input of the conditional. Weights have to stay constants."""
        if x.value is None and x not in conditional.entered:
            layer = conditional.layer.add_input(_wide(x).trt)
            conditional.entered[x] = self._like(x, layer)
        return conditional.entered.get(x, x)

    def _export(self, conditional: _Conditional, x: Tensor) -> Tensor:
        if x.value is None and x not in conditional.exported:
            conditional.is_read = True
            layer = conditional.layer.add_output(_wide(x).trt, full(x.shape, 0, _wide(x).dtype).trt)
            conditional.exported[x] = self._like(x, layer)
        return conditional.exported.get(x, x)

    def _like(self, x: Tensor, layer: TrtObject) -> Tensor:
        made = self._net.output(layer, x.shape)
        return made.as_bytes(x.dtype) if x.dtype in BYTES else made


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.int32) if x.dtype in BYTES else x


@dataclass(frozen=True)
class _View(Mapping[fx.Node, Value]):
    conditionals: Conditionals
    reader: _Conditional | None

    def __getitem__(self, node: fx.Node) -> Value:
        return self.conditionals.read(node, self.reader)

    def __iter__(self) -> Iterator[fx.Node]:
        return iter(self.conditionals._values)

    def __len__(self) -> int:
        return len(self.conditionals._values)
