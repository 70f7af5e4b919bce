import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import ConversionError
from tests.backend.lowering.ops.networks import (
    HALF,
    converts_over,
    hide_layers,
    layer_types,
    randn,
    randomized,
)
from tests.support import converts


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.ModuleList(
            [
                nn.BatchNorm2d(6),
                nn.BatchNorm2d(6, affine=False),
                nn.BatchNorm2d(6, track_running_stats=False),
                nn.InstanceNorm2d(6),
                nn.InstanceNorm2d(6, affine=True, eps=0.1),
                nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
                *(nn.GroupNorm(groups, 6) for groups in (1, 2, 6)),
                nn.GroupNorm(3, 6, affine=False),
                nn.LocalResponseNorm(2, alpha=0.5),
            ]
        )
        self.signals = nn.ModuleList(
            [nn.BatchNorm1d(6), nn.InstanceNorm1d(6, affine=True), nn.GroupNorm(2, 6)]
        )
        self.tokens = nn.ModuleList(
            [
                nn.LayerNorm(6),
                nn.LayerNorm(6, bias=False),
                nn.LayerNorm(6, elementwise_affine=False),
                nn.RMSNorm(6),
                nn.RMSNorm(6, 0.1, False),
            ]
        )
        self.vectors = nn.ModuleList([nn.BatchNorm1d(6), nn.GroupNorm(2, 6), nn.LayerNorm(6)])

    def forward(self, x):
        inputs = (x, x.flatten(2), x.permute(0, 2, 3, 1), x[:, :, 0, 0])
        return [norm(y) for norms, y in zip(self.children(), inputs) for norm in norms]


@pytest.mark.parametrize("options", [{}, HALF])
@pytest.mark.parametrize("hidden", [(), ("normalization_v2",)])
def test_norms(options, hidden, monkeypatch):
    hide_layers(monkeypatch, *hidden)
    converts(randomized(Norms()), randn(2, 6, 3, 5) * 2 + 1, **options)


@pytest.mark.parametrize("hidden", [(), ("normalization_v2",)])
def test_norms_at_dynamic_sizes(hidden, monkeypatch):
    hide_layers(monkeypatch, *hidden)
    converts_over(randomized(Norms()), (2, 6, 3, 5), (1, 6, 2, 2), (3, 6, 7, 6))


def test_weights_may_be_inputs():
    def fn(x, w, b, v):
        return (
            F.batch_norm(x, b, v, w, b),
            F.instance_norm(x, weight=w, bias=b),
            F.group_norm(x, 2, w, b),
            F.group_norm(x, 2, None, b),
            F.layer_norm(x, [4], w, b),
            F.layer_norm(w, [4], None, b),
            F.rms_norm(x, [4], w),
            torch.native_layer_norm(x, [4], w, b, 0.1),
        )

    converts(fn, randn(2, 4, 3, 4), randn(4), randn(5)[1:], randn(4).abs())


def test_normalized_axes_may_be_dynamic():
    converts_over(lambda x: (F.layer_norm(x, x.shape[1:]), F.rms_norm(x, x.shape[2:])), (2, 3, 4), (1, 2, 9))


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)])
def test_norms_are_one_layer(norm):
    assert set(layer_types(converts(norm, randn(2, 4, 3, 4)))) == {"CONSTANT", "NORMALIZATION"}


def test_statistics_beyond_half_precision():
    norm = nn.BatchNorm1d(2)
    norm.running_var.copy_(torch.tensor([1e6, 4e6]))
    converts(norm, randn(3, 2) * 1000, **HALF)
    converts(nn.RMSNorm(8), randn(3, 8) * 1000, **HALF)


def test_updating_statistics_is_refused():
    with pytest.raises(ConversionError, match="running statistics"):
        converts(lambda x, m, v: F.batch_norm(x, m, v, training=True), randn(3, 2), randn(2), torch.ones(2))


@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3), (2, 3, 4)])
def test_softmax(shape):
    def fn(x):
        return [f(x, dim) for f in (F.softmax, F.log_softmax, F.softmin) for dim in (0, -1)]

    converts(fn, randn(*shape) * 100)


def test_softmax_of_masked_rows_and_integers():
    x = torch.tensor([[0, -math.inf, 1], [-math.inf] * 3, [math.nan, 0, 1]])
    converts(lambda x: (x.softmax(1), x.log_softmax(1), torch._safe_softmax(x, 1)), x)
    converts(lambda n: n.softmax(0, torch.float32), torch.arange(4))
