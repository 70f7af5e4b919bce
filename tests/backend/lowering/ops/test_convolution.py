import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import ConversionError
from tests.backend.lowering.ops.exact import at_every_size
from tests.backend.lowering.ops.networks import HALF, converts_over, randn, randomized
from tests.support import converts

LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (2, 4, 9)),
    "1d unbatched": (lambda: nn.Conv1d(4, 6, 4, padding="same", bias=False), (4, 9)),
    "2d depthwise": (lambda: nn.Conv2d(4, 8, (3, 2), (2, 1), (1, 3), groups=4), (2, 4, 7, 6)),
    "2d reflected": (lambda: nn.Conv2d(4, 2, 3, padding=2, padding_mode="reflect"), (1, 4, 5, 6)),
    "3d": (lambda: nn.Conv3d(4, 6, (1, 2, 3), (1, 2, 1), 1, (1, 1, 2), 2), (2, 4, 3, 5, 6)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 3, 1, 2, groups=2), (2, 4, 5)),
    "transposed dilated": (lambda: nn.ConvTranspose2d(4, 2, 3, 1, 1, 1, dilation=2), (4, 5, 4)),
    "transposed both": (
        lambda: nn.ConvTranspose2d(4, 6, 3, (2, 3), (1, 0), (1, 2), 2, True, 2),
        (2, 4, 5, 4),
    ),
    "transposed 3d": (
        lambda: nn.ConvTranspose3d(4, 2, 2, 2, (0, 1, 2), 1, dilation=(1, 2, 3)),
        (1, 4, 2, 3, 4),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_convolutions(name):
    make, shape = LAYERS[name]
    converts(make(), randn(*shape))


@pytest.mark.parametrize("name", LAYERS)
def test_weights_may_be_inputs(name):
    make, shape = LAYERS[name]
    layer = make()
    weights = {key: value.detach() for key, value in layer.named_parameters()}

    def fn(x, *given):
        return torch.func.functional_call(layer, dict(zip(weights, given)), (x,))

    converts(fn, randn(*shape), *weights.values())


@pytest.mark.parametrize("options", [{}, HALF])
def test_dynamic_batch_and_image(options):
    model = nn.Sequential(LAYERS["2d depthwise"][0](), nn.ConvTranspose2d(8, 2, 3, 2, 0, 1, dilation=2))
    converts_over(randomized(model), (2, 4, 7, 6), (1, 4, 1, 1), (3, 4, 12, 9), **options)


def test_dynamic_length():
    model = nn.Sequential(LAYERS["1d"][0](), nn.ConvTranspose1d(6, 2, 4, 2, 1))
    converts_over(model, (2, 4, 9), (1, 4, 1), (3, 4, 20))


def test_empty_batch():
    converts(nn.Conv2d(2, 3, 3), randn(0, 2, 5, 5))


def test_dynamic_channels_are_refused():
    with pytest.raises(ConversionError, match="fixed"):
        converts_over(lambda x: F.conv1d(x, x), (2, 3, 4), (2, 5, 4))


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_a_group_for_each_sample_of_a_dynamic_batch(convolve):
    def fn(x, kernels):
        batch, kernels = x.shape[0], kernels if convolve is F.conv1d else kernels.transpose(1, 2)
        bias = x[:, 0, :4].flatten()
        return convolve(x.flatten(0, 1)[None], kernels.flatten(0, 1), bias, 2, groups=batch).view(
            batch, 4, -1
        )

    at_every_size(fn, lambda n: [randn(n, 3, 7), randn(n, 4, 3, 2)], [1, 2, 5], tolerance=1e-5)
