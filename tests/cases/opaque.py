"""Operators that no rule converts."""

import torch
from torch import nn


@torch.library.custom_op("opaque::warp", mutates_args=())
def warp(x: torch.Tensor, strength: float) -> torch.Tensor:
    flat = x.view(-1)  # like many hand-written kernels, it needs a contiguous tensor
    return (flat + strength * flat.sin()).view(x.shape)


@warp.register_fake
def _(x, strength):
    return x.new_empty(x.shape)


class Bend(nn.Module):
    def forward(self, x):
        return warp(x.contiguous(), 0.5)


class ThreeUnsupported(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.bend = nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), Bend()

    def forward(self, x):
        x = self.layers[1](self.bend(self.layers[0](x)))
        x = self.layers[2](x + torch.special.airy_ai(x))
        return self.layers[3](torch.igamma(y := x[:, 0].exp(), y))
