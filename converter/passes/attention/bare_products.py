"""Takes the biases and the scale off the products before attention, where the batch is 1.

The attention kernel then reads the products' results as they are, with no kernel in between:

- The scale goes into the weights of the queries.
- The bias of the keys goes. It adds one number to all of a query's scores, which the softmax takes out again.
- The bias of the values goes into the layer after attention, since a query's shares of them add up to 1.
- The bias of the queries has to stay. It is added to the heads, so that the products remain one launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from ...ir import meta
from ...ir.graph import (
    arguments,
    attribute,
    called,
    compute_dtype,
    emit,
    emit_constant,
    is_constant,
    statically_known,
    val,
)
from ...ir.traits import attention_mask, factors
from .views import COLUMNS, ROWS, Factor, View

aten = torch.ops.aten


@dataclass(frozen=True)
class _Layer:
    """A linear layer with stored weights, whether the model calls `linear` or `addmm`."""

    node: fx.Node
    #: A row for each output.
    weight: torch.Tensor
    bias: torch.Tensor

    @classmethod
    def at(cls, node: fx.Node) -> _Layer | None:
        if called(node) not in ("linear", "addmm") or node.kwargs.keys() - {"bias"}:
            return None
        stored, bias = factors(node)[1], arguments(node)["bias" if called(node) == "linear" else "self"]
        if not is_constant(stored) or val(stored).ndim != 2 or not val(stored).is_floating_point():
            return None
        weight = attribute(stored).detach() if called(node) == "linear" else attribute(stored).detach().T
        if bias is None:
            return cls(node, weight, weight.new_zeros(len(weight)))
        plain = is_constant(bias) and val(bias).shape == weight.shape[:1] and attribute(bias).isfinite().all()
        return cls(node, weight, attribute(bias).detach()) if plain else None

    def emit(self, weight: torch.Tensor | fx.Node, bias: torch.Tensor | None) -> fx.Node:
        """The same layer with other weights."""
        store = functools.partial(emit_constant, self.node.graph, f"folded_{self.node.name}")
        x, weight = factors(self.node)[0], weight if isinstance(weight, fx.Node) else store(weight)
        return emit(
            self.node.graph, self.node, aten.linear.default, x, weight, None if bias is None else store(bias)
        )


@dataclass(frozen=True)
class _Operand:
    """Queries, keys or values that are views of a layer's result."""

    layer: _Layer
    view: View
    #: The layer and the views.
    chain: list[fx.Node]

    def part(self, stored: torch.Tensor) -> torch.Tensor:
        """Its rows of the layer's weight or bias."""
        _, heads, _, width = val(self.chain[-1]).shape
        return stored[self.view.start : self.view.start + heads * width]


def make_bare(attention: fx.Node, is_free: Callable[[fx.Node], bool]) -> None:
    """Rewrite it, or leave it as it is. `is_free` says whether a node may be changed."""
    given, operands = arguments(attention), [_operand(x) for x in attention.args[:3]]
    q, k, v = operands
    guarded = attention_mask(attention) and not meta.HIDES_NO_ROW.on(attention)
    if q is None or k is None or v is None or guarded or given["dropout_p"] or given["enable_gqa"]:
        return
    involved = {attention, *q.chain, *k.chain, *v.chain}
    if any(
        not is_free(n) or meta.COMPUTE.get(n) != meta.COMPUTE.get(attention) for n in involved if _is_float(n)
    ):
        return
    if not all(involved.issuperset(node.users) for node in involved - {attention}):
        return
    if isinstance(given["scale"], fx.Node) or not statically_known(val(k.chain[-1]).shape[2] > 0):
        return
    if (shift := v.part(v.layer.bias) * v.view.scale).any():
        if (
            (after := _layer_after(attention)) is None
            or not is_free(after.node)
            or val(attention).shape[1] != val(v.chain[-1]).shape[1]
        ):
            return
        bias = (after.bias.double() + after.weight.double() @ shift.double()).to(after.bias.dtype)
        with attention.graph.inserting_before(after.node):
            weight = factors(after.node)[1] if called(after.node) == "linear" else after.weight
            after.node.replace_all_uses_with(after.emit(weight, bias))
    scale = val(q.chain[-1]).shape[3] ** -0.5 if given["scale"] is None else given["scale"]
    with attention.graph.inserting_before(attention):
        scales = (scale * q.view.scale * k.view.scale, 1, v.view.scale)
        made = [_emit_heads(x, factor, x is q) for x, factor in zip((q, k, v), scales)]
    attention.args = (*made, *attention.args[3:])
    attention.update_kwarg("scale", 1.0)


def _is_float(node: fx.Node) -> bool:
    return not torch.is_tensor(val(node)) or compute_dtype(node).is_floating_point


def _operand(node: fx.Node) -> _Operand | None:
    """None unless it is (1, heads, tokens, features), with a token for each row of a layer's result."""
    chain = [node]
    while (layer := _Layer.at(chain[0])) is None:
        if len(chain) > 16 or not chain[0].args or not isinstance(chain[0].args[0], fx.Node):
            return None
        chain.insert(0, chain[0].args[0])
    view: View | None = View.of_product(layer.node)
    for step in chain[1:]:
        view = view and view.after(step, COLUMNS)
    if view is None or len(view.axes) != 4 or view.heads() != (val(node).shape[1], val(node).shape[3]):
        return None
    batch, heads, tokens, features = ([factor.axis for factor in axis] for axis in view.axes)
    plain = not batch and ROWS not in heads and tokens == [ROWS] and features == [COLUMNS]
    return _Operand(layer, view, chain) if plain and view.axes[3][0].step == 1 else None


def _layer_after(attention: fx.Node) -> _Layer | None:
    """The layer that takes all of a token's heads side by side, if nothing else reads them."""
    _, heads, _, width = val(attention).shape
    node, view = attention, View.of(val(attention).shape, range(4))
    while len(node.users) == 1:
        (user,) = node.users
        if (layer := _Layer.at(user)) is not None:
            wanted = [factor for factor in (Factor(1, heads, 1), Factor(3, width, 1)) if factor.size > 1]
            return layer if view.scale == 1 and Factor.all_same(view.axes[-1], wanted) else None
        if (following := view.after(user, None)) is None:
            break
        node, view = user, following
    return None


def _emit_heads(x: _Operand, scale: float, with_bias: bool) -> fx.Node:
    node, (_, heads, _, width) = x.chain[-1], val(x.chain[-1]).shape
    add, weight, bias = (
        functools.partial(emit, node.graph, node),
        x.part(x.layer.weight),
        x.part(x.layer.bias),
    )
    product = x.layer.emit(weight if scale == 1 else weight * scale, None)
    made = add(aten.transpose.int, add(aten.reshape.default, product, [1, -1, heads, width]), 1, 2)
    if not (with_bias and bias.any()):
        return made
    stored = emit_constant(
        node.graph, f"folded_{x.layer.node.name}_bias", (bias * scale).reshape(heads, 1, width)
    )
    return add(aten.add.Tensor, made, stored)
