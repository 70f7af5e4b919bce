"""A convolution with unequal padding, as a tile at the border has. Padding it apart would copy the tile."""

from __future__ import annotations

import torch
from torch import fx

from ..graph import arguments, val

aten = torch.ops.aten

_LIBRARY = torch.library.Library("trt_converter", "FRAGMENT")
_LIBRARY.define(
    "padded_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] before, int[] after, "
    "int[] dilation, int groups) -> Tensor"
)
padded_convolution = torch.ops.trt_converter.padded_convolution.default


def _compute(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    before: list[int],
    after: list[int],
    dilation: list[int],
    groups: int,
) -> torch.Tensor:
    x = aten.constant_pad_nd(x, [side for sides in zip(before[::-1], after[::-1]) for side in sides])
    return aten.convolution(
        x, weight, bias, stride, [0] * len(stride), dilation, False, [0] * len(stride), groups
    )


_LIBRARY.impl("padded_convolution", _compute, "CompositeImplicitAutograd")


def merge_padding(graph: fx.Graph) -> None:
    """Move zero padding into the convolution that follows it, in place."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        given = arguments(node)
        pad, rank = given["input"], val(node).ndim - 2
        if given["transposed"] or pad.target is not aten.constant_pad_nd.default or len(pad.users) > 1:
            continue
        x, amounts, value = arguments(pad).values()
        if value == 0 and len(amounts) <= 2 * rank and all(type(n) is int and n >= 0 for n in amounts):
            amounts = [*amounts, *[0] * (2 * rank - len(amounts))]
            sides = [[p + n for p, n in zip(given["padding"], amounts[i::2][::-1])] for i in (0, 1)]
            weights = given["weight"], given["bias"]
            node.target, node.kwargs = padded_convolution, {}
            node.args = x, *weights, given["stride"], *sides, given["dilation"], given["groups"]
            graph.erase_node(pad)
