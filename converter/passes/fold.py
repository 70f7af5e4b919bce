"""Compute at conversion time what does not depend on the inputs."""

from __future__ import annotations

import dataclasses
import operator

import torch
from torch import fx
from torch.fx.node import Argument

from ..capture import Capture
from ..core.options import Options
from ..ir.analysis.values import evaluate
from ..ir.compat import private
from ..ir.graph import (
    Size,
    arguments,
    attribute,
    called,
    copy_module,
    emit,
    emit_constant,
    finish,
    in_float64,
    is_constant,
    on_copies,
    val,
)
from ..ir.traits import Cost, may_draw, moves, traits

aten = torch.ops.aten

#: A result this much larger than what it is made from is cheaper to compute than to store.
MAX_GROWTH = 2**16
#: A mask's value or a tiny gain stays out of the weights, which half precision could then not hold.
_LEAST_FOLDED = 2**-10

_SHAPED_AS = {aten.expand_as.default: aten.expand.default, aten.reshape_as.default: aten.reshape.default}


def fold_constants(captured: Capture, options: Options) -> Capture:
    return dataclasses.replace(captured, graph=fold(captured.graph))


def fold(module: fx.GraphModule) -> fx.GraphModule:
    """Fold constant expressions, then batch norms and other scales by channel into the layers before them."""
    module = copy_module(module)
    for node in module.graph.nodes:
        if (traits(node).cost is Cost.FILL and "self" in arguments(node)) or node.target in _SHAPED_AS:
            _inline_shape(node)
    _fold_constants(module.graph)
    for node in list(module.graph.nodes):
        if node.target is aten.batch_norm.default:
            _fold_batch_norm(node)
        elif node.target in (aten.mul.Tensor, aten.add.Tensor) and not node.kwargs:
            _fold_by_channel(node)
    for node in module.graph.find_nodes(op="get_attr"):
        _even_out_tied_table(node)
    return finish(module)


def foldable(op: fx.node.Target) -> bool:
    """Whether calling `op` once, now, stands for calling it on every run."""
    if op is operator.getitem:
        return True
    # Other libraries' operators may keep state, or be meant for a rule to see.
    return (
        op is not on_copies
        and getattr(op, "namespace", None) in ("aten", "prims")
        and not may_draw(op)
        and "fake_quantize" not in op.__name__  # it becomes a dequantize layer with the same scale
    )


def _inline_shape(node: fx.Node) -> None:
    """Write out a fixed shape that is taken from another tensor, so that the result can be a constant."""
    shape = list(val(node).shape)
    if not all(isinstance(size, int) for size in shape):
        return
    if node.target in _SHAPED_AS:
        node.target, node.args, node.kwargs = _SHAPED_AS[node.target], (node.args[0], shape), {}
    else:
        value = arguments(node).get("fill_value", int("ones" in called(node)))
        node.target, node.args, node.kwargs = aten.full.default, (shape, value), {"dtype": val(node).dtype}


def _elements(value: object) -> Size:
    return sum(leaf.numel() for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _fold_constants(graph: fx.Graph) -> None:
    #: For each constant expression, how many stored elements it is made from.
    stored: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if is_constant(node):
            stored[node] = _elements(val(node))
        elif foldable(node.target) and all(arg in stored for arg in node.all_input_nodes):
            leaves = private.tree_leaves(val(node))
            if leaves and all(isinstance(t, torch.Tensor) and isinstance(t.numel(), int) for t in leaves):
                stored[node] = sum(stored[arg] for arg in node.all_input_nodes)

    # From the outputs back: store each constant that the rest reads, unless that would bloat the engine.
    kept: set[fx.Node] = set()
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node not in stored:
            kept.add(node)
        elif node.op != "get_attr" and not kept.isdisjoint(node.users):
            (needed if _worth_storing(node, stored) else kept).add(node)

    values = evaluate(needed, lambda node: attribute(node) if node.op == "get_attr" else None)
    for node in [node for node in graph.nodes if node in needed]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(emit_constant(graph, f"folded_{node.name}", values[node].detach()))


def _worth_storing(node: fx.Node, stored: dict[fx.Node, int]) -> bool:
    if not isinstance(val(node), torch.Tensor):
        return False
    if in_float64(node):  # which an engine would compute in float32
        if node.target is aten._to_copy.default and val(node).is_floating_point():
            return _worth_storing(node.args[0], stored)
        if not (val(node).is_floating_point() and (moves(node) or traits(node).cost is Cost.FILL)):
            return True
    # A view of a weight that is also used as it is, such as a tied embedding, would be stored twice.
    shared = (
        getattr(node.target, "is_view", False) and is_constant(node.args[0]) and len(node.args[0].users) > 1
    )
    if shared and _elements(val(node)) >= max(stored[node], MAX_GROWTH):
        return False
    return _elements(val(node)) <= stored[node] + MAX_GROWTH


def _takes_folding(layer: Argument) -> bool:
    """Whether it is a convolution or linear layer with stored weights, and has one reader."""
    if (
        getattr(layer, "target", None) not in (aten.convolution.default, aten.linear.default)
        or len(layer.users) > 1
    ):
        return False
    weight, bias = (arguments(layer)[name] for name in ("weight", "bias"))
    plain = is_constant(weight) and val(weight).ndim > 1 and val(weight).is_floating_point()
    return plain and (bias is None or (is_constant(bias) and val(bias).ndim == 1))


def _value(stored: fx.Node | None, default: float) -> torch.Tensor:
    return (
        torch.tensor(default, dtype=torch.float64) if stored is None else attribute(stored).detach().double()
    )


def _fold_batch_norm(node: fx.Node) -> None:
    given = arguments(node)
    layer, statistics = given["input"], [given[k] for k in ("weight", "bias", "running_mean", "running_var")]
    if given["training"] or not _takes_folding(layer) or (called(layer) == "linear" and val(layer).ndim != 2):
        return
    if all(t is None or is_constant(t) for t in statistics):
        gamma, beta, mean, variance = map(_value, statistics, (1, 0, 0, 1))
        scale = gamma * (variance + given["eps"]).rsqrt()
        _fold_into(layer, node, scale, beta - mean * scale)


def _fold_by_channel(node: fx.Node) -> None:
    """A product or sum of a convolution and a constant for each channel, as in a frozen batch norm."""
    layer, constant = sorted(node.args, key=is_constant)
    if not (_takes_folding(layer) and called(layer) == "convolution" and is_constant(constant)):
        return
    result, values = val(layer), attribute(constant).detach()
    by_channel = (1, result.shape[1], *[1] * (result.ndim - 2))
    if (1,) * (result.ndim - values.ndim) + values.shape != by_channel or values.dtype is not result.dtype:
        return
    sizes = values.flatten().double()
    if called(node) == "add" and sizes.abs().max() < 1 / _LEAST_FOLDED:
        _fold_into(layer, node, None, sizes)
    elif called(node) == "mul" and all(
        _LEAST_FOLDED < abs(gain) < 1 / _LEAST_FOLDED for gain in sizes.tolist() if gain
    ):
        _fold_into(layer, node, sizes, sizes * 0)


def _fold_into(layer: fx.Node, node: fx.Node, scale: torch.Tensor | None, shift: torch.Tensor) -> None:
    """Make `layer` give what `node` did, which is its result times `scale` plus `shift`."""
    own = arguments(layer)
    weight, name = attribute(own["weight"]).detach(), f"folded_{own['weight'].target}"
    bias = _value(own["bias"], 0) * (1 if scale is None else scale) + shift
    with node.graph.inserting_before(layer):
        if scale is not None:
            if own.get("transposed"):  # laid out as (groups * inputs per group, outputs per group, ...)
                grouped, factor = (
                    weight.unflatten(0, (own["groups"], -1)),
                    scale.reshape(own["groups"], 1, -1),
                )
            else:
                grouped, factor = weight, scale
            factor = factor.reshape(*factor.shape, *[1] * (grouped.ndim - factor.ndim))
            folded = grouped * factor.to(torch.promote_types(weight.dtype, torch.float32))
            own["weight"] = emit_constant(node.graph, name, folded.reshape(weight.shape).to(weight.dtype))
        own["bias"] = emit_constant(node.graph, f"{name}_bias", bias.to(weight.dtype))
    layer.args, layer.kwargs = tuple(own.values()), {}
    node.replace_all_uses_with(layer)
    node.graph.erase_node(node)


def _even_out_tied_table(table: fx.Node) -> None:
    """Add a row to an embedding with an odd number of them, if it is also the weight of a linear layer.

    The builder would add one itself, but to a second copy.
    """
    lookups = [user for user in table.users if user.target is aten.embedding.default]
    heads = [user for user in table.users if user.target is aten.linear.default and user.args[0] is not table]
    biases = [arguments(head)["bias"] for head in heads]
    if not lookups or not heads or len(lookups) + len(heads) < len(table.users):
        return
    graph, rows = table.graph, val(table).shape[0]
    if rows % 2 == 0 or not all(b is None or (is_constant(b) and val(b).shape == (rows,)) for b in biases):
        return

    def longer(stored: fx.Node) -> fx.Node:
        tensor = attribute(stored).detach()
        with graph.inserting_before(stored):  # a repeated row leaves the range of the results as it is
            return emit_constant(graph, f"padded_{stored.target}", torch.cat([tensor, tensor[-1:]]))

    table.replace_all_uses_with(weight := longer(table))
    for head, bias in zip(heads, biases):
        with graph.inserting_before(head):
            scores = emit(graph, head, aten.linear.default, head.args[0], weight, bias and longer(bias))
            head.replace_all_uses_with(emit(graph, head, aten.slice.Tensor, scores, -1, 0, rows))
