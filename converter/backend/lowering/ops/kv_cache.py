"""Writing into a cache of keys or values."""

from __future__ import annotations

import torch

from ....ir.ops.kv_cache import UPDATE_CACHE
from ..layers import iota
from ..registry import rule
from ..tensor import Tensor


@rule(UPDATE_CACHE)
def update_cache(cache: Tensor, update: Tensor, start: Tensor) -> Tensor:
    net, update = cache.net, update.to(cache.dtype)
    if net.may_overwrite and cache.trt.is_network_input and net.backend.has_layer("kv_cache_update"):
        starts = start.to(torch.int32).reshape((1,)).expand([cache.shape[0]])
        layer = net.layer("kv_cache_update", cache, update, starts, net.trt.KVCacheMode.LINEAR)
        return net.output(layer, cache.shape)
    positions = (iota(update.shape[2]) + start).reshape((1, 1, update.shape[2], 1)).expand(list(update.shape))
    layer = net.layer("scatter", cache, positions, update, net.trt.ScatterMode.ELEMENT, axis=2)
    return net.output(layer, cache.shape)
