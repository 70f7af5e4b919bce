"""Small models, and ways to look inside what they were converted to."""

import torch
from torch import nn

SHAPE = (2, 3, 12, 12)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x):
        return (self.bn(self.conv2(self.conv1(x).relu())) + x).relu()


class Net(nn.Module):
    def __init__(self, width=8, inputs=3):
        super().__init__()
        self.stem, self.block = nn.Conv2d(inputs, width, 3, padding=1), Block(width)
        self.last, self.head = nn.Conv2d(width, width, 1), nn.Linear(width, 10)
        self.eval()

    def forward(self, x):
        return self.head(self.last(self.block(self.stem(x).relu())).mean((2, 3)))


class Loud(nn.Module):
    """Passes 65,504 in `up`, and is back in range after `norm`."""

    def __init__(self, gain=2e5):
        super().__init__()
        self.first, self.up, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        self.last = nn.Linear(16, 4)
        self.first.weight.data *= 100
        self.up.weight.data *= gain / 100
        self.eval()

    def forward(self, x):
        return self.last(self.norm(self.up(self.first(x))))


def batches(shape=SHAPE, count=3):
    return [torch.randn(shape) for _ in range(count)]


def layers(m, kind):
    return [layer for engine in m.engines for layer in engine.network.layers if layer.kind == kind]


def maker(m, wire):
    """The layer that makes a tensor, not counting reshapes."""
    layer = next(layer for e in m.engines for layer in e.network.layers if wire in layer.outputs)
    return maker(m, layer.inputs[0]) if layer.kind == "SHUFFLE" else layer


def dtypes(m, kind):
    return [layer.outputs[0].dtype for layer in layers(m, kind)]


def off_by(m, model, *args):
    """The simulated output's distance from the model's, relative to its size."""
    with torch.no_grad():
        got, want = m.simulate(*args).float(), model(*args).float()
    return float((got - want).norm() / want.norm())
