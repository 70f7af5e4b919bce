"""Which Triton backend serves a program, whether requests may be batched, and its `config.pbtxt`."""

from __future__ import annotations

import re

from ..core.program import Binding, Program
from ..runtime.saved import additions

_TYPES = {
    "float64": "FP64",
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "int64": "INT64",
    "int32": "INT32",
    "int16": "INT16",
    "int8": "INT8",
    "uint8": "UINT8",
    "bool": "BOOL",
}


def why_python(program: Program) -> str | None:
    """Why Triton's own `tensorrt` backend cannot serve a program exactly. None if it can."""
    if len(program.engines) != 1:
        return f"the model has {len(program.engines)} engines"
    engine = program.engines[0]
    if engine.backend != "tensorrt":
        return "Triton's tensorrt backend does not load TensorRT-RTX engines"
    if program.guards:
        return "the model has conditions on its sizes, which only our runtime checks"
    if program.lengths:
        return "the engine pads its outputs, which only our runtime cuts to their length"
    if program.takes_seed:
        return "the engine draws random numbers, for which our runtime gives it a seed on each call"
    if added := [name for name in additions.used(program) if name != "version_compatible"]:
        return f"the model has {added[0].replace('_', ' ')}, which only our runtime knows of"
    if engine.weight_budget is not None:
        return "the engine streams its weights"
    bindings = program.inputs + program.outputs
    if {(b.name, b.dtype) for b in bindings} != {(b.name, b.dtype) for b in engine.inputs + engine.outputs}:
        return "the engine's tensors differ from the model's"
    if any(not binding.shape or 0 in binding.shape for binding in bindings):
        return "Triton has no scalars and no axes of size 0"
    return None


def unsupported(program: Program, backend: str) -> list[Binding]:
    """The tensors whose dtype a backend cannot carry. The Python backend has no NumPy view of bfloat16."""
    types = _TYPES.keys() - ({"bfloat16"} if backend == "python" else set())
    return [binding for binding in program.arguments + program.results if binding.dtype not in types]


def why_no_batch_axis(program: Program) -> str | None:
    """Why requests cannot be joined along their first axis, as far as shapes tell. None if they can."""
    if program.state:
        return "each request belongs to a sequence with a state of its own"
    axis = next((binding.shape[0] for binding in program.inputs if binding.shape), None)
    if not isinstance(axis, str):
        return "the first axis of the input is fixed"
    for binding in program.inputs + program.outputs:
        if binding.shape[:1] != (axis,):
            return f"{binding.name!r} does not start with the axis {axis!r}"
        if any(_mentions(str(size), axis) for size in binding.shape[1:]):
            return f"another axis of {binding.name!r} depends on {axis!r}"
    if program.axes[axis].min > 1:
        return f"the axis {axis!r} cannot be 1"
    if any(_mentions(guard.condition, axis) for guard in program.guards):
        return f"the model has a condition on the size of {axis!r}"
    return None


def _mentions(expression: str, axis: str) -> bool:
    return axis in re.findall(r"\w+", expression)


def config(program: Program, name: str, backend: str, batching: bool) -> str:
    """The text of `config.pbtxt`. With no `instance_group`, Triton puts one instance on every GPU."""
    # With any other max_batch_size Triton may turn dynamic batching on by itself.
    limit = program.axes[str(program.inputs[0].shape[0])].max if batching else 0
    lines = [f"name: {_quoted(name)}", f"backend: {_quoted(backend)}", f"max_batch_size: {limit}"]
    for role, bindings in ("input", program.arguments), ("output", program.results):
        for binding in bindings:
            sizes = binding.shape[1:] if batching else binding.shape
            dims = [size if isinstance(size, int) and size > 0 else -1 for size in sizes]
            lines += [
                f"{role} {{",
                f"  name: {_quoted(binding.name)}",
                f"  data_type: TYPE_{_TYPES[binding.dtype]}",
                f"  dims: {dims or [1]}",  # Triton has no scalars.
                *(["  reshape { shape: [] }"] if batching and not dims else []),
                "}",
            ]
    if batching:
        lines.append("dynamic_batching {}")
    if program.state:
        lines += [
            "sequence_batching {",
            "  max_sequence_idle_microseconds: 60000000",
            "  oldest { max_candidate_sequences: 256 }",
            "}",
        ]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    plain = set(range(32, 127)) - set(b"\"'\\")
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'
