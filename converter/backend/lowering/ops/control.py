"""Branches and loops: `torch.cond`, `torch.while_loop` and `map`."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence

import torch
from torch import fx

from ....core.errors import Unsupported
from ....ir.graph import same_shape
from ....ir.ops.loop import APPEND
from ..dispatch import run_graph
from ..layers import align, where
from ..registry import rule
from ..tensor import Tensor, Value, current

_IN_BRANCH = contextvars.ContextVar("in_branch", default=False)


def _flag(value: Value) -> Tensor:
    return current().constant(value, torch.bool).reshape(())


def _run(module: fx.GraphModule, operands: Sequence[Value]) -> list[Tensor]:
    results = run_graph(module.graph, operands)
    results = results if isinstance(results, (list, tuple)) else [results]
    if not all(isinstance(result, Tensor) for result in results):
        raise Unsupported("only tensors can leave a branch or a loop")
    return list(results)


@rule(torch.ops.higher_order.cond)
def cond(
    predicate: Value, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Value]
) -> list[Tensor]:
    if isinstance(predicate, Tensor) and predicate.value is not None:
        predicate = bool(predicate.value)
    if isinstance(predicate, (bool, int)):
        return _run(if_true if predicate else if_false, operands)
    branches = (functools.partial(_run, module) for module in (if_true, if_false))
    return either(predicate, *branches, operands=operands)


def either(
    predicate: Value, *branches: Callable[[Sequence[Value]], list[Tensor]], operands: Sequence[Value]
) -> list[Tensor]:
    """What the first branch makes of the operands if the predicate holds, and else what the second does."""
    net, flag = current(), _flag(predicate)
    nested = _IN_BRANCH.get() and net.backend.capabilities.suffers("nested_conditionals")
    if nested and not all(net.sizes.fixed(x.shape) for x in operands if isinstance(x, Tensor)):  # both run
        return [where(flag, a, b) for a, b in _pairs(*(branch(operands) for branch in branches))]
    conditional = net.layer("if_conditional")
    conditional.set_condition(flag.trt)

    def entered(x: Value) -> Value:
        """Only what reads an input of the conditional is skipped. Weights have to stay constants."""
        is_computed = isinstance(x, Tensor) and x.value is None
        return net.output(conditional.add_input(x.trt), x.shape) if is_computed else x

    token = _IN_BRANCH.set(True)
    try:
        # Each branch gets its own inputs, so that the two never share a layer, such as a cast.
        results = [branch([entered(x) for x in operands]) for branch in branches]
    finally:
        _IN_BRANCH.reset(token)
    return [net.output(conditional.add_output(a.trt, b.trt), a.shape) for a, b in _pairs(*results)]


def _pairs(if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[list[Tensor]]:
    if not all(same_shape(a.shape, b.shape) for a, b in zip(if_true, if_false)):
        raise Unsupported("its branches give different shapes, so the result's shape depends on data")
    return [align(a, b) for a, b in zip(if_true, if_false)]


@rule(torch.ops.higher_order.while_loop)
def while_loop(
    test: fx.GraphModule, body: fx.GraphModule, initial: Sequence[Value], others: Sequence[Value]
) -> list[Tensor]:
    if not all(isinstance(x, Tensor) for x in initial):
        raise Unsupported("it carries a Python number; make that a tensor")
    net, loop = current(), current().layer("loop")
    ends = body.graph.output_node().args[0]
    # A stack that each trip appends a row to is no recurrence, but an output that TensorRT joins.
    stacks = {index for index, end in enumerate(ends) if getattr(end, "target", None) is APPEND}
    carried = {index: loop.add_recurrence(x.trt) for index, x in enumerate(initial) if index not in stacks}
    states = [net.output(carried[i], x.shape) if i in carried else x for i, x in enumerate(initial)]
    with net.streams.inside(loop):
        going = _run(test, [*states, *others])[0]
        rows = [end.args[2] if index in stacks else end for index, end in enumerate(ends)]
        following = run_graph(body.graph, [*states, *others], rows)
    loop.add_trip_limit(_flag(going).trt, net.trt.TripLimit.WHILE)
    results, kinds = [], net.trt.LoopOutput
    for index, (state, updated) in enumerate(zip(states, following)):
        if index in stacks:
            layer = loop.add_loop_output(updated.to(state.dtype).trt, kinds.CONCATENATE, 0)
            layer.set_input(1, net.constant(state.shape[0], torch.int32).trt)
        else:
            carried[index].set_input(1, net.constant(updated, state.dtype).trt)
            layer = loop.add_loop_output(state.trt, kinds.LAST_VALUE)
        results.append(net.output(layer, state.shape))
    return results


@rule(torch.ops.higher_order.map_impl)
def map_(body: fx.GraphModule, stacks: Sequence[Tensor], others: Sequence[Value]) -> list[Tensor]:
    net, length = current(), stacks[0].shape[0]
    loop, trips = net.layer("loop"), net.constant(length, torch.int32)
    loop.add_trip_limit(trips.trt, net.trt.TripLimit.COUNT)
    items = [net.output(loop.add_iterator(x.trt), x.shape[1:]) for x in stacks]
    with net.streams.inside(loop):
        made = _run(body, [*items, *others])
    results = []
    for result in made:
        layer = loop.add_loop_output(result.trt, net.trt.LoopOutput.CONCATENATE, 0)
        layer.set_input(1, trips.trt)
        results.append(net.output(layer, (length, *result.shape)))
    return results
