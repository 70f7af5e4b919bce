"""Every private name of PyTorch that the package uses.

Each is looked up on first use, as `private.FakeTensor`. So a rename in a new PyTorch stops only what needs
that name, with an error that says which it is.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ..core.aliases import Raw
from ..core.errors import ConversionError

HOMES = {
    # Operators
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "decomposition_table": "torch._decomp:decomposition_table",
    "custom_ops": "torch._library.custom_ops:OPDEFS",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for_key": "torch._C:_dispatch_has_computed_kernel_for_dispatch_key",
    "pack_padded_sequence": "torch:_pack_padded_sequence",
    "pad_packed_sequence": "torch:_pad_packed_sequence",
    "assert_async": "torch:_assert_async",
    "shape_as_tensor": "torch:_shape_as_tensor",
    "detect_is_causal_mask": "torch.nn.modules.transformer:_detect_is_causal_mask",
    "inline_script": "torch._C:_jit_pass_inline",
    # Fake tensors and symbolic sizes
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "meta_registrations": "torch._meta_registrations",
    "fake_impls": "torch._subclasses.fake_impls",
    "compute_slice_index": "torch._subclasses.fake_impls:_compute_slice_index",
    "shapes_config": "torch.fx.experimental._config",
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    "Max": "torch.utils._sympy.functions:Max",
    "Min": "torch.utils._sympy.functions:Min",
    "SymT": "torch.utils._sympy.symbol:SymT",
    "symbol_is_type": "torch.utils._sympy.symbol:symbol_is_type",
    "try_solve": "torch.utils._sympy.solve:try_solve",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "compute_overlapping_tensors": "torch._C:_dynamo.guards.compute_overlapping_tensors",
    "is_transformed": "torch._C._functorch:is_functorch_wrapped_tensor",
    # Modes
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "BelowAutograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "DisableTorchDispatch": "torch._C:_DisableTorchDispatch",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "enter_autocast": "torch.amp:_enter_autocast",
    "exit_autocast": "torch.amp:_exit_autocast",
    "in_kernel": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "no_python_dispatcher": "torch._dispatch.python:no_python_dispatcher",
    # What torch.export runs a model under
    "NonStrictHandler": "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler",
    "override_builtins": "torch._export.non_strict_utils:_override_builtin_ops",
    "exporting": "torch._export.utils:_compiling_state_context",
    "ignore_backend_decomps": "torch.export._trace:_ignore_backend_decomps",
    "export_dynamo_config": "torch.export._trace:DEFAULT_EXPORT_DYNAMO_CONFIG",
    "dynamo_config": "torch._dynamo.config",
    "functorch_config": "torch._functorch.config",
    "tracing": "torch._guards:tracing",
    "TracingContext": "torch._guards:TracingContext",
    "GetItemSource": "torch._dynamo.source:GetItemSource",
    "LocalSource": "torch._dynamo.source:LocalSource",
    # FX
    "call_module": "torch.nn:Module._wrapped_call_impl",
    "symbolic_trace": "torch.fx._symbolic_trace",
    "Patcher": "torch.fx._symbolic_trace:_Patcher",
    "ProxyTensor": "torch.fx.experimental.proxy_tensor:_ProxyTensor",
    "enable_thunkify": "torch.fx.experimental.proxy_tensor:_enable_thunkify",
    "find_unbacked": "torch.fx.experimental.symbolic_shapes:_free_unbacked_symbols_with_path",
    "extract_tensor_metadata": "torch.fx.experimental.proxy_tensor:_extract_tensor_metadata",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "use_lazy_graph_module": "torch.fx._lazy_graph_module:_use_lazy_graph_module",
    **{
        name: f"torch.utils._pytree:{name}"
        for name in ("TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten")
    },
}
#: The methods through which a `ShapeEnv` is asked for a value, told of a condition, and asked for a proof.
QUESTIONS = ("evaluate_expr", "guard_or_defer_runtime_assert", "_maybe_evaluate_static")


class MissingInTorch(ConversionError):
    """This release of PyTorch has renamed something that a feature needs."""


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(HOMES[name])
    except (ImportError, AttributeError):
        raise MissingInTorch(
            f"This needs {HOMES[name].replace(':', '.')}, which PyTorch {torch.__version__} does not have. "
            "Upgrade trt-converter, or use an earlier PyTorch."
        ) from None
    return found


def present(*names: str) -> list[Any]:
    """Those of these that this PyTorch has, for tables that are filled on import."""
    found = []
    for name in names:
        try:
            found.append(__getattr__(name))
        except MissingInTorch:
            continue
    return found


def schema(op: Callable[..., object]) -> torch.FunctionSchema:
    return op._schema  # type: ignore[attr-defined]


def is_composite(op: Callable[..., object]) -> bool:
    """Whether PyTorch implements an operator by calling others."""
    return op._can_decompose()  # type: ignore[attr-defined]


def operator_of(given: Raw) -> Raw:
    """The operator behind what `torch.library.custom_op` returns. Anything else is given back."""
    return getattr(given, "_opoverload", given)


def compiled_module(model: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside what `torch.compile` returns."""
    return getattr(model, "_orig_mod", None)


def compiled_script(module: torch.jit.ScriptModule) -> torch.ScriptModule:
    """The C++ object that holds a TorchScript module's attributes and methods."""
    return module._c


def script_methods(compiled: torch.ScriptModule) -> dict[str, torch.ScriptMethod]:
    return {name: compiled._get_method(name) for name in compiled._method_names()}


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that a module keeps them in."""
    return module._parameters


def share_members(module: torch.nn.Module, source: torch.nn.Module) -> None:
    """Give `module` the very parameters, buffers and children of `source`."""
    for table in ("_parameters", "_buffers", "_modules"):
        vars(module)[table].update(vars(source)[table])


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def name_modules_from(function: Callable[..., object], root: torch.nn.Module) -> None:
    """Have `make_fx` note the path from `root` of each module that `function` calls."""
    vars(function)["_orig_mod"] = root


def mark_as_parameter(fake: torch.Tensor) -> None:
    """Make it an instance of `nn.Parameter`."""
    vars(fake)["_is_param"] = True


def has_dynamic_sizes(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor, also where it is fake and has no address."""
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been written in place."""
    return tensor._version


def evaluate_statically(env: Raw, condition: Raw, *args: Raw, **options: Raw) -> Raw:
    """What PyTorch can prove of a condition on sizes, or None."""
    return type(env)._maybe_evaluate_static(env, condition, *args, **options)


def original_expression(size: torch.SymInt) -> sympy.Expr:
    """A size's sympy expression, before any symbol in it was found to equal another."""
    return size.node._expr
