"""The builder's list of kernels, and the work that it shows the lowering to have saved."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import Input, load, to_trt
from converter.core.kernels import by_module
from tests.backend.lowering.ops.networks import randn, randomized
from tests.cases.case import Fn, Net
from tests.support import converts

HALF = {"precision": "fp16", "io_dtype": "fp16", "target": "sm86"}


def kernels(model, shapes, **options):
    model = model if isinstance(model, nn.Module) else Fn(model)
    return to_trt(model.eval(), shapes, **HALF | options).report.kernels


def largest_fp32(found):
    """The most elements of an fp32 tensor that a kernel writes."""
    results = (result for kernel in found for result in kernel.results if result.startswith("float32"))
    return max((math.prod(map(int, re.findall(r"\d+", result)[1:])) for result in results), default=0)


def two_layers():
    return nn.Sequential(nn.Linear(64, 256, bias=False), nn.ReLU(), nn.Linear(256, 32, bias=False)).eval()


def test_each_launch_has_its_modules_bytes_and_arithmetic():
    first, second = kernels(two_layers(), (48, 64))
    assert (first.modules[0], second.modules) == ("0", ("2",)) and "1" in first.modules
    assert first.written_bytes == 48 * 256 * 2 and first.flops == 2 * 48 * 64 * 256
    assert second.read_bytes == pytest.approx((48 + 32) * 256 * 2, abs=64)
    assert [cost.module for cost in by_module([second, first])] == ["0", "2"]


def test_dynamic_sizes_count_at_opt():
    fixed = kernels(two_layers(), (48, 64))
    dynamic = kernels(two_layers(), Input(min=(1, 64), opt=(48, 64), max=(900, 64)))
    assert sum(k.bytes for k in dynamic) == pytest.approx(sum(k.bytes for k in fixed), rel=0.01)
    assert sum(k.flops for k in dynamic) == sum(k.flops for k in fixed)


def test_the_list_is_printed_saved_and_cached(tmp_path):
    model = Net(lambda m, x: m.layers(x).sin(), layers=two_layers()).eval()
    m, again = (to_trt(model, (4, 64), cache=tmp_path / "cache") for _ in range(2))
    m.save(tmp_path / "out")
    assert m.report.kernels == again.report.kernels == load(tmp_path / "out").report.kernels
    assert re.search(rf"kernels +{len(m.report.kernels)} launches, .* read and written", str(m.report))
    assert any(line.startswith("test_kernels.py:") for k in m.report.kernels for line in k.lines)
    assert "tf32=True" in str(m.report) and "tf32=True" not in str(to_trt(model, (4, 64), tf32=True).report)


def test_kernels_in_a_loop_are_marked():
    found = kernels(nn.GRU(16, 16), Input(min=(2, 1, 16), max=(40, 1, 16)))
    assert {kernel.looped for kernel in found} == {True, False}


def channels_last(m, x):
    return m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def in_windows(m, x):
    rows = m.norm(x.permute(0, 2, 3, 1)).roll(2, 1).unflatten(1, (2, -1)).transpose(1, 3)
    return m.mix(rows).flatten(2, 3).permute(0, 3, 1, 2)


NORMS = {
    "group": lambda: nn.GroupNorm(8, 32),
    "instance": lambda: nn.InstanceNorm2d(32, affine=True),
    "channels": lambda: Net(channels_last, norm=nn.LayerNorm(32)),
    "windows": lambda: Net(in_windows, norm=nn.LayerNorm(32), mix=nn.Linear(32, 32)),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_writes_no_image_in_fp32(norm, batch):
    norm = randomized(NORMS[norm]())
    model = nn.Sequential(nn.Conv2d(8, 32, 3), norm, nn.SiLU(), nn.Conv2d(32, 8, 3))
    assert largest_fp32(kernels(model, (batch, 8, 66, 66))) < 32 * 64 * 64 // 4


def test_statistics_in_fp32_survive_values_whose_squares_overflow():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 1))
    converts(model, randn(2, 4, 16, 16) * 2000, precision="fp16", tolerance=5e-3)


@pytest.mark.parametrize("pool", [nn.AdaptiveAvgPool2d(1), Fn(lambda x: x.mean((-1, -2), keepdim=True))])
def test_squeeze_and_excitation_copies_no_image(pool):
    def excite(m, x):
        y = m.depthwise(m.widen(x).relu()).relu()
        return m.narrow(y * m.gate(m.pool(y)).sigmoid())

    layers = {"widen": nn.Conv2d(24, 72, 1), "depthwise": nn.Conv2d(72, 72, 5, 2, 2, groups=72)}
    model = Net(excite, **layers, pool=pool, gate=nn.Conv2d(72, 72, 1), narrow=nn.Conv2d(72, 40, 1))
    writers = [k for k in kernels(model, (1, 24, 56, 56)) if k.written_bytes == 72 * 28 * 28 * 2]
    assert len(writers) == 2  # the convolution, and the product with the gate


def test_a_frozen_batch_norm_joins_its_convolution():
    scale, shift = randn(1, 16, 1, 1), randn(16, 1, 1)

    def frozen(m, x):
        return (m.conv(x) * scale + shift).relu()

    conv, shape = nn.Conv2d(16, 16, 3, bias=False), (2, 16, 20, 20)
    assert len(kernels(Net(frozen, conv=conv), shape)) == len(kernels(conv, shape))
    for layer in (conv, nn.ConvTranspose2d(16, 16, 2, groups=2)):
        converts(Net(frozen, conv=layer), randn(*shape))
        converts(Net(lambda m, x: torch.add(shift, m.conv(x), alpha=3), conv=layer), randn(*shape))


def test_grouped_keys_and_values_are_not_copied():
    def repeated(q, k, v, real):
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).reshape(q.shape[0], 8, -1, 64) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, real[:, None, None])

    inputs = [randn(2, 8, 3, 64), randn(2, 2, 512, 64), randn(2, 2, 512, 65)[..., 1:], randn(2, 512) > 0]
    converts(repeated, *inputs)
    assert max(kernel.written_bytes for kernel in kernels(repeated, inputs)) <= inputs[1].half().nbytes


def causal(q, k, v):
    position = torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, position <= position[:, None])


def test_only_a_mask_that_can_hide_a_row_is_guarded():
    def strictly_before(q, k, v):
        position = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, position < position[:, None])

    heads = [Input(min=(2, 4, 2, 64), max=(2, 4, 300, 64), axes={2: "tokens"})] * 3
    plain, guarded = (kernels(fn, heads) for fn in (causal, strictly_before))
    assert "Sele" not in plain[-1].name and "Sele" in guarded[-1].name


@pytest.mark.parametrize("tokens", [2, 8, 16, 200])
def test_a_long_mask_is_not_stored_whatever_opt_is(tokens):
    def padded(x, real):
        position = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, (position <= position[:, None]) & real[:, None, None])

    shapes = [
        Input(min=(1, 2, 1, 32), opt=(1, 2, tokens, 32), max=(1, 2, 16384, 32), axes={2: "tokens"}),
        Input(min=(1, 1), opt=(1, tokens), max=(1, 16384), dtype=torch.bool, axes={1: "tokens"}),
    ]
    report = to_trt(Fn(padded).eval(), shapes, verify=False, **HALF).report
    assert report.activation_bytes < 16384**2 / 8


def test_cumulative_layers_of_one_tensor_differ_in_their_inputs():
    """Standard TensorRT merges those that do not, whatever their axes."""
    m = converts(lambda x: [x.cumsum(axis) for axis in range(3)], randn(4, 4, 4))
    layers = [layer for layer in m.engines[0].network.layers if layer.kind == "CUMULATIVE"]
    assert len({layer.sources[0].shape for layer in layers}) == 3
