"""A loop in the network whose number of trips depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from converter import Tensor


def repeat(step: Callable[..., Sequence[Tensor]], more: Tensor, *state: Tensor) -> list[Tensor]:
    """`while more: more, *state = step(*state)`, and then the state, whose shapes must not change."""
    net = more.net
    loop = net.raw.add_loop()
    carried = [loop.add_recurrence(tensor.trt) for tensor in (more, *state)]
    loop.add_trip_limit(carried[0].get_output(0), net.trt.TripLimit.WHILE)
    current = [net.wrap(layer.get_output(0), first.shape) for layer, first in zip(carried[1:], state)]
    for layer, following in zip(carried, step(*current)):
        layer.set_input(1, following.trt)
    ends = [loop.add_loop_output(tensor.trt, net.trt.LoopOutput.LAST_VALUE) for tensor in current]
    return [net.wrap(layer.get_output(0), first.shape) for layer, first in zip(ends, state)]


def stored(x: Tensor) -> Tensor:
    """`x` for a loop to read. It is in memory by then, so the layers that make it join no kernel there."""
    return x.net.wrap(x.net.raw.add_identity(x.trt).get_output(0), x.shape)
