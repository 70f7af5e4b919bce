"""Convolution, deconvolution and pooling against loops over NvInfer.h's formulas.

The simulator also checks each shape against the one TensorRT inferred.
"""

import itertools
import math
import random

import pytest
import torch

from .net import Net, configure, same, trt

MODES = ["EXPLICIT_ROUND_DOWN", "EXPLICIT_ROUND_UP", "SAME_UPPER", "SAME_LOWER"]
pytestmark = [pytest.mark.parametrize("mode", MODES), pytest.mark.parametrize("seed", range(8))]


class Window:
    """Random settings for a window that moves along the last axis only."""

    def __init__(self, seed, mode, dilated=True):
        pick = random.Random(seed).randint
        self.generator = torch.Generator().manual_seed(seed)
        self.mode, self.size, self.width, self.stride = mode, pick(6, 9), pick(2, 3), pick(1, 3)
        self.dilation = pick(1, 2) if dilated else 1
        self.before, self.after = pick(0, 1), pick(0, 1)
        self.extent = 1 + self.dilation * (self.width - 1)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def apply(self, layer, **more):
        pads = {"pre_padding": (0, self.before), "post_padding": (0, self.after)}
        mode = getattr(trt.PaddingMode, self.mode)
        return configure(layer, stride_nd=(1, self.stride), **pads, padding_mode=mode, **more)

    def padding(self, total):
        total = max(total, 0)
        shares = {
            "SAME_UPPER": (total // 2, total - total // 2),
            "SAME_LOWER": (total - total // 2, total // 2),
        }
        return shares.get(self.mode, (self.before, self.after))

    def placements(self):
        """For each output, the input positions under the window. Also the end of the padding."""
        before, after = self.padding((self.size - 1) // self.stride * self.stride + self.extent - self.size)
        rounding = math.ceil if self.mode == "EXPLICIT_ROUND_UP" else math.floor
        count = rounding((self.size + before + after - self.extent) / self.stride) + 1
        starts = [i * self.stride - before for i in range(count)]
        return [range(start, start + self.extent, self.dilation) for start in starts], self.size + after


def test_convolution(seed, mode):
    net, w = Net(), Window(seed, mode)
    x, kernel, bias = w.random(2, 4, 1, w.size), w.random(6, 2, 1, w.width), w.random(6)
    if seed % 2:
        layer = net.convolution_nd(net.input(x), 6, (1, w.width), net.weights(kernel), net.weights(bias))
    else:
        layer = net.convolution_nd(net.input(x), 6, (1, w.width), trt.Weights())
        layer.set_input(1, net.const(kernel))
        layer.set_input(2, net.const(bias))
    windows, _ = w.placements()
    expected = bias.reshape(6, 1, 1).repeat(2, 1, 1, len(windows))
    for (i, window), k, c in itertools.product(enumerate(windows), range(6), range(2)):
        for tap, position in enumerate(window):
            if 0 <= position < w.size:
                expected[:, k, 0, i] += x[:, k // 3 * 2 + c, 0, position] * kernel[k, c, 0, tap]
    same(net.run(w.apply(layer, num_groups=2, dilation_nd=(1, w.dilation))), expected, 1e-5)


def test_deconvolution(seed, mode):
    net, w = Net(), Window(seed, mode)
    x, kernel, bias = w.random(2, 4, 1, w.size), w.random(4, 3, 1, w.width), w.random(6)
    layer = net.deconvolution_nd(net.input(x), 6, (1, w.width), net.weights(kernel), net.weights(bias))
    length = (w.size - 1) * w.stride + w.extent
    full = bias.reshape(6, 1, 1).repeat(2, 1, 1, length)
    for i, c, k, tap in itertools.product(range(w.size), range(4), range(3), range(w.width)):
        full[:, c // 2 * 3 + k, 0, i * w.stride + tap * w.dilation] += x[:, c, 0, i] * kernel[c, k, 0, tap]
    before, after = w.padding(w.extent - w.stride)
    y = net.run(w.apply(layer, num_groups=2, dilation_nd=(1, w.dilation)))
    same(y, full[..., before : length - after], 1e-5)


@pytest.mark.parametrize(("kind", "share"), [("MAX", 0), ("AVERAGE", 1), ("MAX_AVERAGE_BLEND", 0.25)])
def test_pooling(seed, mode, kind, share):
    net, w, exclusive = Net(), Window(seed, mode, dilated=False), seed % 2 == 0
    x = w.random(1, 1, 1, w.size)
    layer = net.pooling_nd(net.input(x), getattr(trt.PoolingType, kind), (1, w.width))
    y = net.run(w.apply(layer, average_count_excludes_padding=exclusive, blend_factor=0.25)).flatten()
    windows, end = w.placements()
    for actual, window in zip(y, windows, strict=True):
        if values := [x.flatten()[i] for i in window if 0 <= i < w.size]:
            count = len(values) if exclusive else sum(i < end for i in window)
            same(actual, (1 - share) * max(values) + share * sum(values) / count)
