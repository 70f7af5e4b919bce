"""What the builder is handed: no layer that need not be there, and no kernel that it cannot build."""

import itertools
import random

import pytest
import torch
from torch import nn

from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers
from tests.backend.lowering.ops.networks import layer_types, randn
from tests.backend.lowering.ops.values import agrees, layers_of
from tests.support import converts


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x.reshape(6, 4).T.reshape(1, 4, 1, 6), 1),
        (lambda x: x.transpose(0, 2).reshape(2, 12).T, 1),
        (lambda x: x[None].transpose(0, 1).flatten().view(2, 3, 4), 0),
        (lambda x: x.permute(1, 2, 0).permute(2, 0, 1), 0),
        (lambda x: x.reshape(6, 4).T.flatten(), 2),
    ],
)
def test_shuffles_are_merged(function, count):
    m = exactly(lambda x: function(x) + 1, numbers(2, 3, 4))
    assert layer_types(m).count("SHUFFLE") == count


def shuffled(x):
    """Random runs of reshapes and permutations, with some of the steps between as results too."""
    pick, results = random.Random(0), []
    for _ in range(30):
        y = x
        for step in pick.choices(["permute", "permute", "unsqueeze", "flatten", "restore", "keep"], k=6):
            if step == "permute":
                y = y.permute(pick.sample(range(y.ndim), y.ndim))
            elif step == "unsqueeze":
                y = y.unsqueeze(pick.randint(0, y.ndim))
            elif step == "flatten":
                y = y.flatten(*sorted(pick.choices(range(y.ndim), k=2)))
            elif step == "restore":
                y = y.reshape(x.shape)
            else:
                results.append(y.flip(0))
        results.append(y)
    return results


@pytest.mark.parametrize("dtype", DTYPES)
def test_merged_shuffles_keep_the_order(dtype):
    exactly(shuffled, numbers(2, 3, 1, 2, dtype=dtype))


def test_merged_shuffles_of_dynamic_sizes():
    at_every_size(shuffled, lambda n: [numbers(n, 3, 1, 2)], [1, 2, 3, 5])


def test_attention_has_no_shuffle_after_a_shuffle():
    m = converts(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), randn(1, 5, 16))
    shuffles = [layer for layer in layers_of(m) if layer.kind == "SHUFFLE"]
    assert shuffles and not any(a.outputs[0] in b.inputs for a, b in itertools.product(shuffles, repeat=2))


def test_a_mask_made_like_an_input_is_a_constant():
    def masked(x):
        mask = x.new_zeros(4, 4)
        mask[1:, :2] = 3
        return x + (mask + torch.ones_like(x) * torch.full_like(x, 2) + torch.arange(4).expand_as(x))

    assert len(layers_of(exactly(masked, numbers(4, 4)))) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_chain_of_slices_builds(dtype):
    """Fused whole, each link would double the time to build."""
    at_every_size(lambda x: torch.diff(x, n=30), lambda n: [numbers(2, n, dtype=dtype)], [31, 35, 40])


def test_a_long_chain_of_tiny_products_builds():
    def orthogonalized(x):
        for _ in range(20):
            x = 1.5 * x - 0.5 * x @ x.mT @ x
        return x

    converts(orthogonalized, randn(8, 3, 3) / 4)


@pytest.mark.parametrize("side", [2, 4, 6])
def test_a_long_chain_of_tiny_sums_builds(side):
    def sinkhorn(x):
        for axis in (-1, -2) * 10:
            x = x / x.sum(axis, keepdim=True)
        return x

    converts(sinkhorn, randn(8, side, side).exp())


@pytest.mark.parametrize(
    "read_out",
    [lambda steps: torch.stack(steps).mean(0), lambda steps: steps[-1].softmax(-1)],
    ids=["every step", "the last step"],
)
def test_a_reduction_after_a_pointwise_recurrence_builds(read_out):
    """Each step reads the state twice, which doubles the paths that the builder would follow."""

    def recurrence(x):
        steps = [x[0]]
        for item in x.unbind():
            steps.append(steps[-1] * steps[-1].sigmoid() + item)
        return read_out(steps)

    at_every_size(recurrence, lambda n: [randn(40, n, 8)], [1, 2, 3], tolerance=1e-5)


def test_a_reduction_after_a_long_series_builds():
    converts(lambda x: torch.special.i1e(x).sum(1) + torch.special.bessel_j0(x).sum(1), randn(4, 16))


def test_a_deep_residual_stream_is_left_whole():
    def residual(x, weight):
        for _ in range(70):
            x = (x + x @ weight).tanh()
        return x

    assert "REDUCE" not in layer_types(converts(residual, randn(2, 8), randn(8, 8) / 30))


def test_ending_a_kernel_changes_no_value():
    def shifted(x):
        for _ in range(8):
            x = torch.where(x[:-1] == 7, x[:-1], x[1:])
        return x, 1 / x

    x = torch.tensor([1.0] * 8 + [-0.0, 0.0, torch.nan, torch.inf, -torch.inf, 1e-30])
    assert "REDUCE" in layer_types(agrees(shifted, x, rtol=0))
