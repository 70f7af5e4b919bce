"""The graph that a running trace adds to: what came after a mark can be read, and taken back."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, track_tensor_tree

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ..compat import private
from ..graph import SYMBOLIC, Symbolic, called, val
from ..symbolic.integer_forms import as_number

#: For each tensor, the tracer's note of the node that stands for it. A constant has none at first.
Slots = list[tuple[torch.Tensor, object]]


def switches_mode(function: object) -> bool:
    """Whether it begins or ends a block such as `no_grad`. Those nodes stay, so that they come in pairs."""
    return function in (private.set_grad_enabled, private.enter_autocast, private.exit_autocast)


def numbers_in(value: Raw) -> list[Symbolic]:
    """The symbolic numbers in a result, and in the shapes of its tensors."""
    leaves = private.tree_leaves(value)
    parts = (part for leaf in leaves for part in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]))
    return [part for part in parts if isinstance(part, SYMBOLIC)]


@dataclass(frozen=True)
class Mark:
    last: fx.Node
    symbols: dict[sympy.Basic, object]


class Tape:
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.tracer, self.inputs = get_proxy_mode().tracer, inputs
        self.graph: fx.Graph = self.tracer.graph
        self.fake_mode = torch.empty(0).fake_mode if not inputs else inputs[0].fake_mode

    def mark(self) -> Mark:
        return Mark(next(iter(reversed(self.graph.nodes))), dict(self.tracer.sympy_expr_tracker))

    def since(self, mark: Mark) -> list[fx.Node]:
        found: list[fx.Node] = []
        for node in reversed(self.graph.nodes):
            if node is mark.last:
                return found[::-1]
            found.append(node)
        raise AssertionError("a mark was erased")

    def slots(self, tensors: Iterable[object]) -> Slots:
        """A call that gives back its argument, as one in place does, makes its own node stand for that."""
        tracker = self.tracer.tensor_tracker
        return [(t, tracker.get(t)) for t in tensors if isinstance(t, torch.Tensor)]

    def restore(self, mark: Mark, slots: Slots) -> None:
        """Have the tracer refer to what it did at `mark`."""
        for tensor, slot in reversed(slots):
            if slot is None:
                self.tracer.tensor_tracker.pop(tensor, None)
            else:
                self.tracer.tensor_tracker[tensor] = slot
        self.tracer.sympy_expr_tracker.clear()
        self.tracer.sympy_expr_tracker.update(mark.symbols)

    def erase(self, nodes: Sequence[fx.Node]) -> None:
        """Sizes of older tensors stay, as the tracer makes each one's node only once."""
        gone: set[fx.Node] = set()
        for node in nodes:
            lasting = switches_mode(node.target) or is_size(node)
            if not lasting or not gone.isdisjoint(node.all_input_nodes):
                gone.add(node)
        self.forget_symbols(nodes)
        for node in reversed(nodes):
            if node in gone:
                # PyTorch may since have compared the sizes of its tensor, and left nodes that nothing reads.
                for user in [user for user in node.users if is_size(user) and not user.users]:
                    self.graph.erase_node(user)
                self.graph.erase_node(node)

    def forget_symbols(self, nodes: Sequence[fx.Node]) -> None:
        """PyTorch would give a repeated call the symbol for data that one of these nodes has."""
        self.fake_mode.epoch += any(node.meta.get("unbacked_bindings") for node in nodes)

    def node_of(self, tensor: torch.Tensor) -> fx.Node | None:
        slot = self.tracer.tensor_tracker.get(tensor)
        return None if slot is None else slot.proxy.node

    def value_of(self, node: fx.Node) -> Raw:
        """Something to pass to an operator, so that its call reads `node`."""
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self.tracer.root)
        with private.disable_current_modes(), private.DisableTorchFunction():
            tensor = private.tree_map_only(torch.Tensor, torch.Tensor.detach, val(node))  # or a list of them
        before = dict(node.meta)
        track_tensor_tree(tensor, fx.Proxy(node, self.tracer), constant=None, tracer=self.tracer)
        node.meta = before
        return tensor

    def number(self, expression: sympy.Basic) -> Raw:
        """An expression as a number that the tracer can follow."""
        known = {size.node.expr: size for size in numbers_in(self.inputs)}
        for node in self.graph.nodes if not expression.free_symbols <= known.keys() else ():
            if node.meta.get("unbacked_bindings"):
                known = {size.node.expr: size for size in numbers_in(val(node))} | known
        if not expression.free_symbols <= known.keys():
            raise Unsupported(f"the number {expression} is not known there")
        return as_number(expression, known)

    def renew(self, number: Symbolic) -> None:
        """Have the tracer work out a number anew, as it may have been read from a node that is gone."""
        made, tracker = self.number(number.node.expr), self.tracer.symnode_tracker
        if isinstance(made, SYMBOLIC):
            tracker[number] = tracker[made]


def calls_in(nodes: Sequence[fx.Node]) -> list[object]:
    """Some nodes as a flat list that another run's can be compared with. Layout is left out."""
    labels: dict[fx.Node, object] = {}
    found: list[object] = []

    def label(node: fx.Node) -> object:
        if node.op == "get_attr" and node in nodes:  # each run makes its own literals
            return "literal"
        return val(node) if is_size(node) else labels.get(node, node)

    for node in nodes:
        if node.op == "placeholder":
            labels[node] = f"input {len(labels)}"
        elif node.op == "output":
            found += private.tree_leaves(fx.map_arg(node.args, label))
        elif called(node) in ("alias", "clone", "contiguous"):
            labels[node] = label(node.args[0])
        elif node.op == "call_function" and not is_size(node) and not switches_mode(node.target):
            leaves, layout = private.tree_flatten(fx.map_arg((node.args, node.kwargs), label))
            labels[node] = f"call {len(found)}"
            found += [node.target, layout, *leaves]
    return found


def is_size(node: fx.Node) -> bool:
    """Whether a node's result is a number that its expression says all about."""
    return isinstance(val(node), (*SYMBOLIC, int, float)) and not node.meta.get("unbacked_bindings")
