"""Plain modules that stand for scripted ones: interpreted in a trace, and otherwise run by PyTorch."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ....core.aliases import Raw
from ....core.errors import InputError
from ....ir.compat import patches, private
from .interpreter import RUNNING, interpret, with_functions_inlined

_Parameter = inspect.Parameter


def stand_ins(model: nn.Module) -> dict[int, nn.Module]:
    """For the outermost scripted modules in `model`, by their ids."""
    if isinstance(model, torch.jit.ScriptModule):
        return {id(model): as_python(model)}
    return {key: made for child in model.children() for key, made in stand_ins(child).items()}


def as_python(script: Raw) -> Raw:
    """A module with the same children, tensors and methods. What is not scripted is given back."""
    if not isinstance(script, torch.jit.ScriptModule):
        return script
    if any(vars(script).get(hooks) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
        raise InputError(
            "A TorchScript module's own forward hooks would be lost. Wrap it in a module that calls it, "
            "and script that."
        )
    compiled = copy.deepcopy(private.compiled_script(script))  # which calls may then write to
    methods = private.script_methods(compiled).values()
    graphs = [method.inlined_graph for method in methods]  # a node does not keep its graph alive
    read = {node.s("name") for graph in graphs for node in graph.findAllNodes("prim::GetAttr")}
    made = _mirror(script, compiled, read)
    _copy_attributes(made, compiled)  # frees the tensors of the copy
    return made


def _mirror(script: torch.jit.ScriptModule, compiled: Raw, read: set[str]) -> nn.Module:
    classes = {module.original_name for module in script.modules()}
    methods = {
        name: _method(method, compiled, classes) for name, method in private.script_methods(compiled).items()
    }
    made = type(script.original_name, (nn.Module,), methods)()
    for name, child in script.named_modules(remove_duplicate=False):
        if name and "." not in name:
            made.add_module(name, _mirror(child, compiled.getattr(name), read))
    for name, tensor in script.named_parameters(recurse=False, remove_duplicate=False):
        is_parameter = isinstance(tensor, nn.Parameter)
        made.register_parameter(name, tensor if is_parameter else nn.Parameter(tensor, requires_grad=False))
    for name, tensor in script.named_buffers(recurse=False, remove_duplicate=False):
        made.register_buffer(name, tensor)
    for name in sorted(read):
        if compiled.hasattr(name) and not hasattr(made, name):
            setattr(made, name, compiled.getattr(name))
    made.training = compiled.hasattr("training") and compiled.getattr("training")
    return made


def _method(method: torch.ScriptMethod, compiled: Raw, classes: set[str]) -> Callable[..., Raw]:
    graph = functools.cache(lambda: method.inlined_graph)
    own = functools.cache(lambda: with_functions_inlined(method.graph, classes))
    signature = _signature(method.schema)

    def call(*args: Raw, **kwargs: Raw) -> Raw:
        module, *given = _bound(signature, args, kwargs)
        if get_proxy_mode() is not None or RUNNING.get() or _names_a_gpu(graph()):
            return interpret(own(), [module, *given])
        # The reference is PyTorch's own run, so that a fault in the interpreter shows.
        _copy_attributes(module, compiled)
        with torch.jit.optimized_execution(False):
            result = method(*given)
        _copy_back(module, compiled, {node.s("name") for node in graph().findAllNodes("prim::SetAttr")})
        return result

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _signature(schema: torch.FunctionSchema) -> inspect.Signature:
    parameters: list[inspect.Parameter] = []
    for index, argument in enumerate(schema.arguments):
        name = argument.name if argument.name.isidentifier() else f"argument_{index}"
        default = argument.default_value if argument.has_default_value() else _Parameter.empty
        kind = _Parameter.KEYWORD_ONLY if argument.kwarg_only else _Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(_Parameter(name, kind, default=default))
    return inspect.Signature(parameters)


def _bound(signature: inspect.Signature, args: Sequence[Raw], kwargs: Mapping[str, Raw]) -> list[Raw]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return list(bound.arguments.values())


def _names_a_gpu(graph: torch.Graph) -> bool:
    """A trace records the device that it ran on, and loading it elsewhere does not change that."""
    constants = graph.findAllNodes("prim::Constant")
    return any(c.output().type().kind() == "DeviceObjType" and c.s("value") != "cpu" for c in constants)


def _copy_attributes(module: nn.Module, compiled: Raw) -> None:
    tensors = (module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    for name, value in (*vars(module).items(), *tensors[0], *tensors[1]):
        if compiled.hasattr(name):
            both = (value, compiled.getattr(name))
            if any(map(torch.is_tensor, private.tree_leaves(both))) or operator.ne(*both):  # so no constant
                compiled.setattr(name, value)
    for name, child in module.named_children():
        _copy_attributes(child, compiled.getattr(name))


def _copy_back(module: nn.Module, compiled: Raw, names: set[str]) -> None:
    for name in filter(compiled.hasattr, names):
        setattr(module, name, compiled.getattr(name))
    for name, child in module.named_children() if names else ():
        _copy_back(child, compiled.getattr(name), names)


@contextlib.contextmanager
def functions_interpreted() -> Iterator[None]:
    """Within a trace. PyTorch would run a scripted function itself, which fixes each size that it reads."""
    run = torch.jit.ScriptFunction.__call__

    def call(function: torch.jit.ScriptFunction, /, *args: Raw, **kwargs: Raw) -> Raw:
        if get_proxy_mode() is None:  # another thread's call
            return run(function, *args, **kwargs)
        return interpret(function.inlined_graph, _bound(_signature(function.schema), args, kwargs))

    with patches.script_functions_run_by(call):
        yield
