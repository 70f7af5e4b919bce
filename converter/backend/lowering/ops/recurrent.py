"""LSTM, GRU and plain recurrent layers as loops, so that a network does not grow with the sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ....core.aliases import TrtObject
from ....core.errors import Unsupported
from ....ir.ops.aten_extras import PACKED_RNN
from ..dispatch import call
from ..layers import activation, concat, iota, where
from ..registry import rule
from ..tensor import Tensor, Value
from .matmul import linear, product

aten = torch.ops.aten

#: With fewer hidden features than this, TensorRT-RTX 1.7 can take minutes to build a counted loop.
_NARROW = 16


@dataclass
class _CellWeights:
    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


#: From the input's and the hidden state's share of the gates, and the states, to the new states.
_Cell = Callable[..., list[Tensor]]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.narrow(-1, i * width, width) for i in range(count)]


def _lstm(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, keep, new, emit = _gates(from_input + from_hidden, 4)
    cell = activation("SIGMOID", keep) * cell + activation("SIGMOID", admit) * activation("TANH", new)
    return [activation("SIGMOID", emit) * activation("TANH", cell), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    x, h = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, keep = activation("SIGMOID", x[0] + h[0]), activation("SIGMOID", x[1] + h[1])
    new = activation("TANH", x[2] + reset * h[2])
    return [new + keep * (hidden - new)]


def _plain(kind: str, from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    return [activation(kind, from_input + from_hidden)]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In a loop, each operand has a first axis for the directions."""
    if weight.ndim == 2:
        return linear(x, weight, bias)
    y = product(x, weight, transposed=True)
    return y if bias is None else y + bias.unsqueeze(1)


def _step(cell: _Cell, from_input: Tensor, states: Sequence[Tensor], weights: _CellWeights) -> list[Tensor]:
    hidden, *rest = cell(from_input, _linear(states[0], weights.hidden, weights.hidden_bias), *states)
    return [hidden if weights.projection is None else _linear(hidden, weights.projection, None), *rest]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    if all(tensor.value is not None for tensor in tensors):
        return tensors[0].net.constant(torch.stack([tensor.value for tensor in tensors]))
    return concat([tensor.unsqueeze(0) for tensor in tensors])


def _loop(length: Tensor, counted: bool) -> TrtObject:
    """A loop of `length` steps, which either TensorRT counts or the loop itself."""
    net = length.net
    loop = net.layer("loop")
    if counted:
        loop.add_trip_limit(length.trt, net.trt.TripLimit.COUNT)
    else:
        counter = loop.add_recurrence(net.constant(0, torch.int32).trt)
        step = net.output(counter, ())
        counter.set_input(1, (step + 1).trt)
        loop.add_trip_limit((step < length).trt, net.trt.TripLimit.WHILE)
    return loop


def _sweep(
    cell: _Cell, x: Tensor, axis: int, states: list[Tensor], weights: _CellWeights, real: Tensor | None
) -> list[Tensor]:
    """One layer: its output at every step along `axis`, then its last states.

    The directions run as one batch, which takes less memory than a loop for each.
    Where `real`, which has the first two axes of `x`, is 0, a step leaves the states as they are.
    """
    net, kinds, (directions, *row) = x.net, x.net.trt.LoopOutput, states[0].shape
    counted = row[1] >= _NARROW  # only a counted loop can run backwards
    length = net.constant(x.shape[axis], torch.int32)
    loop = _loop(length, counted)

    def facing(sequence: Tensor, direction: int) -> Tensor:
        return call(aten.flip.default, sequence, [axis]) if direction and not counted else sequence

    def items(*sequences: Tensor) -> Tensor:
        """This step's item of each direction's sequence. They are stacked once, and not on every trip."""
        turned = [call(aten.flip.default, x, [axis]) if i else x for i, x in enumerate(sequences)]
        shape = (directions, sequences[0].shape[1 - axis], *sequences[0].shape[2:])
        return net.output(loop.add_iterator(_stack(turned).trt, axis + 1, False), shape)

    options, bias = net.builder.options, weights.input_bias
    if options.memory_budget is None and options.gpu_budget is None:
        # One product before the loop is far quicker than one on each trip, but holds every step's gates.
        own = (linear(x, weights.input[i], None if bias is None else bias[i]) for i in range(directions))
        from_input = items(*own)
    else:
        from_input = _linear(items(*[x] * directions), weights.input, bias)

    carried = [loop.add_recurrence(state.trt) for state in states]
    before = [net.output(layer, state.shape) for layer, state in zip(carried, states)]
    updated = _step(cell, from_input, before, weights)
    if real is not None:
        going = items(*[real] * directions).unsqueeze(2) > 0
        updated = [where(going, new, old) for new, old in zip(updated, before)]
    for layer, state in zip(carried, updated):
        layer.set_input(1, state.trt)
    outputs = []
    for i in range(directions):
        kind = kinds.REVERSE if i and counted else kinds.CONCATENATE
        every = loop.add_loop_output(updated[0].narrow(0, i, 1).reshape(row).trt, kind, axis)
        every.set_input(1, length.trt)
        outputs.append(facing(net.output(every, (*x.shape[:2], row[1])), i))
    last = [loop.add_loop_output(layer.get_output(0), kinds.LAST_VALUE) for layer in carried]
    return [concat(outputs, 2), *(net.output(layer, state.shape) for layer, state in zip(last, states))]


def _layers(
    cell: _Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    real: Tensor | None = None,
) -> list[Tensor]:
    if train and dropout and depth > 1:
        raise Unsupported("its dropout is random")
    initial, directions = [initial] if isinstance(initial, Tensor) else initial, 1 + bidirectional
    each, finals = len(parameters) // (depth * directions), []
    for first in range(0, depth * directions, directions):
        level = parameters[first * each : (first + directions) * each]
        own: list[Value] = [_stack(level[i::each]) for i in range(each)]
        weights = _CellWeights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
        states = [state.narrow(0, first, directions) for state in initial]
        x, *last = _sweep(cell, x, int(batch_first), states, weights, real)
        finals.append(last)
    return [x, *map(concat, zip(*finals))]


def _once(
    cell: _Cell, x: Tensor, state: Tensor | Sequence[Tensor], *parameters: Value
) -> Tensor | list[Tensor]:
    weights, single = _CellWeights(*parameters), isinstance(state, Tensor)
    states = [state] if isinstance(state, Tensor) else state
    updated = _step(cell, _linear(x, weights.input, weights.input_bias), states, weights)
    return updated[0] if single else updated


_CELLS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": functools.partial(_plain, "TANH"),
    "rnn_relu": functools.partial(_plain, "RELU"),
}
for _name, _cell in _CELLS.items():
    rule(getattr(aten, _name).input)(functools.partial(_layers, _cell))
    rule(getattr(aten, f"{_name}_cell").default)(functools.partial(_once, _cell))


@rule(PACKED_RNN)
def _packed(
    x: Tensor,
    lengths: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    cell: str,
    has_biases: bool,
    depth: int,
    bidirectional: bool,
) -> list[Tensor]:
    real = iota(x.shape[0]).unsqueeze(1) < lengths
    settings = (has_biases, depth, 0.0, False, bidirectional, False)
    output, *last = _layers(_CELLS[cell], x, states, weights, *settings, real.to(torch.int32))
    return [where(real.unsqueeze(2), output, 0.0), *last]
