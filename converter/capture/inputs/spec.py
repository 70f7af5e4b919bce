"""A model's input tensors: their names, dtypes and ranges, and examples of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.ports import Binding
from ...core.sizes import Range
from ...core.spec import Input
from ...core.text import dtype_name
from ...ir.calling.convention import Calling
from ...ir.calling.structure import Tree, leaves


@dataclass
class Inputs:
    """`input_shape`, read against a model's signature."""

    calling: Calling
    #: Every tensor by name, with its torch dtype and a name for each dynamic axis.
    tensors: dict[str, Input]
    axes: dict[str, Range]
    #: The attributes that `forward` writes, as trees over `tensors`; None for one that it never reads.
    state: dict[str, Tree | None] = field(default_factory=dict)
    #: Real calls, which serve as the examples at their sizes.
    recorded: list[dict[str, torch.Tensor]] = field(default_factory=list)
    #: With `profiles=`, the ranges of each. `axes` holds them all.
    profiles: tuple[dict[str, Range], ...] = ()
    #: Where the largest sizes would exhaust this machine's memory, the largest at which PyTorch is run.
    ceiling: dict[str, int] = field(default_factory=dict)
    #: The most trips of a loop that has no other bound, and whether any loop is rolled (see `loops/`).
    max_length: int | None = None
    rolls_loops: bool = True
    #: Whether NumPy's functions are traced where they are given sizes or tensors.
    traces_numpy: bool = False

    def runnable(self, which: str) -> dict[str, int]:
        """As `sizes`, for a real run of the model."""
        return self.capped(self.sizes(which))

    def capped(self, sizes: Mapping[str, int]) -> dict[str, int]:
        fits = not self.ceiling or _volume(sizes) <= _volume(self.ceiling)
        return {name: size if fits else min(size, self.ceiling[name]) for name, size in sizes.items()}

    def sizes(self, which: str) -> dict[str, int]:
        """Each dynamic axis at its "min", "opt" or "max": of the smallest, first or largest profile."""
        each = [{name: getattr(extent, which) for name, extent in axes.items()} for axes in self.ranges]
        return each[0] if which == "opt" else (min if which == "min" else max)(each, key=_volume)

    def modest_sizes(self) -> dict[str, int]:
        """Sizes that are cheap to run: those of the examples, else `opt` unless that is `max`, else `min`."""
        given = {name: spec.example for name, spec in self.tensors.items() if spec.example is not None}
        usual = {name: r.min if r.opt == r.max else r.opt for name, r in self.ranges[0].items()}
        return usual | self.sizes_in(given)

    @property
    def ranges(self) -> tuple[dict[str, Range], ...]:
        return self.profiles or (self.axes,)

    def without_state(self) -> Inputs:
        """Only the tensors that a caller gives."""
        return Inputs(
            self.calling,
            {n: s for n, s in self.tensors.items() if n not in self.state_names},
            self.axes,
            profiles=self.profiles,
        )

    @property
    def state_names(self) -> list[str]:
        return list(dict.fromkeys(leaf for tree in self.state.values() if tree for leaf in leaves(tree)))

    def named_as(self, calling: Mapping[str, Any]) -> Inputs:
        """These inputs under the names that they have in a saved `Calling`, whose layout they must fit."""
        other = Calling(**calling)
        tensors = self.calling.call(lambda *args, **kwargs: other.tensors(args, kwargs), self.tensors)
        for name in other.numbers:  # which may have been given as a plain number
            if isinstance(example := tensors[name], torch.Tensor):
                tensors[name] = Input(example=example, dtype=example.dtype)
        same = all(self.tensors.get(name) is spec for name, spec in tensors.items())
        return Inputs(other, tensors, self.axes, recorded=self.recorded if same else [])

    def bindings(self) -> tuple[Binding, ...]:
        return tuple(
            Binding(name, dtype_name(spec.dtype), tuple(spec.axes.get(i, n) for i, n in enumerate(spec.opt)))
            for name, spec in self.tensors.items()
        )

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(sizes[spec.axes[i]] if i in spec.axes else size for i, size in enumerate(spec.opt))
            for name, spec in self.tensors.items()
        }

    def examples(self, sizes: Mapping[str, int], seed: int = 0) -> dict[str, torch.Tensor]:
        """Fresh CPU tensors: the user's examples, cropped or repeated to these sizes, else random values."""
        generator = torch.Generator().manual_seed(seed)
        calls = [call for call in self.recorded if self.sizes_in(call) == sizes]
        real = calls[seed % len(calls)] if calls else {}
        return {
            name: _example(self.tensors[name], shape, generator, real.get(name))
            for name, shape in self.shapes(sizes).items()
        }

    def sizes_in(self, call: Mapping[str, torch.Tensor]) -> dict[str, int]:
        specs = {name: spec for name, spec in self.tensors.items() if name in call}
        return {axis: call[name].shape[i] for name, spec in specs.items() for i, axis in spec.axes.items()}


def _volume(sizes: Mapping[str, int]) -> int:
    return math.prod(size + 1 for size in sizes.values())


def _example(
    spec: Input, shape: tuple[int, ...], generator: torch.Generator, real: torch.Tensor | None
) -> torch.Tensor:
    if spec.example is not None and (real is not None or spec.example.numel() or spec.example.shape == shape):
        tensor = (spec.example if real is None else real).detach().to("cpu", spec.dtype, copy=True)
        for axis, size in enumerate(shape):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, _positions(tensor, axis, size))
        return tensor.contiguous()
    if spec.dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=spec.dtype)
    if spec.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(spec.dtype)
    # Without an example, 0 and 1 are the only values sure to be valid as indices and as a mask.
    tensor = torch.randint(256 if spec.dtype == torch.uint8 else 2, shape, generator=generator)
    torch.atleast_1d(tensor)[..., :1].clamp_(min=1)  # so that no row of a mask hides everything
    return tensor.to(spec.dtype)


def _positions(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """An example is cropped, or repeated. Sorted integers may be offsets, and so stay sorted as they grow."""
    length = tensor.shape[axis]
    offsets = tensor.ndim == 1 and not tensor.is_floating_point() and bool((tensor.long().diff() >= 0).all())
    return torch.arange(size) * length // size if offsets and size > length else torch.arange(size) % length
