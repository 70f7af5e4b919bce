"""Along which axes of an operand an operator keeps the positions apart.

Along such an axis it can be computed in tiles, its rows can be different users' requests, and padding does
not reach the real rows.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx

from ..compat import private
from ..graph import arguments, called, statically_known, val
from ..traits import Access, traits


def keeps_apart(node: fx.Node, source: fx.Node, axis: int) -> bool:
    """Whether each position along an axis of `source` is known to reach only that position of the result.

    The axis may have another place in the result. Of a reshape this is not known, as the sizes decide.
    """
    if traits(node).access is Access.UNKNOWN:
        return False
    names = [name for name, given in arguments(node).items() if _holds(given, source)]
    return all(axis not in _mixed(node, name, val(source).ndim) for name in names)


def pooled_axes(node: fx.Node) -> int:
    """How many axes a pooling operator has in its name."""
    return int(re.sub(r"\D", "", called(node)))


def permutation(op: Callable[..., torch.Tensor], rank: int, settings: Sequence[object]) -> list[int]:
    """For each axis of what `op(x, *settings)` gives, which axis of `x` it is."""
    with private.unset_fake_temporarily():  # distinct sizes show where each axis goes
        probe = torch.empty(tuple(range(2, 2 + rank)), device="meta")
        return [size - 2 for size in op(probe, *settings).shape]


def _holds(argument: fx.node.Argument, source: fx.Node) -> bool:
    return any(leaf is source for leaf in private.tree_leaves(argument))


def _mixed(node: fx.Node, name: str, rank: int) -> Iterable[int]:
    """The axes of the argument `name` along which positions meet, move or are dropped."""
    given, access, every = arguments(node), traits(node).access, range(rank)
    match access:
        case Access.POINTWISE | Access.FILL | Access.BROADCAST | Access.PERMUTE | Access.STACK:
            return ()
        case Access.ALONG_DIM | Access.CONCAT | Access.SPLIT:
            dims = given.get("dim", given.get("dims"))
            dims = [dims] if isinstance(dims, int) else dims
            return [dim % rank for dim in dims] if dims and rank else every
        case Access.LOOKUP:
            return () if name == "indices" else every
        case Access.MATMUL:
            return every[-1:] if name == "self" else every[-2:]
        case Access.ATTENTION:
            return every[-2:]
        case Access.PER_CHANNEL:
            return every if given.get("training") else every[2:] if given.get("use_input_stats") else ()
    if name != next(iter(given)):  # such as a weight
        return every
    match access:
        case Access.SLICE:
            axis = given["dim"] % rank
            return () if statically_known(val(node).shape[axis] == val(given[name]).shape[axis]) else [axis]
        case Access.PAD:
            return [rank - 1 - i // 2 for i, amount in enumerate(given["pad"]) if amount]
        case Access.ALONG_LAST:
            return every[-len(given.get("normalized_shape", [0])) :]
        case Access.ALONG_CHANNELS:
            return [1]
        case Access.CONVOLUTION | Access.PER_SAMPLE:
            return every[1:]
        case Access.RESIZE:
            return every[2:]
        case Access.POOL | Access.ADAPTIVE_POOL:
            return every[-pooled_axes(node) :]
        case Access.PIXEL_SHUFFLE:
            return every[-3:]
    return every
