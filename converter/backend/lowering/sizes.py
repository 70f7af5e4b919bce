"""Dynamic sizes in the network: the tensor for each symbolic expression, built once."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

import numpy as np
import sympy
import torch

from ...core.aliases import TrtObject
from ...core.errors import Unsupported
from ...ir.compat import private
from ...ir.graph import Size, Symbolic, largest, smallest
from ...ir.symbolic.arithmetic import Operation, literal, operation_of, translate
from ...ir.symbolic.integer_forms import integers_in, is_rounded, ratio, rounded
from ...ir.symbolic.shape_env import ShapeOracle, expression_of, from_data
from .layers import elementwise, take, unary
from .tensor import Net, Scalar, Tensor

#: The most sizes at which Python's rounding is matched one by one, and the most in one shape tensor.
_MAX_EXCEPTIONS, _MAX_VECTOR = 8192, 64


class Sizes:
    def __init__(self, net: Net) -> None:
        self._net = net
        #: Where an expression can be read: a tensor, and its axis.
        self._sources: dict[sympy.Basic, tuple[Tensor, int]] = {}
        self._tensors: dict[sympy.Basic | tuple[int | sympy.Basic, ...], Tensor] = {}
        #: The symbols that the inputs' shapes give, even if PyTorch found them in data before this engine.
        self.given: set[sympy.Symbol] = set()

    @staticmethod
    def simplify(shape: Sequence[Size]) -> tuple[Size, ...]:
        """With a plain integer for each size that turns out to be fixed."""
        return tuple(
            s if isinstance(s, int) or not s.node.expr.is_number else int(s.node.expr) for s in shape
        )

    def fixed(self, shape: Sequence[Size]) -> bool:
        return all(isinstance(size, int) for size in self.simplify(shape))

    def differ(self, a: Size, b: Size) -> bool:
        """Whether two sizes are known to differ for some call. -1 is TensorRT's word for unknown."""
        if isinstance(a, int) and isinstance(b, int):
            return a not in (b, -1)
        if (isinstance(a, int) and a == -1) or self.from_data(a) or self.from_data(b):
            return False
        if expression_of(a) == expression_of(b):
            return False
        try:
            return largest(a) != largest(b) or smallest(a) != smallest(b)
        except ZeroDivisionError:  # PyTorch's range for an axis may start below the user's, at 0
            return False

    def seems_negative(self, size: Size) -> bool:
        """Whether a size such as `n - n // 2` falls below zero when each term is bounded on its own."""
        if isinstance(size, int) or self.from_data(size):
            return False
        terms = _quotients(size.node.expr.replace(is_rounded, rounded))
        subtracts = any(m.args[0].is_negative for m in terms.atoms(sympy.Mul))
        return subtracts and bool(private.bound_sympy(terms, size.node.shape_env.var_to_range).lower < 0)

    def from_data(self, size: Scalar) -> bool:
        """Whether a number depends on more than the inputs' shapes."""
        node = getattr(size, "node", None)
        symbols = () if node is None else node.expr.free_symbols - self.given
        return any(map(self._net.fake_mode.shape_env.is_unbacked_symint, symbols))

    def learn(self, tensor: Tensor) -> None:
        """Note that the dynamic sizes of `tensor` can be read from it."""
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int):
                self._sources.setdefault(size.node.expr, (tensor, axis))

    def define(self, number: Symbolic, tensor: Tensor) -> None:
        """Note that a symbolic number is the value of a tensor of rank 0."""
        self._tensors[number.node.expr] = tensor

    def measure(self, tensor: Tensor) -> tuple[Size, ...]:
        """The shape that TensorRT infers, with a new symbol for each size that it does not know."""
        shape, env = list(self._net.dims(tensor.trt)), self._net.fake_mode.shape_env
        for axis in [axis for axis, size in enumerate(shape) if size == -1]:
            with env.ignore_fresh_unbacked_symbols():
                shape[axis] = size = env.create_unbacked_symint()
            torch._check(size >= 0)
            self._sources[size.node.expr] = (tensor, axis)
        return tuple(shape)

    def assign(self, layer: TrtObject, attribute: str, index: int, sizes: Sequence[Size]) -> None:
        """Give a layer some sizes: as an attribute if they are fixed, else as its input number `index`."""
        if self.fixed(sizes):
            setattr(layer, attribute, list(self.simplify(sizes)))
        else:
            layer.set_input(index, self.vector(sizes).trt)

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        """Sizes as an int64 tensor of rank 1."""
        net, sizes = self._net, self.simplify(sizes)
        if self.fixed(sizes):
            return net.constant(list(sizes), torch.int64)
        key = tuple(size if isinstance(size, int) else size.node.expr for size in sizes)
        if key not in self._tensors:
            if any(not self._known(s) for e in key if not isinstance(e, int) for s in e.free_symbols):
                raise Unsupported("a size in it depends on the values in a tensor")
            parts = [self._single(expression) for expression in key]
            joined = (
                net.output(net.layer("concatenation", parts, axis=0), [len(parts)]) if parts[1:] else None
            )
            self._tensors[key] = parts[0] if joined is None else joined
        return self._tensors[key]

    def _known(self, symbol: sympy.Symbol) -> bool:
        """Whether a symbol comes from shapes. One that was `define`d comes from values."""
        return symbol in self._sources or not self._net.fake_mode.shape_env.is_unbacked_symint(symbol)

    def _single(self, expression: sympy.Basic) -> Tensor:
        if (expression,) not in self._tensors:
            self._tensors[(expression,)] = self._build(sympy.sympify(expression)).reshape(1)
        return self._tensors[(expression,)]

    def tensor(self, number: Symbolic) -> Tensor:
        """A symbolic number as a tensor of rank 0: int64, float32 or bool."""
        made = self._build(number.node.expr)
        return made.to(torch.float32) if isinstance(number, torch.SymFloat) else made

    def _build(self, expression: sympy.Basic) -> Tensor:
        return translate(expression, self._given, self._apply, self._tensors)

    def _given(self, expression: sympy.Basic) -> Tensor | None:
        """The parts that are read from a shape, are constants, or need more than one layer to be exact."""
        net, name = self._net, operation_of(expression).name
        if expression in self._sources:
            tensor, axis = self._sources[expression]
            return take(net.output(net.layer("shape", tensor), [tensor.ndim]), net.constant(axis), 0)
        if (value := literal(expression)) is not None:
            return net.constant(value)
        if is_rounded(expression):
            return self._rounded(expression)
        if name == "div" and all(_is_short(number) for number in expression.atoms(sympy.Float)):
            with contextlib.suppress(Unsupported):  # one division rounds only once
                top, bottom = map(self._build, ratio(expression))
                return elementwise("DIV", top, bottom, torch.float32)
        if (quotients := _quotients(expression)) != expression:
            return self._build(quotients)
        if name == "pow" and expression.args[1].is_Integer and expression.args[1] > 0:
            base = self._build(expression.args[0])
            return math.prod([base] * (int(expression.args[1]) - 1), start=base)
        if name == "pow" and expression.is_integer:  # TensorRT's power is a float's
            raise Unsupported(f"the size {expression} cannot be computed in an engine")
        return None

    def _apply(self, operation: Operation, operands: list[Tensor]) -> Tensor | None:
        if operation.name in ("float", "identity"):
            return operands[0].to(torch.float32) if operation.name == "float" else operands[0]
        if (kind := operation.tensorrt) is None:
            return None
        if operands[1:]:
            floats = (torch.float32,) if operation.name in ("pow", "div") else ()
            made = functools.reduce(lambda a, b: elementwise(kind.lstrip("!"), a, b, *floats), operands)
            return unary("NOT", made) if kind.startswith("!") else made
        if not hasattr(self._net.trt.UnaryOperation, kind):
            return None
        return unary(kind, operands[0] if kind in ("NOT", "ABS") else operands[0].to(torch.float32))

    def _rounded(self, expression: sympy.Basic) -> Tensor:
        """In integers, as float32 gets some sizes wrong. So does Python: `int(49 * (1 / 49))` is 0."""
        net, exact, keys = self._net, rounded(expression), sorted(integers_in(expression.args[0]), key=str)
        region = ShapeOracle.of(net.fake_mode.shape_env).region()
        if from_data(expression) and not region.table(expression).complete:
            raise Unsupported(f"the size {expression} cannot be computed exactly in an engine")
        errors, *columns = (table := region.table(expression - exact, *keys)).columns
        made = self._build(exact)
        if len(errors) and not errors.any():
            return made
        key, codes = sympy.Integer(0), np.zeros_like(errors)
        for part, column in zip(keys, columns) if len(errors) else ():
            low, count = int(column.min()), int(np.ptp(column)) + 1
            key, codes = key * count + part - low, codes * count + column - low
        wrong = {error: np.unique(codes[errors == error]).tolist() for error in (-1, 1)}
        few = sum(map(len, wrong.values())) <= _MAX_EXCEPTIONS
        if not (table.complete and few and abs(errors).max() == 1 and codes.max() < 2**31):
            raise Unsupported(f"Python's rounding of the size {expression} cannot be matched in an engine")
        for error, found in wrong.items():
            if found:
                made = elementwise("SUM" if error > 0 else "SUB", made, self._is_among(key, found))
        return made

    def _is_among(self, number: sympy.Expr, values: list[int]) -> Tensor:
        """1 or 0, by layers that may compute a shape."""
        net, near = self._net, []
        for start in range(0, len(values), _MAX_VECTOR):
            part = values[start : start + _MAX_VECTOR]
            listed = net.constant(part + part[-1:] * (min(len(values), _MAX_VECTOR) - len(part)), torch.int64)
            near.append(unary("ABS", elementwise("SUB", listed, self._single(number))))
        gaps = functools.reduce(functools.partial(elementwise, "MIN"), near)
        gap = net.output(net.layer("reduce", gaps, net.trt.ReduceOperation.MIN, 1, False), [])
        return elementwise("SUB", net.constant(1), elementwise("MIN", gap, net.constant(1)))


def _quotients(expression: sympy.Basic) -> sympy.Basic:
    """Without remainders. Terms then cancel, as in `n + -n % 8`, which the builder would bound loosely."""
    return expression.replace(
        lambda e: operation_of(e).name == "mod",
        lambda e: e.args[0] - private.FloorDiv(*e.args) * e.args[1],
    )


def _is_short(number: sympy.Float) -> bool:
    """Whether a float is a ratio of small integers."""
    top, bottom = ratio(number)
    return int(top) / int(bottom) == float(number) and abs(top) < 2**24
