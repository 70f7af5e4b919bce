"""What schemas and fake values tell about which tensors a call views, writes and gives back."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import fx

from .. import meta
from ..compat import private
from ..graph import arguments, op_name, val, written_arguments
from ..traits import may_draw

aten, prims = torch.ops.aten, torch.ops.prims

#: In eval mode these return their argument itself, though their fake values do not show it.
DROPOUTS = {
    getattr(aten, name + suffix).default
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
}
STRIDED = {
    *(aten.as_strided.default, aten.as_strided_.default, aten.as_strided_copy.default),
    *(aten.as_strided_scatter.default, prims.as_strided.default),
}
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def call_of(node: fx.Node) -> fx.Node:
    """The call that made a tensor, which may be one of several results."""
    return node.args[0] if node.target is operator.getitem else node


def short_name(node: fx.Node) -> str:
    return op_name(call_of(node)).removeprefix("aten.").rstrip("_")


def changes_only_metadata(node: fx.Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ()) and bool(
        functional_variant(node.target)
    )


def without_write(node: fx.Node) -> Any:
    return functional_variant(node.target) if changes_only_metadata(node) else node.target


def storage(value: Any) -> int | None:
    with private.DisableTorchFunction():  # within a trace, each of the tracer's modes would be asked
        strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return private.storage_id(value) if strided else None


def viewed(node: fx.Node) -> fx.Node | None:
    """The argument whose memory the tensor `node` shares, if any."""
    if node.op != "call_function" or (own := storage(val(node))) is None:
        return None
    if (known := meta.VIEW.get(node)) is not None:
        return node.args[0] if known else None
    call = call_of(node)
    if call is not node and call.args and isinstance(call.args[0], (list, tuple)):  # one view of each
        candidates = call.args[0][node.args[1] :]
    else:
        candidates = call.all_input_nodes
    return next((arg for arg in candidates if storage(val(arg)) == own), None)


def returned(node: fx.Node) -> fx.Node | None:
    """The argument that a call in place gives back as its result `node`."""
    call = call_of(node)
    returns = private.schema(call.target).returns
    result = returns[0 if call is node else min(node.args[1], len(returns) - 1)].alias_info
    for spec, argument in zip(private.schema(call.target).arguments, arguments(call).values()):
        if result and spec.alias_info and spec.alias_info.before_set == result.before_set:
            return argument
    return None


@functools.cache
def functional_variant(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and `add.out`: the overload with the same arguments and no write."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    if packet is None or may_draw(op):
        return None

    def kinds(candidate: Any, ignored: tuple[str, ...]) -> list[tuple[str, str]]:
        specs = [
            s
            for s in private.schema(candidate).arguments
            if not (s.is_out or (s.kwarg_only and s.name in ignored))
        ]
        return [(spec.name, str(spec.type)) for spec in specs]

    pure = [
        c for c in (getattr(packet, overload) for overload in packet.overloads()) if not written_arguments(c)
    ]
    return next((c for skip in ((), _FACTORY_OPTIONS) for c in pure if kinds(c, skip) == kinds(op, ())), None)
