"""The operator of a mixture of experts: a linear layer in which each row chooses its weight matrix."""

from __future__ import annotations

import torch
import torch.nn.functional as F

_library = torch.library.Library("trt_converter", "FRAGMENT")
# `weight` has the matrices of `count` experts one below another, so it is quantized as any linear layer's is.
# `x` is a matrix, and `choices` has the expert of each of its rows.
_library.define("experts(Tensor x, Tensor weight, Tensor choices, int count) -> Tensor")
EXPERTS = torch.ops.trt_converter.experts.default


def _empty(x: torch.Tensor, weight: torch.Tensor, choices: torch.Tensor, count: int) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // count)


def _experts(x: torch.Tensor, weight: torch.Tensor, choices: torch.Tensor, count: int) -> torch.Tensor:
    y, matrices = _empty(x, weight, choices, count), weight.chunk(count)
    for expert in choices.unique().tolist():
        y[choices == expert] = F.linear(x[choices == expert], matrices[expert])
    return y


_library.impl("experts", _experts, "CompositeExplicitAutograd")
torch.library.register_fake(EXPERTS, _empty, lib=_library)
