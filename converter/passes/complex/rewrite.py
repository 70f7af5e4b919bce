"""Replaces each call that takes or gives a complex tensor by its definition on the parts."""

from __future__ import annotations

import dataclasses
import operator
from typing import NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import Argument

from ...capture import Capture
from ...core.options import Options
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import (
    arguments,
    called,
    copy_module,
    emit,
    fake_mode,
    finish,
    floats,
    is_constant,
    origin,
    val,
)
from ...ir.ops.aten_extras import DFT
from ...ir.traits import Family, in_family
from ...ir.transforms.subgraph import splice, trace_function
from ..named import is_named
from .arithmetic import Definition, Operand, definition
from .parts import Complex
from .transforms import TRANSFORMS

aten = torch.ops.aten


class _Parts(NamedTuple):
    real: fx.Node
    imag: fx.Node


def complex_as_real(captured: Capture, options: Options) -> Capture:
    """A call with no definition, or one that `fallback=` names, keeps complex tensors at its own ends."""
    if not any(_is_complex(node) or called(node) in TRANSFORMS for node in captured.graph.graph.nodes):
        return captured
    module = copy_module(captured.graph)
    graph, known = module.graph, dict[fx.Node, Argument]()
    for node in list(graph.nodes):
        involved = called(node) in TRANSFORMS or any(map(_is_complex, (node, *node.all_input_nodes)))
        if not involved or node.op in ("placeholder", "get_attr"):
            continue
        with graph.inserting_before(node):
            if node.target is operator.getitem:
                result = known[node.args[0]][node.args[1]] if node.args[0] in known else None
            elif node.op == "output" or is_named(node, captured.model, options.fallback or ()):
                result = None
            else:
                result = _defined(node, known)
            if result is None:
                _give_complex(node, known)
            elif isinstance(result, fx.Node):
                node.replace_all_uses_with(result)
            else:
                known[node] = result
    module = finish(module)
    _keep_spectra_wide(module.graph)
    return dataclasses.replace(captured, graph=module)


def _is_complex(node: fx.Node) -> bool:
    return any(isinstance(t, torch.Tensor) and t.is_complex() for t in private.tree_leaves(val(node)))


def _give_complex(node: fx.Node, known: dict[fx.Node, Argument]) -> None:
    for source in node.all_input_nodes:
        if source in known:
            like = source if node.op == "output" else node
            node.replace_input_with(source, emit(node.graph, like, aten.complex.default, *known[source]))


def _defined(node: fx.Node, known: dict[fx.Node, Argument]) -> Argument:
    """What stands for `node`: a real node, parts, or a list of parts. None if it has no definition."""
    function: Definition | None = definition(node)
    args, kwargs = node.args, node.kwargs
    if called(node) in TRANSFORMS and node.target is not aten.stft.center:
        function, args, kwargs = TRANSFORMS[called(node)], tuple(arguments(node).values()), {}
    if function is None:
        return None
    graph, sources = node.graph, {source: known.get(source, source) for source in node.all_input_nodes}
    for source in sources:
        if source not in known and _is_complex(source):
            sources[source] = _Parts(
                *(
                    emit(graph, source if source.op == "call_function" else node, op, source)
                    for op in (aten.real.default, aten.imag.default)
                )
            )
    inputs = list(dict.fromkeys(private.tree_leaves(list(sources.values()))))
    results = private.tree_leaves(val(node))

    def traced(*fakes: Argument) -> list[Argument]:
        fake = dict(zip(inputs, fakes))

        def read(source: fx.Node) -> Operand:
            given = sources[source]
            return Complex(fake[given.real], fake[given.imag]) if isinstance(given, _Parts) else fake[given]

        given = private.tree_map_only(fx.Node, read, (args, kwargs))
        given = private.tree_map_only(complex, lambda z: Complex(z.real, z.imag), given)
        flat = []
        for made, wanted in zip(private.tree_leaves(function(*given[0], **given[1])), results):
            parts = [made.real, made.imag] if isinstance(made, Complex) else [made]
            flat += [part.to(wanted.dtype.to_real()) if torch.is_tensor(part) else part for part in parts]
        return flat

    try:
        part = trace_function(traced, val(inputs), fake_mode(graph))
    except GuardOnDataDependentSymNode:
        return None
    for call in part.nodes:
        meta.reset(call, origin(node), val(call))
        meta.WIDENED.set(call, True)  # PyTorch's own half precision leaves complex64 as it is
    made = splice(graph, part, inputs)
    if not _is_complex(node):
        return made[0]
    pairs = list(map(_Parts, made[::2], made[1::2]))
    return pairs[0] if isinstance(val(node), torch.Tensor) else pairs


def _keep_spectra_wide(graph: fx.Graph) -> None:
    """A spectrum spans more than half precision does. So fp32 reaches from the input to a layer or a norm."""

    def signals(node: fx.Node) -> list[fx.Node]:
        return [source for source in node.all_input_nodes if source not in fixed and floats(val(source))]

    fixed, learned, wide = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        if node.op != "placeholder" and (is_constant(node) or fixed.issuperset(node.all_input_nodes)):
            fixed.add(node)
        elif in_family(node, Family.LEARNED | Family.NORM):
            learned.add(node)
        else:
            if learned.intersection(signals(node)):
                learned.add(node)
            spectral = [source in wide and not in_family(source, Family.BOUNDED) for source in signals(node)]
            if node.target is DFT or (spectral and all(spectral)):
                wide.add(node)
    before: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.target is DFT or (node not in learned and before.intersection(node.users)):
            before.add(node)
    for node in wide | before:
        if node.op == "call_function":
            meta.WIDENED.set(node, True)
