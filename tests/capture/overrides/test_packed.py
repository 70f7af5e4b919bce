"""Packed sequences through recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from converter import ConversionError, Input, load, to_trt
from tests.backend.lowering.ops.networks import randn, randomized
from tests.cases.case import Net
from tests.support import assert_matches, converts

T = torch.tensor


def encode(m, x, lengths):
    state = (
        x[:, :1, :1]
        .permute(1, 0, 2)
        .expand(m.rnn.num_layers * (1 + m.rnn.bidirectional), -1, m.rnn.hidden_size)
        .contiguous()
    )
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    output, last = m.rnn(packed, (state, state) if isinstance(m.rnn, nn.LSTM) else state)
    return *pad_packed_sequence(output, padding_value=-2, total_length=x.shape[1]), last


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(3, 16, 2, bidirectional=True), nn.GRU(3, 4, bidirectional=True), nn.RNN(3, 16, bias=False)],
    ids=["lstm", "gru", "rnn"],
)
def test_unsorted_lengths_with_a_dynamic_batch_and_length(layer):
    model = randomized(Net(encode, rnn=layer))
    shapes = [
        Input(min=(1, 1, 3), opt=(3, 5, 3), max=(4, 9, 3)),
        Input(min=(1,), max=(4,), example=T([2, 5, 3])),
    ]
    m = to_trt(model, shapes, verify=False)
    assert not m.report.guards
    for steps, lengths in [(1, [1]), (5, [2, 5, 2]), (9, [3, 1, 7, 4])]:
        x = randn(len(lengths), steps, 3)
        x[torch.arange(steps) >= T(lengths)[:, None]] = torch.nan
        assert_matches(m, model, x, T(lengths))


def test_lengths_that_pytorch_refuses_are_refused():
    model = Net(lambda m, x, n: m.rnn(pack_padded_sequence(x, n))[1], rnn=nn.GRU(3, 16))
    m = converts(model, randn(5, 3, 3), T([5, 3, 3]))
    for lengths in ([2, 3, 1], [3, 2, 0], [6, 2, 1]):
        with pytest.raises(ConversionError):
            m.simulate(randn(5, 3, 3), T(lengths))


def test_lengths_in_a_list():
    def fn(m, x):
        packed = m.rnn(pack_padded_sequence(x, [4, 2, 1]))[0]
        return (
            packed.data,
            packed.batch_sizes,
            pad_packed_sequence(packed),
            pad_packed_sequence(packed, total_length=7),
        )

    converts(Net(fn, rnn=nn.GRU(3, 16)), randn(5, 3, 3))


@pytest.mark.parametrize(
    "step", [F.relu, F.relu_, lambda rows: rows - rows.mean(0)], ids=["new", "in place", "mixing"]
)
def test_the_model_may_work_on_the_packed_rows(step):
    def fn(m, x, lengths):
        packed = m.rnn(pack_padded_sequence(x, lengths))[0]
        return pad_packed_sequence(PackedSequence(step(packed.data), packed.batch_sizes))[0]

    model = Net(fn, rnn=nn.GRU(3, 16)).eval()
    m = to_trt(model, [randn(5, 3, 3), T([5, 3, 1])])
    assert_matches(m, model, randn(5, 3, 3), T([3, 3, 2]))


@pytest.mark.slow
def test_the_layer_may_stay_in_pytorch(tmp_path):
    model = randomized(Net(encode, rnn=nn.GRU(3, 4)))
    to_trt(model, [randn(2, 5, 3), T([3, 5])], fallback=["rnn"]).save(tmp_path, simulation=True)
    assert_matches(load(tmp_path), model, randn(2, 5, 3), T([4, 1]))
