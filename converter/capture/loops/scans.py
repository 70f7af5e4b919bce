"""PyTorch's `scan` and `associative_scan`, as loops."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.extensions import trace_as
from ..make_fx.source_location import line_of
from .rolling import Tools
from .sequences import Trips


def scan(
    combine: Callable[[Raw, Raw], Raw],
    carry: Raw,
    xs: Raw,
    *,
    dim: int = 0,
    reverse: bool = False,
    **rest: Raw,
) -> Raw:
    """The outputs are stacked along `dim`, in the order of `xs`."""
    stacks, layout = private.tree_flatten(xs)
    if not stacks or any(value is not None for value in rest.values()):
        return NotImplemented
    stacks, place = [x.flip(dim) if reverse else x for x in stacks], line_of(sys._getframe())
    items = Trips(
        stacks[0].shape[dim], lambda i: private.tree_unflatten([x.select(dim, i) for x in stacks], layout)
    )
    outputs, made = private.tree_flatten(combine(carry, items.at(0))[1])  # only to learn how many there are
    names = ["carry", *(f"outputs_{index}" for index in range(len(outputs)))]

    def body(item: Raw, carry: Raw, *lists: Raw) -> tuple[int, dict[str, Raw]]:
        carry, output = combine(carry, item)
        for items, row in zip(lists, private.tree_leaves(output)):
            items.append(row)
        return 0, dict(zip(names, (carry, *lists)))

    values: dict[str, Raw] = {name: [] for name in names} | {"carry": carry}
    if Tools.rolls(site := (place.file, place.line, -1), items, ends=True):
        values = Tools.roll(site, items, body, values, (names, (), (), names, False))[1]
    else:
        for item in items:
            values = body(item, *values.values())[1]
    results = [torch.stack(values[name]) for name in names[1:]]
    results = [(y.flip(0) if reverse else y).movedim(0, dim if dim < y.ndim else 0) for y in results]
    return values["carry"], private.tree_unflatten(results, made)


def associative_scan(combine: Callable[[Raw, Raw], Raw], xs: Raw, dim: int, reverse: bool, mode: str) -> Raw:
    """One element after another, so the network does not grow with their number. `combine` takes slices."""
    xs = private.tree_map(lambda x: (x.flip(dim) if reverse else x).movedim(dim, 0), xs)
    first, rest = (private.tree_map(lambda x, part=part: x[part], xs) for part in (0, slice(1, None)))

    def step(so_far: Raw, item: Raw) -> tuple[Raw, Raw]:
        both = private.tree_map(lambda x: x[0], combine(*private.tree_map(lambda x: x[None], (so_far, item))))
        return both, both

    ys = private.tree_map(lambda x, y: torch.cat([x[None], y]), first, scan(step, first, rest)[1])
    return private.tree_map(lambda y: (y.flip(0) if reverse else y).movedim(0, dim), ys)


for _name, _substitute in ("scan", scan), ("associative_scan", associative_scan):
    for _original in private.present(_name):
        trace_as(_original)(_substitute)
