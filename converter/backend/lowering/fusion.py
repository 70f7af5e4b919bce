"""Keeps what the builder fuses into one kernel small enough to build.

TensorRT-RTX 1.7 fuses pointwise layers, slices, gathers, concatenations, tiny matrix products and tiny sums,
and a reduction after them, by following every path back. Each `x * f(x)` or `x[1:] - x[:-1]` doubles the
paths, and with them the time to build. So a tensor's *size* here is that of its expression written out as
a tree. What follows a reduction starts afresh, so one that changes nothing is put in before a size gets
too large.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...core.aliases import TrtObject
from .layers import concat
from .tensor import Tensor

_MAX_SIZE = 128
#: The builder writes out a matrix product whose sums have up to so many terms, and likewise a reduction.
_TINY, _TINY_REDUCTION = 4, 6
_COMPUTES = ("elementwise", "unary", "activation", "select", "slice", "gather")
_PASSES_ON = ("cast", "shuffle", "identity")
#: These read their operands from memory, where other readers then find them too.
_STORES = ("matrix_multiply", "convolution_nd", "deconvolution_nd")


class Fusion:
    def __init__(self) -> None:
        #: By `id`, an `ITensor` and its size. That is None if it follows from shapes alone, on the host.
        self._sizes: dict[int, tuple[TrtObject, int | None]] = {}
        self._ended: dict[Tensor, Tensor] = {}

    def _size(self, x: TrtObject) -> int | None:
        if isinstance(x, Tensor) and x.value is not None:
            return None
        return self._sizes.get(id(x.trt if isinstance(x, Tensor) else x), (None, 0))[1]

    def limit(self, kind: str, args: Sequence[TrtObject], axis: int | None) -> Sequence[TrtObject]:
        """The arguments to give a new layer in place of these. `axis` is that of a concatenation."""
        if kind == "concatenation" and axis is not None and all(isinstance(part, Tensor) for part in args[0]):
            return [self._grouped(args[0], axis)]
        times = _reads(kind, args)
        return [
            self._end(x) if isinstance(x, Tensor) and times * (self._size(x) or 0) > _MAX_SIZE else x
            for x in args
        ]

    def _grouped(self, parts: Sequence[Tensor], axis: int) -> list[Tensor]:
        """The parts, or if they are too large together, runs of them that are each joined and ended."""
        runs: list[list[Tensor]] = [[]]
        total = 0
        for part in parts:
            size = self._size(part) or 0
            if runs[-1] and total + size > 4 * _MAX_SIZE:
                runs.append([])
                total = 0
            runs[-1].append(part)
            total += size
        return list(parts) if len(runs) == 1 else [self._end(concat(run, axis)) for run in runs]

    def _end(self, x: Tensor) -> Tensor:
        if x not in self._ended:
            self._ended[x] = x if any(map(x.net.sizes.from_data, x.shape)) else _end_kernel(x)
        return self._ended[x]

    def note(self, kind: str, args: Sequence[TrtObject], layer: TrtObject) -> None:
        """Take in a new layer."""
        operands = [x for x in (args[0] if kind == "concatenation" else args) if isinstance(x, Tensor)]
        sizes = [size for size in map(self._size, operands) if size is not None]
        times = _reads(kind, args)
        if times or kind in (*_PASSES_ON, "concatenation", "shape"):
            own = times * (1 + sum(sizes)) if times else sum(sizes)
            output = layer.get_output(0)
            self._sizes[id(output)] = output, own if sizes and kind != "shape" else None
        elif kind in _STORES:
            self._sizes.update({id(x.trt): (x.trt, 0) for x in operands})


def _reads(kind: str, args: Sequence[TrtObject]) -> int:
    """How often a layer's expression holds each operand's. 0 if it is not fused, or computes nothing."""
    if kind == "matrix_multiply" and isinstance(args[0], Tensor):
        terms = args[0].shape[-2 if args[1].name == "TRANSPOSE" else -1]
        return terms if isinstance(terms, int) and terms <= _TINY else 0
    if kind == "reduce" and isinstance(args[0], Tensor):
        terms = math.prod(size for axis, size in enumerate(args[0].shape) if args[2] >> axis & 1)
        return terms if isinstance(terms, int) and 1 < terms <= _TINY_REDUCTION else 0
    return int(kind in _COMPUTES)


def _end_kernel(x: Tensor) -> Tensor:
    """`x` as products of one factor each, which keep NaN and the sign of zero."""
    net = x.net
    column = x.to(torch.int32 if x.dtype == torch.bool else x.dtype).reshape(x.numel(), 1)
    layer = net.layer("reduce", column, net.trt.ReduceOperation.PROD, 0b10, False)
    return net.output(layer, [x.numel()]).reshape(x.shape).to(x.dtype)
