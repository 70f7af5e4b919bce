"""The Python function for each operator of TorchScript.

PyTorch's own kernels for numbers and lists would fix every dynamic size, and work on copies of the lists.
"""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ....core.aliases import Raw
from ....ir.compat import private
from ....ir.graph import SYMBOLIC
from ...loops.sequences import Appended, Collected
from ...overrides.functions import SUBSTITUTES
from .fused import FUSED

Call = tuple[Callable[..., Raw], list[Raw], dict[str, Raw]]

#: TorchScript holds these as their places in a list.
_ENUMS = {
    "ScalarType": [
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128),
        *(torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    ],
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ],
}


@dataclass(frozen=True)
class Number:
    """A trace holds sizes and Python's numbers as tensors. They stay numbers until one must be a tensor."""

    value: int | float | torch.SymInt


def plain(value: Raw) -> Raw:
    if not isinstance(value, Number):
        return value
    dtype = torch.float64 if isinstance(value.value, float) else torch.int64
    make = torch.scalar_tensor if isinstance(value.value, SYMBOLIC) else torch.tensor
    return make(value.value, dtype=dtype)


def _number(convert: Callable[[Raw], Raw]) -> Callable[[Raw], Raw]:
    return lambda x: convert(x.item() if isinstance(x, torch.Tensor) else x)


def _tensor(data: Raw, dtype: int | None = None, *placement: Raw) -> torch.Tensor:
    return torch.as_tensor(data, dtype=None if dtype is None else _ENUMS["ScalarType"][dtype])


def _raise(message: str, kind: str | None = None) -> None:
    raise (AssertionError if "Assertion" in f"{kind}{message}" else RuntimeError)(message)


def _extreme(pick: Callable[[Raw, Raw], Raw]) -> Callable[..., Raw]:
    return lambda *values: functools.reduce(pick, values if values[1:] else values[0])


def _changing(method: str) -> Callable[..., Raw]:
    """A method of lists or dicts, whose node gives the container where Python gives None."""

    def change(container: Raw, *args: Raw) -> Raw:
        getattr(container, method)(*args)
        return container

    return change


def _convolution(*args: Raw) -> torch.Tensor:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = args[:9]
    if transposed:
        return getattr(F, f"conv_transpose{weight.ndim - 2}d")(
            x, weight, bias, stride, padding, extra, groups, dilation
        )
    return getattr(F, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


_CONVERSIONS = {
    **dict.fromkeys(("Int", "IntImplicit"), _number(torch.sym_int)),
    **dict.fromkeys(("Float", "FloatImplicit"), _number(torch.sym_float)),
    "ScalarImplicit": _number(lambda x: x),
    "Bool": _number(lambda x: x if isinstance(x, (bool, torch.SymBool)) else x != 0),
}
#: By name without the namespace, whatever the operands are.
_ANY: dict[str, Callable[..., Raw]] = {
    **_CONVERSIONS,
    **FUSED,
    **dict.fromkeys(
        ("unchecked_cast", "_unwrap_optional", "unchecked_unwrap_optional", "cuda", "cpu"), lambda x: x
    ),
    **dict.fromkeys(("Uninitialized", "warn", "Print", "Enter", "Exit", "set_grad_enabled"), lambda *_: None),
    **dict.fromkeys(("is_grad_enabled", "is_autocast_enabled", "is_cuda", "is_nested"), lambda *_: False),
    **dict.fromkeys(("tensor", "as_tensor"), _tensor),
    **dict.fromkeys(("__getitem__", "TupleIndex", "ModuleContainerIndex"), operator.getitem),
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "shape": lambda x: list(x.shape),
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.numel(),
    "len": lambda x: (
        x.shape[0] if isinstance(x, torch.Tensor) else getattr(x, "symbolic_length", x.__len__)()
    ),
    "item": lambda x: x.item(),
    "tolist": lambda x, *kind: x.tolist(),
    "data": lambda x: x.detach(),
    "dtype": lambda x: _ENUMS["ScalarType"].index(x.dtype),
    "device": lambda *_: torch.device("cpu"),
    "requires_grad": lambda x: x.requires_grad,
    "is_floating_point": lambda x: x.is_floating_point(),
    "NumToTensor": lambda n: torch.tensor(n) if isinstance(n, bool) else Number(n),
    "ListConstruct": lambda *items: list(items),
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "TupleSlice": lambda items, start, end: items[start:end],
    "ConstantChunk": torch.chunk,
    "RaiseException": _raise,
    "format": lambda text, *values: text.format(*(["?"] * len(values) if _dynamic(values) else values)),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": torch.sym_not,
    "__range_length": lambda low, high, step: torch.sym_max(0, -((low - high) // step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "list_with_default": lambda sizes, default: sizes,
    "_convolution": _convolution,
    "batch_norm": lambda x, weight, bias, mean, variance, *rest: F.batch_norm(
        x, mean, variance, weight, bias, *rest[:3]
    ),
    "pad": F.pad,
    "__interpolate": F.interpolate,
}
#: On numbers, lists and dicts.
_PLAIN: dict[str, Callable[..., Raw]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow", "floordiv", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__")},
    **{
        name: _changing(name)
        for name in ("append", "extend", "insert", "clear", "reverse", "remove", "update")
    },
    "div": operator.truediv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "sum": sum,
    "list": list,
    "copy": lambda items: items.copy(),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "add_": operator.iadd,
    "_set_item": _changing("__setitem__"),
    "Delete": operator.delitem,
    "pop": lambda items, *which: items.pop(*which),
    "get": lambda items, *key: items.get(*key),
    "__contains__": operator.contains,
    "dict": dict,
    "keys": list,
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
}
#: What a trace does to whole numbers, with the arguments of the operators on tensors.
_WHOLE: dict[str, Callable[..., Raw]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "detach": lambda a: a,
}


def _dynamic(values: Raw) -> bool:
    return any(isinstance(leaf, SYMBOLIC) for leaf in private.tree_leaves(values))


def resolve(node: torch.Node, given: list[Raw]) -> Call:
    """The call that computes a node from these operands."""
    namespace, _, name = node.kind().partition("::")
    if namespace in ("aten", "prim"):
        if any(isinstance(value, Number) for value in given) and (found := _on_numbers(name, given)):
            return found
        given = [*map(plain, given)]
        if name in _ANY:
            return _ANY[name], given, {}
        if name in _PLAIN and (
            not any(map(torch.is_tensor, given)) or isinstance(given[0], (list, dict, Appended, Collected))
        ):
            return _PLAIN[name], given, {}
        if name in ("stack", "cat") and isinstance(given[0], Collected):
            return getattr(torch, name), given, {}
    if node.schema() == "(no schema)":
        raise NotImplementedError(f"TorchScript's {node.kind()} is not supported. Convert the Python model.")
    overload = node.schema().partition("(")[0].partition(".")[2] or "default"
    return _bind(getattr(getattr(getattr(torch.ops, namespace), name), overload), [*map(plain, given)])


def _on_numbers(name: str, given: list[Raw]) -> Call | None:
    values: list[Raw] = [value.value if isinstance(value, Number) else value for value in given]
    if name in _CONVERSIONS:
        return _CONVERSIONS[name], values, {}
    if name == "div" and values[2:] == ["floor"]:
        name, values = "floor_divide", values[:2]
    if (compute := _WHOLE.get(name.rstrip("_"))) and all(isinstance(v, (int, torch.SymInt)) for v in values):
        return lambda *args: Number(compute(*args)), values, {}
    floats = torch.is_tensor(values[0]) and values[0].is_floating_point() and values[0].ndim
    if floats and name.rstrip("_") in ("add", "sub", "mul", "div"):
        option = {"rounding_mode" if "div" in name else "alpha": rest for rest in values[2:]}
        return getattr(torch.Tensor, name), values[:2], option
    return None


def _bind(op: private.OpOverload, given: list[Raw]) -> Call:
    schema = private.schema(op)
    if schema.is_mutable and not private.has_kernel(op.name()):
        raise NotImplementedError(f"TorchScript's {op.name()} is not supported. Convert the Python model.")
    args, kwargs = [], {}
    for spec, value in zip(schema.arguments, given):
        if isinstance(value, int) and (members := _ENUMS.get(str(spec.real_type).strip("]").split("[")[-1])):
            value = members[value]
        if not spec.kwarg_only:
            args.append(value)
        elif value is not None:
            kwargs[spec.name] = value
    for library in (torch, F) if op.namespace == "aten" else ():
        function = getattr(library, op.overloadpacket.__name__, None)
        if isinstance(function, types.BuiltinFunctionType) and function in SUBSTITUTES:
            while args and _is_default(args[-1], schema.arguments[len(args) - 1]):
                args.pop()
            return function, args, kwargs
    return op, args + given[len(schema.arguments) :], kwargs


def _is_default(value: Raw, spec: torch.Argument) -> bool:
    known = spec.has_default_value() and not torch.is_tensor(value) and not _dynamic(value)
    return known and value == spec.default_value
