"""Chooses the float dtype that each node is computed in, and notes it as `meta["compute"]`."""

from __future__ import annotations

import torch
from torch import fx

from ..graph import copy_module

DTYPES = {"fp16": torch.float16}


def assign(module: fx.GraphModule, precision: str) -> fx.GraphModule:
    if precision not in DTYPES:
        return module
    module = copy_module(module)
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.meta["compute"] = DTYPES[precision]
    return module
