"""Replace writes in place, also through views, by calls that return new tensors.

PyTorch can do this too, but only by tracing the whole model a second time. Which tensors share memory
is read from the fake values of the first trace.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch import fx

from ...core.errors import CaptureError
from ..analysis.alias import (
    DROPOUTS,
    STRIDED,
    call_of,
    changes_only_metadata,
    functional_variant,
    returned,
    short_name,
    viewed,
    without_write,
)
from ..analysis.axis_independence import permutation
from ..compat import private
from ..graph import arguments, emit, emit_shape, on_copies, op_name, origin, val, written_arguments
from ..traits import Access, traits_named
from .as_strided import CPU, Storage, inverse, may_overlap

aten = torch.ops.aten

#: Views that keep the order of the elements, and those that can show one several times.
_IN_ORDER, _REPEATING = (Access.RESHAPE, Access.POINTWISE), (Access.BROADCAST, Access.STRIDED)
#: New contents need not be laid out as the old were, which these views require.
_ANY_LAYOUT = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default),
    aten.view_as.default: aten.reshape_as.default,
}
_RESIZES = (aten.resize_.default, aten.resize_as_.default)


def functionalize(source: fx.Graph) -> tuple[fx.Graph, list[int]]:
    """The graph without writes, and which inputs it wrote. Their new values follow the other outputs."""
    return _Functionalizer(source).run()


def _access(view: fx.Node) -> Access:
    return traits_named(short_name(view)).access


class _Functionalizer:
    """Copies a graph while tracking views: a write updates the base, and stale views are taken again."""

    def __init__(self, source: fx.Graph) -> None:
        self.source, self.graph = source, fx.Graph(source.owning_module)
        self.current: dict[fx.Node, fx.Node] = {}
        self.parent: dict[fx.Node, fx.Node] = {}
        #: Nodes that are their parent under another name.
        self.aliases: set[fx.Node] = set()
        #: For a base, how often it has been written; for a view, that count when it was taken.
        self.version: dict[fx.Node, int] = {}
        #: The arguments of each call, as they were when it was made.
        self.operands: dict[fx.Node, dict[fx.Node, fx.Node]] = {}

    def run(self) -> tuple[fx.Graph, list[int]]:
        *nodes, output = self.source.nodes
        for node in nodes:
            if node in self.aliases:  # one of the results of a write
                continue
            if node.target in DROPOUTS and not arguments(node)["train"]:
                self.alias(node, node.args[0])
            elif written_arguments(node.target) and not changes_only_metadata(node):
                self.mutate(node)
            else:
                self.copy(node)
        inputs = [node for node in nodes if node.op == "placeholder"]
        written = [i for i, node in enumerate(inputs) if self.version.get(node)]
        results = fx.map_arg(output.args[0], self.read)
        self.graph.output((*results, *(self.current[inputs[i]] for i in written)) if written else results)
        return self.graph, written

    def base(self, node: fx.Node) -> fx.Node:
        while node in self.parent:
            node = self.parent[node]
        return node

    def alias(self, node: fx.Node, parent: fx.Node) -> None:
        self.parent[node] = self.unaliased(parent)
        self.aliases.add(node)

    def unaliased(self, node: fx.Node) -> fx.Node:
        return self.parent[node] if node in self.aliases else node

    def copy(self, node: fx.Node) -> None:
        self.operands[node] = operands = {arg: self.read(arg) for arg in node.all_input_nodes}
        parent = viewed(node)
        if changes_only_metadata(node):
            self.check_reshaping(node)
        if node.target in STRIDED:
            owner = self.base(node.args[0])
            self.current[node], parent = self.strided(node, self.read(owner)), parent and owner
        else:
            self.current[node] = made = self.graph.node_copy(node, operands.__getitem__)
            made.target = without_write(node)  # later nodes read this one, not its argument
        if parent is not None and node.target not in _RESIZES:
            self.parent[node] = parent
            self.version[node] = self.version.get(self.base(node), 0)

    def check_reshaping(self, node: fx.Node) -> None:
        """Refuse a change of shape in place that anything but the later nodes could notice."""
        changed = self.unaliased(node.args[0])
        if node.target in _RESIZES:
            shared = any(self.base(view) is changed for view in self.parent.keys() - self.aliases)
            if shared or changed in self.parent or not val(changed).is_contiguous():
                raise CaptureError(
                    f"{op_name(node)} of a tensor with views cannot be converted, {origin(node)}"
                )
        if changed.op in ("placeholder", "get_attr") and short_name(node) != "detach":
            raise CaptureError(
                f"The model changes the shape of its own tensor with {op_name(node)} "
                f"{origin(node)}\nAn engine cannot. Use the form of the operator that returns a new tensor."
            )

    def strided(self, node: fx.Node, contents: fx.Node) -> fx.Node:
        """A strided operator, where the tensor that owns the memory has these contents."""
        x, *given = arguments(node).values()
        *source, sizes, strides, offset = fx.map_arg(given, self.operands[node].__getitem__)
        memory = Storage(self.graph, node, x if source else self.base(x))
        if offset is None and isinstance(offset := val(x).storage_offset(), torch.SymInt):
            raise CaptureError(
                f"{op_name(node)} of a view at a dynamic offset needs that offset, {origin(node)}"
            )
        positions = memory.positions(sizes, strides, offset)
        return memory.write(self.read(x), positions, *source) if source else memory.read(contents, positions)

    def read(self, node: fx.Node) -> fx.Node:
        if node in self.aliases:
            return self.read(self.parent[node])
        if node in self.parent and self.version[node] != (version := self.version.get(self.base(node), 0)):
            self.current[node] = self.take(node, self.read(self.parent[node]))
            self.version[node] = version
        return self.current[node]

    def take(self, view: fx.Node, contents: fx.Node) -> fx.Node:
        """`view`, of a parent with these contents."""
        if view.target in STRIDED:
            return self.strided(view, contents)
        call = call_of(view)
        operands = {**self.operands[call], self.parent[view]: contents}
        args, kwargs = fx.map_arg((call.args, call.kwargs), operands.__getitem__)
        made = emit(self.graph, call, _ANY_LAYOUT.get(call.target, without_write(call)), *args, **kwargs)
        return made if call is view else emit(self.graph, view, operator.getitem, made, view.args[1])

    def mutate(self, node: fx.Node) -> None:
        given, add = arguments(node), functools.partial(emit, self.graph, node)
        names = written_arguments(node.target)
        targets = private.tree_leaves([given[name] for name in names])
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        if (variant := functional_variant(node.target)) is None or None in targets:
            made = add(on_copies, node.target, *args, **kwargs)
            self.current[node] = add(operator.getitem, made, 0)
            values = [add(operator.getitem, made, i + 1) for i in range(len(targets))]
        else:
            options = {k: v for k, v in kwargs.items() if k not in names}
            typed = any(
                spec.name == "dtype" and spec.kwarg_only for spec in private.schema(variant).arguments
            )
            if typed and options.get("dtype") is None:  # as in sum and arange, where `out` gives the type
                options["dtype"] = val(targets[0]).dtype
            self.current[node] = made = add(variant, *args, **options)
            single = isinstance(val(made), torch.Tensor)
            values = [made] if single else [add(operator.getitem, made, i) for i in range(len(targets))]
        for target, value in zip(targets, values):
            if target is not None:
                if val(value).dtype != val(target).dtype:
                    value = add(aten._to_copy.default, value, dtype=val(target).dtype)
                self.write(target, value, node)
        for result in [node, *(user for user in node.users if user.target is operator.getitem)]:
            if isinstance(val(result), torch.Tensor) and (target := returned(result)) is not None:
                self.alias(result, target)

    def write(self, target: fx.Node, value: fx.Node, cause: fx.Node) -> None:
        base, views, target = self.base(target), [], self.unaliased(target)
        if base.op == "get_attr":
            raise CaptureError(
                f"The model writes to a tensor that is not its own, with {op_name(cause)} {origin(cause)}\n"
                "An engine keeps no state but the model's own. Make that tensor a buffer of the model."
            )
        while target is not base:
            parent = self.unaliased(self.parent[target])
            changed = val(target).dtype != val(parent).dtype or val(target).is_neg() or val(target).is_conj()
            if changed or short_name(target) == "meshgrid":
                raise CaptureError(f"A write through {op_name(target)} cannot be converted, {origin(cause)}")
            views.append(target)
            target = parent
        updated = {}
        if any(_access(view) in _REPEATING for view in views):
            if may_overlap(val(views[0])) and short_name(cause) not in ("fill", "zero"):
                raise CaptureError(
                    f"The model writes to a view whose elements share memory, {origin(cause)}\n"
                    "The result depends on the order of the writes. Clone the view first."
                )
            value = self.scatter_by_position(views, value, cause)
        else:
            for view in views:
                updated[view], value = value, self.scatter(view, value, cause)
        updated[base] = value
        self.current.update(updated)
        self.version.update(dict.fromkeys(updated, self.version.get(base, 0) + 1))

    def scatter(self, view: fx.Node, value: fx.Node, cause: fx.Node) -> fx.Node:
        """The new contents of the parent of `view`, after `view` has been given `value`."""
        add, name, call = functools.partial(emit, self.graph, cause), short_name(view), call_of(view)
        old = self.read(self.parent[view])
        given = fx.map_arg(arguments(call), self.operands[call].__getitem__)
        rest = list(given.values())[1:]
        if name == "alias":
            return value
        if _access(view) in _IN_ORDER:
            return add(aten.reshape.default, value, emit_shape(self.graph, old))
        if name in ("slice", "select", "diagonal"):
            return add(getattr(aten, f"{name}_scatter").default, old, value, *rest)
        if _access(view) is Access.PERMUTE:
            order = permutation(without_write(call), val(old).ndim, rest)
            return add(aten.permute.default, value, inverse(order))
        if name == "unbind":
            return add(aten.select_scatter.default, old, value, given["dim"], view.args[1])
        if _access(view) is Access.SPLIT and isinstance(length := val(old).shape[given["dim"]], int):
            sizes = [part.shape[given["dim"]] for part in val(call)]
            if all(isinstance(size, int) for size in sizes) and sum(sizes) == length:
                start = sum(sizes[: view.args[1]])
                return add(
                    aten.slice_scatter.default, old, value, given["dim"], start, start + sizes[view.args[1]]
                )
        return self.scatter_by_position([view], value, cause)

    def scatter_by_position(self, views: list[fx.Node], value: fx.Node, cause: fx.Node) -> fx.Node:
        """For any chain of views, last first: take it of the positions, to learn where each value goes."""
        add, old = functools.partial(emit, self.graph, cause), self.read(self.parent[views[-1]])
        shape, flat = emit_shape(self.graph, old), add(aten.reshape.default, old, [-1])
        positions = add(aten.arange.default, *emit_shape(self.graph, flat), device=CPU)
        positions = add(aten.reshape.default, positions, shape)
        for view in reversed(views):
            if _access(view) in _IN_ORDER:
                positions = add(aten.reshape.default, positions, emit_shape(self.graph, self.read(view)))
            else:
                positions = self.take(view, positions)
        return add(aten.reshape.default, add(aten._unsafe_index_put.default, flat, [positions], value), shape)
