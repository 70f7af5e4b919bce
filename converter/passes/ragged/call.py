"""One call of an operator with padded operands, and the table of the forms that compute such calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor, fx

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.graph import Size, arguments, called, origin, statically_known, val
from .lengths import Lengths
from .padded import Count, Padded, is_one
from .recorder import Recorder

#: Gives the result, each tensor as its data or with its lengths, or None to leave the call to other means.
Form = Callable[["PaddedCall"], Raw]
_F = TypeVar("_F", bound=Form)

FORMS: dict[str, Form] = {}


def form(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        FORMS.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Rewriter(Protocol):
    lengths: Lengths
    recorder: Recorder
    spare: dict[fx.Node, float]

    def read(self, node: fx.Node) -> Raw: ...

    def constant(self, node: fx.Node) -> Tensor | None: ...

    def check(self, holds: Tensor, message: str) -> None: ...

    def check_equal(self, found: Count, assumed: Count) -> None: ...


@dataclass
class PaddedCall:
    """Among the arguments, each tensor is a `Padded`, and each number that depends on data is a tensor."""

    node: fx.Node
    rewriter: Rewriter

    @functools.cached_property
    def given(self) -> dict[str, Raw]:
        return {name: fx.map_arg(value, self.rewriter.read) for name, value in arguments(self.node).items()}

    def __getitem__(self, name: str) -> Raw:
        return self.given[name]

    @property
    def name(self) -> str:
        return called(self.node)

    @property
    def x(self) -> Padded:
        """The first argument."""
        return next(iter(self.given.values()))

    @property
    def operands(self) -> list[Padded]:
        return [leaf for leaf in private.tree_leaves(self.given) if isinstance(leaf, Padded)]

    @property
    def result(self) -> Tensor:
        """The first result as it was traced."""
        return private.tree_leaves(val(self.node))[0]

    @property
    def lengths(self) -> list[Count]:
        """The length of each axis of the first result."""
        return [self.rewriter.lengths.value(size) for size in self.result.shape]

    @property
    def shape(self) -> list[Size]:
        """The shape of the first result, with its padding."""
        return [self.rewriter.lengths.capacity(size) for size in self.result.shape]

    def axes(self, rank: int | None = None) -> list[int]:
        """The axes that `dim` or `dims` names, or else all."""
        rank = self.x.ndim if rank is None else rank
        dims = self.given.get("dim", self.given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        return [dim % rank for dim in dims] if dims and rank else list(range(rank))

    def run(self, first: Raw = None, /, **changed: Raw) -> Raw:
        """The operator itself on the padded data, with its first argument and these others replaced."""

        def plain(value: Raw) -> Raw:
            return (
                value.data if isinstance(value, Padded) else value.item() if torch.is_tensor(value) else value
            )

        changed = changed if first is None else {next(iter(self.given)): first, **changed}
        args, kwargs = [], {}
        for spec in private.schema(self.node.target).arguments:
            value = changed[spec.name] if spec.name in changed else private.tree_map(plain, self[spec.name])
            if not spec.kwarg_only:
                args.append(value)
            elif spec.name in changed or spec.name in self.node.kwargs:
                kwargs[spec.name] = value
        return self.node.target(*args, **kwargs)

    def check(self, holds: Raw, problem: str) -> None:
        """Add a check to the engine, so that a call fails where PyTorch would, or where the engine would
        differ.
        """
        if isinstance(holds, Tensor) or not statically_known(holds):
            holds = holds if isinstance(holds, Tensor) else torch.scalar_tensor(holds, dtype=torch.bool)
            self.rewriter.check(holds, f"On these inputs {problem}, {origin(self.rewriter.recorder.like)}")

    def check_not_empty(self, x: Padded, axes: Sequence[int]) -> None:
        for axis in x.ragged(axes):
            self.check(x.lengths[axis] > 0, f"{self.name} is given no elements, which PyTorch refuses too")

    def aligned(self, x: Padded, axes: Sequence[tuple[Size, Count]] | None = None) -> Padded:
        """An operand, ready to broadcast to axes of these sizes and lengths, or else to the result.

        PyTorch would also broadcast a ragged axis that happens to have length 1. That is refused.
        """
        axes = list(zip(self.shape, self.lengths)) if axes is None else axes
        for own, (_, length) in zip(reversed(x.lengths), reversed(axes)):
            if not is_one(own):
                self.rewriter.check_equal(own, length)
        return x.broadcast([size for size, _ in axes])

    def new_length(self, axis: int, count: Tensor) -> Size:
        """The capacity for a new ragged axis of the result, whose length the operands' shapes do
        not bound.
        """
        lengths, size = self.rewriter.lengths, self.result.shape[axis]
        if not lengths.knows(size):
            lengths.define(size.node.expr, count)
        return lengths.capacity(size)
