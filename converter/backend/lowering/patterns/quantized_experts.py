"""Experts with quantized weights, of which only the chosen ones are turned back into floats.

TensorRT lets nothing but a dequantize layer read a quantized constant, and that would expand all experts
on every call. So the codes are stored in int32 words, which can be gathered, and are taken apart by
arithmetic.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ....ir.graph import attribute, compute_dtype
from ....ir.ops.experts import EXPERTS
from ....ir.spilled import spilled
from ....passes.precision.ops import DEQUANTIZE
from ..layers import elementwise, take
from ..ops.experts import Matrices, by_choice
from ..ops.quantize import FP4_SIZES, nibbles_of
from ..tensor import Tensor, Value


@dataclass(frozen=True)
class QuantizedExperts:
    node: fx.Node

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor | None:
        x, weight, choices, count = self.node.args
        (codes, scales), format = map(attribute, weight.args[:2]), weight.args[3]
        digits, levels = _digits(codes, format)
        net, base, inputs = values[x].net, len(levels), codes.shape[1]
        if inputs % (places := 8 if base == 16 else 4):
            return None
        words = torch.zeros(len(codes), inputs // places, dtype=torch.int32)
        for place in range(places):
            words |= digits[:, place::places].int() << place * (32 // places)
        scales = scales.float().reshape(scales.shape[:1].numel(), -1).expand(len(codes), -1)
        packed, steps = (net.constant(table.unflatten(0, (count, -1))) for table in (spilled(words), scales))
        powers = net.constant([base**place for place in range(places)], torch.int32)

        def pick(index: Tensor) -> Tensor:
            shifted = elementwise("FLOOR_DIV", take(packed, index, 0).unsqueeze(-1), powers)
            matrix = take(net.constant(levels), shifted - elementwise("FLOOR_DIV", shifted, base) * base, 0)
            blocks = matrix.reshape(*matrix.shape[:-2], scales.shape[1], -1)
            return (blocks * take(steps, index, 0).unsqueeze(-1)).reshape(*matrix.shape[:-2], inputs)

        matrices = Matrices((count, len(codes) // count, inputs), pick)
        return by_choice(values[x].to(compute_dtype(self.node)), matrices, values[choices])


def _digits(codes: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The bits of each code as a number from 0, and the value that each such number stands for."""
    if format == "int4":
        return nibbles_of(codes, format), torch.arange(-8.0, 8).roll(8)
    if format == "fp4":
        return nibbles_of(codes, format), torch.tensor([*FP4_SIZES, *(-size for size in FP4_SIZES)])
    return codes.view(torch.uint8), torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()


def quantized_experts(graph: fx.Graph) -> dict[fx.Node, QuantizedExperts]:
    found = graph.find_nodes(op="call_function", target=EXPERTS)
    return {node: QuantizedExperts(node) for node in found if node.args[1].target is DEQUANTIZE}
