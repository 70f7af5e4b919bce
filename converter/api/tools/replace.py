"""Find every use of an operator, however it was written, and put the user's own code in its place."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable

import torch
from torch import fx, nn
from torch.fx.node import Argument

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.text import unique
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import arguments, fake_mode, faking, op_name, origin, val

aten = torch.ops.aten

_SYMBOLS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "@": "matmul", "**": "pow"}
#: Other names for an operator: PyTorch's aliases, Python's, and those that capture gives one form.
_SAME = {
    "sub": "subtract rsub",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "cat": "concat concatenate",
    "clamp": "clip",
    "abs": "absolute",
    "neg": "negative",
    "reshape": "view",
    "matmul": "linalg_matmul",
    "softmax": "_softmax special_softmax",
    "sigmoid": "expit special_expit",
    "pad": "constant_pad_nd",
}
_MAIN = {other: name for name, others in _SAME.items() for other in others.split()}


def operator_name(op: Raw) -> str:
    """`aten.add` for "+", "add", `operator.iadd`, `torch.add`, `Tensor.add_` and `aten.add.Tensor`."""
    op = getattr(op, "overloadpacket", op)
    if isinstance(op, private.OpOverloadPacket):
        text = str(op)
    elif isinstance(op, str):
        text = _SYMBOLS.get(op.removesuffix("="), op).replace("::", ".").removeprefix("torch.")
    elif isinstance(op, type) and issubclass(op, nn.Module):
        known = {name.replace("_", ""): name for name in dir(nn.functional) if not name.endswith("_")}
        text = known.get(op.__name__.lower(), "batch_norm" if "BatchNorm" in op.__name__ else op.__name__)
    else:
        text = getattr(op, "__name__", "")
    namespace, name = [*text.split("."), ""][:2] if "." in text else ("aten", text)
    if namespace == "aten":
        name = name[2:-2] if name.startswith("__") else name.removesuffix("_")
        if name[:1] in ("i", "r") and hasattr(operator, f"i{name[1:]}"):
            name = name[1:]
        name = _MAIN.get(name, name)
    if not name.isidentifier() or not hasattr(getattr(torch.ops, namespace), name):
        raise InputError(
            f"{op!r} is not an operator. Name one as torch.add, '+', 'add' or torch.ops.aten.add."
        )
    return f"{namespace}.{name}"


def _names(node: fx.Node) -> set[str]:
    if not isinstance(node.target, private.OpOverload):
        return set()
    namespace, _, name = op_name(node).partition(".")
    names = {name, _MAIN.get(name, name)}
    if node.target is aten.convolution.default:
        names.add(f"conv{'_transpose' * arguments(node)['transposed']}{val(node).ndim - 2}d")
    return {f"{namespace}.{name}" for name in names}


def replace(module: fx.GraphModule, op: Raw, replacement: Raw) -> None:
    """Rewrite `module` in place."""
    if not callable(replacement):
        raise InputError(f"The replacement must be a function or a module, not {replacement!r}.")
    graph, wanted = module.graph, operator_name(op)
    sites = [node for node in graph.nodes if wanted in _names(node)]
    if not sites:
        used = sorted({op_name(node) for node in graph.nodes if _names(node)})
        raise InputError(f"The model does not use {wanted}. It uses: {', '.join(used)}.")
    for node in sites:
        made = _instance(replacement)
        with graph.inserting_before(node):
            args, kwargs = _call_arguments(node, wanted)
            _try(node, _instance(replacement), args, kwargs)
            stem = f"{origin(node).module}_{wanted.partition('.')[2]}".replace(".", "_").lstrip("_")
            name = unique(stem, {*dir(module), *dict(module.named_children())})
            module.add_module(name, made)
            call = graph.call_module(name, args, kwargs)
        call.meta = dict(node.meta)
        node.replace_all_uses_with(call)
        graph.erase_node(node)


def _instance(replacement: Raw) -> Raw:
    """A module of its own for each site."""
    if isinstance(replacement, type) and issubclass(replacement, nn.Module):
        try:
            return replacement().eval()
        except TypeError as error:
            raise InputError(f"{replacement.__name__} needs arguments ({error}). Pass an instance.") from None
    return copy.deepcopy(replacement).eval() if isinstance(replacement, nn.Module) else Function(replacement)


class Function(nn.Module):
    """Keeps a function out of the generated code, which can only name what can be imported."""

    def __init__(self, function: Callable[..., Raw]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Raw, **kwargs: Raw) -> Raw:
        return self.function(*args, **kwargs)


def _call_arguments(node: fx.Node, wanted: str) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
    """The operator's arguments, in the form that was asked for, less trailing defaults."""
    given, specs = arguments(node), private.schema(node.target).arguments
    if node.target is aten.convolution.default and wanted != "aten.convolution":
        specs = private.schema(getattr(aten, wanted.removeprefix("aten.")).default).arguments
    if wanted == "aten.sub" and op_name(node) == "aten.rsub":
        given["self"], given["other"] = given["other"], given["self"]
    if wanted in ("aten.add", "aten.sub") and (alpha := given.get("alpha", 1)) != 1:
        # The replacement takes two operands, so the factor is applied first.
        other = given["other"]
        given["other"] = scaled = node.graph.call_function(operator.mul, (other, alpha))
        with faking(fake_mode(node.graph)):
            meta.inherit(scaled, node, val(other) * val(alpha))
        given["alpha"] = 1

    def is_default(spec: torch.Argument) -> bool:
        return spec.has_default_value() and given[spec.name] == spec.default_value

    positional = [spec for spec in specs if not spec.kwarg_only]
    while positional and is_default(positional[-1]):
        positional.pop()
    keywords = {spec.name: given[spec.name] for spec in specs if spec.kwarg_only and not is_default(spec)}
    return tuple(given[spec.name] for spec in positional), keywords


def _try(node: fx.Node, made: nn.Module, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> None:
    """Run the replacement on shapes alone: the rest of the graph was traced for the operator's result."""
    site = f"{op_name(node)} {origin(node)}"
    try:
        inspect.signature(getattr(made, "function", made.forward)).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The replacement cannot take the {len(args) + len(kwargs)} arguments of {site}\n({error})"
        ) from None
    except ValueError:  # a built-in has no signature
        pass
    mode = private.FakeTensorMode(allow_non_fake_inputs=True)
    examples = private.tree_map(lambda x: _example(x, mode), val((args, dict(kwargs))))
    try:
        with mode, torch.no_grad():
            got = made(*examples[0], **examples[1])
    except Exception:  # it may need real values, and will say what is wrong when it gets them
        return
    shapes = [
        [tuple(t.shape) for t in private.tree_leaves(result) if isinstance(t, torch.Tensor)]
        for result in (got, private.tree_map(lambda x: _example(x, mode), val(node)))
    ]
    if shapes[0] != shapes[1]:
        raise InputError(f"The replacement returns shape {shapes[0]} instead of {shapes[1]} for {site}")


def _example(value: Argument, mode: private.FakeTensorMode) -> Argument:
    if isinstance(value, torch.Tensor):
        with mode:
            return torch.empty([_example(size, mode) for size in value.shape], dtype=value.dtype)
    return value.node.hint if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else value
