"""The operator that writes new keys or values into a cache. TensorRT can do that in place."""

from __future__ import annotations

import torch
from torch import fx

from ..graph import readers

_library = torch.library.Library("trt_converter", "FRAGMENT")
# Both have the axes (batch, heads, tokens, width). `start` is the position of the first new token.
_library.define("update_cache(Tensor cache, Tensor update, Tensor start) -> Tensor")
UPDATE_CACHE = torch.ops.trt_converter.update_cache.default


def _updated(cache: torch.Tensor, update: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    return cache.index_copy(
        2, torch.arange(update.shape[2], device=cache.device) + start, update.to(cache.dtype)
    )


_library.impl("update_cache", _updated, "CompositeExplicitAutograd")
torch.library.register_fake(UPDATE_CACHE, lambda cache, *_: torch.empty_like(cache), lib=_library)


def overwrites_input(node: fx.Node) -> bool:
    """Whether a node updates a cache that nothing else reads, and gives it as an output of the graph."""
    if node.target is not UPDATE_CACHE:
        return False
    cache = node.args[0]
    return cache.op == "placeholder" and readers(cache) == [node] and node.graph.output_node() in node.users
