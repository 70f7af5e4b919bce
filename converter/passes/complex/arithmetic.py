"""What each operator does to real and imaginary parts. The functions take ATen's arguments."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import fx

from ...ir.compat import private
from ...ir.graph import bind_schema, called, val
from ...ir.traits import Cost, moves, traits
from .parts import Complex, Number

aten = torch.ops.aten

#: An argument or result: what it is in a graph, with a `Complex` for each complex tensor or number.
Operand: TypeAlias = Complex | fx.node.Argument
Definition = Callable[..., Operand]

#: With those that only move elements, these act on each part by itself.
_LINEAR = [
    "sum",
    "mean",
    "cumsum",
    "diff",
    "trace",
    "neg",
    "tril",
    "triu",
    "diag",
    "diag_embed",
    "roll",
    "rot90",
    "fft_fftshift",
    "fft_ifftshift",
    "pad",
    "constant_pad_nd",
    "where",
    "masked_fill",
    "masked_select",
    "masked_scatter",
    "index_put",
    "_unsafe_index_put",
    "index_add",
    "index_copy",
    "index_fill",
    "scatter",
    "scatter_add",
    "diagonal_scatter",
    "take",
    "take_along_dim",
    "embedding",
    "resolve_conj",
    "hstack",
    "vstack",
    "dstack",
    "fill",
    "zero",
    "empty",
    "scalar_tensor",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "im2col",
    "col2im",
]
#: The arguments of such an operator that hold numbers, and not positions or settings.
_DATA = [
    "self",
    "input",
    "tensors",
    "weight",
    "src",
    "source",
    "other",
    "value",
    "values",
    "fill_value",
    "s",
    "prepend",
    "append",
]
#: These are linear in each of their tensors.
_PRODUCTS = [
    "matmul",
    "linalg_matmul",
    "mm",
    "bmm",
    "mv",
    "dot",
    "outer",
    "inner",
    "kron",
    "tensordot",
    "einsum",
    "linear",
    "convolution",
]


def _exp(z: Complex) -> Complex:
    return _polar(z.real.exp(), z.imag)


def _polar(size: torch.Tensor, angle: torch.Tensor) -> Complex:
    return Complex(size * angle.cos(), size * angle.sin())


def _angle(z: Complex) -> torch.Tensor:
    return torch.atan2(z.imag, z.real)


def _log(z: Complex) -> Complex:
    return Complex(abs(z).log(), _angle(z))


def _sqrt(z: Complex) -> Complex:
    larger = (abs(z) / 2 + z.real.abs() / 2).sqrt()
    smaller = torch.where(larger == 0, 0.0, z.imag.abs() / (2 * larger))
    right = z.real >= 0
    return Complex(torch.where(right, larger, smaller), torch.where(right, smaller, larger).copysign(z.imag))


def _tanh(z: Complex) -> Complex:
    real, imag = z.real.tanh(), z.imag.tan()
    return Complex(real, imag) / Complex(torch.ones_like(real), real * imag)


def _pow(base: Number, exponent: Number) -> Complex:
    if isinstance(exponent, (int, float)) and exponent in (-2, -1, 1, 2, 3, 4):
        power = functools.reduce(_mul, [Complex.of(base)] * abs(int(exponent)))
        return power if exponent > 0 else Complex.of(1.0) / power
    z = Complex.of(base).each(lambda part: part if torch.is_tensor(part) else torch.scalar_tensor(part))
    if not isinstance(exponent, Complex):
        return _polar(abs(z) ** exponent, _angle(z) * exponent)
    return _exp(_log(z) * exponent)


def _add(x: Number, y: Number, alpha: Number = 1) -> Complex:
    if not (isinstance(alpha, int) and alpha == 1):
        y = _mul(y, alpha) if isinstance(y, Complex) or isinstance(alpha, Complex) else y * alpha
    return x + y if isinstance(x, Complex) else Complex.of(y) + x


def _mul(x: Number, y: Number) -> Complex:
    return x * y if isinstance(x, Complex) else Complex.of(y) * x


def _equal(x: Number, y: Number) -> torch.Tensor:
    x, y = Complex.of(x), Complex.of(y)
    return (x.real == y.real) & (x.imag == y.imag)


def _cast(x: Number, *, dtype: torch.dtype) -> Operand:
    z = Complex.of(x)
    if dtype.is_complex:
        return z  # the parts of every result are given its precision
    return ~_equal(z, 0) if dtype == torch.bool else z.real.to(dtype)


def _variance(op: Callable[..., torch.Tensor], z: Complex, *args: Operand, **kwargs: Operand) -> torch.Tensor:
    return op(z.real, *args, **kwargs) + op(z.imag, *args, **kwargs)


_DEFINITIONS: dict[str, Definition] = {
    "view_as_complex": lambda x: Complex(x.select(-1, 0), x.select(-1, 1)),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "complex": lambda real, imag: Complex(*torch.broadcast_tensors(real, imag)),
    "polar": _polar,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": abs,
    "angle": _angle,
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), Complex.conj),
    **dict.fromkeys(("mH", "adjoint", "matrix_H"), lambda z: z.conj().each(lambda part: part.mT)),
    "sgn": lambda z: z / torch.where(_equal(z, 0), 1.0, abs(z)),
    "add": _add,
    "sub": lambda x, y, alpha=1: _add(x, y, -alpha),
    "rsub": lambda x, y, alpha=1: _add(y, x, -alpha),
    "mul": _mul,
    **dict.fromkeys(("div", "true_divide"), lambda x, y, rounding_mode=None: Complex.of(x) / y),
    "reciprocal": lambda z: Complex.of(1.0) / z,
    "square": lambda z: z * z,
    "pow": _pow,
    "sqrt": _sqrt,
    "rsqrt": lambda z: Complex.of(1.0) / _sqrt(z),
    "exp": _exp,
    "log": _log,
    "sin": lambda z: Complex(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda z: Complex(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "tanh": _tanh,
    "sigmoid": lambda z: _tanh(z / 2) / 2 + 0.5,
    "eq": _equal,
    "ne": lambda x, y: ~_equal(x, y),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "_to_copy": _cast,
}


def definition(node: fx.Node) -> Definition | None:
    """For a call that takes or gives a complex tensor."""
    name, op = called(node), node.target
    if name in _DEFINITIONS:
        return _DEFINITIONS[name]
    if not isinstance(op, private.OpOverload) or op is aten.view.dtype:
        return None
    if name in _PRODUCTS:
        return functools.partial(_product, op)
    if name in ("linalg_vector_norm", "norm"):
        return lambda z, *args, **kwargs: op(abs(z), *args, **kwargs)
    if name in ("var", "std"):
        variance = functools.partial(_variance, getattr(aten.var, op.__name__.partition(".")[2]))
        return variance if name == "var" else lambda *args, **kwargs: variance(*args, **kwargs).sqrt()
    fills = traits(node).cost is Cost.FILL
    if not any(torch.is_tensor(t) and t.is_complex() for t in private.tree_leaves(val(node))):
        reads_shapes = fills or name.startswith("sym_") or name in ("expand_as", "reshape_as")
        return functools.partial(_of_real_parts, op) if reads_shapes else None
    if name in ("ones", "ones_like", "new_ones", "eye"):
        return lambda *args, **kwargs: Complex.of(_of_real_parts(op, *args, **kwargs))
    linear = name in _LINEAR and "reduce" not in op.__name__
    return functools.partial(_on_each_part, op) if linear or fills or moves(node) else None


def _of_real_parts(op: private.OpOverload, *args: Operand, **kwargs: Operand) -> Operand:
    args, kwargs = private.tree_map_only(Complex, lambda z: z.real, (args, kwargs))
    args, kwargs = private.tree_map_only(torch.dtype, lambda dtype: dtype.to_real(), (args, kwargs))
    return op(*args, **kwargs)


def _on_each_part(op: private.OpOverload, *args: Operand, **kwargs: Operand) -> Operand:
    def imaginary(name: str, given: Operand) -> Operand:
        if name not in _DATA:
            return given
        return private.tree_map_only(lambda x: x is not None, lambda x: Complex.of(x).imag, given)

    names = list(bind_schema(op, args, kwargs))
    real = _of_real_parts(op, *args, **kwargs)
    imag = _of_real_parts(op, *map(imaginary, names, args), **{k: imaginary(k, v) for k, v in kwargs.items()})
    return private.tree_map(Complex, real, imag)


def _product(op: private.OpOverload, *args: Operand, **kwargs: Operand) -> Complex:
    """The sum, over each choice of a part from each factor, of the real product times its power of i."""
    bias = None
    if op in (aten.linear.default, aten.convolution.default) and args[2:]:
        bias, args = args[2], (*args[:2], None, *args[3:])
    leaves, spec = private.tree_flatten(args)
    choices = [[(x.real, 0), (x.imag, 1)] if isinstance(x, Complex) else [(x, 0)] for x in leaves]
    sums: dict[int, torch.Tensor] = {}
    for choice in itertools.product(*choices):
        term = op(*private.tree_unflatten([part for part, _ in choice], spec), **kwargs)
        negative, which = divmod(sum(power for _, power in choice) % 4, 2)
        sums[which] = term if which not in sums else sums[which] - term if negative else sums[which] + term
    result = Complex(sums[0], sums[1])
    if not isinstance(bias, Complex):
        return result
    spatial = result.real.ndim - 2 if op is aten.convolution.default else 0
    return result + bias.each(lambda part: part.reshape(-1, *[1] * spatial))
