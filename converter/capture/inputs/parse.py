"""Reads `input_shape` against a model's signature (see docs/inputs.md)."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...core._trt import DTYPES
from ...core.errors import InputError
from ...core.ports import IN_ENGINE
from ...core.sizes import Range
from ...core.spec import UNSET, Generation, Input, is_size
from ...core.text import dtype_name, identifier, memory, unique
from ...core.units import host_memory
from ...ir.calling import structure
from ...ir.calling.convention import LITERALS, Calling, describe_default, positional_names
from ...ir.calling.structure import Tree
from .call_kind import CallKind
from .profiles import Profiles, joined
from .record import Recording
from .spec import Inputs

_INPUT_DTYPES = {*DTYPES, *IN_ENGINE} - {"int4", "float8_e4m3fn"}


@dataclasses.dataclass(frozen=True)
class WithCalls:
    """An `input_shape`, and real calls that are checked at their own sizes. Their tensors are by name."""

    input_shape: Any
    calls: Sequence[dict[str, torch.Tensor]]


def read_inputs(model: torch.nn.Module, input_shape: Any) -> Inputs:
    """Read `input_shape` as the arguments of `model`."""
    if not isinstance(model, torch.nn.Module):
        hint = "Create an instance of it" if isinstance(model, type) else "Wrap a function in a module"
        if isinstance(model, (str, os.PathLike)):
            hint = "Only to_trt, check and verify take an ONNX file"
        if isinstance(model, Mapping):
            hint = "If it is a state dict, create the model and call load_state_dict"
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}. {hint}.")
    floats = (t.dtype for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    try:
        signature = inspect.signature(model.forward)
    except ValueError:
        signature = inspect.signature(lambda *args, **kwargs: None)
    return bind(signature, input_shape, next(floats, torch.float32))


def bind(signature: inspect.Signature, input_shape: Any, float_dtype: torch.dtype) -> Inputs:
    """Read `input_shape` as the arguments of a function, whose float inputs default to `float_dtype`."""
    if isinstance(input_shape, WithCalls):
        inputs = bind(signature, input_shape.input_shape, float_dtype)
        return dataclasses.replace(inputs, recorded=list(input_shape.calls))
    if isinstance(input_shape, Profiles):
        return joined([_bind(signature, each, float_dtype) for each in input_shape.each], _name_axes)
    inputs = _bind(signature, input_shape, float_dtype)
    inputs.axes = _name_axes(inputs.tensors)
    return inputs


def _bind(signature: inspect.Signature, input_shape: Any, float_dtype: torch.dtype) -> Inputs:
    input_shape = input_shape.only_kind() if isinstance(input_shape, Recording) else input_shape
    recorded = isinstance(input_shape, CallKind)
    args, kwargs, spec_of = input_shape.arguments() if recorded else (*split_arguments(input_shape), as_input)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"input_shape gives {len(args) + len(kwargs)} input(s), which does not fit the model's "
            f"forward({', '.join(signature.parameters)}): {error}. Give one shape or tensor per argument, "
            "as a list or a dict."
        ) from None
    parameters = positional_names(signature, len(args))
    defaults = {p.name: p.default for p in signature.parameters.values() if isinstance(p.default, LITERALS)}

    tensors, numbers = dict[str, Input](), dict[str, str]()

    def name_leaf(value: Any, path: structure.Path) -> str | None:
        spec = spec_of(value)
        if spec is None:
            return None
        if spec.name in tensors:
            raise InputError(f"Two inputs are named {spec.name!r}. Give each a name of its own.")
        name = spec.name or unique("_".join(map(str, path)), tensors)
        if spec.varies:
            numbers[name] = "size" if spec.max else "int" if is_size(spec.value) else "float"
            example = structure.number_as_tensor(spec.value, numbers[name], path)
            spec = Input(min=spec.min or None, max=spec.max or None, example=example, axes=spec.axes)
        tensors[name] = _typed(name, spec, float_dtype)
        return name

    def describe(value: Any, name: str) -> Tree:
        return structure.describe(_unwrap_values(value), name_leaf, (name,))

    arguments = {
        name: describe(value, name) for name, value in {**dict(zip(parameters, args)), **kwargs}.items()
    }
    for name, parameter in signature.parameters.items():
        unused = name not in defaults and name not in arguments and parameter.default is not parameter.empty
        if unused and (default := describe_default(parameter.default)) is not UNSET:
            defaults[name] = default
    calling = Calling(parameters, len(args), arguments, defaults)
    for name, kind in numbers.items():
        calling.tensor_trees()[name]["number"] = kind
    return Inputs(
        calling, tensors, {}, recorded=list(map(calling.with_numbers, input_shape)) if recorded else []
    )


def split_arguments(input_shape: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that `input_shape` gives."""
    if isinstance(input_shape, Generation):
        raise InputError("This function takes no Generation.")
    if _is_shape(input_shape) or isinstance(input_shape, (torch.Tensor, np.ndarray, Input)):
        return (input_shape,), {}
    if isinstance(input_shape, Mapping):
        return (), dict(input_shape)
    if isinstance(input_shape, (tuple, list)):
        if (
            len(input_shape) > 2
            and sum(map(is_size, input_shape)) >= len(input_shape) - 1
            and all(isinstance(size, (*LITERALS, np.generic)) for size in input_shape)
        ):
            Input(input_shape)  # meant as a shape, such as (None, 3, 224, 224): this says what is wrong
        return tuple(input_shape), {}
    raise InputError(
        f"input_shape cannot be {input_shape!r}. Give a shape such as (1, 3, 224, 224), a tensor, an Input, "
        "or a list or dict of these."
    )


class _Literal(tuple[Any, ...]):
    """A tuple given as `Input(value=...)`, so not a shape."""


class _LiteralList(list[Any]):
    """A list given as `Input(value=...)`, so not a shape."""


def _unwrap_values(value: Any, literal: bool = False) -> Any:
    if isinstance(value, Input) and value.value is not UNSET and not value.varies:
        return _unwrap_values(value.value, literal=True)
    if type(value) is dict:
        return {key: _unwrap_values(item, literal) for key, item in value.items()}
    if type(value) in (tuple, list, torch.Size):
        kind = (_LiteralList if isinstance(value, list) else _Literal) if literal else type(value)
        return kind([_unwrap_values(item, literal) for item in value])
    return value


def _is_shape(value: Any) -> bool:
    if isinstance(value, torch.Size):
        return True
    return type(value) in (tuple, list) and len(value) > 0 and all(map(is_size, value))


def as_input(value: Any) -> Input | None:
    if isinstance(value, np.ndarray):
        value = torch.tensor(value)
    if isinstance(value, torch.Tensor):
        return Input(example=value)
    if _is_shape(value):
        return Input(value)
    return value if isinstance(value, Input) else None


def _typed(name: str, spec: Input, float_dtype: torch.dtype) -> Input:
    spec = copy.copy(spec)
    if spec.dtype is None:
        spec.dtype = float_dtype if spec.example is None else spec.example.dtype
    text = read_dtype(spec.dtype)
    spec.dtype = getattr(torch, text, None)
    if dtype_name(spec.dtype) not in _INPUT_DTYPES:
        raise InputError(
            f"The input {name!r} has dtype {text}, which TensorRT lacks. "
            f"Use one of: {', '.join(sorted(_INPUT_DTYPES))}."
        )
    if spec.example is not None and (spec.example.layout != torch.strided or spec.example.is_meta):
        raise InputError(
            f"The example for {name!r} must be a dense tensor with values. Give its shape instead."
        )
    size = math.prod(spec.max) * spec.dtype.itemsize
    if size > host_memory():
        raise InputError(
            f"The input {name!r} of shape {spec.max} is too large to allocate: it takes {memory(size)}, "
            f"and this machine has {memory(host_memory())}. Use a smaller shape."
        )
    return spec


def _name_axes(tensors: dict[str, Input]) -> dict[str, Range]:
    """Give every dynamic axis a name that can stand in an expression, and drop the names of fixed ones."""
    axes: dict[str, Range] = {}
    given: dict[str, tuple[str, Range]] = {}
    reserved = {label for spec in tensors.values() for label in spec.axes.values()}
    for name, spec in tensors.items():
        labels, spec.axes = spec.axes, {}
        for axis, sizes in enumerate(zip(spec.min, spec.opt, spec.max)):
            extent = Range(*sizes)
            label = labels.get(axis) or unique(f"{name}_{axis}", reserved)
            symbol, first = given.setdefault(label, (unique(identifier(label), {*axes, *tensors}), extent))
            if (first.min, first.max) != (extent.min, extent.max):
                raise InputError(
                    f"The axis {label!r} is {first.min}..{first.max} in one input and "
                    f"{extent.min}..{extent.max} in {name!r}. Axes of one name are equal, "
                    "so give them one range."
                )
            if extent.min != extent.max:
                step = math.lcm(axes.get(symbol, first).step, spec.multiple_of.get(axis, 1))
                axes[symbol], spec.axes[axis] = dataclasses.replace(first, step=step), symbol
    return axes


def read_dtype(given: Any) -> str:
    """torch's name for a dtype that the user gave as torch's, as NumPy's or as text."""
    name = dtype_name(getattr(given, "__name__", given)).lower()
    return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}.get(name, name)
