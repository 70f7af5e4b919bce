"""Small numerical tools that several families of rules share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from numpy.polynomial import Chebyshev

from ...ir.compat import private
from .layers import floating, full, result_type, unary
from .tensor import Scalar, Tensor, Value, current


def is_number(value: Value) -> TypeGuard[int | float]:
    """Whether this is a Python number, and neither a tensor nor a symbolic one."""
    return isinstance(value, (int, float))


def operands(*values: Tensor | Scalar, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The values as tensors of `dtype` or else their promoted one, each with the shape it had."""
    dtype = dtype or result_type(*values)
    return [current().constant(value, dtype) for value in values]


def widened(function: Callable[..., Value]) -> Callable[..., Value]:
    """Run a real-valued function in float32, and round its results once, to the type of its tensors."""

    @functools.wraps(function)
    def wrapper(*args: Value, **kwargs: Value) -> Value:
        dtype = floating(result_type(*(a for a in args if isinstance(a, Tensor))))
        result = function(*(a.to(torch.float32) if isinstance(a, Tensor) else a for a in args), **kwargs)
        return private.tree_map_only(Tensor, lambda t: t.to(dtype), result)

    wrapper.__module__ = __name__  # a partial has none to pass on, and it marks a rule as our own
    return wrapper


def isnan(x: Tensor) -> Tensor:
    return unary("ISNAN", x) if x.is_floating_point() else full(x.shape, False, torch.bool)


def isinf(x: Tensor) -> Tensor:
    return unary("ISINF", x) if x.is_floating_point() else full(x.shape, False, torch.bool)


def is_negative(x: Tensor) -> Tensor:
    """Whether the sign bit is set, which tells -0 from 0. That of a NaN cannot be read."""
    return (x < 0) | (unary("RECIP", x) < 0) if x.is_floating_point() else x < 0


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """With the constant term first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def fitted(
    function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float, degree: int
) -> Callable[[Tensor], Tensor]:
    """A smooth function between `low` and `high`, as the Chebyshev series through its values in float64."""

    def evaluate(x: Tensor) -> Tensor:
        series = Chebyshev.interpolate(lambda at: function(torch.from_numpy(at)).numpy(), degree, [low, high])
        first, *middle, last = series.coef.tolist()
        twice = (x - (low + high) / 2) * (4 / (high - low))
        newer, older = last, 0.0
        for coefficient in reversed(middle):  # Clenshaw's recurrence
            newer, older = twice * newer + (coefficient - older), newer
        return twice * newer * 0.5 + (first - older)

    return evaluate


def repeat(count: Tensor | int, step: Callable[..., Sequence[Tensor]], *starts: Tensor) -> list[Tensor]:
    """Replace the tensors by `step` of them `count` times, as a loop. Their shapes and types must stay."""
    net = current()
    loop = net.layer("loop")
    loop.add_trip_limit(net.constant(count, torch.int32).trt, net.trt.TripLimit.COUNT)
    carried = [loop.add_recurrence(start.trt) for start in starts]
    values = [net.output(layer, start.shape) for layer, start in zip(carried, starts)]
    for layer, value in zip(carried, step(*values)):
        layer.set_input(1, value.trt)
    return [net.output(loop.add_loop_output(v.trt, net.trt.LoopOutput.LAST_VALUE), v.shape) for v in values]
