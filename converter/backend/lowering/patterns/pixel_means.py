"""The mean over an image that is read again afterwards, as in squeeze-and-excitation.

    x.mean((2, 3))    becomes    x.permute(0, 2, 3, 1).flatten(1, 2).mean(1)

Convolutions leave the channels last in memory. Given the first form, the builder often copies the image to
put them first. Where nothing else reads the image, it fuses the first form into the kernel before, which is
better.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ....ir.graph import HALF_DTYPES, arguments, called, compute_dtype, readers, statically_known, val
from ..layers import reduce
from ..tensor import Tensor, Value


@dataclass(frozen=True)
class PixelMean:
    node: fx.Node

    def lower(self, values: Mapping[fx.Node, Value]) -> Tensor:
        dtype = compute_dtype(self.node)
        x = values[self.node.args[0]].to(dtype)
        batch, channels, height, width = x.shape
        # As in their rules, `mean` sums in fp32, and pooling leaves that to the layer.
        x = x.to(torch.float32) if called(self.node) == "mean" else x
        pixels = x.permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        return reduce("AVG", pixels, 1, False).reshape(val(self.node).shape).to(dtype)


def pixel_means(graph: fx.Graph) -> dict[fx.Node, PixelMean]:
    return {node: PixelMean(node) for node in graph.nodes if _is_pixel_mean(node)}


def _is_pixel_mean(node: fx.Node) -> bool:
    if called(node) not in ("mean", "adaptive_avg_pool2d") or val(image := node.args[0]).ndim != 4:
        return False
    given = arguments(node)
    if called(node) == "mean":
        whole = given.get("dtype") is None and sorted(dim % 4 for dim in given.get("dim") or ()) == [2, 3]
    else:
        whole = all(statically_known(size == 1) for size in val(node).shape[2:])
    is_read_again = image.op != "placeholder" and len(readers(image)) > 1
    return (
        whole
        and is_read_again
        and statically_known(val(image).numel() > 0)
        and compute_dtype(node) in HALF_DTYPES
    )
