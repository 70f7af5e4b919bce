"""Adds assumptions to a graph, each as an output that is true where it fails."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import fx

from ...capture import Capture, emit_condition
from ...core.ports import Port, Role
from ...core.text import unique
from ...ir import meta
from ...ir.graph import Operator, Size, copy_module, emit, finish, origin, statically_known, val
from ...ir.symbolic.shape_env import from_data
from ...ir.transforms.loop_bodies import on_any_trip, own_copy
from .. import rows

aten = torch.ops.aten


def emit_plain(like: fx.Node, op: Operator, *args: object, **kwargs: object) -> fx.Node:
    """A call at the insertion point that has the origin of `like`, and nothing else that is noted on it."""
    node = emit(like.graph, like, op, *args, **kwargs)
    meta.reset(node, origin(like), val(node))
    return node


def separate_rows(captured: Capture) -> Size | None:
    """The size of the batch, if no row affects another. A failure then spoils only its own row."""
    first = captured.graph.graph.find_nodes(op="placeholder")[:1]
    return val(first[0]).shape[0] if rows.why_dependent(captured.traced) is None else None


def has_rows(node: fx.Node, batch: Size | None) -> bool:
    shape = val(node).shape
    if (
        batch is None
        or not shape
        or any(isinstance(n, torch.SymInt) and from_data(n.node.expr) for n in shape)
    ):
        return False
    return statically_known(shape[0] == batch)


class Assumptions:
    """A copy of a capture's graph, which gains outputs."""

    def __init__(self, captured: Capture) -> None:
        self._captured, self.module = captured, copy_module(captured.graph)
        self._found: dict[fx.Node, str] = {}

    @functools.cached_property
    def _batch(self) -> Size | None:
        return separate_rows(self._captured)

    def within_rows(self, node: fx.Node) -> list[int]:
        """The axes of a tensor over which one verdict is reached."""
        return list(range(has_rows(node, self._batch), val(node).ndim))

    def add(self, fails: fx.Node, message: str, of: fx.Node) -> None:
        """At the insertion point. `fails` is a tensor of bools about the operands `of` a node."""
        if axes := self.within_rows(fails):
            fails = emit_plain(fails, aten.any.dims, fails, axes)
        if (taken := meta.TAKEN.get(of)) is not None:  # in an arm that is not taken, anything goes
            if (flag := emit_condition(of, self._captured.guards, taken)) is None:
                return
            fails = emit_plain(of, aten.logical_and.default, fails, flag)
        self._found[fails] = message

    @contextlib.contextmanager
    def within(self, loop: fx.Node) -> Iterator[Assumptions]:
        """Those of a loop's body. They fail here if they do on any trip."""
        inner = copy.copy(self)
        inner.module, inner._found, inner._batch = own_copy(loop), {}, None
        yield inner
        for fails, message in zip(
            inner._found and on_any_trip(loop, inner.module, [*inner._found]), inner._found.values()
        ):
            with loop.graph.inserting_before(fails.next):
                self.add(fails, message, fails)

    def result(self) -> Capture:
        if not self._found:
            return self._captured
        signature, output = self._captured.signature, self.module.graph.output_node()
        taken, ports = {*signature.input_names, *signature.output_names, *self._captured.inputs.axes}, []
        for message in self._found.values():
            taken.add(name := unique("assumption", taken))
            ports.append(Port(name, role=Role.ASSUMPTION, messages=(message,)))
        output.args = ((*output.args[0], *self._found),)
        signature = dataclasses.replace(signature, outputs=(*signature.outputs, *ports))
        return dataclasses.replace(self._captured, graph=finish(self.module), signature=signature)
