"""Proves that no row of a batch affects another, so that a server may join different users' requests.

Shapes do not show it: `x - x.mean(0)` keeps the batch axis and mixes the rows. So the rows are followed
through the graph. An operator whose access is not known ends the proof, which errs towards not batching.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from ..ir.analysis.axis_independence import keeps_apart
from ..ir.compat import private
from ..ir.graph import SYMBOLIC, Size, called, op_name, origin, val
from ..ir.traits import Access, takes_shape, traits


class _Unproven(Exception):
    pass


@dataclass(frozen=True)
class _Rows:
    """How the axis that holds the batch is laid out: as if it were `(outer, batch, inner)`, flattened."""

    outer: sympy.Expr | int
    inner: sympy.Expr | int


def why_dependent(module: fx.GraphModule) -> str | None:
    """None if every input and output starts with one dynamic axis, along which no row affects another.

    Otherwise the operator at which the proof ends, or nothing if there is no such axis.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    ends = [*inputs, *module.graph.output_node().all_input_nodes]
    batches = {_expression(val(node).shape[0]) if val(node).ndim else None for node in ends}
    if len(batches) != 1 or not isinstance(batch := batches.pop(), sympy.Symbol) or not inputs:
        return ""
    proof = _Proof(batch)
    for node in module.graph.nodes:
        try:
            proof.follow(node)
        except _Unproven:
            return f"{op_name(node)} {origin(node)}".partition("\n")[0].rstrip(":")
    return None


def _expression(size: Size) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.Integer(size)


class _Proof:
    def __init__(self, batch: sympy.Symbol) -> None:
        self._batch = batch
        self._rows: dict[fx.Node, _Rows] = {}
        #: `arange(batch)` and its reshapes. They may only pick each row's own data, as in `x[arange(n), i]`.
        self._numbering: set[fx.Node] = set()

    def follow(self, node: fx.Node) -> None:
        name, access = called(node), traits(node).access
        sources = [source for source in node.all_input_nodes if source in self._rows]
        if access is Access.FILL and sources == list(node.args[:1]):  # which gives only a dtype or a shape
            sources = []
        if name == "repeat" and not sources:  # copies of a constant, such as a detector's queries
            access = Access.BROADCAST
        results = [leaf for leaf in private.tree_leaves(val(node)) if isinstance(leaf, torch.Tensor)]
        if name in ("sym_size", "sym_numel") or not (sources or results):
            return
        if node.target is torch.ops.aten.arange.default and self._varies(val(node.args[0])):
            _require(_expression(val(node.args[0])) == self._batch)
            self._rows[node] = _Rows(1, 1)
            self._numbering.add(node)
            return
        if name != "index" and self._numbering.intersection(sources):
            _require(access is Access.RESHAPE and node.args[0] in self._numbering)
            self._numbering.add(node)
        if node.op == "output":
            return
        if node.target is operator.getitem and sources:
            self._rows[node] = self._rows[sources[0]]
            return
        # The batch size may give a tensor its shape. As a number in the arithmetic it would change every row.
        shapes = takes_shape(node) or access is Access.BROADCAST
        numbers = [
            a for a in val([*node.args, *node.kwargs.values()]) if not (shapes and isinstance(a, list))
        ]
        _require(not any(self._varies(number) for number in private.tree_leaves(numbers)))
        if not sources and not any(self._varies(size) for result in results for size in result.shape):
            return
        widths = {self._place(result)[1] for result in results}
        _require(len(widths) == 1)
        width = widths.pop()
        if node.op == "placeholder" or access is Access.FILL or (access is Access.BROADCAST and not sources):
            self._rows[node] = _Rows(1, width)
            return
        _require(sources)
        if name == "index":
            self._check_indices(*node.args)
        rows = (
            self._reshaped(node.args[0], results[0])
            if access is Access.RESHAPE
            else self._kept(node, sources)
        )
        _require(rows.outer * rows.inner == width)
        self._rows[node] = rows

    def _varies(self, value: object) -> bool:
        return isinstance(value, SYMBOLIC) and self._batch in value.node.expr.free_symbols

    def _place(self, tensor: torch.Tensor) -> tuple[int, sympy.Expr]:
        """The one axis that grows with the batch, and its size for a batch of one."""
        _require(isinstance(tensor, torch.Tensor))
        axes = [axis for axis, size in enumerate(tensor.shape) if self._varies(size)]
        _require(len(axes) == 1)
        width = _expression(tensor.shape[axes[0]]) / self._batch
        _require(self._batch not in width.free_symbols)
        return axes[0], width

    def _reshaped(self, source: fx.Node, result: torch.Tensor) -> _Rows:
        _require(source in self._rows)
        (before, _), (after, width) = self._place(val(source)), self._place(result)
        ahead = math.prod(map(_expression, val(source).shape[:before])) * self._rows[source].outer
        outer = sympy.sympify(ahead) / math.prod(map(_expression, result.shape[:after]))
        _require(outer.is_integer and (width / outer).is_integer)
        return _Rows(outer, width / outer)

    def _check_indices(self, source: fx.Node, indices: list[fx.Node | None]) -> None:
        _require(source not in self._numbering)
        axis = self._place(val(source))[0] if source in self._rows else None
        for position, index in enumerate(indices):
            if index is not None:
                _require(val(index).dtype in (torch.int32, torch.int64))  # A mask may span several axes.
                _require((index in self._numbering) == (position == axis))

    def _kept(self, node: fx.Node, sources: list[fx.Node]) -> _Rows:
        if called(node) != "index":  # whose indices have been checked
            _require(all(keeps_apart(node, source, self._place(val(source))[0]) for source in sources))
        layouts = {self._rows[source] for source in sources}
        _require(len(layouts) == 1)
        return layouts.pop()


def _require(condition: object) -> None:
    if not condition:
        raise _Unproven
