"""A TensorRT network under construction, and the memory that its weights point into."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import fx

from ...core._trt import DTYPES
from ...core.aliases import TrtObject
from ...core.errors import Unsupported
from ...core.spec import MAX_RANK
from ...core.text import dtype_name
from ...ir.compat import private
from ...ir.graph import Size
from ...ir.spilled import spilled
from . import dispatch
from .fusion import Fusion
from .sizes import Sizes
from .streams import Streams
from .tensor import ACTIVE, BYTES, MaskRows, Tensor, Value, held

if TYPE_CHECKING:
    from ...building.builder import Builder

#: Layers that only move elements. TensorRT does not take 8-bit integers in all of them.
_MOVES = ("shuffle", "slice", "concatenation", "gather", "scatter", "select")


def _byte_type(value: TrtObject) -> torch.dtype | None:
    value = value[0] if isinstance(value, list) and value else value
    return value.dtype if isinstance(value, Tensor) and value.dtype in BYTES else None


def _as_int32(value: TrtObject) -> TrtObject:
    if isinstance(value, list):
        return [_as_int32(item) for item in value]
    return value.to(torch.int32) if _byte_type(value) else value


class NetworkBuilder:
    def __init__(self, builder: Builder, fake_mode: private.FakeTensorMode) -> None:
        self.builder, self.backend, self.fake_mode = builder, builder.backend, fake_mode
        #: The TensorRT module, and its `INetworkDefinition`.
        self.trt, self.raw = builder.backend.trt, builder.network
        self.sizes = Sizes(self)
        #: Traced decompositions, and how their results are nested, by operator and arguments.
        self.traces: dict[Hashable, tuple[fx.Graph, private.TreeSpec]] = {}
        #: Layers that move 8-bit integers as int32, and the type that their output stands for.
        self._widened: dict[int, tuple[TrtObject, torch.dtype]] = {}
        #: Whether the node being lowered has a quantized operand, which a cast would keep from fusing.
        self.quantized = False
        #: Whether its first operand is an input that nothing else reads, and its result is an output.
        self.may_overwrite = False
        #: If it is attention with a mask, what computes some rows of that.
        self.mask_rows: MaskRows | None = None
        #: Whether that mask is known to leave each query a key.
        self.hides_no_row = False
        #: For a mask and a number of heads that share keys, the mask with its rows repeated for those.
        self.stacked_masks: dict[tuple[Tensor, int], Tensor | None] = {}
        #: Whether it has a loop or a conditional so far.
        self.has_control_flow = False
        #: Whether it has an attention layer of dynamic shape so far, and whether a loop has followed one.
        self.has_dynamic_attention = self.loops_after_attention = False
        self.streams = Streams()
        self._fusion = Fusion()
        self._numbers: dict[tuple[str, torch.dtype | None], Tensor] = {}
        self._dtypes = {
            getattr(self.trt.DataType, theirs): getattr(torch, ours) for ours, theirs in DTYPES.items()
        }

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def widens_sums(self, operand: Tensor) -> bool:
        """Whether a product with this operand must be made to accumulate in fp32."""
        return (
            self.builder.options.fp32_accumulation and operand.dtype is torch.float16 and not self.quantized
        )

    def call(self, function: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
        """Add the layers for an operator, or for any function made of torch operators."""
        return dispatch.call(function, *args, **kwargs)

    def layer(self, kind: str, *args: TrtObject, **attributes: TrtObject) -> TrtObject:
        """Call `add_<kind>` with these arguments, set these attributes, and return TensorRT's layer."""
        if not self.backend.has_layer(kind) or not hasattr(self.raw, f"add_{kind}"):
            raise Unsupported(f"{self.backend.lowers_for} has no {kind} layer")
        byte = next(filter(None, map(_byte_type, args)), None) if kind in _MOVES else None
        given = self._fusion.limit(kind, _as_int32(list(args)) if byte else args, attributes.get("axis"))
        made = getattr(self.raw, f"add_{kind}")(*map(self._plain, given))
        if made is None:
            self.check()
            raise Unsupported(f"TensorRT refused a {kind} layer")
        self._fusion.note(kind, given, made)
        self.has_dynamic_attention |= kind == "attention_v2" and not all(
            self.sizes.fixed(x.shape) for x in args[:3]
        )
        if kind == "loop" and self.backend.capabilities.suffers("loop_after_attention"):
            self.loops_after_attention |= self.has_dynamic_attention
        self.has_control_flow |= kind in ("loop", "if_conditional")
        for name, value in attributes.items():
            setattr(made, name, self._plain(value))
        if byte:
            self._widened[id(made)] = made, byte
        return made

    def _plain(self, value: TrtObject) -> TrtObject:
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if isinstance(value, torch.dtype):
            return self.dtype(value)
        return value.trt if isinstance(value, Tensor) else value

    def output(self, layer: TrtObject, shape: Sequence[Size] | None = None, index: int = 0) -> Tensor:
        """A layer's output. Give its shape where that is dynamic, to keep it related to the inputs'."""
        made = self.wrap(layer.get_output(index), shape)
        return made.as_bytes(self._widened[id(layer)][1]) if id(layer) in self._widened else made

    def wrap(self, raw: TrtObject, shape: Sequence[Size] | None = None) -> Tensor:
        """An `ITensor` as a `Tensor`."""
        self.check_rank(shape or ())
        return Tensor(self, self._dtypes[raw.dtype], shape, raw=raw)

    @staticmethod
    def check_rank(shape: Sequence[Size]) -> None:
        if len(shape) > MAX_RANK:
            raise Unsupported(f"it needs a tensor of {len(shape)} axes, and TensorRT allows {MAX_RANK}")

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Size]) -> Tensor:
        dims = [size if isinstance(size, int) else -1 for size in Sizes.simplify(shape)]
        raw = self.raw.add_input(name, self.dtype(dtype), dims)
        self.check()
        made = self.wrap(raw, shape)
        self.sizes.learn(made)
        return made

    def constant(self, value: Value, dtype: torch.dtype | None = None) -> Tensor:
        """A torch tensor, a number, a dynamic size or a list of numbers as a `Tensor`."""
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            value = self.sizes.tensor(value)
        if isinstance(value, Tensor):
            return value.to(dtype or value.dtype)
        if isinstance(value, torch.Tensor):
            value, wanted = value.detach(), held(dtype or value.dtype)
            value = value if value.dtype == wanted else spilled(value.to(wanted))
            return Tensor(self, value.dtype, value.shape, value=value)
        key = (repr(value), dtype)
        if key not in self._numbers:
            made = torch.tensor(value)
            if dtype is not None:  # as in arithmetic, a number that does not fit wraps or becomes infinite
                made = (torch.tensor(value, dtype=torch.float64) if made.is_floating_point() else made).to(
                    dtype
                )
            self._numbers[key] = self.constant(made)
        return self._numbers[key]

    def weights(self, tensor: Tensor | None) -> TrtObject:
        """A constant as `trt.Weights`, whose memory lives until the build ends. None gives empty weights."""
        if tensor is None:
            return self.trt.Weights()
        if tensor.value is None:
            raise Unsupported("its weights must be constants")
        if tensor.value.numel() == 0:
            return self.trt.Weights(self.dtype(tensor.dtype))
        if not tensor.value.is_contiguous():
            tensor.value = spilled(tensor.value.contiguous())
        self.builder.memory.append(tensor.value)
        return self.trt.Weights(self.dtype(tensor.dtype), tensor.value.data_ptr(), tensor.value.numel())

    def dtype(self, dtype: torch.dtype) -> TrtObject:
        if dtype_name(dtype) not in DTYPES:
            raise Unsupported(f"TensorRT has no {dtype_name(dtype)}")
        return self.backend.dtype(dtype_name(dtype))

    def dims(self, raw: TrtObject) -> tuple[int, ...]:
        """The shape that TensorRT infers for an `ITensor`, with -1 for each dynamic size."""
        try:
            dims = tuple(raw.shape)
        except (ValueError, SystemError, RuntimeError):
            self.check()
            raise Unsupported("TensorRT cannot infer its shape") from None
        return dims

    def check(self) -> None:
        """Raise what TensorRT has objected to. It only logs some errors, and ignores the call."""
        if errors := self.builder.take_errors():
            raise Unsupported(f"TensorRT refused it: {errors[0]}")
