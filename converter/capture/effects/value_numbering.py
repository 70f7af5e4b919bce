"""Value numbering across several calls in one graph: equal numbers prove that two calls compute the same."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Hashable, Mapping, Sequence

import sympy
import torch
from torch import fx, nn

from ...core.aliases import Raw
from ...ir.analysis.values import ancestors, call_key, evaluate
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, arguments, attribute, called, val
from ...ir.traits import Access, is_random, traits

_LIBRARY = torch.library.Library("trt_converter_calls", "DEF")
_LIBRARY.define("given(Tensor x, int call) -> Tensor")
torch.library.register_fake("trt_converter_calls::given", lambda x, call: torch.empty_like(x), lib=_LIBRARY)
#: A tensor like `x`, whose values only the call of that number knows.
given = torch.ops.trt_converter_calls.given.default

#: What these make for a size starts with what they make for any smaller size.
_EXTENDING = {"arange", "zeros", "ones", "empty", "full", "eye", "new_zeros", "new_ones", "reshape", "expand"}
_LIKE = ("full_like", "ones_like")
_BY_POSITION = {"triu", "tril", "repeat", "repeat_interleave", "embedding"}
_PRODUCTS = {"outer", "einsum", "matmul", "mm", "bmm", "linear"}
_MOVES = (Access.POINTWISE, Access.PERMUTE, Access.BROADCAST, Access.STACK, Access.CONCAT)


class ValueNumbering:
    def __init__(self, graph: fx.Graph, axes: Mapping[sympy.Symbol, str]) -> None:
        """`axes` has the model's axis for each symbol. Calls at other sizes have symbols of their own."""
        self._axes = {
            symbol: sympy.Symbol(axis, integer=True, positive=True) for symbol, axis in axes.items()
        }
        self._table: dict[Hashable, int] = {}
        self._constant = functools.cache(self._read_constant)
        self._folded: dict[fx.Node, int] = {}
        #: For each node, the call that made it.
        self._calls: dict[fx.Node, int] = {}
        call = 0
        for node in graph.nodes:
            if called(node) in ("new_full", "new_ones", "new_zeros"):  # which read only their operand's dtype
                maker = getattr(torch.ops.aten, called(node).removeprefix("new_")).default
                node.target, node.args, node.kwargs = maker, node.args[1:], {"dtype": val(node).dtype}
            self._calls[node] = call = node.args[1] if node.target is given and node.args[1] >= 0 else call

    def fold(self) -> None:
        """From now on, number by its value whatever follows from constants and the examples' sizes."""
        leaves = {node: val(node).node.hint for node in self._calls if self._is_size(node)}
        leaves |= {node: attribute(node) for node in self._calls if node.op == "get_attr"}
        fixed = set(leaves)
        for node in self._calls:
            if node.op == "call_function" and fixed.issuperset(node.all_input_nodes) and not is_random(node):
                fixed.add(node)
        values = evaluate(
            [n for n in self._calls if n in fixed and not fixed.issuperset(n.users)], leaves.get
        )
        known: list[Raw] = []
        for node, value in values.items():
            if not isinstance(value, (nn.Parameter, nn.Module)):
                index = next((i for i, other in enumerate(known) if _close(value, other)), len(known))
                self._folded[node], known[index:] = index, known[index:] or [value]

    def of(self, results: Sequence[fx.Node], call: int, own: set[sympy.Symbol]) -> list[int] | None:
        """The numbers of one call's results. None if they depend on the sizes of another call."""
        nodes = ancestors(results, lambda n: n.target is given or n in self._folded or self._is_size(n))
        if not self._folded and not _only_starts(nodes, results, self._axes.keys() - own):
            return None
        return self._number(nodes, results, call)

    def _number(self, nodes: Sequence[fx.Node], results: Sequence[fx.Node], call: int | None) -> list[int]:
        numbers: dict[fx.Node, str] = {}
        counts = collections.Counter[object]()
        for node in nodes:
            key: Hashable
            if node.target is given:
                key = "input", (node.args[0] if node.args[1] == call else node).name
            elif node in self._folded:
                key = "value", self._folded[node]
            elif node.op == "placeholder":
                key = "operand", len(numbers)
            elif node.op == "get_attr":
                key = self._constant(node)
            elif call is not None and self._is_size(node):
                key = self._size(val(node))
            elif called(node) in ("zeros", "new_zeros", "zeros_like") and self._has_own_shape(node):
                key = "zeros", val(node).dtype, *map(self._size, val(node).shape)
            elif called(node) in _LIKE and self._has_own_shape(node):
                filling = fx.map_arg(arguments(node).get("fill_value"), numbers.__getitem__)
                key = called(node), repr(filling), val(node).dtype, *map(self._size, val(node).shape)
            else:
                key = call_key(node.target, *fx.map_arg((node.args, node.kwargs), numbers.__getitem__))
                if is_random(node):
                    counts[key] += 1
                    key = key, counts[key] if self._calls.get(node, call) == call else node.name
            numbers[node] = f"%{self._table.setdefault(key, len(self._table))}"
        return [int(numbers[node][1:]) for node in results]

    def _is_size(self, node: fx.Node) -> bool:
        return isinstance(val(node), SYMBOLIC) and _symbols(val(node)) <= self._axes.keys()

    def _has_own_shape(self, node: fx.Node) -> bool:
        """A length from data has a new symbol in each call."""
        return all(_symbols(size) <= self._axes.keys() for size in val(node).shape)

    def _size(self, size: object) -> str:
        return str(size.node.expr.xreplace(self._axes) if isinstance(size, SYMBOLIC) else size)

    def _read_constant(self, node: fx.Node) -> Hashable:
        value = attribute(node)
        if isinstance(value, fx.GraphModule):
            *nodes, output = value.graph.nodes
            return tuple(self._number(nodes, private.tree_leaves(output.args), None))
        if isinstance(value, nn.Parameter) or value.layout != torch.strided or value.is_quantized:
            return node.name
        data = value.detach().resolve_conj().reshape(-1).contiguous().view(torch.uint8).numpy()
        return value.dtype, value.shape, hashlib.sha1(data).digest()


def _close(a: Raw, b: Raw) -> bool:
    """A cache may have been filled on a GPU, which rounds otherwise."""
    try:
        torch.testing.assert_close(a, b, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def _symbols(size: object) -> set[sympy.Symbol]:
    return size.node.expr.free_symbols if isinstance(size, SYMBOLIC) else set()


def _only_starts(nodes: Sequence[fx.Node], results: Sequence[fx.Node], foreign: set[sympy.Symbol]) -> bool:
    """Whether other calls' sizes only say how long a table is, of which this call reads the start."""
    tables: set[fx.Node] = set()

    def long_axes(node: fx.Node) -> list[int]:
        return [axis for axis, size in enumerate(val(node).shape) if _symbols(size) & foreign]

    def sized(argument: object) -> bool:
        return any(_symbols(leaf) & foreign for leaf in private.tree_leaves(val(argument)))

    for node in nodes if foreign else ():
        operands = [operand for operand in node.all_input_nodes if operand in tables]
        if isinstance(val(node), SYMBOLIC) and not operands:
            continue
        if node.target is given or not (operands or sized(node.all_input_nodes)):
            continue
        if not isinstance(val(node), torch.Tensor):
            return False
        name, access, axes = called(node), traits(node).access, long_axes(node)
        if sized(node.all_input_nodes):
            sizes = ("end", "size", "shape", "n", "m")
            if name not in _EXTENDING or any(sized(v) for k, v in arguments(node).items() if k not in sizes):
                return False
        if name in ("slice", "select", "slice_scatter", "select_scatter"):
            named = arguments(node)
            along = named["dim"] % val(node.args[0]).ndim
            if along in (long := long_axes(node.args[0])):
                ends = [named.get(end) or 0 for end in ("start", "end", "index")]
                if "scatter" in name or any(isinstance(end, int) and end < 0 for end in ends):
                    return False
                if long == [along] and (name == "select" or isinstance(named["end"], fx.Node) or not axes):
                    continue
        elif access is Access.RESHAPE and operands:
            leading = [
                [str(n) for n in val(x).shape[: max(long_axes(x), default=-1) + 1]] for x in (node, *operands)
            ]
            if len({tuple(size for size in sizes if size != "1") for sizes in leading}) > 1:
                return False
        elif name in _PRODUCTS:
            if len(axes) != sum(len(long_axes(x)) for x in private.tree_leaves(node.args) if x in tables):
                return False
        elif access not in _MOVES and name not in _BY_POSITION | _EXTENDING:
            return False
        if not axes or (access is Access.CONCAT and any(long_axes(x) != axes for x in operands)):
            return False
        if not all(val(node).shape[axis].node.expr.is_Symbol for axis in axes):
            return False
        tables.add(node)
    return not tables.intersection(results)
