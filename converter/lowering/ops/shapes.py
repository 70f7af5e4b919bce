"""Operators that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..layers import align, concat
from ..registry import rule
from ..tensor import Tensor

aten = torch.ops.aten

rule(aten.reshape.default)(Tensor.reshape)
rule(aten.permute.default)(Tensor.permute)
rule(aten.transpose.int)(Tensor.transpose)
rule(aten.unsqueeze.default)(Tensor.unsqueeze)


@rule(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return concat(align(*tensors), dim)
