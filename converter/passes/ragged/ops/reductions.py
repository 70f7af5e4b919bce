"""Reductions, scans and sorts along a ragged axis. The padding is given a value that has no effect."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.aliases import Raw
from ..call import PaddedCall, form
from ..padded import Padded, as_tensor, extreme, least, product, replaced, require, within

_NEUTRAL = {"sum": 0, "nansum": 0, "count_nonzero": 0, "any": 0, "prod": 1, "all": 1, "nanmean": torch.nan}


@form(" ".join(_NEUTRAL))
def with_neutral_value(call: PaddedCall) -> Tensor:
    return call.run(call.x.filled(_NEUTRAL[call.name], call.axes()))


@form("logsumexp softmax _softmax _safe_softmax log_softmax _log_softmax")
def of_exponentials(call: PaddedCall) -> Tensor:
    x = call.x if call.x.data.is_floating_point() else call.x.with_data(call.x.data.to(call.result.dtype))
    return call.run(x.filled(-torch.inf, call.axes()))


@form("cumsum cumprod cummax cummin logcumsumexp")
def scan(call: PaddedCall) -> Raw:
    """The padding needs no care, as an element depends only on those before it."""
    return call.run()


@form("max min amax amin argmax argmin")
def extremum(call: PaddedCall) -> Raw:
    if "other" in call.given:
        return call.run(call.aligned(call.x).data, other=call.aligned(call["other"]).data)
    x, axes = call.x, call.axes()
    if not x.ragged(axes):
        return call.run()
    call.check_not_empty(x, axes)
    if call.name.startswith("arg") and call["dim"] is None:
        x, axes = x.flat(), [0]
    result = call.run(x.filled(extreme(x.data.dtype, "min" in call.name), axes))
    # Where the extreme of the real elements is the padding's value, any of them is as good.
    length = x.lengths[axes[0]]
    if call.name.startswith("arg"):
        return within(result, length).reshape(call.shape)
    return result if isinstance(result, Tensor) else (result[0], within(result[1], length))


def mean_of(x: Padded, axes: Sequence[int], lost: float = 0) -> Tensor:
    """The mean of the real elements, in float32 and with the axes kept. `lost` is taken off their count."""
    wide = x if x.data.is_complex() or x.data.dtype is torch.float64 else x.with_data(x.data.float())
    count = as_tensor(product(x.lengths[axis] for axis in axes)).float()
    return wide.filled(0, axes).sum(list(axes), keepdim=True) / (
        (count - lost).clamp(min=0) if lost else count
    )


def moments(x: Padded, axes: Sequence[int], lost: float = 0) -> tuple[Tensor, Tensor]:
    mean = mean_of(x, axes)
    return mean, mean_of(x.with_data((x.data - mean).square()), axes, lost)


def _as_result(call: PaddedCall, kept: Tensor) -> Tensor:
    return (kept if call.given.get("keepdim") else kept.squeeze(call.axes())).to(call.result.dtype)


@form("mean")
def mean(call: PaddedCall) -> Tensor:
    return _as_result(call, mean_of(call.x, call.axes())) if call.x.ragged(call.axes()) else call.run()


@form("var std var_mean std_mean")
def variance(call: PaddedCall) -> Raw:
    if not call.x.ragged(call.axes()):
        return call.run()
    require(not call.x.data.is_complex())
    lost = call.given.get("unbiased", call.given.get("correction"))
    mean, spread = moments(call.x, call.axes(), 1 if lost is None else float(lost))
    spread = _as_result(call, spread.sqrt() if "std" in call.name else spread)
    return (spread, _as_result(call, mean)) if "mean" in call.name else spread


@form("linalg_vector_norm")
def vector_norm(call: PaddedCall) -> Tensor:
    return call.run(call.x.filled(0 if call["ord"] >= 0 else torch.inf, call.axes()))


def sort_real(x: Padded, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """A stable sort that leaves the padding last."""
    last = (
        torch.nan if x.data.is_floating_point() and not descending else extreme(x.data.dtype, not descending)
    )
    return tuple(x.filled(last, [axis]).sort(dim=axis, descending=descending, stable=True))


@form("sort argsort")
def sort(call: PaddedCall) -> Raw:
    if not call.x.ragged(call.axes()):
        return call.run()
    values, order = sort_real(call.x, call.axes()[0], call["descending"])
    return order if call.name == "argsort" else (values, order)


@form("topk")
def topk(call: PaddedCall) -> Raw:
    x, (axis,), dtype = call.x, call.axes(), call.x.data.dtype
    last = (
        torch.nan if dtype.is_floating_point and not call["largest"] else extreme(dtype, not call["largest"])
    )
    k = least(call.shape[axis], x.data.shape[axis])
    values, order = call.run(x.filled(last, [axis]), k=k, sorted=True)
    return values, within(order, x.lengths[axis]) if x.ragged([axis]) else order


@form("median nanmedian kthvalue")
def order_statistic(call: PaddedCall) -> Raw:
    if not call.x.ragged(call.axes()) and not torch.is_tensor(call.given.get("k")):
        return call.run()
    x, axis = (call.x, call.axes()[0]) if "dim" in call.given else (call.x.flat(), 0)
    length, (values, order) = x.lengths[axis], sort_real(x, axis, False)
    if call.name == "kthvalue":
        rank = as_tensor(call["k"] - 1)
        call.check((rank >= 0) & (rank < length), "k is out of range, which PyTorch refuses too")
    else:
        if "dim" in call.given or not x.data.is_floating_point():
            call.check_not_empty(x, [axis])
        nans = x.with_data(x.data != x.data).filled(False, [axis]).sum(axis, keepdim=True)
        middle = (length - nans - 1) // 2
        rank = middle if call.name == "nanmedian" else torch.where(nans > 0, length - nans, middle)
    rank = within(rank, x.data.shape[axis]).expand(replaced(x.data.shape, axis, 1))
    found = [part.gather(axis, rank) for part in (values, order)]
    return (
        [_as_result(call, found[0]), found[1].reshape(call.shape)]
        if "dim" in call.given
        else found[0].reshape(())
    )
