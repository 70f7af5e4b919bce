"""Every private name of PyTorch that the package uses.

Each is looked up on first use, as `private.FakeTensor`. So a rename in a new PyTorch stops only what needs
that name, with an error that says which it is and which releases are supported.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import re
import traceback
import types
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ...core.aliases import Raw
from ...core.errors import PACKAGE, ConversionError

#: The first and the last release of PyTorch that the tests have passed on. `setup.py` allows only these.
SUPPORTED = ("2.11", "2.14")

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
    "scan": "torch._higher_order_ops.scan:scan",
    "associative_scan": "torch._higher_order_ops.associative_scan:associative_scan",
    "TransformGetItemToIndex": "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex",
    "torch_numpy": "torch._numpy",
    "inline_script": "torch._C:_jit_pass_inline",
    # Fake tensors and symbolic sizes
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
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
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    # Where the transforms of torch.func begin
    "vmap_impl": "torch._functorch.vmap:vmap_impl",
    "vjp_impl": "torch._functorch.eager_transforms:_vjp_with_argnums",
    "jvp_impl": "torch._functorch.eager_transforms:_jvp_with_argnums",
    "grad_impl": "torch._functorch.eager_transforms:grad_and_value_impl",
    "backward_impl": "torch._functorch.eager_transforms:_autograd_grad",
    "pop_pre_dispatch_mode": "torch._ops:_pop_mode_from_pre_dispatch",
    "push_pre_dispatch_mode": "torch._ops:_set_mode_pre_dispatch",
    # What torch.export runs a model under
    "NonStrictHandler": "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler",
    "override_builtins": "torch._export.non_strict_utils:_override_builtin_ops",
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
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "use_lazy_graph_module": "torch.fx._lazy_graph_module:_use_lazy_graph_module",
    **{
        name: f"torch.utils._pytree:{name}"
        for name in ("TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten")
    },
}
#: What `patches.py` replaces beyond PyTorch's documented names: the module or class, and the attribute.
PATCHED = {
    "validate_args": ("torch.distributions:Distribution", "_validate_args"),
    "patch_method": ("torch.fx._symbolic_trace:_Patcher", "patch_method"),
    "pooled_size": ("torch._meta_registrations", "pooling_output_shape_pad_lr"),
    "make_symbol": ("torch.fx.experimental.symbolic_shapes", "make_symbol"),
    # Only before 2.14
    "slice_index": ("torch._subclasses.fake_impls", "_compute_slice_index"),
    "fake_dispatch": ("torch._subclasses.fake_tensor:FakeTensorMode", "_dispatch_impl"),
}
#: The methods through which a `ShapeEnv` is asked for a value, told of a condition, and asked for a proof.
QUESTIONS = ("evaluate_expr", "guard_or_defer_runtime_assert", "_maybe_evaluate_static")


class UnknownTorch(ConversionError):
    """This release of PyTorch lacks something that we rely on, or has changed it."""

    def __init__(self, difference: str) -> None:
        """`difference` completes "PyTorch 2.15 ...", as in "has no torch._ops"."""
        super().__init__(difference)

    def __str__(self) -> str:
        first, last = SUPPORTED
        return (
            f"PyTorch {torch.__version__} {self.args[0]}, which trt-converter relies on. It supports PyTorch "
            f"{first} to {last}. Upgrade trt-converter, or run: pip install 'torch=={last}.*'"
        )


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = _resolve(HOMES[name])
    return found


@functools.cache
def _resolve(home: str) -> Any:
    try:
        return pkgutil.resolve_name(home)
    except (ImportError, AttributeError):
        raise UnknownTorch(f"has no {home.replace(':', '.')}") from None


def place_of(patched: str) -> tuple[Any, str]:
    """The owner and the name of one of `PATCHED`."""
    home, name = PATCHED[patched]
    return _resolve(home), name


def member(owner: object, name: str) -> Any:
    """An undocumented attribute of one of PyTorch's objects."""
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = owner if isinstance(owner, type) else type(owner)
        raise UnknownTorch(f"has no {kind.__name__}.{name}") from None


def present(*names: str) -> list[Any]:
    """Those of these that this PyTorch has. It suits functions that models call: none calls what is gone."""
    found = []
    for name in names:
        with contextlib.suppress(UnknownTorch):
            found.append(__getattr__(name))
    return found


def explain(error: Exception) -> UnknownTorch | None:
    """The error to raise instead, if `error` shows that PyTorch has changed an undocumented interface.

    That is so where our own line misses an attribute of one of its tracer's objects, or calls one of the
    `HOMES` with arguments that it does not take.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, AttributeError) and frame.f_code.co_filename.startswith(PACKAGE):
        kind = error.obj if isinstance(error.obj, (type, types.ModuleType)) else type(error.obj)
        home = kind.__name__ if isinstance(kind, types.ModuleType) else kind.__module__
        if home.startswith(("torch._", "torch.fx")) and not issubclass(type(error.obj), torch.Tensor):
            return UnknownTorch(f"has no {kind.__name__}.{error.name}")
    called = (
        re.match(r"([\w.<>]+)\(\) (takes|got|missing) ", str(error)) if isinstance(error, TypeError) else None
    )
    if called:
        function = called[1].removesuffix(".__init__").rpartition(".")[2]
        if function == "make_fx" or any(re.split("[:.]", home)[-1] == function for home in HOMES.values()):
            return UnknownTorch(f"has changed the parameters of {function}")
    return None


def schema(op: Callable[..., object]) -> torch.FunctionSchema:
    return member(op, "_schema")


def is_composite(op: Callable[..., object]) -> bool:
    """Whether PyTorch implements an operator by calling others."""
    return member(op, "_can_decompose")()


def operator_of(given: Raw) -> Raw:
    """The operator behind what `torch.library.custom_op` returns. Anything else is given back."""
    return member(given, "_opoverload") if isinstance(given, torch.library.CustomOpDef) else given


def module_of_custom_op(defined: torch.library.CustomOpDef) -> str:
    """The Python module with the function that `torch.library.custom_op` decorated."""
    return member(defined, "_init_fn").__module__


def compiled_module(model: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside what `torch.compile` returns."""
    return getattr(model, "_orig_mod", None)


def compiled_script(module: torch.jit.ScriptModule) -> torch.ScriptModule:
    """The C++ object that holds a TorchScript module's attributes and methods."""
    return member(module, "_c")


def script_methods(compiled: torch.ScriptModule) -> dict[str, torch.ScriptMethod]:
    return {name: member(compiled, "_get_method")(name) for name in member(compiled, "_method_names")()}


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that a module keeps them in."""
    return member(module, "_parameters")


def set_own_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    own_parameters(module)  # raises if the attribute has been renamed
    vars(module)["_parameters"] = table


def share_members(module: torch.nn.Module, source: torch.nn.Module) -> None:
    """Give `module` the very parameters, buffers and children of `source`."""
    for table in ("_parameters", "_buffers", "_modules"):
        member(module, table).update(member(source, table))


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return member(module, "_buffers")


def name_modules_from(function: Callable[..., object], root: torch.nn.Module) -> None:
    """Have `make_fx` note the path from `root` of each module that `function` calls."""
    vars(function)["_orig_mod"] = root


def enable_autocast_region(region: torch.autocast, enabled: bool) -> None:
    autocast_region_is_enabled(region)  # raises if the attribute has been renamed
    region._enabled = enabled


def autocast_region_is_enabled(region: torch.autocast) -> bool:
    return member(region, "_enabled")


def has_dynamic_sizes(tensor: torch.Tensor) -> bool:
    return member(tensor, "_has_symbolic_sizes_strides")


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor, also where it is fake and has no address."""
    return member(tensor.untyped_storage(), "_cdata")


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been written in place."""
    return member(tensor, "_version")


def evaluate_statically(env: Raw, condition: Raw, *args: Raw, **options: Raw) -> Raw:
    """What PyTorch can prove of a condition on sizes, or None."""
    return member(type(env), "_maybe_evaluate_static")(env, condition, *args, **options)


def original_expression(size: torch.SymInt) -> sympy.Expr:
    """A size's sympy expression, before any symbol in it was found to equal another."""
    return member(size.node, "_expr")
