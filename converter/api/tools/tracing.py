"""Captured graphs as ordinary modules, for users."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import json
import operator
from collections.abc import Mapping

import torch
from torch import fx, nn

from ...capture import Capture, capture
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.ports import Binding
from ...core.program import Method
from ...core.sizes import Guard, Range
from ...core.text import unique
from ...ir.calling import structure
from ...ir.calling.argument_writes import Containers
from ...ir.calling.structure import Tree
from ...ir.compat import private
from ...ir.graph import copy_module, recorded
from ...runtime.common.input_checks import check_shapes


def trace(model: nn.Module, input_shape: Raw) -> fx.GraphModule:
    """`model` as a graph of ATen operators, with a `get_attr` for each weight under its own name.

    The result is called like the model, at the shapes in `input_shape`, and has its own copy of the weights.
    """
    captured = capture(model, input_shape)
    return publish(captured, captured.graph)


class Tracer:
    """`trace` in the shape of `torch.fx.Tracer`. No module is a leaf."""

    root: fx.GraphModule

    def trace(self, model: nn.Module, input_shape: Raw) -> fx.Graph:
        """The graph. Its weights are in `self.root`, and `tensor_of` finds them."""
        self.root = trace(model, input_shape)
        return self.root.graph


def publish(captured: Capture, flat: fx.GraphModule) -> fx.GraphModule:
    """`flat`, which has the inputs and outputs of `captured.graph`, with the model's own signature."""
    graph, calling = fx.Graph(), captured.inputs.calling
    calling = dataclasses.replace(
        calling, defaults={n: v for n, v in calling.defaults.items() if not isinstance(v, dict)}
    )
    tensors: dict[str, fx.Node] = {}
    signature = calling.signature().parameters
    if odd := [name for name in calling.arguments if name not in signature]:
        raise InputError(f"A graph cannot take the keyword {odd[0]!r}. Use a name that is valid in Python.")
    for name in signature:
        # From the first parameter that has a default on, Python needs one for each.
        optional = name in calling.defaults or any(node.args for node in graph.nodes)
        graph.placeholder(
            name, default_value=calling.defaults.get(name) if optional else inspect.Signature.empty
        )
    for name, node in zip(signature, list(graph.nodes)):
        tree = calling.arguments.get(name, {"kind": "value", "value": calling.defaults.get(name)})
        if _has_literals(tree):
            graph.call_function(check_literals, (name, json.dumps(tree), node))
        _unpack(graph, tree, node, tensors)
    state = {
        name: spec.example.clone() for name, spec in captured.inputs.tensors.items() if name not in tensors
    }
    root = copy_module(flat) if state else flat
    for name, tensor in state.items():
        root.register_buffer(free := unique(name, dir(root)), tensor)
        tensors[name] = graph.get_attr(free)
    inputs = [tensors[name] for name in captured.inputs.tensors]
    guards = captured.guards.settle()
    shapes = [(b.name, b.dtype, b.shape) for b in captured.inputs.bindings()]
    axes = {name: vars(extent) for name, extent in captured.inputs.axes.items()}
    graph.call_function(check_inputs, (json.dumps([shapes, axes, list(map(vars, guards))]), *inputs))

    copies = dict(zip(flat.graph.find_nodes(op="placeholder"), inputs))
    for old, new in copies.items():
        new.meta = dict(old.meta)
    outputs = dict(zip(captured.signature.output_names, graph.graph_copy(flat.graph, copies)))
    _follow_device(graph, inputs)
    for name, (message,) in captured.signature.checks.items():
        graph.call_function(torch.ops.aten._assert_async.msg, (outputs[name], message))
    if state:  # a result, or the next state, may be a view of the state
        outputs = {
            name: graph.call_function(torch.ops.aten.clone.default, (n,)) for name, n in outputs.items()
        }
    for name, output in captured.signature.writes.items():
        graph.call_function(torch.ops.aten.copy_.default, (tensors[name], outputs[output]))
    result = _pack(graph, calling.result, outputs)
    if calling.assigns:
        given = dict(zip(signature, graph.find_nodes(op="placeholder")))
        graph.call_function(assign, (json.dumps([calling.arguments, calling.assigns]), given, result[1]))
    graph.output(result[0] if calling.assigns else result)
    module = fx.GraphModule(root, graph, class_name=type(captured.model).__name__)
    return copy.deepcopy(module).eval()


def _has_literals(tree: Tree) -> bool:
    if "items" in tree:
        return any(_has_literals(item) for _, item in tree["items"])
    return tree["kind"] != "tensor" or "contiguous" in tree


def _unpack(graph: fx.Graph, tree: Tree, node: fx.Node, tensors: dict[str, fx.Node]) -> None:
    if tree["kind"] == "tensor":
        tensors[tree["name"]] = node
    for key, item in tree.get("items", ()):
        if any(structure.leaves(item)):
            read = getattr if tree["kind"] in ("object", "namedtuple") else operator.getitem
            _unpack(graph, item, graph.call_function(read, (node, key)), tensors)


def _pack(graph: fx.Graph, tree: Tree, outputs: Mapping[str, fx.Node]) -> fx.node.Argument:
    if tree["kind"] == "tensor":
        return outputs[tree["name"]]
    if tree["kind"] == "value":
        return tree["value"]
    if tree["kind"] in ("tuple", "list", "dict") and "class" not in tree:
        items = {key: _pack(graph, item, outputs) for key, item in tree["items"]}
        return (
            items if tree["kind"] == "dict" else {"tuple": tuple, "list": list}[tree["kind"]](items.values())
        )
    return graph.call_function(
        build_result, (json.dumps(tree), {n: outputs[n] for n in structure.leaves(tree)})
    )


def _follow_device(graph: fx.Graph, inputs: list[fx.Node]) -> None:
    """Tracing put the CPU into calls such as `arange`. They should follow the inputs."""
    for node in graph.nodes:
        if inputs and isinstance(node.kwargs.get("device"), torch.device):
            with graph.inserting_before(node):
                node.update_kwarg("device", graph.call_function(getattr, (inputs[0], "device")))


def build_result(tree: str, tensors: Mapping[str, torch.Tensor]) -> Raw:
    if (call := recorded(build_result, tree, tensors)) is not None:
        return call
    return structure.build(json.loads(tree), tensors)


@fx.node.has_side_effect
def check_inputs(expected: str, *tensors: torch.Tensor) -> None:
    """Sizes are built into a traced graph, so at other shapes it could be silently wrong."""
    if (call := recorded(check_inputs, expected, *tensors)) is None:
        method = _expectations(expected)
        check_shapes(method, {b.name: tuple(t.shape) for b, t in zip(method.inputs, tensors)})
        return
    for state in (tensor for tensor in tensors if type(tensor) is torch.Tensor):
        vars(state)["proxy"] = fx.Proxy(call.tracer.create_arg(state), call.tracer)
        state.__class__ = _StateInRetrace


class _StateInRetrace(torch.Tensor):
    """A buffer of state, while unpickling traces its graph again.

    FX gives that trace the real buffer, so `0.5 * state` would be computed once and stored as a constant.
    This puts a proxy in its place. On its first use after the trace, it is a plain tensor again.
    """

    @classmethod
    def __torch_function__(cls, function: Raw, types: Raw, args: Raw = (), kwargs: Raw = None) -> Raw:
        def operand(state: torch.Tensor) -> Raw:
            if (proxy := vars(state).get("proxy")) is not None and not proxy.tracer.graph.find_nodes(
                op="output"
            ):
                return proxy
            state.__class__ = torch.Tensor
            vars(state).pop("proxy", None)
            return state

        args, kwargs = private.tree_map_only(cls, operand, (args, kwargs or {}))
        return function(*args, **kwargs)


@fx.node.has_side_effect
def check_literals(name: str, tree: str, value: Raw) -> None:
    """Numbers, flags and the like are built into a traced graph too."""
    if recorded(check_literals, name, tree, value) is None:
        structure.match(json.loads(tree), value, {}, (name,))


@fx.node.has_side_effect
def assign(text: str, given: Mapping[str, Raw], values: list[Raw]) -> None:
    if recorded(assign, text, given, values) is None:
        trees, records = json.loads(text)
        Containers(trees, given).assign(records, values)


@functools.lru_cache(maxsize=256)
def _expectations(text: str) -> Method:
    inputs, axes, guards = json.loads(text)
    return Method.of(
        tuple(Binding(name, dtype, tuple(shape)) for name, dtype, shape in inputs),
        outputs=(),
        steps=(),
        axes={name: Range(**extent) for name, extent in axes.items()},
        guards=tuple(Guard(**guard) for guard in guards),
    )
