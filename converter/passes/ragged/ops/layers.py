"""Products, convolutions, pooling, resampling, normalization and attention across a ragged axis."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.aliases import Raw
from ....ir.analysis.axis_independence import pooled_axes
from ....ir.compat import private
from ....ir.graph import Size
from ....ir.ops.aten_extras import PACKED_RNN
from ..call import PaddedCall, form
from ..padded import Count, Padded, along, as_tensor, extreme, least, most, replaced, require, take, within
from .reductions import mean_of, moments


def _contracted(a: Padded, first: int, b: Padded, second: int) -> tuple[Tensor, Tensor]:
    """The operands of a product over these axes. Both get zeros, as zero times NaN is NaN."""
    size = least(a.data.shape[first], b.data.shape[second])
    a, b = a.fitted(replaced(a.data.shape, first, size)), b.fitted(replaced(b.data.shape, second, size))
    return a.filled(0, [first]), b.filled(0, [second])


@form("matmul mm bmm mv dot")
def matmul(call: PaddedCall) -> Tensor:
    a, b = call.operands
    return torch.matmul(*_contracted(a, -1, b, -min(b.ndim, 2)))


@form("linear")
def linear(call: PaddedCall) -> Tensor:
    x, weight = _contracted(call.x, -1, call["weight"], -1)
    return call.run(x, weight=weight)


@form("einsum")
def einsum(call: PaddedCall) -> Tensor:
    return call.run(tensors=[x.filled(0) for x in call["tensors"]])


@form("cdist _cdist_forward")
def cdist(call: PaddedCall) -> Tensor:
    first, second = _contracted(call["x1"], -1, call["x2"], -1)
    return call.run(first, x2=second)


@form("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(call: PaddedCall) -> Tensor:
    require(not call.x.ragged(range(2, call.x.ndim)))
    return call.run(grid=call["grid"].filled(0))


@form("convolution")
def convolution(call: PaddedCall) -> Tensor:
    """The padding is set to zero first, which is what the layer would itself assume past the real end."""
    x = call.x
    require(not x.ragged([1]) and not any(other.ragged() for other in call.operands[1:]))
    _check_window_fits(call, range(2, x.ndim))
    return call.run(x.filled(0, range(2, x.ndim)))


def _check_window_fits(call: PaddedCall, axes: Sequence[int]) -> None:
    for axis in call.x.ragged(axes):
        shortest = least(call.x.lengths[axis], call.lengths[axis])
        call.check(shortest > 0, f"an axis is too short for {call.name}, which PyTorch refuses too")


@form("max_pool1d max_pool2d max_pool3d")
def max_pool(call: PaddedCall) -> Tensor:
    axes = range(-pooled_axes(call.node), 0)
    _check_window_fits(call, axes)
    return call.run(call.x.filled(extreme(call.x.data.dtype, False), axes))


@form("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(call: PaddedCall) -> Tensor:
    x, axes = call.x, range(-pooled_axes(call.node), 0)
    _check_window_fits(call, axes)
    pooled, padded = call.run(x.filled(0, axes)), any(call["padding"] or ())
    whole_windows = not call["ceil_mode"] and (call["count_include_pad"] or not padded)
    if (real := x.real(axes)) is None or whole_windows or call.given.get("divisor_override"):
        return pooled
    require(not (padded and call["count_include_pad"]))
    # The padding counts among a window's elements, so divide by the share that is real.
    shape = [1] * (x.ndim - len(axes)) + [x.data.shape[axis] for axis in axes]
    return pooled / call.run(real.to(x.data.dtype).expand(shape))


@form("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def adaptive_avg_pool(call: PaddedCall) -> Tensor | None:
    x, axes = call.x, range(call.x.ndim - pooled_axes(call.node), call.x.ndim)
    if not any(torch.is_tensor(n) for axis in axes for n in (x.lengths[axis], call.lengths[axis])):
        return None
    call.check_not_empty(x, axes)
    for axis in axes:
        length, bins = x.lengths[axis], most(call.lengths[axis], 1)
        each, place = torch.arange(call.shape[axis]), torch.arange(x.data.shape[axis]).unsqueeze(1)
        start, end = each * length // bins, ((each + 1) * length + bins - 1) // bins
        shares = (((place >= start) & (place < end)) / most(end - start, 1)).to(x.data.dtype)
        data = (x.filled(0, [axis]).movedim(axis, -1) @ shares).movedim(-1, axis)
        x = x.resized(axis, data, call.lengths[axis])
    return x.data


@form("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@form("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
@form("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
def resize(call: PaddedCall) -> Tensor | None:
    x, data = call.x, call.x.data
    if not any(map(torch.is_tensor, (*x.lengths[2:], *call.lengths[2:]))):
        return None
    require("scale_factors" in call.given)
    _check_window_fits(call, range(2, x.ndim))
    for axis, factor in enumerate(call["scale_factors"] or [None] * (x.ndim - 2), 2):
        data = _resized(call, data, axis, x.lengths[axis], call.lengths[axis], call.shape[axis], factor)
    return data


def _resized(
    call: PaddedCall, data: Tensor, axis: int, old: Count, new: Count, size: Size, factor: Raw
) -> Tensor:
    each, corners = torch.arange(size).float(), call.given.get("align_corners")
    if corners:
        place = each * (as_tensor(old - 1).float() / as_tensor(most(new - 1, 1)).float())
    else:
        step = 1 / factor if factor else as_tensor(old).float() / as_tensor(most(new, 1)).float()
        place = (each if call.name.startswith("upsample_nearest") else each + 0.5) * step
    if corners is None:
        return take(data, axis, least(place.long(), old - 1))
    place = place if corners else (place - 0.5).clamp(min=0)
    place = torch.where(
        as_tensor(old) == as_tensor(new), each, place
    )  # PyTorch then copies, whatever the factor
    low = least(place.long(), old - 1)
    share = along((place - low).clamp(0, 1), axis, data.ndim).to(data.dtype)
    return take(data, axis, low) * (1 - share) + take(data, axis, least(low + 1, old - 1)) * share


def _normalized(call: PaddedCall, x: Padded, axes: Sequence[int]) -> Tensor:
    mean, variance = moments(x, axes)
    return (x.data - mean) * (variance + call["eps"]).rsqrt()


def _affine(call: PaddedCall, data: Tensor, per_channel: bool) -> Tensor:
    for name, apply in ("weight", torch.mul), ("bias", torch.add):
        if (given := call.given.get(name)) is not None:
            data = apply(
                data, along(given.data, 1, data.ndim) if per_channel else given.broadcast(data.shape).data
            )
    return data.to(call.result.dtype)


@form("layer_norm rms_norm")
def layer_norm(call: PaddedCall) -> Tensor | None:
    x, axes = call.x, range(call.x.ndim - len(call["normalized_shape"]), call.x.ndim)
    if not x.ragged(axes):
        return None
    if call.name == "layer_norm":
        return _affine(call, _normalized(call, x, axes), per_channel=False)
    eps = torch.finfo(x.data.dtype).eps if call["eps"] is None else call["eps"]
    scale = (mean_of(x.with_data(x.data.float().square()), axes) + eps).rsqrt()
    return _affine(call, x.data * scale, per_channel=False)


@form("group_norm instance_norm")
def group_norm(call: PaddedCall) -> Tensor | None:
    x = call.x
    if not x.ragged(range(2, x.ndim)) or not call.given.get("use_input_stats", True):
        return None
    require(not x.ragged([1]))
    groups = call.given.get("num_groups", x.data.shape[1])
    split = groups, x.data.shape[1] // groups
    grouped = Padded(x.data.unflatten(1, split), replaced(x.lengths, 1, *split))
    return _affine(call, _normalized(call, grouped, range(2, grouped.ndim)).flatten(1, 2), per_channel=True)


@form("scaled_dot_product_attention")
def attention(call: PaddedCall) -> Tensor:
    query, key, value, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    require(not query.ragged([-1]))
    keys = key.data.shape[-2]
    value = value.fitted(replaced(value.data.shape, -2, keys))
    mask = None if mask is None else mask.broadcast([*query.data.shape[:-1], keys]).data
    if not key.ragged([-2]):
        return call.run(value=value.data, attn_mask=mask)
    changed = {"key": key.filled(0, [-2]), "value": value.filled(0, [-2])}
    if call["is_causal"] and query.lengths[-2] is key.lengths[-2]:  # no real query sees past the real keys
        return call.run(**changed)
    allowed = torch.arange(keys).unsqueeze(0) < key.lengths[-2]
    if call["is_causal"]:
        allowed = allowed & (torch.arange(keys) <= torch.arange(query.data.shape[-2]).unsqueeze(1))
    if mask is not None:
        allowed = allowed & mask if mask.dtype is torch.bool else torch.where(allowed, mask, -torch.inf)
    return call.run(**changed, attn_mask=allowed, is_causal=False)


@form("lstm gru rnn_tanh rnn_relu")
def recurrent(call: PaddedCall) -> Raw:
    require("batch_first" in call.given and not call.x.ragged([2]))
    x, time = call.x, int(call["batch_first"])
    if not x.ragged([time]):
        return call.run()
    call.check_not_empty(x, [time])
    steps = x.data.transpose(0, 1) if time else x.data
    lengths = (within(x.lengths[time] - 1, steps.shape[0]) + 1).expand(steps.shape[1])
    states, weights = ([t.data for t in private.tree_leaves(call[name])] for name in ("hx", "params"))
    settings = [call[name] for name in ("has_biases", "num_layers", "bidirectional")]
    output, *last = PACKED_RNN(steps, lengths, states, weights, call.name, *settings)
    return output.transpose(0, 1) if time else output, *last
