"""Padding by amounts that depend on a dynamic size, as for TensorFlow's "same" or for whole windows.

The padded size is nearly always the old one rounded to a multiple, but is written with `max`, `ceil` and `%`.
Each layer would nest that in the next one's size, and tracing would take time exponential in their number.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...core.errors import FormatError
from ...core.sizes import parse
from ...ir.graph import Size
from ...ir.symbolic.printer import as_python
from ...ir.symbolic.shape_env import ShapeOracle
from ..make_fx.shadow_ops import stand_in

_MAX_POINTS = 20_000


def _padded_shape(x: torch.Tensor, amounts: Sequence[Size], value: object = 0) -> torch.Tensor:
    shape = list(x.shape)
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2]), 1):
        shape[-axis] += before + after
        torch._check(shape[-axis] >= 0)
        shape[-axis] = _as_constant(shape[-axis]) or shape[-axis]
    return x.new_empty(shape)


#: PyTorch's own formula allows for amounts of either sign, with terms that do not cancel.
constant_pad = stand_in(torch.ops.aten.constant_pad_nd.default, _padded_shape)


def pad(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """`F.pad`, with the same amounts rewritten so that they add up to a short expression."""
    if (
        not any(isinstance(amount, torch.SymInt) for amount in pad)
        or len(pad) % 2
        or len(pad) > 2 * input.ndim
    ):
        return NotImplemented
    amounts = list(pad)
    for size, at in zip(reversed(input.shape), range(0, len(pad), 2)):
        total = size + pad[at] + pad[at + 1]
        if (total := _as_constant(total) or _as_multiple(size, total)) is not None:
            amounts[at + 1] = total - size - pad[at]
    if mode == "constant" and not input.requires_grad:
        return constant_pad(input, amounts, value or 0)
    return F.pad(input, amounts, mode, value)


def _as_constant(total: Size) -> int | None:
    """The one value that a size has in the whole range, as after a letterbox."""
    if not isinstance(total, torch.SymInt):
        return None
    table = ShapeOracle.of(total.node.shape_env).region().table(total.node.expr)
    values = table.columns[0]
    return int(values[0]) if table.complete and len(values) and values.min() == values.max() else None


def _as_multiple(size: Size, total: Size) -> Size | None:
    """`total` as `step * ((size + shift) // step) + extra`, if that holds for every size in the range."""
    pairs = _values(size, total)
    totals = sorted({value for _, value in pairs})
    if len(totals) < 2:
        return None
    step, (first, reached) = min(b - a for a, b in itertools.pairwise(totals)), pairs[0]
    for shift in range(step):
        extra = reached - step * ((first + shift) // step)
        if all(step * ((n + shift) // step) + extra == value for n, value in pairs):
            return step * ((size + shift) // step) + extra
    return None


def _values(*sizes: torch.SymInt) -> list[tuple[int, ...]]:
    """Every value that these sizes take together, or nothing unless they follow one axis of modest range."""
    if not all(isinstance(size, torch.SymInt) for size in sizes):
        return []
    symbols = set().union(*(size.node.expr.free_symbols for size in sizes))
    if len(symbols) != 1:
        return []
    symbol = symbols.pop()
    span, texts = (
        sizes[0].node.shape_env.var_to_range[symbol],
        [as_python(s.node.expr, {symbol: "n"}) for s in sizes],
    )
    if None in texts or span.lower < 0 or span.upper > _MAX_POINTS:
        return []
    functions = [parse(text) for text in texts if text]
    try:
        return [tuple(int(f({"n": n})) for f in functions) for n in range(span.lower, span.upper + 1)]
    except (ZeroDivisionError, ValueError, FormatError):
        return []
