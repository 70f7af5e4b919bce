"""One call of an operator as plain data, and that data as a plugin's description of its outputs.

A size is an integer, `["size", input, axis]`, or `[operation, size, size, ...]`. TensorRT wants the outputs'
sizes in terms of the plugin's own inputs, so the fake implementation is run on symbols that stand for those.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypedDict

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.node import Argument

from ...core._trt import DTYPES, Backend
from ...core.aliases import TrtObject
from ...core.errors import Unsupported
from ...core.text import dtype_name
from ...ir.compat import private
from ...ir.graph import Operator, Size, faking
from ...ir.symbolic.arithmetic import NotComputable, Operation, translate
from ..lowering import Tensor
from ..lowering.tensor import Value

NAMESPACE = "trt_converter"
_OPERATIONS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


#: A size as the top of this file describes it.
Encoded: TypeAlias = int | list["Encoded | str"]


class Record(TypedDict):
    """A call as JSON data."""

    op: str
    #: The positional and the named ones, with `{"input": i}` for a tensor.
    arguments: tuple[list[Argument], dict[str, Argument]]
    #: The dtype of each.
    inputs: list[str]
    #: The dtype and shape of each.
    outputs: list[tuple[str, list[Encoded]]]


@dataclass(frozen=True)
class PluginCall:
    inputs: list[Tensor]
    record: Record
    #: How the outputs are nested in the operator's result.
    layout: private.TreeSpec
    #: What the user's `launch` gave, with each dynamic size as `Dynamic`.
    launch: dict[str, Setting]


@dataclass(frozen=True)
class Dynamic:
    size: Encoded


#: A size, a constexpr, or the grid.
Setting: TypeAlias = Dynamic | Argument
#: The user's function from an operator's arguments to its kernel's settings.
Launch: TypeAlias = Callable[..., Mapping[str, Argument]]


def describe(
    op: Operator, args: Sequence[Value], kwargs: dict[str, Value], launch: Launch | None
) -> PluginCall:
    leaves, nesting = private.tree_flatten((list(args), kwargs))
    inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not inputs:
        raise Unsupported("a plugin needs a tensor among its arguments")
    slots = iter(range(len(inputs)))
    plain = nesting.unflatten(
        [{"input": next(slots)} if isinstance(x, Tensor) else _plain(x) for x in leaves]
    )
    mode, symbols = private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), _Symbols()
    try:
        with private.DisableTorchFunction(), faking(mode):  # or a rule's mode would add layers
            fakes = [symbols.fake(index, tensor, mode.shape_env) for index, tensor in enumerate(inputs)]
            args, kwargs = arguments_of(plain, fakes)
            results, layout = private.tree_flatten(op(*args, **kwargs))
            settings = dict(launch(*args, **kwargs)) if launch else {}
    except GuardOnDataDependentSymNode:
        raise Unsupported("its fake implementation or launch function branches on a dynamic size") from None
    if not all(isinstance(result, torch.Tensor) and dtype_name(result.dtype) in DTYPES for result in results):
        raise Unsupported("a plugin can only return tensors, of TensorRT's dtypes")
    record: Record = {
        "op": str(op),
        "arguments": plain,
        "inputs": [dtype_name(tensor.dtype) for tensor in inputs],
        "outputs": [(dtype_name(r.dtype), [symbols.encode(size) for size in r.shape]) for r in results],
    }
    settings = private.tree_map_only(torch.SymInt, lambda size: Dynamic(symbols.encode(size)), settings)
    return PluginCall(inputs, record, layout, settings)


def _plain(value: Argument) -> Argument:
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if value is None or isinstance(value, (int, float, str)):
        return value
    raise Unsupported(f"a plugin's other arguments must be fixed numbers, strings or dtypes, not {value!r}")


def arguments_of(
    plain: Argument, tensors: Sequence[torch.Tensor]
) -> tuple[list[Argument], dict[str, Argument]]:
    """A record's arguments, with these tensors in their places."""

    def value(item: Argument) -> Argument:
        if isinstance(item, dict):
            return tensors[item["input"]] if "input" in item else getattr(torch, item["dtype"])
        return [value(each) for each in item] if isinstance(item, (list, tuple)) else item

    return value(plain[0]), {name: value(item) for name, item in plain[1].items()}


class _Symbols:
    """A new symbol for each distinct dynamic size of the inputs. With no value, it cannot be branched on."""

    def __init__(self) -> None:
        self._made: dict[sympy.Expr, torch.SymInt] = {}
        self._places: dict[sympy.Expr, Encoded] = {}

    def fake(self, index: int, tensor: Tensor, env: ShapeEnv) -> torch.Tensor:
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int) and size.node.expr not in self._made:
                with env.ignore_fresh_unbacked_symbols():
                    symbol = self._made[size.node.expr] = env.create_unbacked_symint()
                torch._check(symbol >= 0)
                self._places[symbol.node.expr] = ["size", index, axis]
        shape = [size if isinstance(size, int) else self._made[size.node.expr] for size in tensor.shape]
        return torch.empty(shape, dtype=tensor.dtype)

    def encode(self, size: Size) -> Encoded:
        def given(part: sympy.Basic) -> Encoded | None:
            return int(part) if part.is_Integer else self._places.get(part)

        try:
            return size if isinstance(size, int) else translate(size.node.expr, given, _encoded)
        except NotComputable:
            raise Unsupported(
                "a plugin's sizes must follow from its inputs' by +, -, *, //, %, min and max"
            ) from None


def _encoded(operation: Operation, parts: list[Encoded]) -> Encoded | None:
    if operation.name == "mod":
        return ["Add", parts[0], ["Mul", -1, parts[1], ["FloorDiv", *parts]]]
    if operation.name == "pow" and isinstance(parts[1], int) and parts[1] > 0:
        return ["Mul", *[parts[0]] * parts[1]]
    kinds = [kind for kind in (*_OPERATIONS, "Min", "Max") if kind.lower() == operation.name]
    return [kinds[0], *parts] if kinds else None


def shape_expr(plugins: TrtObject, size: Encoded, inputs: Sequence[TrtObject]) -> TrtObject:
    """A size as TensorRT's `ShapeExpr`, given the `TensorDesc` of each input."""
    if isinstance(size, int):
        return plugins.ShapeExpr(size)
    match size:
        case ["size", int(index), int(axis)]:
            return inputs[index].shape_expr[axis]
    kind, parts = str(size[0]), [part for part in size[1:] if not isinstance(part, str)]
    operation = {**_OPERATIONS, "Min": plugins.min, "Max": plugins.max}[kind]
    return functools.reduce(operation, [shape_expr(plugins, part, inputs) for part in parts])


def declare(plugins: TrtObject, backend: Backend, record: Record, *identity: object) -> tuple[str, TrtObject]:
    """Register a plugin with the record's inputs and outputs, once. Gives its id and its definition."""
    digest = hashlib.sha256(repr((json.dumps(record), identity)).encode()).hexdigest()[:16]
    name = f"{record['op'].replace('.', '_')}_{digest}"

    def outputs(*inputs: TrtObject) -> tuple[TrtObject, ...]:
        return tuple(
            plugins.from_shape_expr(
                tuple(shape_expr(plugins, s, inputs) for s in shape), backend.dtype(dtype)
            )
            for dtype, shape in record["outputs"]
        )

    if not hasattr(getattr(plugins.op, NAMESPACE, None), name):
        result = types.GenericAlias(tuple, (plugins.TensorDesc,) * len(record["outputs"]))
        plugins.register(f"{NAMESPACE}::{name}")(signed(outputs, record, plugins.TensorDesc, [], result))
    return f"{NAMESPACE}::{name}", getattr(getattr(plugins.op, NAMESPACE), name)


def signed(
    function: Callable[..., object],
    record: Record,
    tensor: type,
    rest: list[str],
    result: types.GenericAlias | None,
) -> Callable[..., object]:
    """TensorRT learns a plugin's inputs and outputs from the signatures of its functions."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    inputs = [inspect.Parameter(f"input_{i}", kind, annotation=tensor) for i in range(len(record["inputs"]))]
    others = [inspect.Parameter(name, kind) for name in rest]
    vars(function)["__signature__"] = inspect.Signature(inputs + others, return_annotation=result)
    return function
