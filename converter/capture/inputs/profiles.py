"""Reads several `input_shape`s as one, whose ranges hold them all."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.sizes import Range
from ...core.spec import Input
from .spec import Inputs


@dataclass(frozen=True)
class Profiles:
    """What `profiles=` gives, in place of an `input_shape`."""

    each: Sequence[Raw]


def joined(parts: Sequence[Inputs], name_axes: Callable[[dict[str, Input]], dict[str, Range]]) -> Inputs:
    """`parts` still have the user's own names for their axes, which `name_axes` makes final."""
    first = parts[0]
    for number, part in enumerate(parts[1:], 2):
        if _form(part) != _form(first):
            raise InputError(
                f"Profiles may differ only in sizes, but number {number} has other arguments, values, dtypes "
                f"or ranks than the first: {_described(part)}, against {_described(first)}."
            )
    tensors = {name: _widest(name, [part.tensors[name] for part in parts]) for name in first.tensors}
    axes, profiles = name_axes(tensors), []
    for number, part in enumerate(parts, 1):
        ranges: dict[str, Range] = {}
        for name, spec in tensors.items():
            for index, axis in spec.axes.items():
                own = part.tensors[name]
                extent = Range(own.min[index], own.opt[index], own.max[index], axes[axis].step)
                if (known := ranges.setdefault(axis, extent)).min != extent.min or known.max != extent.max:
                    raise InputError(f"In profile {number}, the axes named {axis!r} have different ranges.")
        profiles.append(ranges)
    recorded = [call for part in parts for call in part.recorded]
    several = tuple(profiles) if axes and len(parts) > 1 else ()
    return dataclasses.replace(first, tensors=tensors, axes=axes, recorded=recorded, profiles=several)


def _form(inputs: Inputs) -> str:
    return repr((inputs.calling, [(name, s.dtype, len(s.opt)) for name, s in inputs.tensors.items()]))


def _described(inputs: Inputs) -> str:
    return ", ".join(f"{name}: {spec.dtype} {spec.opt}" for name, spec in inputs.tensors.items())


def _widest(name: str, specs: Sequence[Input]) -> Input:
    made = copy.copy(specs[0])
    made.min = tuple(map(min, zip(*(spec.min for spec in specs))))
    made.max = tuple(map(max, zip(*(spec.max for spec in specs))))
    examples = [spec.example for spec in specs if spec.example is not None]
    made.example, made.axes = max(examples, key=lambda example: example.numel(), default=None), {}
    steps = {axis: math.gcd(*(spec.multiple_of.get(axis, 1) for spec in specs)) for axis in made.multiple_of}
    made.multiple_of = steps
    for index, label in (pair for spec in specs for pair in spec.axes.items()):
        if made.axes.setdefault(index, label) != label:
            raise InputError(f"Axis {index} of {name!r} is named {made.axes[index]!r} and also {label!r}.")
    return made
