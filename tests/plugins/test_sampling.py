"""RoIAlign and deformable convolution against torchvision."""

import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d, MultiScaleRoIAlign, RoIAlign, deform_conv2d, roi_align

from converter import Input, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches, converts

ROIS = torch.tensor(
    [
        [0, 1.3, 2.1, 17.9, 12.4],
        [1, 0, 0, 22, 18],  # the whole image
        [1, -9, -7, 6, 5],  # partly outside
        [0, 15, 11, 40, 33],
        [1, 50, 50, 60, 60],  # wholly outside
        [0, 4, 4, 4, 4],  # empty
        [1, 9, 8, 3, 2],  # inverted
        [0, 3.2, 1, 3.5, 16],  # thinner than a pixel
    ]
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("aligned", "ratio"), [(False, -1), (True, 0), (True, 2), (False, 1), (False, 3)])
def test_roi_align(aligned, ratio):
    model = Fn(lambda x, rois: roi_align(x, rois, (3, 2), 0.5, ratio, aligned))
    converts(model, torch.randn(2, 3, 9, 11), ROIS, tolerance=1e-6)


class RoIHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.classify = RoIAlign(2, 0.5, -1, aligned=True), nn.Linear(12, 5)

    def forward(self, features, rois):
        return self.classify(self.pool(features, rois).flatten(1))


@pytest.mark.slow
def test_an_roi_head_with_every_size_dynamic():
    model = RoIHead().eval()
    shapes = [Input(min=(2, 3, 2, 2), max=(4, 3, 12, 12)), Input(min=(1, 5), max=(16, 5), example=ROIS)]
    m = to_trt(model, shapes)
    assert len(m.engines) == 1
    assert_matches(m, model, torch.randn(3, 3, 7, 10), ROIS[2:5])


def test_boxes_given_only_as_a_shape_are_checked_on_valid_ones():
    assert to_trt(RoIHead().eval(), [(1, 3, 9, 9), (50, 5)]).report.verification.notes == ()


def test_boxes_as_a_list_and_in_fp16():
    model = Fn(lambda x, a, b: roi_align(x, [a, b], 2, 1.0, 2))
    far = torch.tensor([3000.3, 0, 3000.3, 0])  # which fp16 would move by a pixel
    args = torch.randn(2, 2, 9, 3040), ROIS[:3, 1:] + far, ROIS[3:, 1:] + far
    converts(model, *args, precision="fp16", tolerance=2e-3)


def test_multiscale_roi_align():
    pool = MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=12, canonical_level=2)
    model = Fn(lambda fine, coarse, boxes: pool({"fine": fine, "coarse": coarse}, [boxes], [(32, 32)]))
    converts(model, torch.randn(1, 2, 16, 16), torch.randn(1, 2, 8, 8), ROIS[:6, 1:], tolerance=1e-6)


@pytest.mark.parametrize(
    ("groups", "offset_groups", "masked", "options"),
    [
        (1, 1, False, {}),
        (2, 3, True, {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        (6, 2, True, {"padding": 1, "dilation": (2, 1)}),
    ],
)
def test_deform_conv2d(groups, offset_groups, masked, options):
    x, weight, bias = torch.randn(2, 6, 7, 8), torch.randn(12, 6 // groups, 3, 2), torch.randn(12)
    size = torch.conv2d(x, weight, groups=groups, **options).shape[2:]
    offset, mask = torch.randn(2, offset_groups * 12, *size) * 3, torch.rand(2, offset_groups * 6, *size)
    offset[0, :, 0], offset[1, :, 1, 1] = offset[0, :, 0].round(), 1e12

    def model(x, offset, weight, mask):
        return deform_conv2d(
            x, offset, weight, bias if masked else None, mask=mask if masked else None, **options
        )

    converts(model, x, offset, weight, mask, tolerance=1e-6)


class DeformableBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.guide, self.conv = nn.Conv2d(4, 27, 3, 2, 1), DeformConv2d(4, 6, 3, 2, 1)
        self.norm = nn.BatchNorm2d(6)

    def forward(self, x):
        offset, mask = self.guide(x).split([18, 9], 1)
        return self.norm(self.conv(x, offset, mask.sigmoid())).relu()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_a_deformable_block_with_dynamic_sizes(precision, tolerance):
    model = DeformableBlock().eval()
    m = to_trt(model, Input(min=(1, 4, 3, 3), max=(3, 4, 16, 16)), precision=precision)
    assert len(m.engines) == 1
    assert_matches(m, model, torch.randn(2, 4, 9, 14), tolerance=tolerance)
