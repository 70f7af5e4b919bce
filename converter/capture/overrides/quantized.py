"""The quantized tensors and operators of `torch.ao`, as floats that are rounded to the same grids.

A quantized tensor is traced as its real values, and carries its `_Grid` along. A convolution of those with
the dequantized weight, rounded to the result's grid, is what PyTorch computes in integers. The passes then
turn each rounding into Q/DQ, as they do for fake quantization.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.graph import bind_schema
from ..loops.scans import scan

_GRID = "trt_converter_grid"
_ENDS = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}
#: On a quantized tensor, these give only values that it has, or zeros.
_PICKING = (
    *("view", "reshape", "flatten", "permute", "transpose", "contiguous", "squeeze", "unsqueeze", "clone"),
    *(
        "__getitem__",
        "chunk",
        "split",
        "expand",
        "detach",
        "relu",
        "relu_",
        "pixel_shuffle",
        "channel_shuffle",
    ),
    *("max_pool1d", "max_pool2d", "max_pool3d", "dropout"),
)
#: These round their results to their operand's grid.
_REQUANTIZING = ("mean", "interpolate", "hardtanh", "hardtanh_", "relu6", "clamp", "pad", "cat")
#: And these to one of their own, for quint8.
_FIXED = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
_ON_FLOATS: dict[str, Callable[..., torch.Tensor]] = {
    "add": operator.add,
    "mul": operator.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "layer_norm": lambda x, shape, weight, bias, eps: F.layer_norm(x, shape, weight, bias, eps),
    "group_norm": F.group_norm,
    "leaky_relu": lambda x, slope, inplace: F.leaky_relu(x, slope),
    **{
        f"batch_norm{rank}d": lambda x, weight, bias, mean, var, eps: F.batch_norm(
            x, mean, var, weight, bias, eps=eps
        )
        for rank in (1, 2, 3)
    },
}


class _Grid(NamedTuple):
    scale: float
    zero: int
    dtype: torch.dtype = torch.quint8

    def round(self, x: torch.Tensor) -> torch.Tensor:
        return self.mark(torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, *_ENDS[self.dtype]))

    def mark(self, x: torch.Tensor) -> torch.Tensor:
        vars(x)[_GRID] = self
        return x


def call(func: Raw, args: Sequence[Raw], kwargs: Mapping[str, Raw]) -> Raw:
    """The call's result, or `NotImplemented` if nothing in it is quantized."""
    name = getattr(func, "__name__", "")
    if func is torch.quantize_per_tensor:
        return _Grid(float(args[1]), int(args[2]), *args[3:], **kwargs).round(args[0])
    if _is_operator(func):
        return _operator(name, *(bind_schema(func.default, args, kwargs).values() if kwargs else args))
    if name in ("quantized_lstm", "quantized_gru") and isinstance(args[3], bool):
        return _recurrent(*args)
    given = (x for arg in args for x in (arg if type(arg) in (list, tuple) else (arg,)))
    grid = next((vars(x)[_GRID] for x in given if type(x) is private.FakeTensor and _GRID in vars(x)), None)
    return NotImplemented if grid is None else _on_quantized(func, name, grid, args, kwargs)


def with_known_grid(func: Raw, given: Raw, value_of: Callable[[torch.Tensor], Raw]) -> Raw:
    """FX graph mode keeps each scale and zero point in a buffer. `value_of` gives the real one, or None."""

    def number(x: torch.Tensor) -> Raw:
        real = None if x.ndim else value_of(x)
        with private.disable_current_modes(), private.DisableTorchFunction():
            return x if real is None else real.item()

    if func is not torch.quantize_per_tensor and not _is_operator(func):
        return given
    args, kwargs = private.tree_map_only(torch.Tensor, number, (given[0][1:], given[1]))
    return (given[0][0], *args), kwargs


def _is_operator(func: object) -> bool:
    return isinstance(func, private.OpOverloadPacket) and str(func).startswith("quantized.")


def _on_quantized(func: Raw, name: str, grid: _Grid, args: Sequence[Raw], kwargs: Mapping[str, Raw]) -> Raw:
    known = {"q_scale": grid.scale, "q_zero_point": grid.zero, "qscheme": torch.per_tensor_affine}
    if name in known:
        return known[name]
    if name == "__get__":
        return {"is_quantized": True, "dtype": grid.dtype}.get(func.__self__.__name__, NotImplemented)
    if name == "dequantize":
        return args[0].clone()
    if "avg_pool" in name:  # On the codes, since a mean of four lies exactly between two of them so often.
        codes = func((args[0] / grid.scale).round(), *args[1:], **kwargs)
        return grid.round(codes.round() * grid.scale)
    result = func(*args, **kwargs)
    if name in _PICKING or not any(map(torch.is_tensor, private.tree_leaves(result))):
        return private.tree_map_only(torch.Tensor, grid.mark, result)
    if name not in _REQUANTIZING and not (name in _FIXED and grid.dtype is torch.quint8):
        raise NotImplementedError(f"{name} does not convert on a quantized tensor. Dequantize that first.")
    grid = _Grid(*_FIXED[name]) if name in _FIXED else grid
    return grid.mark(result.copy_(grid.round(result))) if result is args[0] else grid.round(result)


def _operator(name: str, *args: Raw) -> Raw:
    """One of `torch.ops.quantized`. Most take the result's scale and zero point last."""
    plain = name.replace("_relu", "")
    activation = F.relu if plain != name and name != "leaky_relu" else lambda x: x
    if plain in ("linear_dynamic", "linear_dynamic_fp16"):
        return activation(_dynamic_linear(*args))
    if name == "relu6":
        return call(F.relu6, args, {})
    if plain == "linear":
        result = F.linear(args[0], *_unpacked(args[1]))
    elif plain in ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"):
        result = _convolution(plain, *args[:2])
    elif (function := _ON_FLOATS.get(name) or _ON_FLOATS.get(plain)) and len(args) > 2:
        result = function(*args[:-2])
    else:
        raise NotImplementedError(f"quantized.{name} does not convert. Leave that layer in floats.")
    return _Grid(float(args[-2]), int(args[-1])).round(activation(result))


def _unpacked(packed: Raw) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight, rounded to its own codes again so that they reach the engine, and the bias."""
    with private.disable_current_modes(), private.DisableTorchFunction():
        weight, bias = packed.unpack()
        bias = None if bias is None else bias.detach()
        if not weight.is_quantized:
            return weight, bias
        values = weight.dequantize()
        if weight.qscheme() is torch.per_tensor_affine:
            rounding, grid = torch.fake_quantize_per_tensor_affine, [weight.q_scale(), weight.q_zero_point()]
        else:
            rounding = torch.fake_quantize_per_channel_affine
            grid = [
                weight.q_per_channel_scales().float(),
                weight.q_per_channel_zero_points().int(),
                weight.q_per_channel_axis(),
            ]
    return rounding(values, *grid, *_ENDS[weight.dtype]), bias


def _convolution(name: str, x: torch.Tensor, packed: Raw) -> torch.Tensor:
    """One of a single axis is packed as one of two."""
    options = {key: getattr(packed, key)() for key in ("stride", "padding", "dilation", "groups")}
    options |= {"output_padding": packed.output_padding()} if "transpose" in name else {}
    convolve = functools.partial(getattr(F, name.replace("1d", "2d")), **options)
    return (
        convolve(x.unsqueeze(-2), *_unpacked(packed)).squeeze(-2)
        if "1d" in name
        else convolve(x, *_unpacked(packed))
    )


def _dynamic_linear(x: torch.Tensor, packed: Raw, reduce_range: bool | None = None) -> torch.Tensor:
    """Each call finds the grid that just covers its input. fp16 weights come with no range, and need none."""
    if reduce_range is not None:
        top, low, high = 127 if reduce_range else 255, x.amin().clamp(max=0), x.amax().clamp(min=0)
        scale = torch.where(high == low, 0.1, ((high - low) / top).clamp(min=6.1e-5))
        zero = torch.where(high == low, 0, (-low / (high - low) * top).round())
        x = (((x * (1 / scale)).round() + zero).clamp(0, 255) - zero) * scale
    return F.linear(x, *_unpacked(packed))


def _recurrent(x: torch.Tensor, first: Raw, cells: Raw, biased: bool, depth: int, *rest: Raw) -> Raw:
    """A dynamically quantized LSTM or GRU. The hidden state gets a new grid on each step."""
    (_, _, both_ways, batch_first), first = rest, list(first) if isinstance(first, (list, tuple)) else [first]
    x, lasts = x.transpose(0, 1) if batch_first else x, list[Raw]()
    for _ in range(depth):
        outputs = []
        for backwards in (False, True)[: 1 + both_ways]:
            with private.disable_current_modes(), private.DisableTorchFunction():
                kind, _, _, numbers, (inner, outer) = cells[len(lasts)].__getstate__()[0]
            reduced = None if "fp16" in kind else bool(numbers and numbers[0])
            step = functools.partial(
                _cell, functools.partial(_dynamic_linear, packed=outer, reduce_range=reduced)
            )
            start = [state[len(lasts)] for state in first]
            last, output = scan(step, start, _dynamic_linear(x, inner, reduced), reverse=backwards)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts))


def _cell(
    project: Callable[[torch.Tensor], torch.Tensor], state: list[torch.Tensor], given: torch.Tensor
) -> Raw:
    own = project(state[0])
    if len(state) == 2:
        enter, forget, new, leave = (given + own).chunk(4, -1)
        memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return [hidden := leave.sigmoid() * memory.tanh(), memory], hidden
    (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, -1), own.chunk(3, -1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [hidden := (state[0] - new) * (keep + own_keep).sigmoid() + new], hidden
