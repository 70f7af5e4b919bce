"""Lowers a whole graph, names its layers, and collects everything that fails instead of stopping."""

from __future__ import annotations

import collections
import contextlib
import operator
import traceback
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import Argument

from ...core.errors import ConversionError, RuleError, Unsupported
from ...core.spec import MAX_RANK
from ...core.text import dtype_name
from ...ir import meta
from ...ir.compat import private
from ...ir.compat.patches import any_size
from ...ir.graph import SYMBOLIC, op_name, origin, val
from ...ir.guards import Guards
from ...ir.ops.kv_cache import overwrites_input
from ...ir.traits import attention_mask
from ...passes.precision.ops import FAKE_QUANTIZE
from . import registry
from .chunked_attention import RowsOf, written_out
from .dispatch import decomposition, run_node
from .layers import concat
from .network import NetworkBuilder
from .patterns.channel_norms import channel_norms
from .patterns.conditionals import Conditionals, skippable
from .patterns.pixel_means import pixel_means
from .patterns.quantized_experts import quantized_experts
from .patterns.quantized_products import quantized_products
from .patterns.rotary import rotations
from .tensor import Tensor, Value, WrongResult, held

_COMPLEX = torch.ops.aten.complex.default
_PARTS = (torch.ops.aten.real.default, torch.ops.aten.imag.default)


@dataclass(frozen=True)
class Failure:
    node: fx.Node
    reason: str
    #: The operator itself is fine, but no engine can hold what an earlier failure gives it.
    follows: bool = False


class _Pattern(Protocol):
    """A better form for a node and some of those before it. None declines."""

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor | None: ...


class _Absent:
    """Stands for a value that cannot be in a network, such as a complex tensor."""


@dataclass
class _Complex(_Absent):
    """A complex input or output, whose parts lie along a last axis. No rule can read it."""

    parts: Tensor


def lower(
    module: fx.GraphModule,
    net: NetworkBuilder,
    inputs: Sequence[str],
    outputs: Sequence[str],
    guards: Guards,
    values: dict[fx.Node, Value] | None = None,
    left_out: Container[fx.Node] = (),
) -> list[Failure]:
    """Add the graph to `net` under these input and output names. It can be built if nothing failed.

    `values` receives each node's result. Nodes that are `left_out` fail without being tried.
    """
    graph, failures, namer = module.graph, [], _Namer(net)
    values = {} if values is None else values
    net.sizes.given = {symbol for symbol, axis in guards.names.items() if axis in guards.axes}
    net.streams.start_at(" ".join(outputs))
    with net.active(), any_size(), torch.no_grad():
        for node, name in zip(graph.find_nodes(op="placeholder"), inputs):
            values[node] = _input(net, name, val(node))
            _name_axes(getattr(values[node], "parts", values[node]), guards)
            if type(values[node]) is _Absent and not node.users:
                failures.append(Failure(node, _why_absent(val(node))))
        patterns: dict[fx.Node, _Pattern] = {
            **written_out(graph),
            **channel_norms(graph),
            **pixel_means(graph),
            **quantized_experts(graph),
        }
        patterns |= rotations(graph) if net.backend.has_layer("rotary_embedding") else {}
        patterns |= quantized_products(graph) if net.backend.capabilities.has("products_of_codes") else {}
        conditionals = Conditionals(net, values, skippable(graph, net.builder.options))
        for node in conditionals.order(graph):
            if node.op in ("placeholder", "output"):
                continue
            try:
                if node in left_out:
                    raise Unsupported("it is to stay in PyTorch")
                if (parts := _at_the_door(net, node, values)) is not None:
                    values[node] = parts
                    namer.name_new_layers(node)
                    continue
                _check_inputs(node, values)
                visible = conditionals.place(node)
                net.quantized = any(source.target is FAKE_QUANTIZE for source in node.all_input_nodes)
                net.may_overwrite = overwrites_input(node)
                net.mask_rows = RowsOf(mask, visible) if (mask := attention_mask(node)) else None
                net.hides_no_row = meta.HIDES_NO_ROW.on(node)
                with guards.caused_by(origin(node)):
                    # The builder drops the layers that a pattern leaves unread.
                    better = patterns[node].lower(visible) if node in patterns and not failures else None
                    values[node] = _lower_node(node, visible) if better is None else better
            except RuleError:
                guards.settle()  # A size that the model has fixed makes shapes disagree, and this says so.
                raise
            except Unsupported as error:
                net.builder.take_errors()
                failures.append(Failure(node, str(error), follows=_follows(node, values)))
                values[node] = _placeholder(net, f"unsupported {node.name}", val(node))
            namer.name_new_layers(node)
        for node, name in zip(graph.output_node().args[0], outputs):
            try:
                if isinstance(result := values[node], _Complex):
                    _mark_output(net, result.parts, torch.float32, name)
                elif not isinstance(result, _Absent) or node.op == "placeholder":
                    _mark_output(net, values[node], val(node).dtype, name)
            except Unsupported as error:
                failures.append(Failure(node, str(error)))
            namer.name_new_layers(node)
    return failures


def _input(net: NetworkBuilder, name: str, value: Argument) -> Value:
    """Without fallback, the runtime converts a dtype that TensorRT lacks."""
    if net.builder.options.fallback is None and torch.is_tensor(value):
        with contextlib.suppress(Unsupported):
            if value.is_complex():
                return _Complex(net.input(name, torch.float32, (*value.shape, 2)))
            if held(value.dtype) is not value.dtype:
                return net.input(name, held(value.dtype), value.shape)
    return _placeholder(net, name, value)


def _at_the_door(net: NetworkBuilder, node: fx.Node, values: Mapping[fx.Node, Value]) -> Value:
    """A part of a complex input, or a complex output from its parts. None for any other node."""
    if node.target in _PARTS and isinstance(whole := values[node.args[0]], _Complex):
        return whole.parts.narrow(-1, _PARTS.index(node.target), 1).reshape(val(node).shape)
    if (
        node.target is _COMPLEX
        and net.builder.options.fallback is None
        and all(user.op == "output" for user in node.users)
    ):
        _check_inputs(node, values)
        parts = (values[part].to(torch.float32).expand(*val(node).shape).unsqueeze(-1) for part in node.args)
        return _Complex(concat(list(parts), -1))
    return None


def _check_inputs(node: fx.Node, values: Mapping[fx.Node, Value]) -> None:
    if why := meta.REFUSED.get(node):
        raise Unsupported(why)
    for source in node.all_input_nodes:
        if isinstance(values[source], _Absent):
            raise Unsupported(_why_absent(val(source)))


def _lower_node(node: fx.Node, values: Mapping[fx.Node, Value]) -> Value:
    try:
        return run_node(node, values)
    except ConversionError:
        raise
    except GuardOnDataDependentSymNode:
        raise Unsupported("its rule must know a size that depends on the values in a tensor") from None
    except WrongResult as error:
        raise RuleError(f"The rule for {op_name(node)} returned {error}, {origin(node)}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        code = getattr(registry.find(node.target), "__code__", None)
        frame = next((f for f in reversed(frames) if code and f.filename == code.co_filename), frames[-1])
        raise RuleError(
            f"The rule for {op_name(node)} failed at {frame.filename}:{frame.lineno} with "
            f"{type(error).__name__}: {error}\nThe operator was called {origin(node)}"
        ) from error


def _why_absent(value: Argument) -> str:
    if isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape):
        return f"TensorRT has no tensors like its input ({dtype_name(value.dtype)}, {value.ndim} axes)"
    return "its input has a shape or dtype that TensorRT cannot hold"


def _follows(node: fx.Node, values: dict[fx.Node, Value]) -> bool:
    if node.target is _COMPLEX:  # it is made for an operator that has no form on real tensors
        return all(user.op != "output" for user in node.users)
    if any(source.target is _COMPLEX for source in node.all_input_nodes):
        return False
    absent = [n for n in node.all_input_nodes if isinstance(values[n], _Absent) and n.op != "placeholder"]
    if not absent or not isinstance(node.target, private.OpOverload):
        return bool(absent)
    return registry.find(node.target) is not None or decomposition(node.target) is not None


def _placeholder(net: NetworkBuilder, name: str, value: Argument) -> Value:
    """A network input for `value`. After a failure, it lets lowering go on to find the others."""
    if isinstance(value, (list, tuple)):
        return [_placeholder(net, f"{name} {i}", item) for i, item in enumerate(value)]
    if torch.is_tensor(value) and value.ndim <= MAX_RANK and not any(map(net.sizes.from_data, value.shape)):
        with contextlib.suppress(Unsupported):
            return net.input(name, value.dtype, value.shape)
    return _Absent() if isinstance(value, (torch.Tensor, *SYMBOLIC)) else value


def _name_axes(value: Value, guards: Guards) -> None:
    """TensorRT then knows which axes are equal, and checks that for callers that bypass our runtimes."""
    for axis, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
        if isinstance(name := guards.stored_size(size), str) and name.isidentifier():
            value.trt.set_dimension_name(axis, name)


def _mark_output(net: NetworkBuilder, tensor: Tensor, dtype: torch.dtype, name: str) -> None:
    # With fallback, PyTorch gives a float64 result exactly. Without, the runtime converts one in 32 bits.
    net.dtype(held(dtype) if net.builder.options.fallback is None else dtype)
    raw = tensor.to(dtype).trt
    if raw.is_network_input or raw.is_network_output:
        raw = net.layer("identity", raw).get_output(0)
    raw.name = name
    net.raw.mark_output(raw)
    net.check()


class _Namer:
    """Names layers `<module path>/<operator>`, with a number from the second of a name on."""

    def __init__(self, net: NetworkBuilder) -> None:
        self._raw, self._origins, self._named = net.raw, net.builder.origins, 0
        self._counts: collections.Counter[str] = collections.Counter()

    def name_new_layers(self, node: fx.Node) -> None:
        if self._named == self._raw.num_layers:
            return
        source = node.args[0] if node.target is operator.getitem else node
        stem = f"{origin(node).module}/{op_name(source).removeprefix('aten.')}".lstrip("/")
        for index in range(self._named, self._raw.num_layers):
            count = self._counts[stem]
            self._counts[stem] += 1
            self._raw.get_layer(index).name = f"{stem}#{count}" if count else stem
            self._origins[index] = origin(node)
        self._named = self._raw.num_layers
