"""Made-up values for inputs on which random numbers would make PyTorch itself read out of bounds."""

from __future__ import annotations

import torch
from torch import fx

from ...ir.graph import op_name, smallest, val
from .spec import Inputs

#: These take (image, boxes, scale, ...), and do not check the image index in the first column of the boxes.
_ROI_OPS = {f"torchvision.{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")}


def give_examples(graph: fx.Graph, inputs: Inputs) -> None:
    for node, spec in zip(graph.find_nodes(op="placeholder"), inputs.tensors.values()):
        users = [user for user in node.users if op_name(user) in _ROI_OPS and user.args[1] is node]
        if users and spec.example is None:
            images = min(smallest(val(user.args[0]).shape[0]) for user in users)
            extent = smallest(val(users[0].args[0]).shape[-1]) / val(users[0].args[2])
            values = torch.rand(spec.opt, generator=torch.Generator().manual_seed(0))
            corner, size = values[:, 1:3] * extent / 2, values[:, 3:] * extent / 2
            spec.example = torch.cat([(values[:, :1] * images).floor(), corner, corner + size], 1)
