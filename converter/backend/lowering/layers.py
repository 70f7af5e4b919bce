"""TensorRT's general layers on `Tensor`s. These have TensorRT's semantics; the rules give PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch

from ...ir.graph import Size, same_shape, statically_known
from .tensor import Scalar, Tensor, current

_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def result_type(*operands: Tensor | Scalar) -> torch.dtype:
    """PyTorch's promotion: a lesser rank (numbers < rank 0 < others) counts only if it is of a wider kind."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Tensor):
            ranks[operand.ndim == 0].append(operand.dtype)
        else:
            ranks[2].append(_number_type(_NUMBERS.get(type(operand), type(operand))))
    found = [functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes]
    return max(found, key=lambda t: (t.is_complex, t.is_floating_point, t != torch.bool))


@functools.cache
def _number_type(kind: type) -> torch.dtype:
    return torch.tensor(kind(1)).dtype


def floating(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch computes a real-valued function of this one."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.float32


def broadcast_shape(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    # A fixed size says more than a dynamic one, which must equal it.
    return [
        min(c, key=lambda size: (statically_known(size == 1), not isinstance(size, int))) for c in columns
    ]


def align(*operands: Tensor | Scalar, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The operands as tensors of one rank, and of `dtype` or else their promoted one."""
    dtype = dtype or result_type(*operands)
    tensors = [current().constant(operand, dtype) for operand in operands]
    rank = max(tensor.ndim for tensor in tensors)
    return [tensor.with_rank(rank) for tensor in tensors]


def elementwise(op: str, a: Tensor | Scalar, b: Tensor | Scalar, dtype: torch.dtype | None = None) -> Tensor:
    """One `ElementWiseOperation`, by name, in `dtype` or else the promoted one."""
    net, dtype = current(), dtype or result_type(a, b)
    compute = dtype if op in ("AND", "OR", "XOR") else _working_type(dtype, a, b)
    x, y = align(*(v.to(dtype) if isinstance(v, Tensor) else v for v in (a, b)), dtype=compute)
    layer = net.layer("elementwise", x, y, getattr(net.trt.ElementWiseOperation, op))
    result = net.output(layer, broadcast_shape(x.shape, y.shape))
    return result if result.dtype == torch.bool else result.to(dtype)


def _working_type(dtype: torch.dtype, *operands: Tensor | Scalar) -> torch.dtype:
    if dtype in (torch.bool, torch.uint8, torch.int8):  # TensorRT does no arithmetic on these
        return torch.int32
    # PyTorch does not round a number to half precision first, so 1e-12 and 1e5 keep their meaning.
    numbers = [abs(n) for n in operands if isinstance(n, (int, float)) and n and math.isfinite(n)]
    if dtype == torch.float16 and any(not 2**-14 <= n <= 65504 for n in numbers):
        return torch.float32
    return dtype


def unary(op: str, x: Tensor) -> Tensor:
    """One `UnaryOperation`, by name."""
    return x.net.output(x.net.layer("unary", x, getattr(x.net.trt.UnaryOperation, op)), x.shape)


def activation(kind: str, x: Tensor, **parameters: float) -> Tensor:
    """One `ActivationType`, by name, with its `alpha` and `beta`."""
    layer = x.net.layer("activation", x, getattr(x.net.trt.ActivationType, kind), **parameters)
    return x.net.output(layer, x.shape)


def where(condition: Tensor, a: Tensor | Scalar, b: Tensor | Scalar) -> Tensor:
    x, y = align(a, b)
    rank = max(condition.ndim, x.ndim)
    operands = [t.with_rank(rank) for t in (condition.to(torch.bool), x, y)]
    shape = broadcast_shape(*(t.shape for t in operands))
    # TensorRT-RTX 1.7 crashes on one condition for all elements, if it finds that both sides are the same.
    may_be_same = x.value is None and y.value is None and same_shape(x.shape, y.shape)
    if rank and may_be_same and statically_known(condition.numel() == 1):
        if statically_known(x.numel() == 1):
            return where(*(t.reshape(1).expand(2) for t in operands)).narrow(0, 0, 1).reshape(shape)
        operands[0] = operands[0].expand(shape)
    return x.net.output(x.net.layer("select", *operands), shape)


def reduce(op: str, x: Tensor, dims: Sequence[int] | int | None, keepdim: bool = False) -> Tensor:
    """One `ReduceOperation`, by name, over `dims`; None or no dims means all."""
    axes = {x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
    if x.ndim == 0:
        return x
    layer = x.net.layer("reduce", x, getattr(x.net.trt.ReduceOperation, op), mask(axes), keepdim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    return x.net.output(layer, shape)


def mask(axes: Iterable[int]) -> int:
    """Axes as the bit mask that TensorRT takes."""
    return sum(1 << axis for axis in axes)


def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    first, axis = tensors[0], tensors[0].axis(dim)
    if len(tensors) == 1:
        return first
    shape = [*first.shape[:axis], sum(t.shape[axis] for t in tensors), *first.shape[axis + 1 :]]
    return first.net.output(first.net.layer("concatenation", list(tensors), axis=axis), shape)


def take(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """Gather along `dim`, which the axes of `index` replace. No index may be negative."""
    axis = x.axis(dim)
    layer = x.net.layer("gather", x, index, axis)
    return x.net.output(layer, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def take_clamped(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """As `take`, but an index past the end gives the last element."""
    return take(x, elementwise("MIN", index, x.shape[dim] - 1), dim)


def full(shape: Sequence[Size], value: Tensor | Scalar, dtype: torch.dtype) -> Tensor:
    return current().constant(value, dtype).expand(list(shape))


def iota(length: Size) -> Tensor:
    """0, 1, ... `length` - 1, as int64."""
    net = current()
    if net.sizes.fixed([length]):
        return net.constant(torch.arange(int(length)))
    layer = net.layer("fill", [0], net.trt.FillOperation.LINSPACE, torch.int64)
    for index, value in enumerate((net.sizes.vector([length]), net.constant(0), net.constant([1]))):
        layer.set_input(index, value.trt)
    return net.output(layer, [length])
