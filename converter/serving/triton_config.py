"""Which Triton backend serves a program, whether requests may be batched, and its `config.pbtxt`."""

from __future__ import annotations

import re

from ..core.ports import Port, Role
from ..core.program import Method
from . import text
from .settings import Settings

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
    "string": "STRING",
}


def why_python(method: Method) -> str | None:
    """Why Triton's own `tensorrt` backend cannot serve a program exactly. None if it can."""
    if len(method.engines) != 1:
        return f"the model has {len(method.engines)} engines"
    engine = method.engines[0]
    if engine.backend != "tensorrt":
        return "Triton's tensorrt backend does not load TensorRT-RTX engines"
    if method.guards:
        return "the model has conditions on its sizes, which only our runtime checks"
    if method.padding:
        return "the engine pads its outputs, which only our runtime cuts to their length"
    if method.takes_seed:
        return "the engine draws random numbers, for which our runtime gives it a seed on each call"
    ours = {
        "checks": method.checks,
        "assignments": method.calling and method.calling["result"].get("assigns"),
        "state": method.next_state,
        "swappable weights": method.swappable,
        "a dtype that TensorRT lacks": any(port.widened for port in (*method.inputs, *method.outputs)),
        "outputs that overwrite its inputs": engine.in_place,
        "a budget for the GPU": engine.capped or engine.sweep,
        "profiles": engine.profiles,
    }
    for feature in filter(ours.get, ours):
        return f"the model has {feature}, which only our runtime knows of"
    if engine.weight_budget is not None:
        return "the engine streams its weights"
    bindings = method.inputs + method.outputs + method.with_role(Role.ASSUMPTION)
    if {(b.name, b.dtype) for b in bindings} != {(b.name, b.dtype) for b in engine.inputs + engine.outputs}:
        return "the engine's tensors differ from the model's"
    if any(not binding.shape or 0 in binding.shape for binding in bindings):
        return "Triton has no scalars and no axes of size 0"
    return None


def unsupported(method: Method, backend: str) -> list[Port]:
    """The tensors whose dtype a backend cannot carry. The Python backend has no NumPy view of bfloat16."""
    types = _TYPES.keys() - ({"bfloat16"} if backend == "python" else set())
    return [binding for binding in method.arguments + method.results if binding.dtype not in types]


def why_no_batch_axis(method: Method) -> str | None:
    """Why requests cannot be joined along their first axis, as far as shapes tell. None if they can."""
    if method.next_state:
        return "each request belongs to a sequence with a state of its own"
    axis = next((binding.shape[0] for binding in method.inputs if binding.shape), None)
    if not isinstance(axis, str):
        return "the first axis of the input is fixed"
    for binding in method.inputs + method.outputs:
        if binding.shape[:1] != (axis,):
            return f"{binding.name!r} does not start with the axis {axis!r}"
        if any(_mentions(str(size), axis) for size in binding.shape[1:]):
            return f"another axis of {binding.name!r} depends on {axis!r}"
    if method.axes[axis].min > 1:
        return f"the axis {axis!r} cannot be 1"
    if any(_mentions(guard.condition, axis) for guard in method.guards):
        return f"the model has a condition on the size of {axis!r}"
    return None


def _mentions(expression: str, axis: str) -> bool:
    return axis in re.findall(r"\w+", expression)


def config(method: Method, name: str, backend: str, batching: bool, settings: Settings) -> str:
    """The text of `config.pbtxt`. With no `instance_group`, Triton puts one instance on every GPU."""
    # With any other max_batch_size Triton may turn dynamic batching on by itself.
    limit = method.axes[str(method.inputs[0].shape[0])].max if batching else 0
    lines = [f"name: {_quoted(name)}", f"backend: {_quoted(backend)}", f"max_batch_size: {limit}"]
    # Triton's own backend wants every output of the plan listed. Ours turns that one into an error.
    assumptions = method.with_role(Role.ASSUMPTION) if backend == "tensorrt" else ()
    texts = (Port(text.INPUT, "string", ("batch", 1) if batching else (1,)),)
    inputs = texts if settings.tokenizer else method.arguments
    for role, bindings in ("input", inputs), ("output", method.results + assumptions):
        for binding in bindings:
            sizes = binding.shape[1:] if batching else binding.shape
            dims = [size if isinstance(size, int) and size > 0 else -1 for size in sizes]
            lines += [
                f"{role} {{",
                f"  name: {_quoted(binding.name)}",
                f"  data_type: TYPE_{_TYPES[binding.dtype]}",
                f"  dims: {dims or [1]}",  # Triton has no scalars.
                *(["  reshape { shape: [] }"] if batching and not dims else []),
                *["  allow_ragged_batch: true"] * (role == "input" and binding.name in settings.pad),
                "}",
            ]
    if batching:
        lines.append("dynamic_batching {}")
    if method.next_state:
        lines += [
            "sequence_batching {",
            "  max_sequence_idle_microseconds: 60000000",
            "  oldest { max_candidate_sequences: 256 }",
            "}",
        ]
    return "\n".join(lines) + "\n"


def serves_alike(present: str, new: str) -> bool:
    """Whether a `config.pbtxt` which its owner may have tuned also fits the model that `new` is for."""

    def facts(config: str) -> tuple[list[str], int]:
        bare = re.sub(r"(?m)^\s*#.*|\s", "", config)
        ends = re.findall(
            r'backend:"\w+"|(?:input|output)\{name:"(?:[^"\\]|\\.)*"(?:[^{}]|\{[^{}]*\})*\}', bare
        )
        limit = re.search(r"max_batch_size:(\d+)", bare)
        return sorted(ends) + ["state"] * ("sequence_batching" in bare), int(limit[1]) if limit else 0

    (ends, limit), (new_ends, new_limit) = facts(present), facts(new)
    return ends == new_ends and bool(limit) == bool(new_limit) and limit <= new_limit


def _quoted(name: str) -> str:
    """A string in protobuf's text format."""
    plain = set(range(32, 127)) - set(b"\"'\\")
    data = name.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'
