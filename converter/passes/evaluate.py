"""Run a graph in PyTorch one node at a time, in fp32, holding only the tensors that are still needed."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx
from torch.fx.node import Argument

from ..core.errors import InputError
from ..ir.compat import private
from ..ir.graph import HALF_DTYPES, attribute, op_name, origin, val
from ..ir.ops.kv_cache import UPDATE_CACHE

#: Computes a node, given a way to read the nodes before it.
Compute = Callable[[fx.Node, Callable[[fx.Node], Argument]], Argument]


def widen(value: Argument) -> Argument:
    """Half-precision tensors and dtypes as fp32."""
    if isinstance(value, (list, tuple)):
        return [widen(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


def needs_own_dtype(node: fx.Node) -> bool:
    """Whether a node reinterprets bits, writes a cache, or holds graphs whose dtypes are fixed."""
    return node.target in (torch.ops.aten.view.dtype, UPDATE_CACHE) or isinstance(
        node.target, private.HigherOrderOperator
    )


def in_fp32(node: fx.Node, read: Callable[[fx.Node], Argument]) -> Argument:
    """The result of one call."""

    def own(source: fx.Node) -> Argument:
        value = read(source)
        return value.to(val(source).dtype) if isinstance(value, torch.Tensor) else value

    if needs_own_dtype(node):
        args, kwargs = fx.map_arg((node.args, node.kwargs), own)
    else:
        args, kwargs = fx.map_arg((node.args, node.kwargs), read)
        args, kwargs = widen(args), {name: widen(value) for name, value in kwargs.items()}
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return widen(node.target(*args, **kwargs))
    except (RuntimeError, IndexError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{op_name(node)} fails in PyTorch ({cause}) {origin(node)}") from None


class Run:
    """Iterating computes each node and yields it. Its entry in `values` may then be replaced."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Iterable[torch.Tensor],
        compute: Compute = in_fp32,
        keeps_outputs: bool = True,
    ) -> None:
        self._graph, self._compute, self._keeps_outputs = module.graph, compute, keeps_outputs
        self.values: dict[fx.Node, Argument] = dict(zip(self._graph.find_nodes(op="placeholder"), inputs))
        self._start: fx.Node | None = None

    def branch(self, node: fx.Node, compute: Compute) -> Run:
        """A run that goes on in another way from `node`, which this one has just yielded."""
        made = copy.copy(self)
        made.values, made._compute, made._start = dict(self.values), compute, node.next
        return made

    def read(self, node: fx.Node) -> Argument:
        return widen(attribute(node) if node.op == "get_attr" else self.values[node])

    def __iter__(self) -> Iterator[fx.Node]:
        users = (node for node in self._graph.nodes if self._keeps_outputs or node.op != "output")
        last_user = {source: node for node in users for source in node.all_input_nodes}
        for node in itertools.dropwhile(lambda node: self._start not in (None, node), self._graph.nodes):
            if node.op in ("get_attr", "output"):
                continue
            if node.op != "placeholder":
                self.values[node] = self._compute(node, self.read)
            yield node
            for source in node.all_input_nodes:
                if last_user[source] is node:
                    self.values.pop(source, None)

    def outputs(self) -> list[torch.Tensor]:
        for _ in self:
            pass
        return [self.read(node) for node in self._graph.output_node().args[0]]
