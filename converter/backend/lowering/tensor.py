"""The tensor that rules work on. It does broadcasting, type promotion and scalars once, as PyTorch does."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch
from torch import fx

from ...core._trt import Backend
from ...core.aliases import TrtObject
from ...core.errors import Unsupported
from ...ir.compat import private
from ...ir.graph import Size, Symbolic, same_shape, statically_known
from .shuffle import Shuffle, long_axes

if TYPE_CHECKING:
    from ...building.builder import Builder

aten = torch.ops.aten

#: A Python number, or a symbolic one that depends on dynamic sizes.
Scalar: TypeAlias = int | float | Symbolic
#: An argument or result of an operator: what it is in a graph, with a `Tensor` for each tensor.
Value: TypeAlias = "Tensor | fx.node.Argument"
#: TensorRT has these only as inputs and outputs of a network, so in between they are held as int32.
#: It casts uint8 only to and from float32 and float16.
BYTES = (torch.uint8, torch.int8)


def held(dtype: torch.dtype) -> torch.dtype:
    """TensorRT has no float64 or int16, so those are computed in 32 bits."""
    return {torch.float64: torch.float32, torch.int16: torch.int32}.get(dtype, dtype)


class NetSizes(Protocol):
    """What tensors and rules ask about a network's dynamic sizes. `Sizes` implements and describes it."""

    def simplify(self, shape: Sequence[Size]) -> tuple[Size, ...]: ...
    def fixed(self, shape: Sequence[Size]) -> bool: ...
    def differ(self, a: Size, b: Size) -> bool: ...
    def seems_negative(self, size: Size) -> bool: ...
    def from_data(self, size: Scalar) -> bool: ...
    def define(self, number: Symbolic, tensor: Tensor) -> None: ...
    def measure(self, tensor: Tensor) -> tuple[Size, ...]: ...
    def assign(self, layer: TrtObject, attribute: str, index: int, sizes: Sequence[Size]) -> None: ...
    def vector(self, sizes: Sequence[Size]) -> Tensor: ...


class MaskRows(Protocol):
    """Gives these rows of a mask."""

    @property
    def is_looked_up(self) -> bool: ...
    def __call__(self, rows: Tensor) -> Tensor: ...


class NetStreams(Protocol):
    """What rules ask for random numbers. `Streams` implements and describes it."""

    def take(self) -> tuple[Tensor, Tensor]: ...
    def inside(self, loop: TrtObject) -> AbstractContextManager[None]: ...


class Net(Protocol):
    """What tensors and rules ask of their network. `Network`, which is built on them, implements it."""

    builder: Builder
    backend: Backend
    fake_mode: private.FakeTensorMode
    trt: TrtObject
    raw: TrtObject
    traces: dict[Hashable, tuple[fx.Graph, private.TreeSpec]]
    may_overwrite: bool
    has_control_flow: bool
    hides_no_row: bool
    stacked_masks: dict[tuple[Tensor, int], Tensor | None]
    mask_rows: MaskRows | None

    @property
    def sizes(self) -> NetSizes: ...
    @property
    def streams(self) -> NetStreams: ...
    def active(self) -> AbstractContextManager[None]: ...
    def call(self, function: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value: ...
    def layer(self, kind: str, *args: TrtObject, **attributes: TrtObject) -> TrtObject: ...
    def output(self, layer: TrtObject, shape: Sequence[Size] | None = None, index: int = 0) -> Tensor: ...
    def wrap(self, raw: TrtObject, shape: Sequence[Size] | None = None) -> Tensor: ...
    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Size]) -> Tensor: ...
    def constant(self, value: Value, dtype: torch.dtype | None = None) -> Tensor: ...
    def weights(self, tensor: Tensor | None) -> TrtObject: ...
    def dtype(self, dtype: torch.dtype) -> TrtObject: ...
    def dims(self, raw: TrtObject) -> tuple[int, ...]: ...
    def check_rank(self, shape: Sequence[Size]) -> None: ...
    def widens_sums(self, operand: Tensor) -> bool: ...

    def check(self) -> None: ...


ACTIVE: contextvars.ContextVar[Net] = contextvars.ContextVar("network")


def current() -> Net:
    """The network that the running rule adds to. Rules that have a tensor can use its `net` instead."""
    return ACTIVE.get()


def _operator(op: Callable[..., Value], reflected: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: Value) -> Tensor:
        return self.net.call(op, *others, self) if reflected else self.net.call(op, self, *others)

    return method


class Tensor:
    """A tensor in the network, or a constant that joins it when first needed.

    Python's operators, torch's functions and `torch.Tensor`'s methods work on it, and add layers.
    """

    def __init__(
        self,
        net: Net,
        dtype: torch.dtype,
        shape: Sequence[Size] | None,
        *,
        raw: TrtObject = None,
        value: torch.Tensor | None = None,
    ) -> None:
        self.net, self.dtype = net, dtype
        #: The contents, if they are known at conversion time.
        self.value = value
        #: The same before any cast between float types, for rules that compute with it.
        self.unrounded: torch.Tensor = value
        self._raw = raw
        #: The input and the layer that make this tensor, if that joins the network only when first needed.
        self._shuffle: tuple[Tensor, Shuffle] | None = None
        self._shape = None if shape is None else net.sizes.simplify(shape)
        self._casts: dict[torch.dtype, Tensor] = {}

    @property
    def trt(self) -> TrtObject:
        """TensorRT's `ITensor`."""
        if self._raw is None and self.dtype in BYTES:
            whole = self.to(torch.int32)
            source = whole.to(torch.float32) if self.dtype == torch.uint8 else whole
            self._raw = self.net.layer("cast", source, self.dtype).get_output(0)
        elif self._raw is None and self._shuffle is not None:
            self._raw = _add_shuffle(*self._shuffle)
        elif self._raw is None:
            self._raw = self.net.layer("constant", self.shape, self.net.weights(self)).get_output(0)
        return self._raw

    @property
    def shape(self) -> tuple[Size, ...]:
        """Integers, and a `torch.SymInt` for each dynamic size."""
        if self._shape is None:
            self._shape = self.net.sizes.measure(self)
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.net.dims(self._raw) if self._shape is None else self._shape)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Size | tuple[Size, ...]:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Size:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def axis(self, dim: int) -> int:
        """`dim` counted from the front."""
        return dim % max(self.ndim, 1)

    def declare(self, shape: Sequence[Size]) -> None:
        """Check the shape against what PyTorch says it is, and take over PyTorch's names for the sizes."""
        for own, size in zip(self._shape or (), shape):
            # PyTorch does not look into a constant mask, so a size that it could not know may be fixed.
            if isinstance(own, int) and self.net.sizes.from_data(size):
                torch._check(size == own)
        shape = self.net.sizes.simplify(shape)
        found = self.shape if self.value is not None or self._raw is None else self.net.dims(self._raw)
        for known in (found, self._shape or found):
            if len(known) != len(shape) or any(map(self.net.sizes.differ, known, shape)):
                raise WrongResult(f"shape {known}, where PyTorch gives {shape}")
        if self.value is None:
            self._shape = shape

    def to(self, dtype: Value, *rest: Value, **options: Value) -> Tensor:
        if not isinstance(dtype, torch.dtype):
            return self.net.call(torch.Tensor.to, self, dtype, *rest, **options)
        if (dtype := held(dtype)) == self.dtype:
            return self
        if dtype not in self._casts:
            self._casts[dtype] = self._cast(dtype)
        return self._casts[dtype]

    def _cast(self, dtype: torch.dtype) -> Tensor:
        if self.value is not None:
            made = self.net.constant(self.value, dtype)
            if self.is_floating_point() and dtype.is_floating_point:
                made.unrounded = self.unrounded
            return made
        if self.dtype in BYTES and torch.int32 in self._casts:
            return self._casts[torch.int32].to(dtype)
        if dtype in BYTES:
            return self._wrapped(torch.iinfo(dtype).min).as_bytes(dtype)
        if self.dtype == torch.uint8 and dtype not in (torch.float32, torch.float16):
            return self.to(torch.float32).to(dtype)
        return self.net.output(self.net.layer("cast", self, dtype), self._shape)

    def _wrapped(self, least: int) -> Tensor:
        """As int32, modulo 256 from `least` on."""
        whole = self.to(torch.int64 if self.dtype == torch.int64 else torch.int32)
        if self.dtype != torch.bool:
            whole = (whole - least) % 256 + least if least else whole % 256
        return whole.to(torch.int32)

    def as_bytes(self, dtype: torch.dtype) -> Tensor:
        """An int32 tensor whose values all fit `dtype`, as that type. Later layers read the original."""
        made = Tensor(self.net, dtype, self.shape)
        made._casts[torch.int32] = self
        return made

    def reshape(self, *shape: Size | Sequence[Size]) -> Tensor:
        sizes = _listed(shape)
        for i, size in enumerate(sizes):
            if isinstance(size, int) and size == -1:
                sizes[i] = self.numel() // math.prod(sizes[:i] + sizes[i + 1 :])
        if same_shape(sizes, self.shape):
            return self
        if self.value is not None and self.net.sizes.fixed(sizes):
            return self.net.constant(self.value.reshape(self.net.sizes.simplify(sizes)))
        if self.dtype in BYTES:
            return self.to(torch.int32).reshape(sizes).as_bytes(self.dtype)
        shape = self.net.sizes.simplify(sizes)
        source, pending = self._pending()
        if (shuffle := pending.reshaped(source.shape, shape)) is None:
            source, shuffle = self, Shuffle(sizes=shape)
        if shuffle.sizes is not None and not self.net.sizes.fixed(shuffle.sizes):
            self.net.sizes.vector(shuffle.sizes)  # if that is refused, the fault lies with this operator
        return source._shuffled(shuffle, shape)

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        order = [self.axis(d) for d in _listed(dims)]
        if order == sorted(order):
            return self
        if self.value is not None and self._raw is None:
            return self.net.constant(self.value.permute(order))
        if self.dtype in BYTES:
            return self.to(torch.int32).permute(order).as_bytes(self.dtype)
        shape, long = [self.shape[axis] for axis in order], long_axes(self.shape)
        if self.value is None and self.net.sizes.fixed(shape) and [a for a in order if a in long] == long:
            return self.reshape(shape)
        source, pending = self._pending()
        return source._shuffled(pending.permuted(order), shape)

    def _pending(self) -> tuple[Tensor, Shuffle]:
        return self._shuffle if self._shuffle is not None and self._raw is None else (self, Shuffle())

    def _shuffled(self, shuffle: Shuffle, shape: Sequence[Size]) -> Tensor:
        if shuffle.does_nothing:
            return self
        self.net.check_rank(shape)
        made = Tensor(self.net, self.dtype, shape)
        made._shuffle = self, shuffle
        return made

    def transpose(self, a: int, b: int) -> Tensor:
        swap = {self.axis(a): self.axis(b), self.axis(b): self.axis(a)}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    def unsqueeze(self, dim: int) -> Tensor:
        dim %= self.ndim + 1
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def with_rank(self, rank: int) -> Tensor:
        """With axes of size 1 put in front, as broadcasting does."""
        return self if self.ndim == rank else self.reshape((1,) * (rank - self.ndim) + self.shape)

    def window(
        self,
        start: Sequence[Size],
        shape: Sequence[Size],
        step: Sequence[Size] | None = None,
        mode: str | None = None,
        fill: Scalar = 0,
    ) -> Tensor:
        """TensorRT's slice. `mode` is how it reads out of bounds: "FILL", "CLAMP", "REFLECT" or "WRAP"."""
        zeros, step = [0] * self.ndim, [1] * self.ndim if step is None else step
        if same_shape([*start, *shape, *step], [*zeros, *self.shape, *[1] * self.ndim]):
            return self
        layer = self.net.layer("slice", self, zeros, zeros, zeros)
        for index, (name, sizes) in enumerate({"start": start, "shape": shape, "stride": step}.items(), 1):
            self.net.sizes.assign(layer, name, index, sizes)
        if mode is not None:
            layer.mode = getattr(self.net.trt.SampleMode, mode)
        if mode == "FILL":
            value = self.net.constant(fill, self.dtype)
            layer.set_input(4, (value.to(torch.int32) if self.dtype in BYTES else value).trt)
        return self.net.output(layer, shape)

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
        """`length` elements along `dim`, from `start`, which counts from the end if it is a negative int."""
        dim = self.axis(dim)
        if isinstance(start, int) and start < 0:
            start += self.shape[dim]
        if self.value is not None and self._raw is None and self.net.sizes.fixed([start, length, step]):
            picked = torch.arange(int(length)) * int(step) + int(start)
            return self.net.constant(self.value.index_select(dim, picked))

        def only(size: Size, others: Sequence[Size]) -> list[Size]:
            return [*others[:dim], size, *others[dim + 1 :]]

        return self.window(
            only(start, [0] * self.ndim), only(length, self.shape), only(step, [1] * self.ndim)
        )

    def expand(self, *shape: Size | Sequence[Size]) -> Tensor:
        sizes = _listed(shape)
        x = self.with_rank(len(sizes))
        sizes = [own if isinstance(size, int) and size == -1 else size for own, size in zip(x.shape, sizes)]
        if same_shape(sizes, x.shape):
            return x
        steps = [
            1 if statically_known(own == size) else torch.sym_min(own - 1, 1)
            for own, size in zip(x.shape, sizes)
        ]
        return x.window([0] * x.ndim, sizes, steps)

    __add__, __radd__ = _operator(aten.add.Tensor), _operator(aten.add.Tensor, True)
    __sub__, __rsub__ = _operator(aten.sub.Tensor), _operator(aten.sub.Tensor, True)
    __mul__, __rmul__ = _operator(aten.mul.Tensor), _operator(aten.mul.Tensor, True)
    __truediv__, __rtruediv__ = _operator(aten.div.Tensor), _operator(aten.div.Tensor, True)
    __floordiv__, __rfloordiv__ = (
        _operator(aten.floor_divide.default),
        _operator(aten.floor_divide.default, True),
    )
    __mod__, __rmod__ = _operator(aten.remainder.Tensor), _operator(aten.remainder.Tensor, True)
    __pow__, __rpow__ = _operator(aten.pow.Tensor_Tensor), _operator(aten.pow.Tensor_Tensor, True)
    __matmul__, __rmatmul__ = _operator(aten.matmul.default), _operator(aten.matmul.default, True)
    __and__ = __rand__ = _operator(aten.bitwise_and.Tensor)
    __or__ = __ror__ = _operator(aten.bitwise_or.Tensor)
    __xor__ = __rxor__ = _operator(aten.bitwise_xor.Tensor)
    __lt__, __le__ = _operator(aten.lt.Tensor), _operator(aten.le.Tensor)
    __gt__, __ge__ = _operator(aten.gt.Tensor), _operator(aten.ge.Tensor)
    __eq__, __ne__ = _operator(aten.eq.Tensor), _operator(aten.ne.Tensor)  # type: ignore[assignment]
    __neg__, __invert__ = _operator(aten.neg.default), _operator(aten.bitwise_not.default)
    __abs__ = _operator(aten.abs.default)
    __getitem__ = _operator(torch.Tensor.__getitem__)
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise Unsupported("its rule branches on the values in a tensor, which are not known until it runs")

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind(0))

    def __getattr__(self, name: str) -> torch.Tensor | Callable[..., Value]:
        method = getattr(torch.Tensor, name, None)
        if method is None or name.startswith("_") or name.endswith("_"):
            raise AttributeError(
                f"A rule's Tensor has no attribute {name!r}, and nothing that works in place."
            )
        if not callable(method):
            return self.net.call(lambda x: getattr(x, name), self)
        return functools.partial(self.net.call, method, self)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Value],
        types: Sequence[type],
        args: Sequence[Value] = (),
        kwargs: Mapping[str, Value] | None = None,
    ) -> Value:
        return current().call(func, *args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self._shape})"


def _listed(given: Sequence[Size | Sequence[Size]]) -> list[Size]:
    """Sizes or axes, given one by one or as one sequence."""
    return [item for each in given for item in (each if isinstance(each, Sequence) else [each])]


def _add_shuffle(source: Tensor, shuffle: Shuffle) -> TrtObject:
    net = source.net
    orders = {"first_transpose": shuffle.first, "second_transpose": shuffle.second}
    with net.active():
        given = {name: order for name, order in orders.items() if order is not None}
        layer = net.layer("shuffle", source, zero_is_placeholder=False, **given)
        if shuffle.sizes is not None:
            net.sizes.assign(layer, "reshape_dims", 1, shuffle.sizes)
    return layer.get_output(0)


class WrongResult(Exception):
    """A rule gave a result whose shape or dtype is not the operator's."""
