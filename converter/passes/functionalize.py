"""Replace writes in place, also through views, by calls that return new tensors.

PyTorch can do this too, but only by tracing the whole model a second time. Which tensors share memory
is read from the fake values of the first trace.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ..errors import CaptureError
from ..graph import arguments, emit, emit_shape, on_copies, op_name, origin, val, written_arguments

aten = torch.ops.aten

#: In eval mode these return their argument itself, though their fake values do not show it.
DROPOUTS = {
    getattr(aten, name + suffix).default
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
}
#: Views that keep the order of the elements.
_RESHAPES = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel"),
    *("squeeze", "unsqueeze", "alias", "detach", "contiguous", "to", "type_as"),
}


def functionalize(source: fx.Graph) -> tuple[fx.Graph, list[int]]:
    """The graph without writes, and which inputs it wrote. Their new values follow the other outputs."""
    return _Rewriter(source).run()


class _Rewriter:
    """Copies a graph while tracking views: a write updates the base, and stale views are taken again."""

    def __init__(self, source: fx.Graph) -> None:
        self.source, self.graph = source, fx.Graph(source.owning_module)
        self.current: dict[fx.Node, fx.Node] = {}
        self.parent: dict[fx.Node, fx.Node] = {}
        #: Nodes that are their parent under another name.
        self.aliases: set[fx.Node] = set()
        #: For a base, how often it has been written; for a view, that count when it was taken.
        self.version: dict[fx.Node, int] = {}

    def run(self) -> tuple[fx.Graph, list[int]]:
        *nodes, output = self.source.nodes
        for node in nodes:
            if node.target in DROPOUTS and not arguments(node)["train"]:
                self.alias(node, node.args[0])
            elif written_arguments(node.target) and not _changes_only_metadata(node):
                self.mutate(node)
            else:
                self.copy(node)
                if (parent := _viewed(node)) is not None:
                    self.parent[node] = parent
                    self.version[node] = self.version.get(self.base(node), 0)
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
        self.parent[node] = self.parent[parent] if parent in self.aliases else parent
        self.aliases.add(node)

    def copy(self, node: fx.Node) -> None:
        self.current[node] = made = self.graph.node_copy(node, self.read)
        if _changes_only_metadata(node):  # later nodes read this one, not its argument
            made.target = _functional_twin(node.target)

    def read(self, node: fx.Node) -> fx.Node:
        if node in self.aliases:
            return self.read(self.parent[node])
        if node in self.parent and self.version[node] != (version := self.version.get(self.base(node), 0)):
            self.copy(node)
            self.version[node] = version
        return self.current[node]

    def mutate(self, node: fx.Node) -> None:
        given = arguments(node)
        targets = pytree.tree_leaves([given[name] for name in written_arguments(node.target)])
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        twin = _functional_twin(node.target) if len(targets) == 1 else None
        if twin is not None:
            kwargs = {k: v for k, v in kwargs.items() if k not in written_arguments(node.target)}
            value = emit(self.graph, node, twin, *args, **kwargs)
            if val(value).dtype != val(node).dtype:
                value = emit(self.graph, node, aten._to_copy.default, value, dtype=val(node).dtype)
            self.write(targets[0], value, node)
            self.alias(node, targets[0])
            return
        call = emit(self.graph, node, on_copies, node.target, *args, **kwargs)
        for i, target in enumerate(targets):
            if target is not None:
                self.write(target, emit(self.graph, node, operator.getitem, call, i + 1), node)
        if (parent := _viewed(node)) is not None and isinstance(val(node), torch.Tensor):
            self.alias(node, parent)
        else:
            self.current[node] = emit(self.graph, node, operator.getitem, call, 0)

    def write(self, target: fx.Node, value: fx.Node, cause: fx.Node) -> None:
        base = self.base(target)
        if base.op == "get_attr":
            raise CaptureError(
                f"The model writes to its own tensor {base.target!r} with {op_name(cause)} {origin(cause)}\n"
                "An engine keeps no state between calls. Pass the state in as an input and return the new one."
            )
        version = self.version.get(base, 0) + 1
        updated = {}
        while target is not base:
            parent = self.parent[target]
            if target not in self.aliases:
                updated[target] = value
                parent = self.parent[parent] if target.target is operator.getitem else parent
                value = self.scatter(target, parent, value, cause)
            target = parent
        updated[base] = value
        self.current.update(updated)
        self.version.update(dict.fromkeys(updated, version))

    def scatter(self, view: fx.Node, parent: fx.Node, value: fx.Node, cause: fx.Node) -> fx.Node:
        """The new value of `parent`, after its view `view` has been given `value`."""
        add = functools.partial(emit, self.graph, cause)
        old, rest = self.read(parent), fx.map_arg(view.args[1:], self.read)
        name = op_name(view).removeprefix("aten.").rstrip("_")
        if name == "as_strided" or val(view).dtype != val(parent).dtype:
            raise CaptureError(f"A write through {op_name(view)} cannot be converted, {origin(cause)}")
        if name in _RESHAPES:
            return add(aten.reshape.default, value, emit_shape(self.graph, old))
        if name in ("slice", "select") and not view.kwargs:
            return add(getattr(aten, f"{name}_scatter").default, old, value, *rest)
        if name in ("transpose", "t"):
            return self.replay(view, parent, value, cause)  # its own inverse
        # Any other view: take it of the elements' positions, to learn where each value goes.
        shape, flat = emit_shape(self.graph, old), add(aten.reshape.default, old, [-1])
        positions = add(aten.arange.default, *emit_shape(self.graph, flat), device=torch.device("cpu"))
        positions = self.replay(view, parent, add(aten.reshape.default, positions, shape), cause)
        return add(aten.reshape.default, add(aten.index_put.default, flat, [positions], value), shape)

    def replay(self, view: fx.Node, parent: fx.Node, substitute: fx.Node, cause: fx.Node) -> fx.Node:
        if view is parent:
            return substitute
        first = self.replay(self.parent[view], parent, substitute, cause)
        args, kwargs = fx.map_arg(
            (view.args, view.kwargs), lambda node: first if node is self.parent[view] else self.read(node)
        )
        op = _functional_twin(view.target) if _changes_only_metadata(view) else view.target
        return emit(self.graph, cause, op, *args, **kwargs)


def _changes_only_metadata(node: fx.Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ()) and bool(_functional_twin(node.target))


def _storages(value: Any) -> set[int]:
    tensors = value if isinstance(value, (list, tuple)) else [value]
    return {
        t.untyped_storage()._cdata
        for t in tensors
        if isinstance(t, torch.Tensor) and t.layout == torch.strided
    }


def _viewed(node: fx.Node) -> fx.Node | None:
    """The argument whose memory `node` shares, if any."""
    if node.op != "call_function":
        return None
    if node.target is operator.getitem and _viewed(node.args[0]) is None:
        return None
    own = _storages(val(node))
    return next((arg for arg in node.all_input_nodes if own & _storages(val(arg))), None)


@functools.cache
def _functional_twin(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and `add.out`: the overload with the same arguments and no write."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    if packet is None or torch.Tag.nondeterministic_seeded in op.tags:
        return None

    def kinds(candidate: Any) -> list[tuple[str, str]]:
        return [(spec.name, str(spec.type)) for spec in candidate._schema.arguments if not spec.is_out]

    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((c for c in overloads if not written_arguments(c) and kinds(c) == kinds(op)), None)
