"""Helpers for the FX graphs that capture makes and every pass keeps.

Such a graph has one placeholder per input tensor, a `get_attr` per constant, functional ATen calls, and a
flat tuple as its output. Each node has a `meta.VAL`, a fake tensor or symbolic number, and each call has
a `meta.ORIGIN`. A dynamic size is a `torch.SymInt`, and comparing one with `if` records a guard that
narrows the shapes an engine accepts: ask `statically_known` instead wherever either answer is safe.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import Argument

from ..core.errors import InputError
from . import meta
from .compat import private
from .compat.patches import any_size
from .meta import Origin
from .symbolic.shape_env import for_all_sizes, holds_for_all_sizes

Size: TypeAlias = int | torch.SymInt
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
#: What a node calls: an overload, an operator that takes graphs, or a Python function.
Operator: TypeAlias = fx.node.Target
HALF_DTYPES = (torch.float16, torch.bfloat16)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def origin(node: fx.Node) -> Origin:
    return meta.ORIGIN.get(node) or Origin()


def val(argument: Argument) -> Argument:
    """An argument of a node, with each node in it replaced by its fake value."""
    return meta.VAL.get(argument) if type(argument) is fx.Node else fx.map_arg(argument, meta.VAL.get)


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need more of a node than its shape."""
    return [user for user in node.users if not isinstance(val(user), SYMBOLIC)]


def compute_dtype(node: fx.Node) -> torch.dtype:
    """The one that it was given to compute in, or else its result's."""
    return meta.COMPUTE.get(node) or val(node).dtype


def floats(value: Argument) -> list[torch.Tensor]:
    """The tensors in a result whose dtype a precision decides."""
    leaves = [value] if isinstance(value, torch.Tensor) else private.tree_leaves(value)
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.dtype in (torch.float32, *HALF_DTYPES)]


def in_float64(node: fx.Node) -> bool:
    """Whether a node reads or gives a float64 tensor."""
    leaves = private.tree_leaves(val([node, node.all_input_nodes]))
    return any(isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64 for leaf in leaves)


def op_name(node: fx.Node) -> str:
    """The operator as people know it: `aten.fft_rfft`, `mylib.warp`."""
    return _name_of(node.args[0] if node.target is on_copies else node.target)


@functools.lru_cache(maxsize=1 << 12)
def _name_of(target: Operator) -> str:
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def called(node: fx.Node) -> str:
    """Such as "linear", or nothing if it is no call. Operators of other libraries keep their prefix."""
    return op_name(node).removeprefix("aten.") if node.op == "call_function" else ""


def arguments(node: fx.Node) -> dict[str, Argument]:
    """An ATen call's arguments by their names in its schema, defaults included."""
    return bind_schema(node.target, node.args, node.kwargs)


def bind_schema(
    op: Operator, args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> dict[str, Argument]:
    return {
        name: args[i] if i < len(args) else kwargs.get(name, spec.default_value)
        for i, (name, spec) in enumerate(_parameters(op))
    }


@functools.cache
def _parameters(op: Operator) -> tuple[tuple[str, torch.Argument], ...]:
    return tuple((spec.name, spec) for spec in private.schema(op).arguments)


def written_arguments(op: Operator) -> tuple[str, ...]:
    """The arguments that an operator writes in place."""
    return _written(op) if isinstance(op, private.OpOverload) else ()


@functools.cache
def _written(op: Operator) -> tuple[str, ...]:
    return tuple(name for name, spec in _parameters(op) if spec.alias_info and spec.alias_info.is_write)


def recorded(function: Callable[..., object], /, *args: Argument, **kwargs: Argument) -> fx.Proxy | None:
    """Unpickling a graph traces it again with proxies, and calls of our own functions must stay in it."""
    proxy = next((leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, fx.Proxy)), None)
    return None if proxy is None else proxy.tracer.create_proxy("call_function", function, args, kwargs)


def on_copies(op: Operator, *args: Argument, **kwargs: Argument) -> tuple[Argument, ...]:
    """An in-place operator with no functional variant: its result, then new values for what it writes."""
    if (call := recorded(on_copies, op, *args, **kwargs)) is not None:
        return call
    given = bind_schema(op, args, kwargs)
    written = {n: private.tree_map_only(torch.Tensor, torch.clone, given[n]) for n in written_arguments(op)}
    names = list(given)
    args = tuple(written.get(name, arg) for name, arg in zip(names, args))
    result = op(*args, **{name: written.get(name, arg) for name, arg in kwargs.items()})
    return result, *private.tree_leaves(written)


def tensor_of(node: fx.Node) -> torch.Tensor:
    """The parameter, buffer or constant behind a `get_attr` node."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        raise InputError(f"tensor_of takes a get_attr node of a traced graph, and {node!r} is not one.")
    if node.graph.owning_module is None:
        raise InputError("The node's graph belongs to no module. Use trace() or Tracer().trace().")
    return attribute(node)


def attribute(node: fx.Node) -> torch.Tensor | fx.GraphModule:
    """What a `get_attr` node reads: a tensor, or the graph of a branch."""
    found = node.graph.owning_module
    for part in node.target.split("."):
        found = getattr(found, part)
    return found


def is_constant(argument: Argument) -> bool:
    return isinstance(argument, fx.Node) and argument.op == "get_attr" and meta.VAL.on(argument)


def statically_known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for every allowed shape. Records no guard."""
    return holds_for_all_sizes(condition)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether two shapes are equal on every call."""
    return len(a) == len(b) and all(statically_known(x == y) for x, y in zip(a, b))


def smallest(size: Size) -> int:
    """A size with every dynamic axis at its minimum."""
    return _at(size, "lower")


def largest(size: Size) -> int:
    """A size with every dynamic axis at its maximum."""
    return _at(size, "upper")


def upper_bound(size: Size) -> int:
    """No less than a size can be. A resized image, say, is widest where the original is not largest."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    found = private.bound_sympy(size.node.expr, size.node.shape_env.var_to_range).upper
    return int(found) if found.is_Integer else largest(size)


def at_most(size: Size, unbounded: float = math.inf) -> float:
    """As `largest`, for a size that may depend on data and so have no bound."""
    try:
        return largest(size)
    except (TypeError, AttributeError, KeyError, OverflowError):
        return unbounded


def _at(size: Size, end: str) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    ranges, expression = size.node.shape_env.var_to_range, size.node.expr
    return _value(expression, frozenset((s, getattr(ranges[s], end)) for s in expression.free_symbols))


@functools.lru_cache(maxsize=1 << 12)
def _value(expression: sympy.Expr, point: frozenset[tuple[sympy.Symbol, sympy.Integer]]) -> int:
    return int(expression.xreplace(dict(point)))


def fake_mode(graph: fx.Graph) -> private.FakeTensorMode:
    """The mode that the graph's fake values belong to."""
    for node in graph.nodes:
        if isinstance(meta.VAL.get(node), private.FakeTensor):
            return meta.VAL.of(node).fake_mode
    return private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def empty_fake(mode: private.FakeTensorMode, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A contiguous fake tensor on the CPU."""
    with private.DisableTorchDispatch():
        return private.FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))


@contextlib.contextmanager
def faking(mode: private.FakeTensorMode) -> Iterator[None]:
    """Compute shapes and dtypes only, as capture did: without assuming that a dynamic size is not 1."""
    with mode, private.enable_python_dispatcher(), torch.no_grad(), any_size():
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """The caller's autocast block must not decide the dtypes of a trace, a reference or a simulation."""
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def emit(graph: fx.Graph, like: fx.Node, op: Operator, *args: Argument, **kwargs: Argument) -> fx.Node:
    """Add a call at the graph's insertion point, with its fake value and the other metadata of `like`."""
    node = graph.call_function(op, args, kwargs)
    if op is operator.getitem:
        value = val(args[0])[args[1]]
    else:
        with faking(mode := fake_mode(graph)):
            value = for_all_sizes(mode.shape_env, lambda: op(*val(args), **val(kwargs)))
    meta.inherit(node, like, value)
    return node


def emit_shape(graph: fx.Graph, node: fx.Node) -> list[int | fx.Node]:
    """The shape of `node` as arguments for `emit`: integers, and new nodes for the dynamic sizes."""
    return [
        emit(graph, node, torch.ops.aten.sym_size.int, node, axis) if isinstance(size, torch.SymInt) else size
        for axis, size in enumerate(val(node).shape)
    ]


def emit_constant(graph: fx.Graph, name: str, tensor: torch.Tensor) -> fx.Node:
    """Add a `get_attr` for a new buffer of the graph's module, under `name` or a free name like it."""
    root = graph.owning_module
    stem = re.sub(r"\W", "_", name)
    name, count = stem, 0
    while hasattr(root, name):
        count += 1
        name = f"{stem}_{count}"
    root.register_buffer(name, tensor)
    node = graph.get_attr(name)
    meta.VAL.set(node, empty_fake(fake_mode(graph), tensor.shape, tensor.dtype))
    return node


def new_module(root: torch.nn.Module | dict[str, torch.Tensor], graph: fx.Graph) -> fx.GraphModule:
    """A module for `graph`, with the tensors of `root` that it reads. Its code is generated on first use."""
    return private.LazyGraphModule(root, graph)


def with_graph(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """As `new_module`, but quick: it keeps all the tensors of `module`, in the very submodules."""
    made = new_module({}, fx.Graph())
    private.share_members(made, module)
    made.graph = graph
    return made


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """A copy for a pass to edit. It shares the tensors, which no pass writes to."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return with_graph(module, graph)


def prune(graph: fx.Graph) -> None:
    """Remove what no output needs. Nothing in a functional graph has side effects."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def finish(module: fx.GraphModule) -> fx.GraphModule:
    """End a pass: drop dead nodes and the tensors that only they used."""
    prune(module.graph)
    return new_module(module, module.graph)
