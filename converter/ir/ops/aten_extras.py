"""Operators of our own, for what ATen says only in terms that an engine lacks. They also run in PyTorch."""

from __future__ import annotations

import torch
from torch.nn.utils import rnn

from ..graph import Size

_library = torch.library.Library("trt_converter", "FRAGMENT")
# The first `count` terms of the unscaled transform of `length` points along the last axis, which is as if
# padded with zeros to that length. A complex axis holds all the real parts, and then all the imaginary ones.
_library.define(
    "dft(Tensor x, SymInt length, SymInt count, bool inverse, bool complex_in, bool complex_out) -> Tensor"
)
DFT = torch.ops.trt_converter.dft.default


def _dft(
    x: torch.Tensor, length: int, count: int, inverse: bool, complex_in: bool, complex_out: bool
) -> torch.Tensor:
    if not x.numel():
        return _dft_shape(x, length, count, inverse, complex_in, complex_out).zero_()
    z = x.to(torch.promote_types(x.dtype, torch.float32))
    z = torch.complex(*z.chunk(2, -1)) if complex_in else z
    z = (torch.fft.ifft(z, length, norm="forward") if inverse else torch.fft.fft(z, length))[..., :count]
    return (torch.cat([z.real, z.imag], -1) if complex_out else z.real.contiguous()).to(x.dtype)


def _dft_shape(
    x: torch.Tensor, length: Size, count: Size, inverse: bool, complex_in: bool, complex_out: bool
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], count * (1 + complex_out)))


_library.impl("dft", _dft, "CompositeExplicitAutograd")
torch.library.register_fake(DFT, _dft_shape, lib=_library)

# A recurrent layer on a padded batch, steps first, in which each sequence ends at its length. It gives the
# outputs, which are zero beyond that, and then the last states. `cell` is the name of ATen's operator.
_library.define(
    "packed_rnn(Tensor x, Tensor lengths, Tensor[] states, Tensor[] weights, str cell, bool has_biases, "
    "int depth, bool bidirectional) -> Tensor[]"
)
PACKED_RNN = torch.ops.trt_converter.packed_rnn.default
_CELLS = {"lstm": torch.lstm, "gru": torch.gru, "rnn_tanh": torch.rnn_tanh, "rnn_relu": torch.rnn_relu}


def _packed_rnn(
    x: torch.Tensor,
    lengths: torch.Tensor,
    states: list[torch.Tensor],
    weights: list[torch.Tensor],
    cell: str,
    has_biases: bool,
    depth: int,
    bidirectional: bool,
) -> list[torch.Tensor]:
    packed, state = rnn.pack_padded_sequence(x, lengths.cpu()), states if cell == "lstm" else states[0]
    rows, *last = _CELLS[cell](*packed[:2], state, weights, has_biases, depth, 0.0, False, bidirectional)
    return [rnn.pad_packed_sequence(packed._replace(data=rows), total_length=len(x))[0], *last]


def _packed_shapes(
    x: torch.Tensor, lengths: torch.Tensor, states: list[torch.Tensor], *rest: object
) -> list[torch.Tensor]:
    width = states[0].shape[2] * (2 if rest[-1] else 1)
    return [x.new_empty((*x.shape[:2], width)), *(state.new_empty(state.shape) for state in states)]


_library.impl("packed_rnn", _packed_rnn, "CompositeExplicitAutograd")
torch.library.register_fake(PACKED_RNN, _packed_shapes, lib=_library)
