"""Sizes that a model keeps in a tensor. Read back, they are those sizes again, and not numbers from data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sympy
import torch
from torch import fx

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ...ir.analysis.alias import storage
from ...ir.analysis.layout_dependence import written_by
from ...ir.compat import private
from ...ir.graph import arguments, called, val
from ...ir.symbolic.shape_env import expression_of, from_data
from ...ir.transforms.checkpoint import Tape, is_size

_MAX_ELEMENTS = 64
_WHOLE = (torch.int64, torch.int32, torch.bool)
_MOVES = {
    *[
        "alias",
        "detach",
        "clone",
        "contiguous",
        "lift_fresh_copy",
        "select",
        "slice",
        "unbind",
        "split",
        "split_with_sizes",
    ],
    *[
        "stack",
        "cat",
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "expand",
        "repeat",
        "t",
        "transpose",
        "permute",
        "flip",
        "getitem",
    ],
}
_COMPARISONS = {name: getattr(sympy, name.title()) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_PAIRS: dict[str, Callable[..., sympy.Basic]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    **_COMPARISONS,
    **dict.fromkeys(("floor_divide", "__floordiv__"), lambda a, b: private.FloorDiv(a, b)),
    **dict.fromkeys(("max", "maximum"), lambda a, b: private.Max(a, b)),
    **dict.fromkeys(("min", "minimum"), lambda a, b: private.Min(a, b)),
}
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "cumsum": "add"}


class ShapeTensors:
    """Works out small integer tensors that follow from sizes and literals, as arrays of formulas."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._known: dict[fx.Node, tuple[Raw, frozenset[int | None]] | None] = {}

    def value(self, tensor: object) -> Raw:
        """What a tensor holds, as a number or nested lists of them; None if that depends on anything else."""
        if not _is_small(tensor) or (node := self.tape.node_of(tensor)) is None:
            return None
        if (found := self._of(node)) is None:
            return None
        if any(storage(val(t)) in found[1] for n in self.tape.graph.nodes for t in written_by(n)):
            return None
        return private.tree_map(self.tape.number, found[0].tolist())

    def _of(self, node: fx.Node) -> tuple[Raw, frozenset[int | None]] | None:
        """A node's formulas, and the memory of the tensors that they pass through."""
        if node not in self._known:
            self._known[node] = None
            tensors = [] if is_size(node) or node.op != "call_function" else private.tree_leaves(val(node))
            if node.op == "get_attr" and _is_small(found := self.tape.value_of(node)):
                with private.disable_current_modes():
                    self._known[node] = _array(found.tolist()), frozenset()
            elif is_size(node) and not from_data(expression_of(val(node))):
                self._known[node] = expression_of(val(node)), frozenset()
            elif tensors and all(map(_is_small, tensors)):
                sources = {} if called(node).startswith("new_") else dict.fromkeys(node.all_input_nodes)
                parts = {source: part for source in sources if (part := self._of(source)) is not None}
                if len(parts) == len(sources) and (made := _compute(node, parts)) is not None:
                    memory = frozenset(map(storage, tensors)).union(*(part[1] for part in parts.values()))
                    self._known[node] = made, memory
        return self._known[node]


def _is_small(value: Raw) -> bool:
    if not isinstance(value, torch.Tensor) or value.dtype not in _WHOLE:
        return False
    return all(type(size) is int for size in value.shape) and value.numel() <= _MAX_ELEMENTS


def _array(values: Raw) -> np.ndarray:
    return np.array(np.frompyfunc(sympy.sympify, 1, 1)(np.array(values, object)), object)


def _compute(node: fx.Node, parts: Mapping[fx.Node, tuple[Raw, object]]) -> Raw:
    name, result = called(node), val(node)
    if name in ("new_zeros", "zeros"):
        return _array(np.zeros(result.shape, int).tolist()) if result.dtype != torch.bool else None
    args = fx.map_arg(node.args, lambda source: parts[source][0]) if parts else node.args
    if name == "detach_":
        return args[0]
    if name == "getitem":
        return args[0][args[1]]
    if name in _MOVES:
        return _moved(node, args)
    truths = [val(n).dtype == torch.bool for n in parts if isinstance(val(n), torch.Tensor)]
    if name in ("to", "_to_copy"):
        return args[0] if truths[0] == (result.dtype == torch.bool) else None
    if any(truths) or not isinstance(result, torch.Tensor):
        return None
    given = arguments(node)
    if name == "scalar_tensor":
        return _array(args[0]) if sympy.sympify(args[0]).is_integer and result.dtype != torch.bool else None
    if name == "div" and (mode := given.get("rounding_mode")):
        # Rounding towards zero is rounding down where nothing is negative.
        numbers = (number for operand in args[:2] for number in _array(operand).flat)
        name = "floor_divide" if mode == "floor" or all(n.is_nonnegative for n in numbers) else name
    if name in _PAIRS and "other" in given and given.get("alpha", 1) == 1:
        return _array(np.frompyfunc(_PAIRS[name], 2, 1)(*map(_array, args[:2])))
    if name in _REDUCTIONS and len(dims := private.tree_leaves(given.get("dim", []))) < 2 and args[0].size:
        combine = np.frompyfunc(_PAIRS[_REDUCTIONS[name]], 2, 1)
        x, axis = (
            (args[0], dims[0]) if dims and dims[0] is not None and args[0].ndim else (args[0].ravel(), 0)
        )
        return _array((combine.accumulate if name == "cumsum" else combine.reduce)(x, axis)).reshape(
            result.shape
        )
    return None


def _moved(node: fx.Node, args: Sequence[Raw]) -> Raw:
    """Run an operator that only moves elements on their positions."""
    formulas: list[sympy.Basic] = []

    def positions(leaf: Raw) -> Raw:
        if isinstance(leaf, sympy.Basic):
            raise Unsupported("a dynamic argument")
        if not isinstance(leaf, np.ndarray):
            return leaf
        formulas.extend(leaf.flat)
        return torch.arange(len(formulas) - leaf.size, len(formulas)).reshape(leaf.shape)

    with private.disable_current_modes(), private.DisableTorchFunction():
        try:
            result = node.target(*private.tree_map(positions, tuple(args)), **node.kwargs)
        except Unsupported:
            return None
        pick = functools.partial(np.take, _array(formulas))
        return private.tree_map(lambda index: _array(pick(index.numpy())), result)
