import itertools

import pytest
import torch
import torch.nn.functional as F

from converter import to_trt
from tests.backend.lowering.ops.exact import at_every_size, exactly, numbers
from tests.backend.lowering.ops.networks import HALF, converts_over, layer_types, randn
from tests.cases.case import Fn
from tests.support import assert_matches, converts

TARGETS = [{"size": n} for n in (1, 3, 5, 14)] + [
    {"scale_factor": s} for s in (0.5, 0.6, 1.05, 1.7, 2, 2.1, 3)
]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area"])
@pytest.mark.parametrize("shape", [(2, 2, 6), (1, 2, 5, 6), (1, 1, 3, 5, 4), (1, 1, 19, 130)])
def test_without_interpolation(mode, shape):
    converts(lambda x: [F.interpolate(x, mode=mode, **target) for target in TARGETS], randn(*shape))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_in_float32(mode):
    sizes = [2 * 41, 2 * 47, 82 * 2, 37, 49]

    def fn(x):
        return [F.interpolate(x[..., :n], size, mode=mode) for n in (2, 14, 26) for size in sizes]

    converts(fn, randn(1, 1, 26), tolerance=0)


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("linear", (2, 2, 6)),
        ("bilinear", (1, 2, 5, 6)),
        ("bicubic", (1, 2, 5, 6)),
        ("trilinear", (1, 1, 3, 5, 4)),
    ],
)
@pytest.mark.parametrize("corners", [False, True])
def test_interpolation(mode, shape, corners):
    converts(
        lambda x: [F.interpolate(x, mode=mode, align_corners=corners, **t) for t in TARGETS], randn(*shape)
    )


@pytest.mark.parametrize(
    ("mode", "corners"),
    [*itertools.product(["bilinear", "bicubic"], [False, True])]
    + [("lanczos", False)] * hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"),
)
def test_antialiasing(mode, corners):
    def fn(x):
        return [F.interpolate(x, mode=mode, align_corners=corners, antialias=True, **t) for t in TARGETS]

    converts(fn, randn(1, 2, 5, 23))


@pytest.mark.parametrize("options", [{}, pytest.param(HALF, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "mode",
    ["nearest", "bilinear"]
    + [pytest.param(mode, marks=pytest.mark.slow) for mode in ("nearest-exact", "bicubic", "antialias")],
)
def test_dynamic_images(mode, options):
    how = {"mode": "bicubic", "antialias": True} if mode == "antialias" else {"mode": mode}

    def fn(x):
        targets = [{"size": (4, 9)}, {"scale_factor": 2}, {"scale_factor": 1.7}, {"scale_factor": 0.5}]
        return [F.interpolate(x, **how, **t) for t in targets], F.interpolate(
            x[..., 1:, ::2], x.shape[2:], **how
        )

    converts_over(fn, (2, 2, 7, 8), (1, 2, 2, 3), (3, 2, 20, 13), **options)


def test_doubling_is_one_layer():
    assert layer_types(converts(lambda x: F.interpolate(x, scale_factor=2), randn(1, 2, 3, 4))) == ["RESIZE"]


@pytest.mark.parametrize("mode", ["nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "size",
    [lambda n: round(n * 1.3), lambda n: n - n // 2, lambda n: n + -n % 8, lambda n: n - n % 4],
    ids=["round", "difference", "up to a multiple", "down to a multiple"],
)
def test_dynamic_sizes_with_a_difference_in_them(mode, size):
    weight = randn(4, 2, 3, 3)

    def fn(x):
        return F.conv2d(F.interpolate(x, [size(n) for n in x.shape[2:]], mode=mode), weight, padding=1)

    converts_over(fn, (1, 2, 15, 25), (1, 2, 8, 8), (1, 2, 256, 256), (1, 2, 35, 9))


def test_bytes():
    x = (randn(1, 3, 5, 6).abs() * 60).to(torch.uint8)
    converts(lambda x: F.interpolate(x, (7, 4)), x)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_interpolated_to_the_last_bit(mode, smooth):
    def resized(x):
        given = [{"size": (7, 40)}, {"size": (1, 3), "align_corners": True}, {"scale_factor": (1.7, 0.3)}]
        return [F.interpolate(x, mode=mode, antialias=smooth, **each) for each in given]

    def frame(n):
        return [numbers(1, 3, 9, n, dtype=torch.uint8, below=256)]

    exactly(resized, *frame(23))
    at_every_size(lambda x: F.interpolate(x, (5, 16), mode=mode, antialias=smooth), frame, [1, 7, 16, 211])


def test_torchvision_resizes_a_frame_of_bytes():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    model = v2.Compose([v2.Resize((24, 24)), v2.ToDtype(torch.float32, scale=True)]).eval()
    frame = numbers(2, 3, 45, 80, dtype=torch.uint8, below=256)
    assert_matches(to_trt(Fn(model).eval(), frame), model, frame, tolerance=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode):
    def fn(x, grid):
        flags = itertools.product(["zeros", "border", "reflection"], [False, True])
        return [F.grid_sample(x, grid, mode, *f) for f in flags]

    converts(fn, randn(2, 3, 5, 6), randn(2, 4, 7, 2) * 2)
    if mode != "bicubic":
        converts(fn, randn(2, 2, 1, 5, 6), randn(2, 3, 4, 5, 3) * 2)


@pytest.mark.parametrize("corners", [False, True])
def test_affine_grid(corners):
    converts(lambda theta: F.affine_grid(theta, (2, 1, 1, 3, 4), corners), randn(2, 3, 4))

    def warp(x):
        grid = F.affine_grid(x[:, 0, :2, :3], x.shape, corners)
        return grid, F.grid_sample(x, grid, align_corners=corners)

    converts_over(warp, (2, 2, 5, 6), (1, 2, 2, 3), (3, 2, 9, 8))
