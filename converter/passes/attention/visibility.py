"""Proves facts about a mask from how it is made, for all sizes and inputs.

Where a mask hides every key from a query, PyTorch's attention gives zeros and a softmax gives NaN. Guarding
against that costs kernels, which most masks do not need. An element of the mask is written as a formula of
its indices, in which whatever depends on data is an unknown function:

    arange(n)[None, :] <= arange(n)[:, None]    at (i, j) is    j <= i

That is true at j = i, so every query sees a key.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import fx
from torch.fx.node import Argument

from ...ir.analysis.axis_independence import permutation
from ...ir.graph import arguments, attribute, called, is_constant, same_shape, statically_known, val
from ...ir.symbolic.shape_env import expression_of
from ...ir.traits import Access, Cost, moves, traits

Index = tuple[sympy.Expr, ...]

_ON_INTEGERS: dict[str, Callable[..., sympy.Basic]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "ge": sympy.Ge,
    "gt": sympy.Gt,
    "le": sympy.Le,
    "lt": sympy.Lt,
    "eq": sympy.Eq,
    "ne": sympy.Ne,
}
_ON_TRUTHS: dict[str, Callable[..., sympy.Basic]] = {
    **dict.fromkeys(("__and__", "bitwise_and", "logical_and"), sympy.And),
    **dict.fromkeys(("__or__", "bitwise_or", "logical_or"), sympy.Or),
    **dict.fromkeys(("bitwise_not", "logical_not"), sympy.Not),
}
#: Steps further back than this count as unknown.
_DEPTH = 32


def is_all_true(mask: fx.Node) -> bool:
    return val(mask).dtype is torch.bool and _Elements().exact(mask, _anywhere(mask)) is sympy.true


def hides_no_row(attention: fx.Node, mask: fx.Node) -> bool:
    """Whether each query is sure to see a key: the first, or the one on either diagonal."""
    if is_constant(mask):
        stored = attribute(mask)
        return bool((stored if stored.dtype is torch.bool else stored != -math.inf).any(-1).all())
    queries, keys = (val(x).shape[-2] for x in attention.args[:2])
    *batch, row, _ = _unknowns(max(val(attention).ndim, val(mask).ndim))
    columns = [sympy.Integer(0)]
    if statically_known(queries <= keys):
        columns += [row, row + expression_of(keys - queries)]
    elements = _Elements()
    for column in columns if statically_known(keys > 0) else ():
        index = _broadcast((*batch, row, column), mask)
        if val(mask).dtype is torch.bool and elements.exact(mask, index) is sympy.true:
            return True
        if val(mask).is_floating_point() and elements.least(mask, index) > -math.inf:
            return True
    return False


def _unknowns(count: int) -> Index:
    return tuple(sympy.Dummy(integer=True, nonnegative=True) for _ in range(count))


def _anywhere(node: fx.Node) -> Index:
    return _unknowns(val(node).ndim)


def _is_one(size: int | torch.SymInt) -> bool:
    return statically_known(size == 1)


def _broadcast(index: Sequence[sympy.Expr], operand: Argument) -> Index:
    """Where an operand is read for this element of a pointwise result."""
    shape = val(operand).shape if torch.is_tensor(val(operand)) else ()
    own = index[len(index) - len(shape) :]
    return tuple(sympy.Integer(0) if _is_one(size) else at for at, size in zip(own, shape))


def _through_view(node: fx.Node, index: Index) -> Index | None:
    """The element of its first operand that a view shows here, or None if that is not worked out."""
    access, source = traits(node).access, val(node.args[0]) if node.args else None
    if not isinstance(source, torch.Tensor):
        return None
    if access is Access.BROADCAST:
        return _broadcast(index, node.args[0])
    if access is Access.PERMUTE:
        order = permutation(node.target, source.ndim, node.args[1:])
        return tuple(index[order.index(axis)] for axis in range(source.ndim))
    if access is Access.RESHAPE:  # which adds or drops axes of size 1
        long = [(size, at) for size, at in zip(val(node).shape, index) if not _is_one(size)]
        if same_shape([size for size, _ in long], [size for size in source.shape if not _is_one(size)]):
            return tuple(sympy.Integer(0) if _is_one(size) else long.pop(0)[1] for size in source.shape)
    if access is Access.SLICE and arguments(node)["start"] in (None, 0) and arguments(node)["step"] == 1:
        return index
    return None


def _filled_with(node: fx.Node) -> Argument:
    """The one value of all its elements, if it has one."""
    if is_constant(node):
        values = attribute(node).flatten()
        return values[0].item() if len(values) and (values == values[0]).all() else None
    if traits(node).cost is Cost.FILL and "empty" not in called(node):
        return arguments(node).get("fill_value", int("ones" in called(node)))
    return node.args[0] if called(node) == "scalar_tensor" else None


def _in_triangle(node: fx.Node, index: Index) -> sympy.Basic:
    offset = index[-1] - index[-2] - expression_of(val(arguments(node)["diagonal"]))
    return sympy.Le(offset, 0) if called(node) == "tril" else sympy.Ge(offset, 0)


class _Elements:
    def __init__(self) -> None:
        self.exact, self.least = functools.cache(self._exact), functools.cache(self._least)

    def _exact(self, node: Argument, index: Index, depth: int = _DEPTH) -> sympy.Basic:
        """An element of an int64 or bool tensor, or a number."""
        if not torch.is_tensor(value := val(node)):
            return expression_of(value)
        name, is_bool = called(node), value.dtype is torch.bool

        def operand(source: Argument) -> sympy.Basic:
            return self.exact(source, _broadcast(index, source), depth - 1)

        if isinstance(filled := _filled_with(node), int):
            return sympy.sympify(bool(filled) if is_bool else filled)
        kinds = {_kind(arg) for arg in node.args} if depth and not node.kwargs.get("alpha") else set()
        if name == "arange" and kinds == {int} and value.dtype is torch.int64:
            given = arguments(node)
            return operand(given.get("start", 0)) + index[0] * operand(given.get("step", 1))
        if kinds and (inner := _through_view(node, index)) is not None:
            return self.exact(node.args[0], inner, depth - 1)
        if name in _ON_INTEGERS and kinds == {int}:
            return _ON_INTEGERS[name](*map(operand, node.args))
        if name in _ON_TRUTHS and kinds == {bool}:
            return _ON_TRUTHS[name](*map(operand, node.args))
        if name in ("tril", "triu") and kinds and is_bool:
            return _in_triangle(node, index) & operand(node.args[0])
        by_integers = name == "index" and kinds and {*map(_kind, node.args[1])} == {int}
        if by_integers and len(node.args[1]) == val(node.args[0]).ndim:
            node, index = node.args[0], tuple(map(operand, node.args[1]))
        unknown = sympy.Function(node.name, integer=True)(*index, 0)
        return sympy.Ne(unknown, 0) if is_bool else unknown

    def _least(self, node: Argument, index: Index, depth: int = _DEPTH) -> float:
        """No more than an element of a float tensor, or a number, can be."""
        if not isinstance(node, fx.Node):
            return node
        if not torch.is_tensor(value := val(node)) or not value.is_floating_point() or not depth:
            return -math.inf
        name = called(node)

        def operand(source: Argument) -> float:
            return self.least(source, _broadcast(index, source), depth - 1)

        def either(condition: sympy.Basic, a: Argument, b: Argument) -> float:
            sides = [a] if condition is sympy.true else [b] if condition is sympy.false else [a, b]
            return min(map(operand, sides))

        if is_constant(node):
            least = attribute(node).min().item() if value.numel() else 0.0
        elif isinstance(filled := _filled_with(node), (int, float)):
            least = filled
        elif name == "where" and len(node.args) == 3 and _kind(node.args[0]) is bool:
            least = either(self.exact(node.args[0], _broadcast(index, node.args[0])), *node.args[1:])
        elif name == "masked_fill":
            x, hidden, fill = node.args
            least = either(self.exact(hidden, _broadcast(index, hidden)), fill, x)
        elif name in ("tril", "triu"):
            least = either(_in_triangle(node, index), node.args[0], 0.0)
        elif name == "add" and not node.kwargs:
            least = sum(map(operand, node.args))
        elif name == "_to_copy":
            least = operand(node.args[0])
        elif (moves(node) or name == "embedding") and _reads_one_float_tensor(node):
            inner = _through_view(node, index)
            least = self.least(node.args[0], _anywhere(node.args[0]) if inner is None else inner, depth - 1)
        else:
            return -math.inf
        return torch.tensor(least, dtype=torch.float64).to(value.dtype).item()  # a sum may overflow


def _kind(argument: Argument) -> type | None:
    """`int` or `bool` for what `exact` can follow. Narrower integers are left out, as they may wrap."""
    value = val(argument)
    if torch.is_tensor(value):
        return {torch.bool: bool, torch.int64: int}.get(value.dtype)
    return int if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else None


def _reads_one_float_tensor(node: fx.Node) -> bool:
    tensors = [x for x in node.all_input_nodes if torch.is_tensor(val(x)) and val(x).is_floating_point()]
    return tensors == [node.args[0]]
