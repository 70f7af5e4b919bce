"""The proof that rows are independent must agree with what the model computes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from converter.capture import capture
from converter.core.spec import Input
from converter.passes import rows

TABLE = torch.randn(16, 4, 6)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def heads(x):
    q = x.view(x.shape[0], 4, 2, 3).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)


def sequence_first(x):
    flat = x.transpose(0, 1).reshape(-1, 6).tanh()
    return flat.view(4, -1, 6).transpose(0, 1)


INDEPENDENT = {
    "convolutional": nn.Sequential(
        nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8, 2)
    ),
    "attention": heads,
    "shuffled channels": nn.ChannelShuffle(2),
    "nearest-exact": nn.Upsample(scale_factor=2, mode="nearest-exact"),
    "class token": lambda x: torch.cat([TABLE[:1, :1].expand(x.shape[0], -1, -1), x], 1)[:, 0],
    "folded into the batch": lambda x: F.layer_norm(x.reshape(-1, 6), [6]).softmax(-1).view_as(x),
    "each row's own": lambda x: x[torch.arange(x.shape[0])[:, None], x[:, :2, 0].gt(0).long()],
    "repeated queries": lambda x: x + TABLE[:1].repeat(x.shape[0], 1, 1),
    "a grid made beside it": lambda x: x * x.new_full((4, 1), 8.0),
    "sequence first": sequence_first,
    "products": lambda x: (x @ x.transpose(1, 2)).chunk(2, 1)[1].mean((1, 2)),
}
MIXED = {
    "centred": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "flipped": lambda x: x.flip(0),
    "rolled flat": lambda x: x.roll(1),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "scaled by the batch": lambda x: x / x.shape[0],
    "filled with the batch": lambda x: x + torch.full(x.shape, x.shape[0]),
    "by position": lambda x: x + TABLE[: x.shape[0]],
    "numbered": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "looked up by number": lambda x: x + TABLE[torch.arange(x.shape[0])],
    "the next row": lambda x: x[torch.arange(x.shape[0]) - 1],
    "a row chosen by the data": lambda x: x[-x[:, 0, 0].abs().gt(0).long()],
    "only the numbers": lambda x: torch.arange(x.shape[0]).unsqueeze(1),
    "numbers by number": lambda x: (numbers := torch.arange(x.shape[0]))[numbers],
    "first row": lambda x: x + x[:1],
    "similarities": lambda x: (x[:, 0] @ x[:, 0].T) @ x[:, 1],
    "attention across rows": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(
        0, 1
    ),
    "reshaped, not transposed": lambda x: x.reshape(4, -1, 6).transpose(0, 1),
    "unfolded wrongly": lambda x: x.transpose(0, 1).reshape(-1, 6).view(-1, 4, 6),
    "two layouts": lambda x: (x.reshape(-1, 6) + x.transpose(0, 1).reshape(-1, 6)).view_as(x),
    "pooled across rows": lambda x: F.avg_pool1d(x.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1),
    "tiled": lambda x: x.repeat(2, 1, 1).view(-1, 8, 6),
    "doubled": lambda x: torch.cat([x, x]).view(-1, 8, 6),
}


@pytest.mark.parametrize("name", INDEPENDENT | MIXED)
def test_the_proof_agrees_with_the_numbers(name):
    function = (INDEPENDENT | MIXED)[name]
    model = Lambda(function).eval()
    x = torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(0))
    unmixed = torch.allclose(model(x), torch.cat([model(x[:2]), model(x[2:])]), atol=1e-5)
    proven = rows.why_dependent(capture(model, Input(min=(1, 4, 6), max=(8, 4, 6))).graph) is None
    assert proven == unmixed == (name in INDEPENDENT)


def test_a_fixed_batch_proves_nothing():
    assert rows.why_dependent(capture(nn.ReLU().eval(), (2, 4)).graph) == ""
