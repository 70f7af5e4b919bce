"""The checks that a program from disk must pass, beyond the types of its fields.

An engine reads raw memory, so a wrong name or size must be an error here, and not a fault on the GPU.
"""

from __future__ import annotations

import json

import safetensors

from ...core import sizes
from ...core._trt import DTYPES
from ...core.errors import FormatError
from ...core.ports import SEED, Role
from ...core.program import Method, Program, TorchPiece
from .json_field import Field
from .validate_offload import check_sweep

# A value that only passes between PyTorch pieces and the caller may have a dtype that TensorRT lacks.
_DTYPES = {*DTYPES, "float64", "int16", "complex64", "complex128"}
_GIVEN = (Role.ARGUMENT, Role.STATE, Role.WEIGHT)


def check_program(field: Field) -> None:
    program: Program = field.value
    if not program.methods:
        raise field["methods"].damaged("is empty")
    for name in program.methods:
        _check_method(field["methods"][name])
    state = {port.name: port.nbytes for m in program.methods.values() for port in m.with_role(Role.STATE)}
    if state != {name: len(data) for name, data in program.constants.initial.items()}:
        raise field["constants"]["initial"].damaged("does not fit the inputs that the model writes")
    for name, method in program.methods.items():
        if not _weights_fit(method, program.constants.weights.get(name, b"")):
            raise field["constants"]["weights"].damaged("does not fit the method's swappable weights")


def _check_method(field: Field) -> None:
    method: Method = field.value
    for name, span in method.axes.items():
        if not 0 <= span.min <= span.opt <= span.max:
            raise field["axes"][name].damaged("should have min <= opt <= max")
    for ports in method.inputs, method.outputs:
        if len({port.name for port in ports}) < len(ports):
            raise field["ports"].damaged("has two of one name")
    for port in field["ports"].items():
        if port.value.role in (Role.ARGUMENT, Role.STATE, Role.RESULT, Role.WRITE):
            _check_binding(port, method if port.value.role in _GIVEN else None)
    used = {size for port in method.inputs for size in port.shape if isinstance(size, str)}
    known = {SEED.name, *used, *(port.name for port in method.with_role(*_GIVEN))}
    for step in field["steps"].items():
        _check_step(step, known)
    if method.on_host and not all(getattr(step, "sweep", None) for step in method.steps):
        raise field["steps"].damaged("should all have a sweep, or none of them")
    for port in field["ports"].items():
        _check_port(port, method, known)
    for guard in field["guards"].items():
        _check_condition(guard["condition"], used)
    field["independent"].each(lambda axis: axis.among(method.axes, "a dynamic axis"))


def _check_port(field: Field, method: Method, known: set[str]) -> None:
    port = field.value
    field["name"].among(known, "written by any step")
    if port.role is Role.WRITE:
        field["target"].among([each.name for each in method.inputs], "an input")
    if port.role is Role.STATE and port.name not in method.writes:
        raise field.damaged("is state that the model does not write")
    for length in field["lengths"].items():
        length["count"].among([p.name for p in method.ports if p.role not in _GIVEN], "written by any step")
        if length["axis"].count() >= len(port.shape):
            raise length.damaged("is not an axis of an output")


def _check_step(field: Field, known: set[str]) -> None:
    """Also adds what the step writes to the `known` names."""
    step, earlier = field.value, "an input or the output of an earlier step"
    if isinstance(step, TorchPiece):
        field["inputs"].each(lambda name: name.among(known, earlier))
        known.update(step.outputs)
        return
    field["backend"].among(("rtx", "tensorrt"), "a backend")
    for binding in (*field["inputs"].items(), *field["outputs"].items()):
        _check_binding(binding, None)
    for name in "activation_bytes", "weight_bytes", "layers", "weight_budget":
        if field[name].value is not None:
            field[name].count()
    field["plugins"].each(_check_plugin)
    if step.sweep:
        check_sweep(step, field["sweep"], known)
    else:
        field["inputs"].each(lambda binding: binding["name"].among(known, earlier))
        known.update(binding.name for binding in step.outputs)


def _check_binding(field: Field, input_of: Method | None) -> None:
    """A dynamic size in a method's input must be one of its axes."""
    field["dtype"].among(_DTYPES, "a dtype")
    for size in field["shape"].items():
        if not isinstance(size.value, str):
            size.count()
        elif input_of:
            size.among(input_of.axes, "a dynamic axis")


def _check_plugin(field: Field) -> None:
    try:
        if {"op", "arguments", "inputs", "outputs"} == json.loads(field.value).keys():
            return
    except (ValueError, AttributeError):
        pass
    raise field.damaged("does not describe a plugin")


def _check_condition(field: Field, axes: set[str]) -> None:
    try:
        sizes.evaluate(field.value, dict.fromkeys(axes, 2))
    except (FormatError, KeyError, TypeError):
        raise field.damaged(f"is {field.value!r}, which is not a condition on the axes") from None
    except (ArithmeticError, ValueError):
        pass  # It is well formed, and merely undefined at the sizes tried here.


def _weights_fit(method: Method, weights: bytes) -> bool:
    """An engine would read out of bounds in a weight that is smaller than it expects."""
    try:
        stored = {name: len(t["data"]) for name, t in safetensors.deserialize(weights)} if weights else {}
    except safetensors.SafetensorError:
        return False
    read = [binding for engine in method.engines for binding in engine.inputs if binding.name in stored]
    return stored.keys() == {*method.swappable.values()} and all(b.nbytes == stored[b.name] for b in read)
