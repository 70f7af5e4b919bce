"""The optimization profiles that an engine is built for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx

from ...core.ports import Binding
from ...core.profile import Profile
from ...core.sizes import Range, evaluate
from ...ir.graph import SYMBOLIC, at_most, val
from ...ir.guards import Guards
from ...ir.traits import Access, attention_mask, is_softmax, traits
from ..lowering.chunked_attention import RowsOf

#: The builder decides at the `opt` shapes whether attention computes its mask as it goes. With fewer tokens
#: than this it may store the mask, and must then keep room for one of the largest shapes.
_FEWEST_TOKENS = 64
#: A mask of fewer elements is not worth tuning the engine for other shapes than the user's.
_LARGE_MASK = 2048 * 2048


def profiles_for(graph: fx.Graph, inputs: Sequence[Binding], guards: Guards) -> list[Profile]:
    tokens = list(_token_counts(graph))
    ranges = (
        _with_enough_tokens({**guards.axes, **axes}, tokens, guards) for axes in guards.profiles or [{}]
    )
    each = [Profile.of(inputs, axes) for axes in ranges]
    return [profile for index, profile in enumerate(each) if profile not in each[:index]]


def _token_counts(graph: fx.Graph) -> Iterator[torch.SymInt]:
    """The dynamic numbers of queries and of keys, where attention can be long."""
    for node in graph.nodes:
        if traits(node).access is Access.ATTENTION:
            mask = attention_mask(node)
            in_blocks = mask is not None and RowsOf(mask, {}).is_looked_up  # so its mask is never whole
            counts = [] if in_blocks else [val(x).shape[-2] for x in node.args[:2]]
        else:
            counts = list(val(node).shape[-2:]) if is_softmax(node) else []
        if len(counts) == 2 and at_most(counts[0] * counts[1], 0) >= _LARGE_MASK:
            yield from (count for count in counts if isinstance(count, SYMBOLIC))


def _with_enough_tokens(
    axes: Mapping[str, Range], tokens: Sequence[torch.SymInt], guards: Guards
) -> Mapping[str, Range]:
    """The same ranges, with `opt` raised for the axes that give too few tokens."""

    def too_few(count: torch.SymInt, sizes: Mapping[str, int]) -> bool:
        stored = guards.stored_size(count)
        return stored != "?" and evaluate(stored, sizes) < _FEWEST_TOKENS

    usual = {name: extent.opt for name, extent in axes.items()}
    short = [count for count in tokens if too_few(count, usual)]
    raised = {guards.names[symbol] for count in short for symbol in count.node.expr.free_symbols}
    sizes, step = usual, _FEWEST_TOKENS  # which keeps the remainders that models ask for
    while any(sizes[name] < axes[name].max for name in raised):
        sizes = usual | {name: min(usual[name] + step, axes[name].max) for name in raised}
        if guards.hold_at(sizes) and not any(too_few(count, sizes) for count in short):
            return {name: dataclasses.replace(extent, opt=sizes[name]) for name, extent in axes.items()}
        step *= 2
    return axes
