"""TensorRT's optimization profile: the shapes that an engine is built for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .ports import Binding
from .sizes import Range, evaluate


class Shapes(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class Profile:
    #: Only the inputs that have a dynamic axis.
    shapes: dict[str, Shapes] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Iterable[Binding], axes: Mapping[str, Range]) -> Profile:
        ends = [{name: getattr(extent, end) for name, extent in axes.items()} for end in Shapes._fields]
        return cls(
            {
                binding.name: Shapes(*(tuple(evaluate(n, sizes) for n in binding.shape) for sizes in ends))
                for binding in inputs
                if not all(isinstance(size, int) for size in binding.shape)
            }
        )
