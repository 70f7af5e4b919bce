"""PyTorch's own rounding error at a precision, found by rounding the operands and result of each operator.

That is how PyTorch computes in half precision: it accumulates in fp32 and rounds once. Doing so by hand
runs at fp32 speed on any CPU, and works for models that cannot simply be cast.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..ir.compat import private
from ..ir.graph import written_arguments
from ..ir.traits import Family, operator_traits

_CHUNK = 2**18
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
#: A tensor core adds this many products exactly, and then rounds its accumulator.
_TERMS_PER_ROUNDING = 8
#: The root mean square of a rounding's relative error, in units of the format's epsilon.
_ROUNDING = 0.21
#: From this seed on, the operands of products are shaken too. Only that moves a sum that is near zero.
ROUGH = 6


@dataclass(frozen=True)
class Format:
    name: str
    #: Bits of the significand, after the point.
    bits: int
    #: An error up to this needs no comparison with PyTorch's.
    floor: float
    #: Whether matrix products also keep their running sums in this format.
    half_sums: bool = False

    @property
    def epsilon(self) -> float:
        return 2.0**-self.bits

    def in_kernels(self) -> Format:
        """As TensorRT may compute on a GPU. Tensor cores add bf16 and TF32 products only in fp32."""
        return dataclasses.replace(self, half_sums=self.name == "fp16")

    def sum_error(self, terms: int) -> float:
        """The usual error of a sum of products, relative to the size of its running value."""
        return self.half_sums * _ROUNDING * self.epsilon * math.sqrt(terms // _TERMS_PER_ROUNDING)


FORMATS = {
    # fp32 has 23 bits. Three of them stand for the order of a sum, which differs from kernel to kernel.
    "fp32": Format("fp32", 20, 2e-5),
    "tf32": Format("tf32", 10, 2e-3),
    "fp16": Format("fp16", 10, 2e-3),
    "bf16": Format("bf16", 7, 1.6e-2),
}


#: The storages that hold a weight which was widened from half precision, with the dtype that it had.
_WIDENED = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.dtype]()


def widened(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A weight in fp32 that is only read. Rounding it to its own precision is then skipped."""
    if weight.dtype not in _HALVES.values():
        return weight.to(device)
    made = weight.to(device, torch.float32)
    _WIDENED[made.untyped_storage()] = weight.dtype
    return made


def round_to(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    """The nearest values in `format`. Those too large for it keep their size, and lose only precision."""
    if _WIDENED.get(tensor.untyped_storage()) is _HALVES.get(format.name, False):
        return tensor
    if (half := _HALVES.get(format.name)) and (
        nearest := tensor.to(half).to(tensor.dtype, copy=True)
    ).sum().isfinite():
        return nearest.contiguous()
    if tensor.numel() > _CHUNK:  # whole, the steps below would hold several copies of a large image
        flat = tensor.reshape(-1)
        rounded = torch.empty_like(flat)
        for part, into in zip(flat.split(_CHUNK), rounded.split(_CHUNK)):
            into.copy_(round_to(part, format))
        return rounded.view(tensor.shape)
    spare = 23 - format.bits
    bits = tensor.float().contiguous().view(torch.int32)
    rounded = ((bits + (1 << spare - 1)) & -(1 << spare)).view(torch.float32)
    if format.name == "fp16":
        rounded = torch.where(tensor.abs() < 65504, tensor.half().float(), rounded)
    return torch.where(rounded.isfinite() & tensor.isfinite(), rounded, tensor).to(tensor.dtype)


class Rounding(private.TorchDispatchMode):
    """With a `seed`, inexact values also move at random by up to two units in the last place."""

    supports_higher_order_operators = True

    def __init__(self, format: Format, seed: int | None = None) -> None:
        super().__init__()
        self.format, self.seed = format, seed
        self._generator = torch.Generator().manual_seed(seed or 0)

    def __torch_dispatch__(
        self,
        op: private.OpOverload,
        types: Sequence[type],
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(op, private.OpOverload) and (op.is_view or torch.Tag.inplace_view in op.tags):
            return op(*args, **kwargs)
        if written_arguments(op):
            result = op(*args, **kwargs)
            return result.copy_(self._round(result)) if _is_float(result) else result
        if self.seed is not None and self.seed >= ROUGH and operator_traits(op).factors:
            args = private.tree_map_only(_is_float, self._round, args)
        args, kwargs = private.tree_map_only(_is_float, lambda t: round_to(t, self.format), (args, kwargs))
        if self.seed is not None and torch.Tag.pointwise in getattr(op, "tags", ()):
            args = private.tree_map_only(float, self._constant, args)
        if Family.INTERPOLATES in operator_traits(op).family and _is_float(image := args[0]):
            return self._round(op(image.double(), *args[1:], **kwargs).to(image.dtype))
        if "scaled_dot_product" in getattr(op, "__name__", ""):
            args = (*self._with_rounded_scores(*args[:3]), *args[3:])
        result = op(*args, **kwargs)
        if self.format.half_sums and isinstance(op, private.OpOverload):
            result = self._summed_in_half(op, args, result)
        return private.tree_map_only(_is_float, self._round, result)

    def _with_rounded_scores(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        """Operands for which attention errs as it does when it rounds its scaled queries, scores and weights.

        A factor on a whole key is one on all of its scores, and a factor on a value is one on its weights. So
        the scores need never be in memory.
        """
        shapes = q.shape, (*k.shape[:-1], 1), (*v.shape[:-1], 1)
        errors = (torch.randn(shape, generator=self._generator) * _ROUNDING for shape in shapes)
        return [x * (1 + self.format.epsilon * e).to(x) for x, e in zip((q, k, v), errors)]

    def _summed_in_half(
        self, op: private.OpOverload, args: Sequence[torch.Tensor], result: torch.Tensor
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """With the error that rounding each running sum would add, drawn at random for speed.

        On its way to a result y, a sum's mean square is y²/3, plus a sixth of the sum of its terms' squares.
        """
        name, factors = op.overloadpacket.__name__, operator_traits(op).factors
        if "scaled_dot_product" in name:  # the kernels that PyTorch picks for attention
            return self._strayed(result[0], result[0].square() / 2, args[1].shape[-2]), *result[1:]
        if not factors or not _is_float(result):
            return result
        a, b = (args[index].float() for index in factors)
        if name == "convolution":
            squares, terms = op(a.square(), b.square(), None, *args[3:]), b.numel() // result.shape[1]
        elif name == "experts":
            squares, terms = op(a.square(), b.square(), *args[2:]), a.shape[-1]
        else:
            squares, terms = a.square() @ b.square(), a.shape[-1]
        return self._strayed(result, result.float().square() / 3 + squares / 6, terms)

    def _strayed(self, result: torch.Tensor, mean_square: torch.Tensor, terms: int) -> torch.Tensor:
        noise = torch.randn(result.shape, generator=self._generator).to(result.device)
        return result.add_(noise * mean_square.sqrt().nan_to_num(0, 0) * self.format.sum_error(terms))

    def _constant(self, number: float) -> float:
        """PyTorch keeps a scalar operand in fp32, and an engine stores it like any other."""
        return float(round_to(torch.tensor(number), self.format)) if abs(number) < 65504 else number

    def _round(self, tensor: torch.Tensor) -> torch.Tensor:
        rounded = round_to(tensor, self.format)
        if self.seed is not None and rounded is not tensor:
            # Whole numbers and the like are exact in any kernel, so their ties must stay ties.
            exact = (tensor.bfloat16() == tensor) | ~tensor.isfinite()
            shake = torch.rand(tensor.shape, generator=self._generator).to(tensor.device) * 4 - 2
            rounded = torch.where(exact, rounded, rounded * (1 + shake * self.format.epsilon))
        if rounded.stride() == tensor.stride():
            return rounded
        return torch.empty_like(tensor).copy_(rounded)  # with the strides that the model's views expect


def _is_float(value: object) -> bool:
    floats = (torch.float32, torch.float16, torch.bfloat16)
    return isinstance(value, torch.Tensor) and value.dtype in floats and value.layout == torch.strided
