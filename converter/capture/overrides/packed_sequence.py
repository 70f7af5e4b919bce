"""Packed sequences, whose layout follows from their lengths, in terms of the padded batch.

The packed rows and `batch_sizes` are traced as what they are, for a model that reads them. They also remember
their padded batch, so that no size depends on data from packing through recurrent layers to padding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...ir.compat import private
from ...ir.extensions import trace_as
from ...ir.graph import Size, statically_known
from ...ir.ops.aten_extras import PACKED_RNN

_LAYOUT, _PADDED = "_converter_layout", "_converter_padded"


@dataclass(frozen=True)
class _Layout:
    lengths: torch.Tensor
    #: By step and sequence, whether it is within the sequence's length.
    real: torch.Tensor

    def packed(self, padded: torch.Tensor) -> torch.Tensor:
        rows = padded[self.real]
        setattr(rows, _PADDED, (self, padded, private.version(padded), private.version(rows)))
        return rows

    def padded(self, rows: torch.Tensor) -> torch.Tensor:
        """What lies beyond the lengths is arbitrary."""
        layout, padded, *versions = getattr(rows, _PADDED, (None, None))
        if layout is self and versions == [private.version(padded), private.version(rows)]:
            return padded
        return rows.new_zeros(*self.real.shape, *rows.shape[1:]).index_put((self.real,), rows)


def _layout(batch_sizes: torch.Tensor) -> _Layout:
    if not hasattr(batch_sizes, _LAYOUT):
        raise NotImplementedError(
            "A packed sequence converts only if the model itself makes it, with pack_padded_sequence. "
            "Pass in the padded batch and its lengths."
        )
    return getattr(batch_sizes, _LAYOUT)


def pack(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    longest = lengths.max().item()
    torch._check(longest >= 1)
    torch._check(longest <= x.shape[0])
    following = torch.constant_pad_nd(lengths, [-1, 1], 1)
    private.assert_async(
        (lengths >= following).all(), "The lengths must be above 0, and sorted if enforce_sorted is."
    )
    layout = _Layout(lengths.clone(), torch.arange(x.shape[0])[:, None] < lengths)
    batch_sizes = layout.real.sum(1).narrow(0, 0, longest)
    setattr(batch_sizes, _LAYOUT, layout)
    return layout.packed(x), batch_sizes


def unpack(
    rows: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, fill: float, steps: Size
) -> tuple[torch.Tensor, torch.Tensor]:
    layout = _layout(batch_sizes)
    padded = layout.padded(rows)
    padded = padded.masked_fill(~layout.real.reshape(*layout.real.shape, *[1] * (padded.ndim - 2)), fill)
    if statically_known(steps <= padded.shape[0]) or steps is batch_sizes.shape[0]:
        padded = padded.narrow(0, 0, steps)
    else:
        padded = torch.constant_pad_nd(
            padded, [*[0, 0] * (padded.ndim - 1), 0, steps - padded.shape[0]], fill
        )
    return padded.transpose(0, 1) if batch_first else padded, layout.lengths.clone()


def recur(
    cell: str,
    rows: torch.Tensor,
    batch_sizes: torch.Tensor,
    state: torch.Tensor | Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[torch.Tensor, ...]:
    if train and dropout and depth > 1:
        raise NotImplementedError("The dropout between its layers is random. Put it in eval mode.")
    layout, states = _layout(batch_sizes), [state] if isinstance(state, torch.Tensor) else list(state)
    output, *last = PACKED_RNN(
        layout.padded(rows), layout.lengths, states, weights, cell, has_biases, depth, bidirectional
    )
    return layout.packed(output), *last


def first_batch_size(x: torch.Tensor, index: Any) -> Any:
    """`batch_sizes[0]`, by which PyTorch's layers size their states."""
    if type(index) is int and index == 0 and hasattr(x, _LAYOUT):
        return _layout(x).lengths.shape[0]
    return NotImplemented


def _state_shape(width: Callable[[nn.RNNBase], int]) -> Callable[..., tuple[Size, ...]]:
    """PyTorch's own would fix a dynamic batch, as it makes an `int` of it."""

    def shape(layer: nn.RNNBase, x: torch.Tensor, batch_sizes: torch.Tensor | None) -> tuple[Size, ...]:
        batch = x.shape[0 if layer.batch_first else 1] if batch_sizes is None else batch_sizes[0]
        return layer.num_layers * (1 + layer.bidirectional), batch, width(layer)

    return shape


trace_as(nn.RNNBase.get_expected_hidden_size)(
    _state_shape(lambda layer: layer.proj_size or layer.hidden_size)
)
trace_as(nn.LSTM.get_expected_cell_size)(_state_shape(lambda layer: layer.hidden_size))
