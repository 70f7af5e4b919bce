"""Keeps results whose length depends on data, such as those of NMS, inside one engine.

Such a tensor is held at its largest length, with its real rows first and a count beside it. That stays exact
through every operator in which no row affects another, and the runtime cuts the outputs to their counts. A
group of such tensors is rewritten whole or not at all, and only if an operator in it has a `padded_form`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from . import rows
from .calling import unique
from .capture import Capture
from .extensions import PADDED_FORMS
from .graph import SYMBOLIC, arguments, copy_module, emit, emit_shape, fake_mode, finish, op_name, origin, val
from .passes.subgraphs import splice, trace_function
from .program import Length, Program

aten = torch.ops.aten


@dataclass(frozen=True)
class _Padded:
    #: The tensor at its largest length. For a size, that length.
    value: Any
    count: fx.Node


class _Unpaddable(Exception):
    pass


def pad(captured: Capture) -> Capture:
    """The capture with padded outputs, their counts as further outputs, and `lengths` to pair them up."""
    if not any(node.target in PADDED_FORMS and _ragged(node) for node in captured.graph.graph.nodes):
        return captured
    module = copy_module(captured.graph)
    output, padder, padded = module.graph.output_node(), _Padder(module.graph), {}
    for group in _groups(module.graph):
        if any(node.target in PADDED_FORMS for node in group):
            padded.update(padder.rewrite(group))
    results, names, lengths = list(output.args[0]), list(captured.outputs), {}
    for index, (node, name) in enumerate(zip(output.args[0], captured.outputs)):
        if node in padded:
            results[index], count = padded[node].value, padded[node].count
            if count not in results[len(captured.outputs) :]:
                results.append(count)
                names.append(
                    unique(f"{name}_count", {*names, *captured.inputs.tensors, *captured.inputs.axes})
                )
            lengths[name] = Length(names[results.index(count, len(captured.outputs))], _axis(val(node)))
    output.args = (tuple(results),)
    return dataclasses.replace(captured, graph=finish(module), outputs=names, lengths=lengths)


def trimmed(program: Program, captured: Capture) -> Program:
    """The program with the model's own outputs: no counts, and "?" for each length that depends on data."""
    counts, outputs = {length.count for length in captured.lengths.values()}, []
    for output in (output for output in program.outputs if output.name not in counts):
        axis = captured.lengths[output.name].axis if output.name in captured.lengths else None
        shape = tuple("?" if i == axis else size for i, size in enumerate(output.shape))
        outputs.append(dataclasses.replace(output, shape=shape))
    return dataclasses.replace(program, outputs=tuple(outputs), lengths=captured.lengths)


def _varies(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value.node.expr))


def _ragged(node: fx.Node) -> bool:
    leaves = pytree.tree_leaves(val(node)) if node.op == "call_function" else ()
    return any(_varies(size) for leaf in leaves for size in getattr(leaf, "shape", [leaf]))


def _axis(tensor: Any) -> int:
    """The one axis whose length depends on data."""
    axes = [axis for axis, size in enumerate(getattr(tensor, "shape", ())) if _varies(size)]
    _require(len(axes) == 1)
    return axes[0]


def _length(value: Any) -> Any:
    return (value if isinstance(value, SYMBOLIC) else value.shape[_axis(value)]).node.expr


def _require(condition: Any) -> None:
    if not condition:
        raise _Unpaddable


def _groups(graph: fx.Graph) -> list[list[fx.Node]]:
    """The connected sets of ragged nodes, each with the nodes that read it, in the graph's order."""
    ragged = set(filter(_ragged, graph.nodes))
    groups: list[set[fx.Node]] = []
    for node in ragged:
        group = {node, *node.users} - {graph.output_node()}
        joined = [other for other in groups if other & group]
        groups = [other for other in groups if not other & group] + [group.union(*joined)]
    return sorted(sorted(group) for group in groups)


class _Padder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.padded: dict[fx.Node, _Padded] = {}
        #: Equal counts are one node, which is how operands are known to be equally long.
        self.made: dict[str, Any] = {}

    def rewrite(self, group: list[fx.Node]) -> dict[fx.Node, _Padded]:
        """Add the padded twins of these nodes. If one has none, nothing uses the others."""
        self.padded, self.made = {}, {}
        for node in group:
            try:
                with self.graph.inserting_before(node):
                    self.padded[node] = self.twin(node)
            except _Unpaddable:
                for source in (source for source in group if source.target in PADDED_FORMS):
                    source.meta["unpadded"] = (
                        f"the length of its result depends on the data, which {op_name(node)} "
                        f"({origin(node).place}) cannot follow. {PADDED_FORMS[source.target].advice}"
                    ).strip()
                return {}
        for node in group:
            if not _ragged(node):
                node.replace_all_uses_with(self.padded[node].value)
        return self.padded

    def twin(self, node: fx.Node) -> _Padded:
        name = op_name(node).removeprefix("aten.")
        if node.target is operator.getitem:
            source = self.padded[node.args[0]]
            return _Padded(emit(self.graph, node, node.target, source.value, node.args[1]), source.count)
        if node.target in PADDED_FORMS:
            return self.form(node)
        _require(isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten")
        special = {
            "sym_size": self.size,
            "scalar_tensor": self.number,
            "slice": self.head,
            "index": self.index,
            "index_select": self.index,
            "cat": self.join,
            "nonzero": self.nonzero,
            "nonzero_numpy": self.nonzero,
        }
        handler = self.nonzero if node.target is aten.where.default else special.get(name)
        return (handler and handler(node)) or self.rowwise(node, name)

    def values(self, argument: Any) -> Any:
        return fx.map_arg(argument, lambda node: self.padded[node].value if node in self.padded else node)

    def counts(self, argument: Any) -> list[fx.Node]:
        sources = [
            leaf for leaf in pytree.tree_leaves(argument) if isinstance(leaf, fx.Node) and _ragged(leaf)
        ]
        return list(dict.fromkeys(self.padded[source].count for source in sources))

    def apply(self, like: fx.Node, function: Callable[..., Any], *args: Any) -> Any:
        """Add the nodes for `function(*args)`."""
        leaves, layout = pytree.tree_flatten(args)
        nodes = [leaf for leaf in leaves if isinstance(leaf, fx.Node)]

        def flat(*fakes: Any) -> Any:
            given = iter(fakes)
            return function(*layout.unflatten([next(given) if isinstance(x, fx.Node) else x for x in leaves]))

        return splice(self.graph, trace_function(flat, val(nodes), fake_mode(self.graph)), nodes, like)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if repr(key) not in self.made:
            self.made[repr(key)] = make()
        return self.made[repr(key)]

    def form(self, node: fx.Node) -> _Padded:
        sources = [source for source in node.all_input_nodes if _ragged(source)]
        _require(_axis(val(node)) == 0 and all(_axis(val(source)) == 0 for source in sources))
        _require(len({_length(val(source)) for source in sources}) <= 1)
        _require(len({str(val(self.values(source)).shape[0]) for source in sources}) <= 1)
        function = functools.partial(PADDED_FORMS[node.target].function, limit=_rows_read(node))
        count, args = next(iter(self.counts(sources)), None), self.values(list(arguments(node).values()))
        return _Padded(*self.apply(node, lambda count, *args: function(*args, count=count), count, *args))

    def size(self, node: fx.Node) -> _Padded:
        source = self.padded[node.args[0]]
        return _Padded(emit_shape(self.graph, source.value)[node.args[1]], source.count)

    def number(self, node: fx.Node) -> _Padded:
        count = self.padded[node.args[0]].count
        return _Padded(emit(self.graph, node, aten._to_copy.default, count, dtype=val(node).dtype), count)

    def head(self, node: fx.Node) -> _Padded | None:
        """`x[:k]` along the padded axis."""
        given = arguments(node)
        x, end = given["self"], given["end"]
        if not _ragged(x) or given["dim"] % val(x).ndim != _axis(val(x)):
            return None
        _require(not given["start"] and given["step"] == 1)
        source = self.padded[x]
        if end is None:
            return source
        _require(isinstance(end, int) and end >= 0)
        count = self.once((source.count, end), lambda: self.apply(node, torch.clamp_max, source.count, end))
        length = torch.sym_min
        cut = self.apply(
            node, lambda x: x.narrow(given["dim"], 0, length(x.shape[given["dim"]], end)), source.value
        )
        return _Padded(cut, count)

    def selected(self, mask: fx.Node, like: fx.Node) -> _Padded:
        """The flat positions at which a mask is set."""
        _require(not _ragged(mask) or _axis(val(mask)) == 0)
        count = self.padded[mask].count if _ragged(mask) else None
        # `boxes[scores > t]` and `scores[scores > t]` have two nodes for one mask.
        key = (mask.target, mask.args, mask.kwargs)
        return self.once(key, lambda: _Padded(*self.apply(like, _positions, self.values(mask), count)))

    def nonzero(self, node: fx.Node) -> _Padded:
        found = self.selected(node.args[0], node)
        places = self.apply(node, _unravel, found.value, self.values(node.args[0]))
        if node.target is not aten.nonzero.default:
            places = emit(self.graph, node, aten.unbind.int, places, 1)
        return _Padded(places, found.count)

    def index(self, node: fx.Node) -> _Padded:
        x, indices = node.args[0], node.args[1]
        if node.target is aten.index_select.default:
            indices = [*[None] * (node.args[1] % val(x).ndim), node.args[2]]
        used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        masks = [index for _, index in used if val(index).dtype in (torch.bool, torch.uint8)]
        if masks:
            _require(len(used) == 1 and self.counts(x) == self.counts(masks))
            axis, found = used[0][0], self.selected(masks[0], node)
            _require(not _ragged(x) or _axis(val(x)) == axis)
            last = axis + val(masks[0]).ndim - 1
            pick = self.apply(
                node, lambda x, i: x.flatten(axis, last).index_select(axis, i), self.values(x), found.value
            )
            return _Padded(pick, found.count)
        counts, padded = self.counts(indices), list(self.values(indices))
        own = dict(used).get(_axis(val(x))) if _ragged(x) else None
        if own is None:
            _require(not (counts and _ragged(x)))
            counts = counts or self.counts(x)
        else:  # the end that a negative index counts from is that of the real rows
            end = self.padded[x].count
            padded[_axis(val(x))] = self.apply(
                node, lambda i, n: torch.where(i < 0, i + n, i), self.values(own), end
            )
        _require(len(counts) == 1 and _axis(val(node)) >= 0)
        return _Padded(emit(self.graph, node, aten.index.Tensor, self.values(x), padded), counts[0])

    def join(self, node: fx.Node) -> _Padded | None:
        """`cat` along the padded axis."""
        parts, axis = node.args[0], _axis(val(node))
        if arguments(node)["dim"] % val(node).ndim != axis:
            return None
        counts = [self.padded[part].count if _ragged(part) else None for part in parts]
        sizes = [emit_shape(self.graph, part)[axis] for part in self.values(parts)]
        order, count = self.once((counts, sizes), lambda: self.apply(node, _close_gaps, counts, sizes))
        joined = emit(self.graph, node, aten.cat.default, self.values(parts), axis)
        return _Padded(emit(self.graph, node, aten.index_select.default, joined, axis, order), count)

    def rowwise(self, node: fx.Node, name: str) -> _Padded:
        sources = [source for source in node.all_input_nodes if _ragged(source)]
        tensors = [source for source in sources if isinstance(val(source), torch.Tensor)]
        results = pytree.tree_leaves(val(node))
        _require(len({_length(value) for value in (*results, *val(sources))}) == 1)
        _require(len(counts := self.counts(sources)) == 1)
        # The length may give a tensor its shape. As a number in the arithmetic it would be the padded one.
        _require(name in rows.RESHAPES | rows.FILLS or len(tensors) == len(sources))
        _require(not any(_varies(a) for a in val([*node.args, *node.kwargs.values()])))
        if name in rows.RESHAPES:
            before = [tensor.shape[: _axis(tensor)].numel() for tensor in (val(node.args[0]), val(node))]
            _require(str(before[0]) == str(before[1]) and node.target is not aten.squeeze.default)
        elif name not in rows.FILLS:
            _require(all(rows.keeps_apart(node, source, _axis(val(source))) for source in tensors))
        args, kwargs = self.values((node.args, node.kwargs))
        try:
            twin = emit(self.graph, node, node.target, *args, **kwargs)
        except (RuntimeError, ValueError):
            raise _Unpaddable from None
        _require(all(a.ndim == b.ndim for a, b in zip(pytree.tree_leaves(val(twin)), results)))
        return _Padded(twin, counts[0])


def _rows_read(node: fx.Node) -> int | None:
    """How many of its first rows the model reads, where it ends in `[:k]` on every path."""
    limits = []
    for user in node.users:
        given = arguments(user) if user.target is aten.slice.Tensor else {}
        if given.get("dim") == 0 and isinstance(given["end"], int) and given["end"] >= 0:
            limits.append(given["end"])
        elif user.target is aten.index.Tensor and user.args[0] is not node and list(user.args[1]) == [node]:
            limits.append(_rows_read(user))
        else:
            return None
    return None if None in limits else max(limits)


def _positions(mask: torch.Tensor, count: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Every flat position, with those that are set first, and how many are."""
    mask = mask != 0
    if count is not None:
        mask = mask & (torch.arange(mask.shape[0]) < count).reshape(-1, *[1] * (mask.ndim - 1))
    mask = mask.reshape(-1)
    every, before, total = torch.arange(mask.shape[0]), mask.cumsum(0), mask.sum()
    return every.scatter(0, torch.where(mask, before - 1, total + every - before), every), total


def _unravel(positions: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    columns = []
    for size in reversed(mask.shape):
        columns.append(positions % size)
        positions = positions // size
    return torch.stack(columns[::-1], 1)


def _close_gaps(counts: list[torch.Tensor | None], sizes: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    real = [torch.arange(size) < (size if count is None else count) for count, size in zip(counts, sizes)]
    return _positions(torch.cat(real), None)
