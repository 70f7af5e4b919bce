"""Reads `input_shape` against the inputs that an ONNX file declares, and gives the model those shapes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence

import onnx
import torch

from ...capture import Inputs, as_input, bind, read_dtype, split_arguments
from ...core._trt import DTYPES
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.sizes import Size
from ...core.spec import Input
from ...core.text import dtype_name, identifier, unique
from ...ir.calling.structure import describe
from . import graphs
from .reading import Source


def read_inputs(source: Source, input_shape: Raw) -> Inputs:
    """Inputs that `input_shape` leaves out, or all if it is None, have the shapes in the file."""
    declared = {value.name: value for value in graphs.real_inputs(source.model.graph)}
    args, kwargs = ((), {}) if input_shape is None else split_arguments(input_shape)
    specs = [(name, as_input(value)) for name, value in (*((None, a) for a in args), *kwargs.items())]
    given = {name or spec.name: spec for name, spec in specs if spec and (name or spec.name)}
    unnamed = [spec for name, spec in specs if spec and not (name or spec.name)]
    given |= zip([name for name in declared if name not in given], unnamed)
    if len(given) < len(specs) or given.keys() - declared:
        raise InputError(
            f"input_shape does not fit the inputs of {source.path.name}, which are "
            f"{', '.join(map(_described, declared.values()))}. Give a shape, a tensor or an Input for each, "
            "in that order or in a dict by name."
        )
    parameters: dict[str, Input] = {}
    for name, value in declared.items():
        parameters[unique(identifier(name), parameters)] = _input(value, given.get(name))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in parameters])
    inputs = bind(signature, list(parameters.values()), torch.float32)
    names = tuple(value.name for value in source.model.graph.output)
    inputs.calling.result = describe(names if names[1:] else names[0], lambda v, _: v if v in names else None)
    return inputs


def _dims(value: onnx.ValueInfoProto) -> list[Size]:
    """A dynamic size is its name, or "?"."""
    return [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in value.type.tensor_type.shape.dim]


def _described(value: onnx.ValueInfoProto) -> str:
    return f"{value.name!r} ({', '.join(map(str, _dims(value)))})"


def _input(value: onnx.ValueInfoProto, given: Input | None) -> Input:
    tensor, dims = value.type.tensor_type, _dims(value)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "no tensor"
    if dtype not in DTYPES:
        raise InputError(
            f"The input {value.name!r} is {dtype}, which TensorRT lacks. Export the model with another dtype."
        )
    if given is None and (not tensor.HasField("shape") or any(isinstance(size, str) for size in dims)):
        low, high = (tuple(size if isinstance(size, int) else n for size in dims) for n in (1, 8))
        raise InputError(
            f"The input {_described(value)} has a dynamic shape, so give input_shape (or --input): "
            f"one shape, or a range such as Input(min={low}, max={high})."
        )
    spec = copy.copy(given or Input(dims))  # type: ignore[arg-type]
    fits = len(dims) == len(spec.opt) and all(
        isinstance(size, str) or size == low == high for size, low, high in zip(dims, spec.min, spec.max)
    )
    if tensor.HasField("shape") and not fits:
        raise InputError(
            f"The file declares the input {_described(value)}, which {spec} does not fit. "
            "To let a fixed axis vary, export the model again with that axis dynamic."
        )
    asked = spec.dtype if spec.dtype is not None else getattr(spec.example, "dtype", dtype)
    if read_dtype(asked) != dtype:
        raise InputError(f"The file declares the input {value.name!r} as {dtype}, not {dtype_name(asked)}.")
    spec.name, spec.dtype = value.name, dtype
    # Files often reuse a name for two axes of one input, such as "size", without meaning them to be equal.
    named = {i: size for i, size in enumerate(dims) if isinstance(size, str) and dims.count(size) == 1}
    spec.axes = {i: size for i, size in named.items() if size != "?"} | spec.axes
    return spec


def at_shapes(source: Source, inputs: Inputs) -> onnx.ModelProto:
    """A copy whose inputs have these sizes and axis names, with a name for each node."""
    model = graphs.copied(source.model)
    for value in graphs.real_inputs(model.graph):
        spec, dims = inputs.tensors[value.name], value.type.tensor_type.shape.dim
        value.type.tensor_type.shape.SetInParent()
        del dims[:]
        for axis, size in enumerate(spec.opt):
            dims.add(dim_param=spec.axes[axis]) if axis in spec.axes else dims.add(dim_value=size)
    # Shapes in the file are often left over from the sizes that it was exported at.
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in (*model.graph.value_info, *model.graph.output):
        if value.type.HasField("tensor_type") and value.name not in weights:
            value.type.tensor_type.ClearField("shape")
    taken: set[str] = set()
    for node in graphs.all_nodes(model):
        node.name = unique(node.name or f"{node.op_type}_{len(taken)}", taken)
        taken.add(node.name)
    return graphs.with_types(model)


def output_shape(value: onnx.ValueInfoProto, parsed: Sequence[int], inputs: Inputs) -> tuple[Size, ...]:
    """TensorRT's shape, with the axis' name for a dynamic size where ONNX infers one."""
    names = dict(enumerate(size if size in inputs.axes else "?" for size in _dims(value)))
    return tuple(size if size >= 0 else names.get(axis, "?") for axis, size in enumerate(parsed))
