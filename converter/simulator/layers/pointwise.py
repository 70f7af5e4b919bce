"""Layers that compute each element by itself."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...network import Layer
from .kernel import along, check_broadcast, computes, moves, require, weights


def _divide(x: Tensor, y: Tensor, floor: bool = False) -> Tensor:
    if x.is_floating_point():
        return (x / y).floor() if floor else x / y
    require(y.all() or x.numel() == 0, "integer division by zero.")
    # The lowest integer over -1 traps on a CPU, and would take the process with it.
    quotient = torch.div(x, y.masked_fill(y == -1, 1), rounding_mode="floor" if floor else "trunc")
    return torch.where(y == -1, -quotient, quotient)


_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": _divide,
    "FLOOR_DIV": lambda x, y: _divide(x, y, floor=True),
    "POW": torch.pow,
    "MAX": torch.fmax,  # On a GPU, these two return the operand that is not NaN.
    "MIN": torch.fmin,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}

_NAMED_ALIKE = (
    "exp log sqrt abs neg sin cos tan sinh cosh asin acos atan asinh acosh atanh ceil floor erf sign "
    "round isinf isnan"
)
_UNARY = {name.upper(): getattr(torch, name) for name in _NAMED_ALIKE.split()}
_UNARY |= {"RECIP": torch.reciprocal, "NOT": torch.logical_not}

_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "RELU": lambda x, a, b: x.relu(),
    "SIGMOID": lambda x, a, b: x.sigmoid(),
    "TANH": lambda x, a, b: x.tanh(),
    "LEAKY_RELU": lambda x, a, b: torch.where(x >= 0, x, a * x),
    "ELU": lambda x, a, b: torch.where(x >= 0, x, a * x.expm1()),
    "SELU": lambda x, a, b: b * torch.where(x > 0, x, a * x.expm1()),
    "SOFTSIGN": lambda x, a, b: x / (1 + x.abs()),
    "SOFTPLUS": lambda x, a, b: a * F.softplus(b * x),
    "CLIP": lambda x, a, b: torch.fmax(x, torch.tensor(a)).clamp(max=b),  # NaN becomes the lower bound.
    "HARD_SIGMOID": lambda x, a, b: (a * x + b).clamp(0, 1),
    "SCALED_TANH": lambda x, a, b: a * (b * x).tanh(),
    "THRESHOLDED_RELU": lambda x, a, b: torch.where(x > a, x, 0),
    "GELU_ERF": lambda x, a, b: F.gelu(x),
    "GELU_TANH": lambda x, a, b: F.gelu(x, approximate="tanh"),
}


@computes("ELEMENTWISE")
def elementwise(layer: Layer, x: Tensor, y: Tensor) -> Tensor:
    check_broadcast(x.shape, y.shape)
    return _BINARY[layer["op"]](x, y)


@computes("UNARY")
def unary(layer: Layer, x: Tensor) -> Tensor:
    return _UNARY[layer["op"]](x)


@computes("ACTIVATION")
def activation(layer: Layer, x: Tensor) -> Tensor:
    # float64 holds the integers that ReLU and clip also take, where float32 would round them.
    wide = x if x.is_floating_point() or layer["type"] == "RELU" else x.double()
    return _ACTIVATIONS[layer["type"]](wide, layer["alpha"], layer["beta"])


@computes("PARAMETRIC_RELU")
def parametric_relu(layer: Layer, x: Tensor, slopes: Tensor) -> Tensor:
    check_broadcast(x.shape, slopes.shape)
    return torch.where(x >= 0, x, x * slopes.expand_as(x))


@moves("SELECT")
def select(layer: Layer, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    check_broadcast(condition.shape, then.shape, otherwise.shape)
    return torch.where(condition, then, otherwise)


@computes("SCALE")
def scale(layer: Layer, x: Tensor) -> Tensor:
    axis = layer["channel_axis"]
    for role, apply in (("scale", torch.mul), ("shift", torch.add), ("power", torch.pow)):
        values = weights(layer, role)
        if values is None:
            continue
        if layer["mode"] == "CHANNEL":
            values = along(values.reshape(x.shape[axis]), axis, x.ndim)
        else:
            values = values.reshape(() if layer["mode"] == "UNIFORM" else x.shape[axis:])
        x = apply(x, values)
    return x


@moves("ASSERTION")
def assertion(layer: Layer, condition: Tensor) -> tuple[()]:
    require(condition.all(), f"assertion failed: {layer['message']}")
    return ()
