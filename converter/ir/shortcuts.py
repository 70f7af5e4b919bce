"""The fake results of the commonest operators, where their operands leave no doubt about them.

PyTorch finds the shape of an activation by faking each step of its arithmetic in Python, which is a third of
tracing a small CNN. Anything unusual, and so any mistake, is still left to PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx.experimental import proxy_tensor

from ..core.aliases import Raw
from . import private

aten = torch.ops.aten

#: From an operator's arguments to its result's shape, or to None. The first argument is a plain tensor.
ShapeRule = Callable[..., Sequence[int] | None]
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CPU, _META = torch.device("cpu"), torch.device("meta")


def empty(mode: private.FakeTensorMode, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A contiguous fake tensor."""
    with private.DisableTorchDispatch():
        return private.FakeTensor(mode, _on_meta(shape, dtype), _CPU)


def fakes_of(mode: private.FakeTensorMode, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two fakes of one memory: one that stands for `weight` in the model, and one for its node."""
    if not (
        type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.layout is torch.strided
        and weight.stride() == _strides(weight.shape)
        and weight.nbytes == weight.untyped_storage().nbytes()
        and not (weight.is_quantized or weight.is_complex() or weight.is_neg())
    ):
        fake = mode.from_tensor(weight, static_shapes=True)
        return fake, proxy_tensor.extract_val(fake)
    memory = _on_meta(weight.shape, weight.dtype)
    value, fake = private.FakeTensor(mode, memory, _CPU), private.FakeTensor(mode, memory, _CPU)
    fake.requires_grad = weight.requires_grad
    if type(weight) is torch.nn.Parameter:
        private.mark_as_parameter(fake)
    return fake, value


def dispatch(
    otherwise: Callable[..., object],
    mode: private.FakeTensorMode,
    op: Raw,
    types: Sequence[type],
    args: Sequence[Raw] = (),
    kwargs: Mapping[str, object] | None = None,
) -> object:
    """In place of `FakeTensorMode.dispatch`, which is `otherwise`."""
    if (op in VIEWS or op in SHAPES) and not kwargs and is_fixed(x := args[0]) and x.fake_mode is mode:
        if op in VIEWS and _are_plain_numbers(args[1:]):
            return _view(op, *args)
        if (found := _by_rule(op, *args)) is not None:
            return found
    return otherwise(mode, op, types, args, kwargs or {})


def result(op: Raw, args: Sequence[Raw], kwargs: Mapping[str, object]) -> torch.Tensor | None:
    """Of a call that writes nothing, without the dispatcher. So autograd does not see it."""
    return None if op not in SHAPES or kwargs or private.schema(op).is_mutable else _by_rule(op, *args)


def is_fixed(tensor: Raw) -> bool:
    """Whether it is a fake tensor on the CPU, of a fixed shape and of unknown values."""
    return (
        type(tensor) is private.FakeTensor
        and tensor.constant is None
        and tensor.fake_device == _CPU
        and tensor.layout is torch.strided
        and not private.has_dynamic_sizes(tensor)
    )


def _by_rule(op: Raw, x: torch.Tensor, *rest: Raw) -> torch.Tensor | None:
    if op not in SHAPES or not _is_plain(x, x) or (shape := SHAPES[op](x, *rest)) is None:
        return None
    if private.schema(op).is_mutable:
        return x if shape == x.shape else None
    return empty(x.fake_mode, shape, x.dtype)


def _view(op: Raw, x: torch.Tensor, *rest: Raw) -> object:
    """By the C++ that takes a real view, which reads no values."""
    with private.no_python_dispatcher(), private.in_kernel(x.fake_mode):
        found = op(x, *rest)
    if isinstance(found, torch.Tensor):
        return private.FakeTensor(x.fake_mode, found, _CPU)
    return [private.FakeTensor(x.fake_mode, part, _CPU) for part in found]


def _are_plain_numbers(values: Sequence[Raw]) -> bool:
    return all(_are_plain_numbers(v) if type(v) is list else v is None or type(v) is int for v in values)


def _on_meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, _strides(tuple(shape)), dtype=dtype, device=_META)


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def _is_plain(tensor: Raw, like: torch.Tensor) -> bool:
    """Whether it is fixed, contiguous and not empty, and goes with `like`."""
    return (
        is_fixed(tensor)
        and tensor.fake_mode is like.fake_mode
        and tensor.dtype in _FLOATS
        and tensor.dtype is like.dtype
        and tensor.stride() == _strides(tensor.shape)
        and tensor.numel() > 0
    )


def same_shape(x: torch.Tensor, *rest: object) -> Sequence[int]:
    return x.shape


def _clamped(x: torch.Tensor, low: Raw = -1, high: Raw = 1) -> Sequence[int] | None:
    return x.shape if {type(low), type(high)} <= {int, float} and low <= high else None


def _broadcast(x: torch.Tensor, y: Raw) -> Sequence[int] | None:
    if type(y) is float:
        return x.shape
    if _is_plain(y, x) and x.ndim == y.ndim:
        for whole, part in ((x.shape, y.shape), (y.shape, x.shape)):
            if all(n in (1, size) for n, size in zip(part, whole)):
                return whole
    return None


def _added_in_place(x: torch.Tensor, y: Raw) -> Sequence[int] | None:
    shared = isinstance(y, torch.Tensor) and (
        not _is_plain(y, x) or private.storage_id(x) == private.storage_id(y)
    )
    return None if shared else _broadcast(x, y)


def _convolved(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Sequence[int] | None:
    if not (
        not transposed
        and _is_plain(weight, x)
        and all(type(n) is int for n in (*stride, *padding, *dilation, *output_padding, groups))
        and x.ndim == weight.ndim in (3, 4, 5)
        and len(stride) == len(padding) == len(dilation) == x.ndim - 2
        and min(*stride, *dilation, groups) > 0 <= min(padding)
        and not any(output_padding)
        and x.shape[1] == weight.shape[1] * groups
        and weight.shape[0] % groups == 0
        and _has_shape(bias, weight.shape[:1], x)
    ):
        return None
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    sizes = [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in axes]
    return (x.shape[0], weight.shape[0], *sizes) if min(sizes) > 0 else None


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Sequence[int] | None:
    fits = _is_plain(weight, x) and x.ndim >= weight.ndim == 2 and x.shape[-1] == weight.shape[1]
    return (*x.shape[:-1], weight.shape[0]) if fits and _has_shape(bias, weight.shape[:1], x) else None


def _normalized(
    x: torch.Tensor, shape: Sequence[int], weight: Raw = None, bias: Raw = None, *rest: object
) -> Sequence[int] | None:
    fits = shape and _are_plain_numbers(shape) and x.shape[-len(shape) :] == (last := tuple(shape))
    return x.shape if fits and _has_shape(weight, last, x) and _has_shape(bias, last, x) else None


def _averaged(x: torch.Tensor, size: Sequence[int]) -> Sequence[int] | None:
    # With one channel or one pixel it may be taken for channels last.
    fits = x.ndim == 4 and len(size) == 2 and _are_plain_numbers(size) and min(*size) > 0
    return (*x.shape[:2], *size) if fits and 1 not in x.shape[1:] else None


def _has_shape(optional: torch.Tensor | None, shape: Sequence[int], like: torch.Tensor) -> bool:
    return optional is None or (_is_plain(optional, like) and optional.shape == shape)


VIEWS = {
    *(aten.alias.default, aten.detach.default, aten.view.default, aten._unsafe_view.default),
    *(aten._reshape_alias.default, aten.unsqueeze.default, aten.squeeze.dim, aten.expand.default),
    *(aten.permute.default, aten.transpose.int, aten.t.default, aten.slice.Tensor, aten.select.int),
    *(aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default),
}
SHAPES: dict[Callable[..., object], ShapeRule] = {
    **{
        getattr(aten, name + suffix).default: _clamped if name == "hardtanh" else same_shape
        for name in ("relu", "hardswish", "hardsigmoid", "hardtanh", "silu", "gelu", "sigmoid", "tanh")
        for suffix in ("", "_")
    },
    aten.add.Tensor: _broadcast,
    aten.mul.Tensor: _broadcast,
    aten.add_.Tensor: _added_in_place,
    aten.convolution.default: _convolved,
    aten.adaptive_avg_pool2d.default: _averaged,
    aten.linear.default: _linear,
    aten.layer_norm.default: _normalized,
}
