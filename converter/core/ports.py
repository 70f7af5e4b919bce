"""The tensors at the ends of an engine, and of a converted model's method."""

from __future__ import annotations

import enum
import math
import re
from dataclasses import dataclass

from .sizes import Size

#: The dtypes that TensorRT lacks, with the one that an engine takes or gives for each. Our runtimes convert.
IN_ENGINE = {"float64": "float32", "int16": "int32", "complex64": "float32", "complex128": "float32"}


@dataclass(frozen=True)
class Binding:
    """An input or output tensor of an engine."""

    name: str
    #: As torch names it: "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool".
    dtype: str
    shape: tuple[Size, ...]

    @property
    def nbytes(self) -> int | None:
        """None if the shape is dynamic."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        bits = int(re.sub(r"\D", "", self.dtype.partition("_")[0]) or 8)
        return math.prod(sizes) * bits // 8 if len(sizes) == len(self.shape) else None

    def in_engine(self) -> Binding:
        """A complex tensor gets a last axis, for its real and its imaginary part."""
        parts = (2,) if self.dtype.startswith("complex") else ()
        return Binding(self.name, IN_ENGINE.get(self.dtype, self.dtype), (*self.shape, *parts))


#: An engine that draws random numbers has this input too. Its draws follow from that value alone, so the
#: runtimes give it a new one on each call.
SEED = Binding("__seed__", "int64", (1,))


class Role(enum.Enum):
    #: A tensor among the model's arguments.
    ARGUMENT = "argument"
    #: A tensor that the model remembers between calls. A write gives its next value.
    STATE = "state"
    #: A swappable weight.
    WEIGHT = "weight"
    #: A tensor in what the model returns.
    RESULT = "result"
    #: The new contents of an argument that the model writes in place, or of its state.
    WRITE = "write"
    #: How many rows of a padded result are real.
    LENGTH = "length"
    #: Bools that must all be true, or the call is an error.
    CHECK = "check"
    #: Integers that must all be 0. Another is the number of an assumption that the call's values break,
    #: counted from 1. The engine has then spoiled its results, so nobody need wait for this output.
    ASSUMPTION = "assumption"


@dataclass(frozen=True)
class Length:
    """An output is padded along `axis`, and the scalar value named `count` says how much of it is real."""

    count: str
    axis: int


@dataclass(frozen=True)
class Port(Binding):
    """A tensor that a method takes or gives, with what it is to the model.

    While the model is still a graph, the dtype and shape are on the node, and are left empty here.
    """

    dtype: str = ""
    shape: tuple[Size, ...] = ()
    role: Role = Role.ARGUMENT
    #: For a write, the input whose new contents it is.
    target: str = ""
    #: For a padded result, where the length of each padded axis is.
    lengths: tuple[Length, ...] = ()
    #: For a check, the error for each of its elements. For assumptions, the error for each number.
    messages: tuple[str, ...] = ()
    #: For a weight, its names in the model's state dict. Tied weights have several.
    aliases: tuple[str, ...] = ()
    #: That the engine has it as `in_engine` says, so that the runtime converts it.
    widened: bool = False
    #: For an argument, that our runtime allocates it and keeps it for many calls, as it does a KV cache.
    steady: bool = False

    @classmethod
    def of(cls, binding: Binding, role: Role) -> Port:
        return cls(binding.name, binding.dtype, binding.shape, role)

    @property
    def binding(self) -> Binding:
        return Binding(self.name, self.dtype, self.shape)
