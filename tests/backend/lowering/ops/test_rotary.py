"""A rotary embedding that is written out becomes one layer, and what only resembles it does not."""

import pytest
import torch
from torch import nn

from converter import Input, compare, to_trt
from tests.cases.case import Net
from tests.support import assert_matches, converts

ANGLES = torch.arange(12.0)[:, None] * 0.3 ** torch.arange(4.0)
TWICE = torch.cat([ANGLES, ANGLES], -1)
PAIRED = ANGLES.repeat_interleave(2, -1)
X = torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0))
SHAPES = Input(min=(1, 3, 1, 8), max=(4, 3, 12, 8), example=X)


def turned(x):
    return torch.cat([-x[..., 4:], x[..., :4]], -1)


def rotate(x, angles, turn=turned):
    return x * angles.cos() + turn(x) * angles.sin()


def woven(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def unbound(x):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-imaginary, real], -1).flatten(3)


def selected(x):
    pairs = x.unflatten(-1, (4, 2))
    return torch.stack([-pairs[..., -1], pairs[..., 0]], -1).reshape(x.shape)


def in_pairs(x):
    return (torch.arange(x.shape[2])[:, None] * ANGLES[1]).repeat_interleave(2, -1)


def by_two_axes(x):
    row, column = x[:, :1, :, :1], x[:, :1, :, 1:4]
    return torch.cat([row.repeat_interleave(2, 3), torch.stack([column, column], -1).flatten(-2)], -1)


def computed(x):
    angles = torch.arange(x.shape[2])[:, None] * ANGLES[1] + x.mean((1, 2, 3), keepdim=True)
    return rotate(x, torch.cat([angles, angles], -1))


def count(m):
    return sum(layer.kind == "ROTARY_EMBEDDING" for engine in m.engines for layer in engine.network.layers)


@pytest.mark.parametrize(
    "model",
    [
        computed,
        lambda x: rotate(x, TWICE[: x.shape[2]]),
        lambda x: rotate(x, TWICE[torch.arange(x.shape[2]).flip(0)][None, None]),
        lambda x: TWICE[3].sin() * turned(x) + TWICE[3].cos() * x,
        lambda x: rotate(x.transpose(1, 2), TWICE[: x.shape[2], None]),
    ],
)
def test_it_is_one_layer(model):
    m = converts(model, X, shapes=SHAPES)
    assert count(m) == 1
    for shape in (1, 3, 1, 8), (4, 3, 12, 8):
        assert_matches(m, model, torch.randn(shape))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: rotate(x, in_pairs(x), woven),
        lambda x: rotate(x, PAIRED[: x.shape[2]], unbound),
        lambda x: rotate(x, by_two_axes(x), selected),
        lambda x: rotate(x.transpose(1, 2), in_pairs(x)[:, None], woven),
        lambda x: rotate(x.transpose(1, 2), by_two_axes(x).transpose(1, 2), unbound),
    ],
)
def test_neighbours_that_turn_together_are_one_layer_at_a_fixed_shape(model):
    assert count(converts(model, X)) == 1


def test_they_build_after_a_loop():
    def forward(m, x):
        return rotate(m.rnn(x)[0].unflatten(-1, (2, 8)).transpose(1, 2), PAIRED[:5], woven)

    converts(Net(forward, rnn=nn.LSTM(16, 16, batch_first=True)), torch.randn(2, 5, 16))


def test_they_build_between_two_loops_at_a_dynamic_shape():
    def block(x):
        return torch.nn.functional.scaled_dot_product_attention(y := rotate(x, in_pairs(x), woven), y, x)

    converts(lambda x: block(block(x)), X, shapes=Input(min=(2, 3, 1, 8), max=(2, 3, 8192, 8), example=X))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: rotate(x, torch.cat([ANGLES, -ANGLES], -1)[:5]),
        lambda x: rotate(x, torch.cat([x[:, :1, :, :4], x[:, 1:2, :, :4]], -1)),
        lambda x: rotate(x, torch.cat([x[..., :4]] * 2, -1)),
        lambda x: rotate(x, torch.cat([x[:, :1, :, :4]] * 2, -1).roll(1, -1).cumsum(-1)),
        lambda x: rotate(x, TWICE[:5], lambda x: torch.cat([-x[..., :4], x[..., 4:]], -1)),
        lambda x: rotate(x, TWICE[:5], lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1)),
        lambda x: rotate(x, TWICE[:5], lambda x: turned(x * 2)),
        lambda x: rotate(x[:1], TWICE[:10].view(2, 1, 5, 8)),
        lambda x: rotate(x, TWICE[:5], woven),
        lambda x: rotate(x, PAIRED[:5]),
        lambda x: rotate(x, x[:, :1, :1, :4].repeat_interleave(2, 3).expand(2, 1, 8, 8).mT[:, :, :5], woven),
        lambda x: rotate(x, in_pairs(x)),
        lambda x: rotate(x, torch.cat([x[:, :1, :, :4]] * 2, -1), woven),
        lambda x: rotate(x, x[:, :1, :1].repeat_interleave(5, 2), woven),
        lambda x: rotate(
            x, torch.cat([x[:, :1, :, :1], in_pairs(x)[None, None, :, :7].expand(2, 1, 5, 7)], -1), woven
        ),
        lambda x: rotate(x, PAIRED[:5], lambda x: torch.stack([-x[..., ::2], x[..., 1::2]], -1).flatten(-2)),
        lambda x: rotate(x, PAIRED[:5], lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -2).flatten(-2)),
    ],
)
def test_near_misses_are_computed_as_written(model):
    assert count(converts(model, X)) == 0


def test_a_table_that_may_be_swapped_is_not_taken_to_repeat():
    model = Net(lambda m, x: rotate(x, m.angles), angles=nn.Parameter(TWICE[:5].clone())).eval()
    m = to_trt(model, X, swappable=["angles"])
    nn.init.normal_(model.angles)
    m.load_weights(model.state_dict())
    assert_matches(m, model, X)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_it_verifies_in_half_precision_and_layer_by_layer(precision):
    model = Net(lambda m, x: rotate(m.project(x), TWICE[: x.shape[2]]), project=nn.Linear(8, 8)).eval()
    assert count(to_trt(model, SHAPES, precision=precision)) == 1
    assert not compare(model, SHAPES, precision=precision).wrong
