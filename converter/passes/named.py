"""The nodes that the user asks to keep in PyTorch, by module path, module class or operator."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence

import torch
from torch import fx, nn

from ..core.aliases import Raw
from ..core.errors import InputError, warn
from ..ir.compat import private
from ..ir.graph import op_name, origin

#: Capture gives these operators one form.
_CANONICAL = {
    **{f"aten.conv{kind}{rank}d": "aten.convolution" for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "aten.view": "aten.reshape",
    "aten.to": "aten._to_copy",
}


def named_nodes(graph: fx.Graph, model: nn.Module, entries: Sequence[Raw]) -> set[fx.Node]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    found: set[fx.Node] = set()
    for entry in entries:
        matches = set(filter(_matcher(entry, model), calls))
        if not matches:
            warn(
                f"fallback= names {getattr(entry, '__name__', entry)!r}, which has no operation in the "
                "graph: it is not called, or was folded into a constant or a neighbouring layer. "
                "trace(model, input_shape) shows the graph's operators."
            )
        found |= matches
    return found


def is_named(node: fx.Node, model: nn.Module, entries: Sequence[Raw]) -> bool:
    return any(_matcher(entry, model)(node) for entry in entries)


def named_modules(entries: Sequence[Raw], model: nn.Module) -> list[str]:
    """The paths of the modules among `entries`."""
    return [path for entry in entries for path in _paths(entry, model)]


def _paths(entry: Raw, model: nn.Module) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(entry, str) and entry in modules:
        entry = modules[entry]
    return [
        path
        for path, module in modules.items()
        if module is entry
        or (isinstance(entry, type) and isinstance(module, entry))
        or (isinstance(entry, str) and type(module).__name__ == entry)
    ]


def _matcher(entry: Raw, model: nn.Module) -> Callable[[fx.Node], bool]:
    paths = _paths(entry, model)
    if paths or (isinstance(entry, type) and issubclass(entry, nn.Module)):
        prefixes = tuple(path and f"{path}." for path in paths)
        return lambda node: f"{origin(node).module}.".startswith(prefixes)
    if isinstance(entry, private.OpOverload) and str(entry.overloadpacket) not in _CANONICAL:
        return lambda node: node.target is entry
    if (name := _operator(entry)) is None:
        close = difflib.get_close_matches(str(entry), dict(model.named_modules()), n=3)
        raise InputError(
            f"fallback= names {entry!r}, which is not a module of the model, a module class or an operator. "
            + (f"Did you mean {' or '.join(map(repr, close))}? " if close else "")
            + "Give a path from named_modules(), a class such as nn.GELU, or an operator such as 'aten.sort'."
        )
    return lambda node: op_name(node) in (name, _CANONICAL.get(name))


def _operator(entry: Raw) -> str | None:
    """The name of the operator meant by text, by something from `torch.ops` or by a torch function."""
    entry = private.operator_of(entry)
    if isinstance(entry, (str, private.OpOverload, private.OpOverloadPacket)):
        parts = str(entry).replace("::", ".").removeprefix("torch.ops.").split(".")
    else:
        library = "torchvision" if str(getattr(entry, "__module__", "")).startswith("torchvision") else "aten"
        parts = [library, getattr(entry, "__name__", "")]
    namespace, name = parts[:2] if parts[1:] else ("aten", parts[0])
    if not (namespace.isidentifier() and name.isidentifier()):
        return None
    found = getattr(getattr(torch.ops, namespace), name, None)
    return str(found) if isinstance(found, private.OpOverloadPacket) else None
