"""A plugin whose Triton kernel is compiled to PTX and stored in the engine."""

from __future__ import annotations

import re
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core._trt import Backend
from ...core.aliases import TrtObject
from ...core.errors import InputError, Unsupported
from ...core.gpu import capability
from .descriptor import Dynamic, Encoded, PluginCall, Setting, declare, shape_expr, signed

if TYPE_CHECKING:
    import triton

_POINTERS = {
    "float32": "*fp32",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float8_e4m3fn": "*fp8e4nv",
    "int64": "*i64",
    "int32": "*i32",
    "int8": "*i8",
    "uint8": "*u8",
    "bool": "*i1",
}
_OPTIONS = ("num_warps", "num_stages")
#: A launch gets more shared memory than this only by asking the driver first, which a plugin cannot.
_MAX_SHARED = 48 * 1024


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    ptx: str
    threads: int
    shared_bytes: int
    grid: list[Encoded]
    sizes: list[Encoded]


def define(
    plugins: TrtObject, backend: Backend, kernel: triton.JITFunction, call: PluginCall, target: str
) -> TrtObject:
    if not hasattr(plugins, "KernelLaunchParams"):
        raise Unsupported(f"compiled kernels need TensorRT 10.9, not {backend.version}")
    compiled = compile_kernel(kernel, call, target)
    name, definition = declare(plugins, backend, call.record, compiled)

    def launch(*given: TrtObject) -> tuple[TrtObject, ...]:
        inputs = given[:-2]
        grid = [shape_expr(plugins, size, inputs) for size in compiled.grid]
        settings = plugins.KernelLaunchParams(
            *grid, block_x=compiled.threads, shared_mem=compiled.shared_bytes
        )
        sizes = [plugins.SymInt32(shape_expr(plugins, size, inputs)) for size in compiled.sizes]
        return compiled.name, compiled.ptx, settings, plugins.SymIntExprs.from_tuple(sizes)

    result = types.GenericAlias(tuple, (str, str, plugins.KernelLaunchParams, plugins.SymExprs))
    plugins.aot_impl(name)(signed(launch, call.record, plugins.TensorDesc, ["outputs", "tactic"], result))
    return definition


def compile_kernel(kernel: triton.JITFunction, call: PluginCall, target: str) -> CompiledKernel:
    """Compile for a GPU such as "sm86", which need not be present."""
    import triton
    from triton.backends.compiler import GPUTarget

    if not isinstance(kernel, triton.JITFunction):
        raise InputError(
            "A plugin needs a plain @triton.jit kernel: no autotuning, and TRITON_INTERPRET unset."
        )
    settings = dict(call.launch)
    grid, options = (
        settings.pop("grid", None),
        {name: settings.pop(name) for name in _OPTIONS if name in settings},
    )
    if not isinstance(grid, (tuple, list)) or not 1 <= len(grid) <= 3:
        raise InputError(
            f"The launch of {kernel.__name__} needs a 'grid' of one to three sizes, not {grid!r}."
        )
    signature, constants = _signature(kernel, call, settings)
    source = triton.compiler.ASTSource(kernel, signature, constants)
    made = triton.compile(source, GPUTarget("cuda", capability(target), 32), options)
    facts = made.metadata
    if facts.shared > _MAX_SHARED or getattr(facts, "global_scratch_size", 0):
        raise Unsupported("its kernel needs scratch memory, or more than 48 KiB of shared memory")
    return CompiledKernel(
        facts.name,
        _without_scratch(made.asm["ptx"], facts.name, len(signature) - len(constants)),
        facts.num_warps * 32,
        facts.shared,
        [_size("grid", size) for size in grid],
        [_size(name, settings[name]) for name, kind in signature.items() if kind == "i32"],
    )


def _signature(
    kernel: triton.JITFunction, call: PluginCall, settings: dict[str, Setting]
) -> tuple[dict[str, str], dict[str, Setting]]:
    """Each parameter's type, and the constexprs. TensorRT passes inputs, then sizes, then outputs."""
    constants = {p.name: settings.get(p.name, p.default) for p in kernel.params if p.is_constexpr}
    passed = [p.name for p in kernel.params if not p.is_constexpr]
    inputs = [_POINTERS[dtype] for dtype in call.record["inputs"]]
    outputs = [_POINTERS[dtype] for dtype, _ in call.record["outputs"]]
    sizes = passed[len(inputs) : len(passed) - len(outputs)]
    required = {*sizes, *(p.name for p in kernel.params if p.is_constexpr and not p.has_default)}
    if len(passed) < len(inputs) + len(outputs) or not required <= settings.keys() <= {*sizes, *constants}:
        raise InputError(
            f"{kernel.__name__}({', '.join(kernel.arg_names)}) must take {len(inputs)} input pointer(s), "
            f"then its sizes, then {len(outputs)} output pointer(s). Its launch must name each size and "
            f"constexpr, and gives: {', '.join(settings) or 'none'}."
        )
    for name in (name for name, value in constants.items() if isinstance(value, Dynamic)):
        raise Unsupported(f"the constexpr {name} of its kernel depends on a dynamic size")
    kinds = dict(zip(passed, [*inputs, *["i32"] * len(sizes), *outputs]))
    return {name: kinds.get(name, "constexpr") for name in kernel.arg_names}, constants


def _size(name: str, value: Setting) -> Encoded:
    if isinstance(value, Dynamic):
        return value.size
    if not isinstance(value, int) or not -(2**31) <= value < 2**31:
        raise InputError(
            f"TensorRT passes a kernel only int32 sizes, and {name} is {value!r}. Make it a constexpr."
        )
    return int(value)


def _without_scratch(ptx: str, name: str, count: int) -> str:
    """Drop the scratch pointers that Triton appends. The driver would read them past TensorRT's list."""
    entry = re.search(rf"\.entry {re.escape(name)}\(([^)]*)\)", ptx)
    assert entry is not None
    parameters = entry[1].split(",")
    body = ptx[entry.end() :]
    for extra in parameters[count:]:
        body = re.sub(rf"ld\.param\S*\s+(%\w+), \[{re.escape(extra.split()[-1])}\];", r"mov.b64 \1, 0;", body)
    return f"{ptx[: entry.start(1)]}{','.join(parameters[:count]).rstrip()}\n){body}"
