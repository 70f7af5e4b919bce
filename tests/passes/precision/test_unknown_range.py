"""Half precision that is chosen from shapes alone is still right on large inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import box_iou

from converter import Input, to_trt
from tests.cases.case import Fn, Net
from tests.support import assert_matches

T = torch.tensor
pytestmark = pytest.mark.parametrize("precision", ["fp16", "bf16"])


@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
def test_a_model_without_products(precision):
    boxes = T([[0.0, 0, 400, 300], [100, 50, 500, 350]])
    m = to_trt(Fn(box_iou).eval(), [(2, 4), (2, 4)], precision=precision)
    assert_matches(m, box_iou, boxes, boxes.flip(0), tolerance=1e-6)


@pytest.mark.parametrize(
    ("fn", "given", "large"),
    [
        (lambda m, x: m.a((x - m.mean) / m.std), (2, 4), 15_000 + torch.arange(8.0).view(2, 4) * 10_000),
        (lambda m, x: m.a(x[:, 2:] - x[:, :4]), (2, 6), 80_000 + torch.arange(12.0).view(2, 6)),
        (lambda m, n: m.a(n.float() / 1000), Input((2, 4), dtype=torch.int64), torch.full((2, 4), 70_000)),
        (lambda m, x: m.a(x.log1p()) * x, Input(example=torch.rand(2, 4)), torch.full((2, 4), 9e4)),
    ],
)
def test_arithmetic_before_the_first_product_and_after_the_last(fn, given, large, precision):
    model = Net(fn, a=nn.Linear(4, 4), mean=T(5000.0), std=T(2000.0)).eval()
    m = to_trt(model, given, precision=precision)
    assert_matches(m, model, large, tolerance=2e-2)
    assert m.report.matrix_flops == {precision: 1.0}


def written_out(m, x, mask):
    q, k, v = m.qkv(x).chunk(3, -1)
    return m.out((q @ k.mT / 4 + mask).softmax(-1) @ v)


def fused(m, x, mask):
    return m.out(F.scaled_dot_product_attention(*m.qkv(x)[:, None].chunk(3, -1), mask[:, None])[:, 0])


@pytest.mark.parametrize("fn", [written_out, fused])
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_a_mask_input_that_hides_a_whole_row(fn, hidden, precision):
    model = Net(fn, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16)).eval()
    m = to_trt(model, [(1, 5, 16), (1, 5, 5)], precision=precision)
    mask = torch.full((1, 5, 5), hidden).triu(0)
    assert_matches(m, model, torch.randn(1, 5, 16), mask, tolerance=2e-2)
