"""What one arm of a branch computed, as pure terms. A term that both arms compute is one object."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import sympy
import torch
from torch import fx

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ...ir import meta
from ...ir.analysis.alias import DROPOUTS, changes_only_metadata, viewed
from ...ir.analysis.layout_dependence import strided
from ...ir.analysis.values import call_key
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Operator, arguments, called, same_shape, val, written_arguments
from ...ir.meta import Origin
from ...ir.symbolic.shape_env import expression_of, from_data
from ...ir.traits import is_matrix, is_random
from ...ir.transforms.checkpoint import Tape, is_size, numbers_in, switches_mode
from ...ir.transforms.functionalize import functionalize

aten = torch.ops.aten

_COPIES = ("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "lift_fresh")
#: As one `reshape` to the shape that they gave, which needs no particular layout and has no -1.
_RESHAPES = ("view", "_unsafe_view", "reshape", "view_as", "reshape_as")


@dataclass(frozen=True)
class Requirement:
    condition: sympy.Basic
    place: Origin
    #: Why other sizes are refused, unless the model itself fails on them.
    reason: str = ""


@dataclass(eq=False, repr=False)
class Term:
    """A call whose arguments are terms, sympy's expressions and literals; or a node before the branch."""

    node: fx.Node
    target: Operator | None = None
    args: tuple[Raw, ...] = ()
    kwargs: dict[str, Raw] = field(default_factory=dict)
    #: Its fake value on each arm that computes it.
    values: dict[Arm, Raw] = field(default_factory=dict)
    #: Where within each of those arms its value is used.
    taken: dict[Arm, sympy.Basic] = field(default_factory=dict)

    def leaves(self) -> list[Raw]:
        return private.tree_leaves((self.args, self.kwargs))


@dataclass(eq=False)
class Arm:
    condition: sympy.Basic
    requirements: list[Requirement]
    results: list[Term] = field(default_factory=list)
    #: The new contents of older tensors.
    writes: dict[Term, Term] = field(default_factory=dict)
    assertions: list[Term] = field(default_factory=list)


class Terms:
    """The terms of both arms. Equal calls on equal operands are one term, which is value numbering."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._known: dict[Hashable, Term] = {}
        #: The matrix products and convolutions, in order.
        self.costly: dict[Term, None] = {}
        #: The term that first gives each number that depends on data.
        self.sources: dict[sympy.Symbol, Term] = {}
        #: The second arm's symbols, where the first has the same number under another.
        self.renamed: dict[sympy.Symbol, sympy.Basic] = {}

    def read(self, arm: Arm, nodes: Sequence[fx.Node], results: Sequence[fx.Node]) -> None:
        """Turn the nodes that an arm made into terms, and note its results, writes and assertions
        in `arm`.
        """
        nodes = [node for node in nodes if node.op != "get_attr" and not switches_mode(node.target)]
        ends = [*results, *(node for node in nodes if called(node) == "_assert_async")]
        own = {s for node in nodes for s in node.meta.get("unbacked_bindings") or ()}
        graph, older, written = self._pure(nodes, ends)
        terms: dict[fx.Node, Raw] = {new: self.older(arm, old) for new, old in older.items()}
        for node in graph.nodes:
            if node.op == "call_function":
                terms[node] = self._term(arm, node, terms, own)
        found = [terms[node] for node in graph.output_node().args[0]]
        arm.results, arm.assertions = found[: len(results)], found[len(results) : len(ends)]
        arm.writes = {terms[list(older)[index]]: new for index, new in zip(written, found[len(ends) :])}

    def _pure(
        self, nodes: list[fx.Node], ends: list[fx.Node]
    ) -> tuple[fx.Graph, dict[fx.Node, fx.Node], list[int]]:
        """A graph with no writes, the node behind each of its inputs, and which of those were written."""
        graph, inside = fx.Graph(), set(nodes)
        copies: dict[fx.Node, fx.Node] = {}
        older: list[fx.Node] = []
        impure = bool(strided(nodes)) or any(written_arguments(node.target) for node in nodes)

        def copied(node: fx.Node) -> fx.Node:
            if node in copies:
                return copies[node]
            if node in inside and changes_only_metadata(node) and node.args[0] not in inside:
                raise Unsupported("one side changes the shape of a tensor in place")
            source = None if node in inside or not impure else _shared(node)
            if source and (node.target in DROPOUTS or written_arguments(node.target)):
                if changes_only_metadata(node):
                    copies[node] = graph.node_copy(node, copied)
                else:
                    copies[node] = copied(source)
            elif source or node in inside:  # an older view is taken anew, so that a write reaches its base
                copies[node] = graph.node_copy(node, copied)
            else:
                older.append(node)
                copies[node] = graph.placeholder(node.name)
                meta.inherit(copies[node], node, self._value(node))
            return copies[node]

        for node in nodes:
            copied(node)
        graph.output(tuple(map(copied, ends)))
        written: list[int] = []
        if impure:
            with private.disable_current_modes(), private.DisableTorchFunction():
                graph, written = functionalize(graph)
        return graph, dict(zip(graph.find_nodes(op="placeholder"), older)), written

    def _value(self, node: fx.Node) -> Raw:
        if node.op != "get_attr" or not isinstance(found := self.tape.value_of(node), torch.Tensor):
            return val(node)
        with private.disable_current_modes(), private.DisableTorchFunction():  # a view is made anew
            return self.tape.fake_mode.from_tensor(found, static_shapes=True)

    def older(self, arm: Arm, node: fx.Node) -> Raw:
        """The term for a node from before the branch, or the expression if the node is a number."""
        if isinstance(value := self._value(node), (*SYMBOLIC, int, float)):
            return expression_of(value)
        key: Hashable = node
        if node.op == "get_attr":  # each arm makes its own literals, such as torch.tensor([1, 2])
            found = self.tape.value_of(node)
            with private.disable_current_modes(), private.DisableTorchFunction():
                small = type(found) is torch.Tensor and found.numel() <= 64
                key = (found.dtype, found.shape, repr(found.tolist())) if small else id(found)
        term = self._known.setdefault(key, Term(node))
        term.values[arm] = value
        return term

    def _term(self, arm: Arm, node: fx.Node, terms: dict[fx.Node, Raw], own: set[sympy.Symbol]) -> Raw:
        value, name = val(node), called(node)
        fresh = [s for s in dict.fromkeys(map(symbol_of, numbers_in(value))) if s in own]
        fresh = [s for s in fresh if s not in self.sources and s not in self.renamed]
        if is_size(node) and not fresh:
            return self.expression(value)
        if name in _COPIES or (node.target in DROPOUTS and not arguments(node)["train"]):
            return terms[node.args[0]]
        if node.target is aten.copy.default and _alike(value, val(node.args[1])):  # from a write in place
            return terms[node.args[1]]
        target, (args, kwargs) = node.target, fx.map_arg((node.args, node.kwargs), terms.__getitem__)
        if name in _RESHAPES and target is not aten.view.dtype:
            target, args, kwargs = (
                aten.reshape.default,
                (args[0], list(map(self.expression, value.shape))),
                {},
            )
        args, kwargs = _plain(args), dict(zip(kwargs, _plain(tuple(kwargs.values()))))
        # The number of results counts too, as `unbind` gives one tensor for each row.
        key = call_key(target, args, kwargs), len(private.tree_leaves(value))
        term = Term(node, target, args, kwargs)
        if not is_random(node):
            term = self._known.setdefault(key, term)
        for first in itertools.islice(term.values.values(), 1):
            pairs = zip(numbers_in(value), numbers_in(first))
            self.renamed |= {symbol_of(new): symbol_of(old) for new, old in pairs if symbol_of(new) in fresh}
        self.sources |= {symbol: term for symbol in fresh if symbol not in self.renamed}
        term.values.setdefault(arm, value)
        taken = meta.TAKEN.get(node)
        term.taken[arm] = term.taken.get(arm, sympy.false) | (sympy.true if taken is None else taken)
        if is_matrix(node):
            self.costly[term] = None
        return term

    def share_older(self, arms: Sequence[Arm]) -> None:
        """Mark the terms from before the branch as valid on both arms, also those that only one arm reads."""
        for term in self._known.values():
            if term.target is None:
                term.values = dict.fromkeys(arms, next(iter(term.values.values())))

    def expression(self, number: Raw) -> sympy.Basic:
        return expression_of(number).xreplace(self.renamed)


def symbol_of(number: Raw) -> sympy.Symbol | None:
    """The symbol that a number is, if that stands for something found in data."""
    expression = private.original_expression(number) if isinstance(number, SYMBOLIC) else None
    return expression if expression is not None and expression.is_Symbol and from_data(expression) else None


def _plain(value: Raw) -> Raw:
    """With Python's own lists and integers."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return int(value) if isinstance(value, sympy.Integer) else value


def _alike(a: torch.Tensor, b: Raw) -> bool:
    return isinstance(b, torch.Tensor) and a.dtype == b.dtype and same_shape(a.shape, b.shape)


def _shared(node: fx.Node) -> fx.Node | None:
    return node.args[0] if node.target in DROPOUTS else viewed(node)
