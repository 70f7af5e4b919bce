"""Follows a tensor's axes through a chain of views.

Each axis of a view is a product of *factors*, and each factor is a run of positions along one axis of the
tensor that the chain began with. For `y` of shape (tokens, 768):

    y[:, 256:512].view(tokens, 4, 64).transpose(0, 1)

has the axes [4 steps of 64 along axis 1], [tokens steps of 1 along axis 0] and [64 steps of 1 along axis 1],
and starts at 256 along axis 1.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ...ir.analysis.axis_independence import permutation
from ...ir.graph import Size, arguments, called, same_shape, statically_known, val
from ...ir.traits import Access, traits

#: The two axes of a matrix product's result, once all but the last are flattened.
ROWS, COLUMNS = 0, 1


@dataclass(frozen=True, eq=False)
class Factor:
    axis: int
    size: Size
    step: Size

    @staticmethod
    def all_same(these: Sequence[Factor], those: Sequence[Factor]) -> bool:
        numbers = (
            [n for factor in each for n in (factor.axis, factor.size, factor.step)] for each in (these, those)
        )
        return same_shape(*numbers)


@dataclass(frozen=True, eq=False)
class View:
    #: The factors of each axis, outermost first. An axis of size 1 has none.
    axes: tuple[tuple[Factor, ...], ...]
    #: Where it starts along the last axis of the original, which is the only one that may be sliced.
    start: int = 0
    #: A number that the chain multiplies by.
    scale: float = 1

    @classmethod
    def of(cls, shape: Sequence[Size], axes: Sequence[int]) -> View:
        """A whole tensor. Neighbouring axes that have one number in `axes` count as one, flattened."""
        steps = [
            math.prod(n for n, a in zip(shape[i + 1 :], axes[i + 1 :]) if a == axes[i])
            for i in range(len(axes))
        ]
        return cls(tuple(_joined([Factor(*each)]) for each in zip(axes, shape, steps)))

    @classmethod
    def of_product(cls, node: fx.Node) -> View:
        return cls.of(val(node).shape, [*[ROWS] * (val(node).ndim - 1), COLUMNS])

    def heads(self) -> tuple[int, int] | None:
        """The number of heads and their width, if a run of a product's columns is an axis for each."""
        own = [axis for axis in self.axes if any(factor.axis == COLUMNS for factor in axis)]
        found = [factor for axis in own for factor in axis]
        if len(own) not in (1, 2) or len(found) > len(own):
            return None
        if not all(isinstance(number, int) for factor in found for number in (factor.size, factor.step)):
            return None
        features, *heads = sorted(found, key=lambda factor: factor.step)
        dense = features.step == 1 and all(factor.step == features.size for factor in heads)
        return (heads[0].size if heads else 1, features.size) if dense else None

    def order_of(self, other: View) -> list[int] | None:
        """The permutation that makes the axes of `other` from these."""
        order: list[int] = []
        for wanted in other.axes:
            same = (i for i, own in enumerate(self.axes) if i not in order and Factor.all_same(own, wanted))
            order += itertools.islice(same, 1)
        return order if len(order) == len(self.axes) == len(other.axes) else None

    def after(self, node: fx.Node, sliced: int | None) -> View | None:
        """The view that `node` makes of this one. None if it is no view, or slices another axis."""
        access, name = traits(node).access, called(node)
        if not node.args or any(
            torch.is_tensor(val(x)) and x is not node.args[0] for x in node.all_input_nodes
        ):
            return None
        if access is Access.RESHAPE:
            return self._reshaped(val(node).shape)
        if access is Access.PERMUTE:
            order = permutation(node.target, len(self.axes), node.args[1:])
            return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))
        if name == "mul" and type(node.args[1]) in (int, float):
            return dataclasses.replace(self, scale=self.scale * node.args[1])
        if name == "dropout" and not arguments(node)["train"]:
            return self
        if access is Access.SPLIT and name != "tensor_split":
            return self  # until one of its results is picked
        if (cut := _cut(node)) is None:
            return None
        dim, first, count = cut
        if count is None:  # the axis goes
            part = self._part(dim, first, 1, sliced)
            return part and dataclasses.replace(part, axes=(*part.axes[:dim], *part.axes[dim + 1 :]))
        return self._part(dim, first, count, sliced)

    def _part(self, dim: int, first: Size, count: Size, sliced: int | None) -> View | None:
        if len(self.axes[dim]) != 1 or (factor := self.axes[dim][0]).axis != sliced:
            return None
        if not all(isinstance(number, int) for number in (first, count, factor.step)):
            return None
        axes = (*self.axes[:dim], _joined([Factor(factor.axis, count, factor.step)]), *self.axes[dim + 1 :])
        return dataclasses.replace(self, axes=axes, start=self.start + first * factor.step)

    def _reshaped(self, shape: Sequence[Size]) -> View | None:
        """Deals the factors out to the new axes in order, and splits one that is too large."""
        left, axes = list(_joined([factor for axis in self.axes for factor in axis])), []
        for size in shape:
            taken: list[Factor] = []
            while not statically_known(size == 1):
                if not left or statically_known(size == 0):
                    return None
                factor = left.pop(0)
                if statically_known(size // factor.size * factor.size == size):
                    taken.append(factor)
                    size = size // factor.size
                elif statically_known((rest := factor.size // size) * size == factor.size):
                    taken.append(Factor(factor.axis, size, factor.step * rest))
                    left.insert(0, Factor(factor.axis, rest, factor.step))
                    size = 1
                else:
                    return None
            axes.append(tuple(taken))
        return None if left else dataclasses.replace(self, axes=tuple(axes))


def _joined(factors: Sequence[Factor]) -> tuple[Factor, ...]:
    """Without factors of size 1, and with neighbours that continue each other as one."""
    found: list[Factor] = []
    for factor in (factor for factor in factors if not statically_known(factor.size == 1)):
        if (
            found
            and found[-1].axis == factor.axis
            and statically_known(found[-1].step == factor.size * factor.step)
        ):
            factor = Factor(factor.axis, found.pop().size * factor.size, factor.step)
        found.append(factor)
    return tuple(found)


def _cut(node: fx.Node) -> tuple[int, Size, Size | None] | None:
    """For a part of a tensor: the axis, the first position, and the length, or None if the axis goes."""
    cutter = node.args[0] if node.target is operator.getitem else node
    name = called(cutter)
    if name not in ("slice", "select") and traits(cutter).access is not Access.SPLIT:
        return None
    if not isinstance(val(node), torch.Tensor):  # all the parts of a split
        return None
    given, whole = arguments(cutter), val(cutter.args[0])
    dim = given["dim"] % whole.ndim
    if name == "unbind":
        return dim, node.args[1] % len(val(cutter)), None
    if cutter is not node:
        parts: Sequence[torch.Tensor] = val(cutter)
        return dim, sum(part.shape[dim] for part in parts[: node.args[1]]), val(node).shape[dim]
    first = given["index"] if name == "select" else given["start"] or 0
    if not isinstance(first, int) or given.get("step", 1) != 1 or not isinstance(whole.shape[dim], int):
        return None
    if name == "select":
        return dim, first % whole.shape[dim], None
    return dim, slice(first, None).indices(whole.shape[dim])[0], val(node).shape[dim]
