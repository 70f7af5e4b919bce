"""A mixture of experts. TensorRT-RTX builds no grouped product, so it takes one of two forms.

A few rows, as in a step of generation, each read the matrix of their own expert. Written as a gather, a
product of elements and a sum, that is one kernel which reads no other weights.

Many rows are sorted into blocks, in each of which all rows have one expert, and a loop makes a matrix product
of each block. With blocks of 2, the choices 1 0 1 1 become

    block    0      1      2      3
    expert   0      1      1      (spare)
    rows     1 -    0 2    3 -    - -

The number of blocks follows from the number of rows alone, so the host never waits for the GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ....ir.graph import Size, statically_known
from ....ir.ops.experts import EXPERTS
from ..layers import full, iota, reduce, take, take_clamped
from ..registry import rule
from ..tensor import Tensor
from .control import either
from .matmul import product

#: Up to so many rows for each expert, the first form moves fewer bytes than the second.
_FEW = 2
#: An expert's usual share of the rows fills so many blocks, and one more is left over as padding.
_BLOCKS = 4
#: Fewer rows than this take a tensor core no less time.
_LEAST_ROWS = 16


@rule(EXPERTS)
def experts(x: Tensor, weight: Tensor, choices: Tensor, count: int) -> Tensor:
    table = weight.reshape(count, weight.shape[0] // count, weight.shape[1])
    return by_choice(x, Matrices(table.shape, lambda index: take(table, index, 0)), choices)


class Matrices(NamedTuple):
    #: The experts, their outputs and their inputs.
    shape: tuple[Size, ...]
    #: The matrix of each expert in a tensor of their numbers.
    pick: Callable[[Tensor], Tensor]


def by_choice(x: Tensor, matrices: Matrices, choices: Tensor) -> Tensor:
    rows, most = x.shape[0], _FEW * matrices.shape[0]
    if statically_known(rows <= most):
        return _by_row(x, matrices, choices)
    if statically_known(rows > most):
        return _by_block(x, matrices, choices)

    def few(given: Sequence[Tensor]) -> list[Tensor]:
        """The builder plans memory for the most rows that a layer may get, so it is shown their bound."""
        x, choices = (tensor.narrow(0, 0, torch.sym_min(rows, most)) for tensor in given)
        return [take_clamped(_by_row(x, matrices, choices), iota(rows), 0)]

    def many(given: Sequence[Tensor]) -> list[Tensor]:
        return [_by_block(given[0], matrices, given[1])]

    return either(rows <= most, few, many, operands=[x, choices])[0]


def _by_row(x: Tensor, matrices: Matrices, choices: Tensor) -> Tensor:
    terms = matrices.pick(choices).to(torch.float32) * x.unsqueeze(1).to(torch.float32)
    return reduce("SUM", terms, 2).to(x.dtype)


def _by_block(x: Tensor, matrices: Matrices, choices: Tensor) -> Tensor:
    net, rows, (count, outputs, _) = x.net, x.shape[0], matrices.shape
    size = torch.sym_max(rows // (_BLOCKS * count), _LEAST_ROWS)
    blocks, choices = rows // size + count, choices.to(torch.int32)
    chosen = (choices.unsqueeze(1) == iota(count).to(torch.int32)).to(torch.int32)
    used = (reduce("SUM", chosen, 0) + (size - 1)) // size
    ends = used.cumsum(0, dtype=torch.int32)
    earlier = reduce("SUM", chosen.cumsum(0, dtype=torch.int32) * chosen, 1) - 1
    slots = take(ends - used, choices, 0) * size + earlier
    sources = full([blocks * size], 0, torch.int32)
    sources = net.layer(
        "scatter", sources, slots, iota(rows).to(torch.int32), net.trt.ScatterMode.ELEMENT, axis=0
    )
    owners = reduce(
        "SUM", (iota(blocks).to(torch.int32).unsqueeze(1) >= ends.narrow(0, 0, count - 1)).to(torch.int32), 1
    )

    loop, trips = net.layer("loop"), net.constant(blocks, torch.int32)
    # Given a count, the builder would unroll the loop eight times, each with a workspace of its own.
    counter = loop.add_recurrence(net.constant(0, torch.int32).trt)
    counter.set_input(1, ((trip := net.output(counter, ())) + 1).trt)
    loop.add_trip_limit((trip < trips).trt, net.trt.TripLimit.WHILE)
    stacks = net.output(sources, [blocks * size]).reshape(blocks, size), owners
    members, owner = (take(stack, trip, 0) for stack in stacks)
    y = product(take(x, members, 0), matrices.pick(owner).to(x.dtype), transposed=True)
    joined = loop.add_loop_output(y.trt, net.trt.LoopOutput.CONCATENATE, 0)
    joined.set_input(1, trips.trt)
    return take(net.output(joined, (blocks, size, outputs)).reshape(blocks * size, outputs), slots, 0)
