"""Applies an operator or any torch function to `Tensor`s: by its rule, or else by taking it apart."""

from __future__ import annotations

import contextvars
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import fx
from torch.fx.node import Argument
from torch.overrides import TorchFunctionMode

from ...core.errors import CaptureError, ConversionError, Unsupported
from ...ir import meta
from ...ir.analysis.values import ancestors
from ...ir.compat import private
from ...ir.extensions import fp32_sources
from ...ir.graph import SYMBOLIC, Operator, attribute, bind_schema, faking, on_copies, op_name, val
from ...ir.traits import attention_mask, may_draw, moves
from ...ir.transforms.subgraph import trace_function
from . import registry
from .tensor import Net, Tensor, Value, WrongResult, current, held

#: Arguments about where and how a tensor lies in memory, which is TensorRT's business.
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
_RANDOM = "it is random, and no rule draws from its distribution"
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)

#: The operators being taken apart, so that one defined through itself is not taken apart for ever.
_OPEN: contextvars.ContextVar[tuple[Operator, ...]] = contextvars.ContextVar("open", default=())
#: The operators whose rule, a user's, is running. If it calls its operator, it gets what it overrides.
_OVERRIDING: contextvars.ContextVar[tuple[Operator, ...]] = contextvars.ContextVar("overriding", default=())
_TRACING = contextvars.ContextVar("tracing", default=False)


class NoRule(Unsupported):
    """Neither the operator nor the parts it is made of have rules."""


class Inexact(Unsupported):
    """A rule declines, and PyTorch's decomposition is no way out: it differs from PyTorch's own kernel."""


def call(function: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
    """`function(*args, **kwargs)` as layers, for an operator or any function made of torch operators."""
    if not isinstance(function, (private.OpOverload, private.HigherOrderOperator)):
        return _expand(function, function, args, kwargs, whole_ops=True)
    if may_draw(function) and not registry.find(function):
        raise NoRule(_RANDOM)
    declined: Unsupported = NoRule("no rule")
    rule, ours = registry.find(function), registry.BUILT_IN.get(function)
    if rule is not ours and function in _OVERRIDING.get():
        rule, declined = ours, Unsupported("its rule calls the operator itself")
    for candidate in filter(None, dict.fromkeys((rule, ours))):
        try:
            return _apply(candidate, function, args, kwargs)
        except Inexact:
            raise
        except Unsupported as error:
            declined = error
    if function in _OPEN.get() or (parts := decomposition(function)) is None:
        raise declined
    token = _OPEN.set((*_OPEN.get(), function))
    try:
        return _expand(function, parts, args, kwargs, whole_ops=False)
    except Unsupported:
        if rule is None:
            raise
        raise declined from None
    finally:
        _OPEN.reset(token)


@functools.cache
def decomposition(op: Operator) -> Callable[..., Value] | None:
    """PyTorch's own definition of an operator in terms of others."""
    if not isinstance(op, private.OpOverload):
        return None
    return op.decompose if private.is_composite(op) else private.decomposition_table.get(op)


def _apply(rule: registry.Rule, op: Operator, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    if any(isinstance(arg, torch.Tensor) for arg in args):  # as in a rule's `x + torch.arange(3)`
        args = private.tree_map_only(torch.Tensor, current().constant, args)
    if isinstance(op, private.OpOverload):
        given, named = bind_schema(op, args, kwargs), _parameters(rule)
        specs = [
            spec for spec in private.schema(op).arguments if not (spec.kwarg_only and spec.name in _PLACEMENT)
        ]
        args = tuple(given[spec.name] for spec in specs if not spec.kwarg_only)
        kwargs = {
            spec.name: given[spec.name]
            for spec in specs
            if spec.kwarg_only and (spec.name in named or not _is_default(given[spec.name], spec))
        }
    if rule is registry.BUILT_IN.get(op):
        return rule(*args, **kwargs)
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        wanted = private.schema(op) if isinstance(op, private.OpOverload) else op
        raise TypeError(f"{error}: it must take the arguments of {wanted}") from None
    token = _OVERRIDING.set((*_OVERRIDING.get(), op))
    try:
        with _DynamicFactories():
            result = rule(*args, **kwargs)
    finally:
        _OVERRIDING.reset(token)
    net = current()
    result = private.tree_map_only(net.trt.ITensor, net.wrap, result)
    for leaf in private.tree_leaves(result):
        if isinstance(leaf, Tensor) and leaf.value is None:
            _ = leaf.trt  # merged into the next operator's layer, a mistake would be blamed on that one
    return private.tree_map_only(torch.Tensor, net.constant, result)


def _is_default(value: Value, spec: torch.Argument) -> bool:
    return type(value) is type(spec.default_value) and bool(value == spec.default_value)


@functools.cache
def _parameters(rule: registry.Rule) -> frozenset[str]:
    return frozenset(inspect.signature(rule).parameters)


class _DynamicFactories(TorchFunctionMode):
    """Lets a user's rule write `torch.arange(x.shape[0])`, where no `Tensor` is there to take the call."""

    def __torch_function__(
        self,
        func: Callable[..., Value],
        types: Sequence[type],
        args: Sequence[Value] = (),
        kwargs: Mapping[str, Value] | None = None,
    ) -> Value:
        kwargs = kwargs or {}
        if not _TRACING.get() and any(isinstance(a, SYMBOLIC) for a in private.tree_leaves((args, kwargs))):
            return call(func, *args, **kwargs)
        return func(*args, **kwargs)


def _expand(
    key: Hashable,
    function: Callable[..., Value],
    args: Sequence[Value],
    kwargs: Mapping[str, Value],
    whole_ops: bool,
) -> Value:
    """Trace `function` on fake tensors, and lower what it called."""
    net = current()
    leaves, spec = private.tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, torch.Size))
    leaves = [net.constant(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    operands = [leaf for leaf in leaves if isinstance(leaf, (Tensor, *SYMBOLIC))]
    key = (key, spec, *(repr((x.dtype, x.shape) if isinstance(x, Tensor) else x) for x in leaves))

    layout = None

    def traced(*values: Argument) -> tuple[Argument, ...]:
        nonlocal layout
        fakes = iter(values)
        filled = [next(fakes) if isinstance(leaf, (Tensor, *SYMBOLIC)) else leaf for leaf in leaves]
        args, kwargs = private.tree_unflatten(filled, spec)
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise NoRule("no rule")
        results, layout = private.tree_flatten(result)
        return tuple(results)

    if key not in net.traces:
        net.traces[key] = _trace(net, traced, operands, whole_ops), layout
    graph, layout = net.traces[key]
    return private.tree_unflatten(list(run_graph(graph, operands)), layout)


def _trace(net: Net, function: Callable[..., Value], operands: list[Value], whole_ops: bool) -> fx.Graph:
    token = _TRACING.set(True)
    try:
        with faking(net.fake_mode):
            fakes = [torch.empty(x.shape, dtype=x.dtype) if isinstance(x, Tensor) else x for x in operands]
        return trace_function(function, fakes, net.fake_mode, whole_ops)
    except CaptureError as error:
        raise Unsupported(str(error)) from None
    except ConversionError:
        raise
    except Exception as error:
        if whole_ops and "DataDependent" not in type(error).__name__:
            raise  # a mistake in the rule that made this call
        raise NoRule(f"no rule, and its definition cannot be traced ({type(error).__name__})") from None
    finally:
        _TRACING.reset(token)


def run_graph(graph: fx.Graph, operands: Sequence[Value], wanted: Sequence[fx.Node] | None = None) -> Value:
    """Lower a small graph, such as a decomposition or a branch, and give its output or the `wanted` nodes."""
    values = dict(zip(graph.find_nodes(op="placeholder"), operands))
    for node in graph.nodes if wanted is None else ancestors(wanted):
        if node.op not in ("placeholder", "output"):
            try:
                values[node] = run_node(node, values)
            except NoRule as error:
                raise NoRule(
                    f"it needs {op_name(node)}: {error}" if "it needs" not in str(error) else str(error)
                ) from None
    return fx.map_arg(graph.output_node().args[0] if wanted is None else wanted, values.__getitem__)


def run_node(node: fx.Node, values: Mapping[fx.Node, Value]) -> Value:
    """Lower one node, in the float dtype of its `meta.COMPUTE` if it has one, and check the result."""
    net, expected, compute = current(), val(node), meta.COMPUTE.get(node)
    if node.op == "get_attr":
        found = attribute(node)
        return net.constant(found) if isinstance(found, torch.Tensor) else found
    if node.target is operator.getitem:
        return values[node.args[0]][node.args[1]]
    if node.target is on_copies:
        random = may_draw(node.args[0])
        if random and registry.find(node.args[0]):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            return [call(*args, **kwargs)] * 2
        raise NoRule(_RANDOM if random else "it works in place, and has no form that does not")
    if isinstance(expected, (*SYMBOLIC, int, float)) and (node.target in _ITEMS or not _reads_values(node)):
        if node.target in _ITEMS and (net.sizes.from_data(expected) or isinstance(expected, torch.SymFloat)):
            net.sizes.define(expected, values[node.args[0]].reshape(()))
        return expected

    def working(dtype: torch.dtype) -> torch.dtype:
        return compute if compute and dtype in (torch.float32, torch.float16, torch.bfloat16) else held(dtype)

    def read(source: fx.Node) -> Value:
        value = values[source]
        if source is attention_mask(node):  # which may hold numbers that half precision does not
            return value
        if isinstance(value, Tensor) and compute and source in fp32_sources(node):
            return value.to(val(source).dtype)
        return value.to(working(val(source).dtype)) if isinstance(value, Tensor) else value

    def check(result: Value, wanted: Argument) -> Value:
        if isinstance(wanted, (list, tuple)):
            if not isinstance(result, (list, tuple)) or len(result) != len(wanted):
                raise WrongResult(f"{result!r}, where PyTorch gives {len(wanted)} results")
            return [check(*pair) for pair in zip(result, wanted)]
        if not isinstance(wanted, torch.Tensor) or (result is None and wanted is not expected):
            return result
        if not isinstance(result, Tensor):
            raise WrongResult(f"{result!r}, where PyTorch gives a tensor")
        if compute and result.dtype.is_floating_point and wanted.dtype.is_floating_point:
            result = result.to(working(wanted.dtype))
        elif result.dtype != held(wanted.dtype):
            raise WrongResult(f"dtype {result.dtype}, where PyTorch gives {wanted.dtype}")
        if wanted.dtype is torch.int16 and not moves(node):
            result = (result + 2**15) % 2**16 - 2**15
        result.declare(wanted.shape)
        return result

    for tensor in private.tree_leaves(expected):
        if isinstance(tensor, torch.Tensor):
            net.dtype(held(tensor.dtype))
            if (
                any(map(net.sizes.from_data, tensor.shape))
                and not _OPEN.get()
                and not registry.find(node.target)
            ):
                raise NoRule("the shape of its result depends on the values in a tensor")
    args, kwargs = fx.map_arg((node.args, node.kwargs), read)
    if node.target is torch.ops.aten.view.dtype and {expected.dtype, val(node.args[0]).dtype} & {
        torch.int16,
        torch.float64,
    }:
        raise NoRule("it reads the bits of a type that TensorRT lacks")
    if compute or any(torch.is_tensor(t) and held(t.dtype) != t.dtype for t in private.tree_leaves(expected)):
        args, kwargs = private.tree_map_only(torch.dtype, working, (args, kwargs))
    result = check(call(node.target, *args, **kwargs), expected)
    net.check()
    return result


def _reads_values(node: fx.Node) -> bool:
    """Whether a node with a number for its result needs more of its tensors than their shapes."""
    return isinstance(node.target, private.OpOverload) and not op_name(node).startswith("aten.sym_")
