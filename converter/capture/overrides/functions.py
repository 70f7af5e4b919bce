"""What to trace in place of torch functions that the tracer loses track of, or whose C++ fixes dynamic sizes.

A substitute returns `NotImplemented` for the calls that are traced well as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ...ir.analysis.layout_dependence import contiguity, view_condition
from ...ir.compat import private
from ...ir.extensions import trace_as
from ...ir.graph import SYMBOLIC, called, same_shape, smallest, statically_known, val
from ...ir.symbolic.shape_env import ShapeOracle, expression_of, from_data
from ...ir.traits import only_copies
from . import autograd, flex_attention, packed_sequence
from .fft import frequencies, istft, to_length
from .interpolate import interpolate
from .pad import pad

SUBSTITUTES: dict[Any, Callable[..., Any]] = {}


def _instead_of(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(substitute: Callable[..., Any]) -> Callable[..., Any]:
        SUBSTITUTES.update(dict.fromkeys(functions, substitute))
        return substitute

    return register


def _dynamic(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    return values * rank if len(values) == 1 else values


def _told_causal(mask: torch.Tensor | None, is_causal: bool | None, size: int | None) -> bool:
    """`nn.Transformer` reads a mask to see if it can take a shortcut. Applying it gives the same."""
    return is_causal is True


for _detect in private.present("detect_is_causal_mask"):
    trace_as(_detect)(_told_causal)

trace_as(flex_attention.ORIGINAL)(flex_attention.written_out)
_instead_of(F.pad)(pad)
_instead_of(torch.istft, torch.Tensor.istft)(istft)
for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _transform in (getattr(torch.fft, _kind + rank) for rank in ("", "2", "n")):
        _instead_of(_transform)(functools.partial(to_length, _transform, _kind in ("irfft", "hfft")))
_instead_of(torch.fft.rfftfreq)(functools.partial(frequencies, True))
_instead_of(torch.fft.fftfreq)(functools.partial(frequencies, False))
_instead_of(F.interpolate)(interpolate)

_DATA: Any = torch.Tensor.data
_instead_of(_DATA.__get__)(lambda x: x.detach())


@_instead_of(_DATA.__set__)
def _set_data(x: torch.Tensor, value: torch.Tensor) -> None:
    """As a write in place. The two differ only for an earlier view, which would see that write."""
    node = get_proxy_slot(x, get_proxy_mode().tracer, None, lambda slot: slot.proxy.node)
    # State is given to the model as a clone.
    is_weight = node is not None and (node.op == "placeholder" or called(node) == "clone")
    if not is_weight or any(map(only_copies, node.users)) or x.shape != value.shape or x.dtype != value.dtype:
        raise NotImplementedError(
            "An assignment to .data converts only for a weight of the same shape that no view is taken of. "
            "Use copy_, or a new variable."
        )
    with torch.no_grad():
        x.copy_(value)


@_instead_of(torch.Tensor.contiguous)
def _contiguous(
    x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> torch.Tensor:
    """PyTorch leaves no trace of the call where it gives `x` itself, as it may not for another layout."""
    if not _dynamic(*x.shape, *x.stride()) or memory_format is torch.preserve_format:
        return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(x), memory_format=memory_format)
    copy = x.clone(memory_format=memory_format)  # whose strides hold at every size
    _node_of(copy).target = torch.ops.aten.contiguous.default
    return copy


def _node_of(tensor: torch.Tensor) -> fx.Node:
    return get_proxy_slot(tensor, get_proxy_mode().tracer).proxy.node


def _reshaped(function: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A tensor keeps the first answer to whether it is contiguous, and at other sizes a view would fail."""
    if not _dynamic(*input.stride(), *input.shape):
        return NotImplemented
    region = ShapeOracle.of(input.fake_mode.shape_env).region_where(())
    if region.decide(contiguity(input)) is not None:
        return NotImplemented
    copy = input.clone(memory_format=torch.contiguous_format)
    if (result := function(copy, *args, **kwargs)) is copy:
        return NotImplemented
    (node := _node_of(result)).update_arg(0, _node_of(copy).args[0])
    return NotImplemented if region.decide(view_condition(node)) else result


for _function in (torch.reshape, torch.flatten, torch.ravel, torch.Tensor.reshape_as):
    for _form in {_function, getattr(torch.Tensor, _function.__name__)}:
        SUBSTITUTES[_form] = functools.partial(_reshaped, _form)


@_instead_of(torch.squeeze, torch.Tensor.squeeze)
def _squeeze(input: torch.Tensor, *dims: Any, dim: Any = None) -> Any:
    """PyTorch would take a dynamic size not to be 1, and leave no guard."""
    given = (
        private.tree_leaves(dims if dim is None else dim) if dims or dim is not None else range(input.ndim)
    )
    if not all(isinstance(axis, int) and -input.ndim <= axis < input.ndim for axis in given):
        return NotImplemented
    sizes = {axis % input.ndim: input.shape[axis] for axis in given}
    if not _dynamic(*sizes.values()) or any(from_data(expression_of(size)) for size in sizes.values()):
        return NotImplemented
    result = torch.ops.aten.alias.default(input)
    for axis in sorted(sizes, reverse=True):
        if sizes[axis] == 1:
            result = result.select(axis, 0) if _dynamic(sizes[axis]) else result.squeeze(axis)
    return result


@_instead_of(torch.tensor, torch.as_tensor)
def _tensor(data: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    def listed(value: Any) -> Any:
        return list(map(listed, value)) if isinstance(value, (list, tuple)) else value

    if not any(isinstance(leaf, SYMBOLIC) for leaf in private.tree_leaves(listed(data))):
        return NotImplemented
    return torch.tensor(listed(data), dtype=dtype)


@_instead_of(torch.Tensor.new_tensor)
def _new_tensor(x: torch.Tensor, data: Any, *, dtype: Any = None, **rest: Any) -> Any:
    return _tensor(data, dtype or x.dtype)


@_instead_of(torch.unbind, torch.Tensor.unbind)
def _unbind(input: torch.Tensor, dim: int = 0) -> Any:
    """Along a dynamic axis, PyTorch's parts would keep that axis, with a size that it cannot see to be 1."""
    if not isinstance(dim, int) or not input.ndim or not isinstance(input.shape[dim], torch.SymInt):
        return NotImplemented
    return tuple(input.select(dim, index) for index in range(input.shape[dim]))


@_instead_of(*private.present("shape_as_tensor"))
def _shape_as_tensor(input: torch.Tensor) -> torch.Tensor:
    return torch.tensor(list(input.shape), dtype=torch.int64)


@_instead_of(torch.Tensor.fill_diagonal_)
def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if wrap or x.ndim < 2:
        return NotImplemented
    diagonal = x
    while diagonal.ndim > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    return x


@_instead_of(torch.take_along_dim, torch.Tensor.take_along_dim)
def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None, **rest: Any) -> Any:
    if rest or not _dynamic(*input.shape, *indices.shape):
        return NotImplemented
    if dim is None:
        return input.take(indices.flatten())
    rows, picks = input.movedim(dim, -1), indices.movedim(dim, -1)
    batch = torch.broadcast_shapes(rows.shape[:-1], picks.shape[:-1])
    picks = torch.where(picks < 0, picks + rows.shape[-1], picks)
    return rows.expand(*batch, -1).gather(-1, picks.expand(*batch, -1)).movedim(-1, dim)


@_instead_of(torch.linspace)
def _linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, out: Any = None, **placement: Any
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if not _dynamic(steps) or out is not None or not dtype.is_floating_point:
        return NotImplemented
    index = torch.arange(steps, dtype=torch.promote_types(dtype, torch.float32), **placement)
    step = (end - start) / index[-1:].clamp(min=1)
    # As in PyTorch, each half counts from its own end, so that both ends are exact.
    first_half = index < torch.sym_max(steps // 2, 1)
    return torch.where(first_half, start + step * index, end - step * index.flip(0)).to(dtype)


@_instead_of(torch.tensor_split, torch.Tensor.tensor_split)
def _tensor_split(input: torch.Tensor, sections: Any = None, dim: int = 0, **rest: Any) -> Any:
    if rest or not isinstance(sections, int) or sections < 1 or not _dynamic(length := input.shape[dim]):
        return NotImplemented
    starts = [i * (length // sections) + torch.sym_min(i, length % sections) for i in range(sections)]
    if torch.__version__ >= "2.14":
        return input.tensor_split(starts[1:], dim)
    # Older releases cannot tell that each start lies before the next.
    sizes = [(length + sections - 1 - i) // sections for i in range(sections)]
    return tuple(input.narrow(dim, start, size) for start, size in zip(starts, sizes))


@_instead_of(torch.nansum, torch.Tensor.nansum)
def _nansum(input: torch.Tensor, dim: Any = None, *rest: Any, **options: Any) -> Any:
    """No axes means all of them, but torch 2.11 traces it as none."""
    return input.nansum(None, *rest, **options) if dim in ((), []) else NotImplemented


@_instead_of(torch.masked_select, torch.Tensor.masked_select)
def _masked_select(input: torch.Tensor, mask: torch.Tensor, **rest: Any) -> Any:
    """PyTorch bounds the result by the size of `input`, which a larger mask exceeds."""
    return NotImplemented if rest else torch.masked_select(*torch.broadcast_tensors(input, mask))


@_instead_of(torch.diff, torch.Tensor.diff)
def _diff(input: torch.Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    """PyTorch compares `n` with the length, which may depend on data."""
    if not input.ndim or not from_data(expression_of(input.shape[dim])) or n < 1:
        return NotImplemented
    x = torch.cat([part for part in (prepend, input, append) if part is not None], dim).movedim(dim, 0)
    for _ in range(n):
        x = x[1:] ^ x[:-1] if x.dtype is torch.bool else x[1:] - x[:-1]
    return x.movedim(0, dim)


@_instead_of(torch.cdist)
def _cdist(x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    """PyTorch chooses a method by the numbers of points, and fails to trace a batch that may be 1."""
    sizes = [size for size in (*x1.shape, *x2.shape) if _dynamic(size)]
    if not sizes or any(from_data(expression_of(size)) for size in sizes):
        return NotImplemented
    return torch.ops.aten._cdist_forward.default(x1, x2, float(p), None)


@_instead_of(torch.linalg.lstsq)
def _lstsq(
    input: torch.Tensor, b: torch.Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    """By the pseudoinverse, with the results that each driver gives on a CPU."""
    if not input.is_floating_point():
        return NotImplemented
    driver, (height, width) = (driver or "gelsy").lower(), input.shape[-2:]
    vectors = b.ndim == 1 or (b.ndim == input.ndim - 1 and same_shape(b.shape, input.shape[:-1]))
    b, residuals = b[..., None] if vectors else b, input.new_zeros(0)
    least = torch.finfo(input.dtype).eps * max(height, width) if rcond is None else rcond
    least = 0.0 if driver == "gels" else torch.finfo(input.dtype).eps / 2 if least < 0 else least
    x, values = torch.linalg.pinv(input, rtol=least) @ b, torch.linalg.svdvals(input)
    rank = (values > least * values[..., :1]).sum(-1)
    if height > width and driver != "gelsy":
        residuals = (input @ x - b).square().sum(-2)
        if driver != "gels":  # These give none if a matrix has less than full rank.
            residuals = residuals[(rank == width).all().expand(residuals.shape[0])]
    rank = rank.new_zeros(0) if driver == "gels" else rank
    values = values if driver in ("gelsd", "gelss") else input.new_zeros(0)
    return torch.return_types.linalg_lstsq((x[..., 0] if vectors else x, residuals, rank, values))


class _Branch(torch.nn.Module):
    """A call of its own, so that the arms are merged where it ends."""

    def forward(self, pred: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        return if_true(*operands) if pred else if_false(*operands)


@trace_as(torch.cond)
def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Dynamo, which traces the arms, takes a dynamic size to be at least 2. A plain `if` does not."""
    if torch.compiler.is_dynamo_compiling() or (mode := get_proxy_mode()) is None:
        return NotImplemented
    given = val(list(mode.tracer.graph.find_nodes(op="placeholder")))
    sizes = [size for x in given if isinstance(x, torch.Tensor) for size in x.shape if _dynamic(size)]
    if all(smallest(size) >= 2 for size in sizes):
        return NotImplemented
    return _Branch()(pred, true_fn, false_fn, operands)


@_instead_of(torch.Tensor.__setitem__)
def _setitem(x: torch.Tensor, index: Any, value: Any) -> Any:
    """PyTorch can read `x[:, t]` where `t` is symbolic, as a loop's trip is, but not assign to it."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or type(part) in (int, torch.SymInt, slice) for part in parts):
        return NotImplemented
    ends = [end for part in parts if type(part) is slice for end in (part.start, part.stop)]
    if not _dynamic(*parts) and not any(_dynamic(end) and from_data(expression_of(end)) for end in ends):
        return NotImplemented
    target = x[index]
    if not isinstance(value, torch.Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype)
    target.copy_(value.reshape(value.shape[max(value.ndim - target.ndim, 0) :]))
    return None


@_instead_of(torch.narrow, torch.Tensor.narrow)
def _narrow(input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    return input.narrow(dim, start.item(), length) if isinstance(start, torch.Tensor) else NotImplemented


def _pool_whole_axes(
    kind: str,
    rank: int,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **options: Any,
) -> Any:
    """`avg_pool2d(x, x.shape[2:])` and the like, as reductions."""
    per_axis = functools.partial(_per_axis, rank=rank)
    kernel, counts = per_axis(kernel_size), []
    if not _dynamic(*kernel) or rest or any(per_axis(padding)) or options.get("divisor_override"):
        return NotImplemented
    for size, k, step in zip(
        input.shape[-rank:], kernel, kernel if stride is None else per_axis(stride) or kernel
    ):
        whole = statically_known(k == size)
        if not whole and not (statically_known(k == 1) and statically_known(step == 1)):
            return NotImplemented
        counts.append(1 if whole else size)
    if kind == "avg":
        return getattr(F, f"adaptive_avg_pool{rank}d")(input, counts)
    axes = [axis for axis, count in enumerate(counts, -rank) if statically_known(count == 1)]
    return input.amax(axes, keepdim=True)


for _kind in ("avg", "max"):
    for _rank in (1, 2, 3):
        SUBSTITUTES[getattr(F, f"{_kind}_pool{_rank}d")] = functools.partial(_pool_whole_axes, _kind, _rank)


@_instead_of(F.max_pool1d, torch.max_pool1d)
def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Without gradients, PyTorch pools in one dimension by code that fixes every size."""
    if not _dynamic(*input.shape):
        return NotImplemented
    whole = _pool_whole_axes("max", 1, input, kernel_size, stride, padding)
    if whole is not NotImplemented:
        return whole

    def in_2d(value: Any, other: int) -> list[Any]:
        return [other, *_per_axis(value, 1)]

    window = in_2d(kernel_size, 1), in_2d(stride or kernel_size, 1), in_2d(padding, 0), in_2d(dilation, 1)
    return F.max_pool2d(input.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


@_instead_of(F.affine_grid, torch.affine_grid_generator)
def _affine_grid(theta: torch.Tensor, size: Any, align_corners: bool | None = None) -> Any:
    if not _dynamic(*size):
        return NotImplemented
    axes = [
        (2 * torch.arange(n) + 1 - n) / (torch.sym_max(n - 1, 1) if align_corners else n) for n in size[2:]
    ]
    grid = torch.meshgrid(*axes, indexing="ij")
    points = torch.stack([*reversed(grid), torch.ones_like(grid[0])], -1).to(theta.dtype)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, size[2:])


def _transposed_to_size(
    convolve: Any,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """With `output_size=`, the output padding depends on a size. Take the most there can be, and cut."""
    if not isinstance(output_padding, (list, tuple)) or not _dynamic(*output_padding):
        return NotImplemented
    most = [step - 1 for step in _per_axis(stride, len(output_padding))]
    y = convolve(input, weight, bias, stride, padding, most, groups, dilation)
    for axis, (given, wanted) in enumerate(zip(most, output_padding), -len(most)):
        torch._check(wanted >= 0)
        torch._check(wanted <= given)
        y = y.narrow(axis, 0, y.shape[axis] - given + wanted)
    return y


for _convolve in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d):
    SUBSTITUTES[_convolve] = functools.partial(_transposed_to_size, _convolve)


_instead_of(*private.present("pack_padded_sequence"))(packed_sequence.pack)
_instead_of(*private.present("pad_packed_sequence"))(packed_sequence.unpack)
_instead_of(torch.Tensor.__getitem__)(packed_sequence.first_batch_size)
_instead_of(torch.autograd.grad)(autograd.grad)
_instead_of(torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)(autograd.requires_grad)
