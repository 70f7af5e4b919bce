import pytest
import torch
from torch import nn

from tests.backend.lowering.ops.networks import HALF, converts_over, randn
from tests.support import converts

LAYERS = {
    "lstm": lambda **how: nn.LSTM(3, 4, **how),
    "projected": lambda **how: nn.LSTM(3, 4, proj_size=2, **how),
    "gru": lambda **how: nn.GRU(3, 4, **how),
    "tanh": lambda **how: nn.RNN(3, 4, **how),
    "relu": lambda **how: nn.RNN(3, 4, nonlinearity="relu", **how),
}


@pytest.mark.parametrize("name", LAYERS)
def test_deep_bidirectional_layers_at_any_size(name):
    model = LAYERS[name](num_layers=2, bidirectional=True, batch_first=name != "gru", dropout=0.5)
    converts_over(model, (2, 5, 3), (1, 1, 3), (4, 9, 3))


@pytest.mark.parametrize("name", LAYERS)
def test_unbatched_and_without_bias(name):
    converts(LAYERS[name](bias=False), randn(40, 3))


@pytest.mark.parametrize("options", [{}, HALF])
def test_initial_states(options):
    x, hidden = randn(5, 2, 3), randn(2, 2, 4)
    converts(nn.GRU(3, 4, bidirectional=True), x, hidden, **options)
    converts(nn.LSTM(3, 4, 2), x, (hidden, hidden.flip(0)), **options)


@pytest.mark.parametrize("width", [1, 16])
def test_one_sequence_of_any_length(width):
    converts_over(nn.GRU(3, width, bidirectional=True), (40, 1, 3), (1, 1, 3))


def test_cells():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTMCell(3, 3)
            self.others = nn.ModuleList([nn.GRUCell(3, 3), nn.RNNCell(3, 3), nn.RNNCell(3, 3, False, "relu")])

        def forward(self, x):
            return self.lstm(x, self.lstm(x)), self.lstm(x[0]), [cell(x, cell(x)) for cell in self.others]

    converts_over(Model(), (2, 3), (1, 3), (5, 3))


def test_the_network_does_not_grow_with_the_sequence():
    short, long = (converts(nn.LSTM(3, 16), torch.randn(length, 2, 3)) for length in (4, 300))
    assert short.report.layers == long.report.layers
