import math

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn

from converter import ConversionError, Input, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches, converts

ROWS = Input(min=(1, 3), opt=(4, 3), max=(8, 3))


def test_sizes_work_as_values():
    def fn(x):
        n = x.shape[0]
        return x / n, x * n**-0.5, torch.arange(n) + n // 2, x + n % 3, x * min(n, 5)

    m = converts(fn, torch.randn(4, 3), shapes=ROWS)
    for n in range(1, 9):
        assert_matches(m, Fn(fn), torch.randn(n, 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.reshape(len(x), -1, 1) * len([1, 2]),
        lambda x: x / math.sqrt(x.shape[0]) + math.sqrt(4) * math.pi,
        lambda x: x / float(x.shape[0]) + isinstance(1, int),
        lambda x: x[: int(x.shape[0] * 0.75) + int("1")],
    ],
    ids=["len", "sqrt", "float", "int"],
)
def test_pythons_own_functions_keep_a_size_dynamic(fn):
    m = converts(fn, torch.randn(4, 3), shapes=ROWS)
    for n in range(1, 9):
        assert_matches(m, Fn(fn), torch.randn(n, 3))
    assert not {"len", "int", "float"} & globals().keys() and math.__class__.__name__ == "module"


def test_a_size_can_be_returned():
    assert to_trt(Fn(lambda x: (x + 1, x.shape[0] * 2)).eval(), ROWS).simulate(torch.ones(3, 3))[1] == 6


def test_a_call_outside_the_range_is_told_the_range():
    with pytest.raises(ConversionError, match=r"1\.\.8"):
        to_trt(nn.ReLU().eval(), ROWS).simulate(torch.ones(9, 3))


@pytest.mark.parametrize("axes", [{0: "batch size"}, None], ids=["named", "found by tracing"])
def test_shared_axes_must_be_equal(axes):
    shape = Input(min=(1, 3), max=(8, 3), axes=axes)
    m = to_trt(Fn(torch.add).eval(), [shape, shape])
    assert_matches(m, Fn(torch.add), torch.randn(5, 3), torch.randn(5, 3))
    with pytest.raises(ConversionError, match=r"same|=="):
        m.simulate(torch.ones(2, 3), torch.ones(3, 3))


def test_axes_of_one_name_need_one_range():
    shapes = [Input(min=(1,), max=(high,), axes={0: "batch"}) for high in (4, 8)]
    with pytest.raises(ConversionError, match="give them one range"):
        to_trt(Fn(torch.add).eval(), shapes)


def test_fixing_a_dynamic_axis_is_reported_with_its_line():
    def fn(x):
        y = x + 1
        return y.reshape(4, 3)

    with pytest.raises(ConversionError, match=r"fixes it at 4 at test_dynamic.*y.reshape\(4, 3\)"):
        to_trt(Fn(fn).eval(), ROWS)


def test_a_skip_connection_accepts_just_the_sizes_that_pytorch_does():
    model = Fn(lambda x: torch.cat([x, F.interpolate(F.max_pool2d(x, 2), scale_factor=2)], 1)).eval()
    m = to_trt(model, Input(min=(1, 2, 4, 4), opt=(1, 2, 8, 8), max=(1, 2, 16, 16)))
    assert_matches(m, model, torch.randn(1, 2, 6, 14))
    with pytest.raises(ConversionError, match="right only where"):
        m.simulate(torch.randn(1, 2, 7, 8))


class UpAgain(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 3, 3, stride, 1), nn.ConvTranspose2d(3, 2, 3, stride, 1)

    def forward(self, x):
        return self.up(self.down(x), output_size=x.shape) + x


@pytest.mark.parametrize(
    "model",
    [UpAgain(2), UpAgain(3), Fn(lambda x: F.max_pool2d(x, (x.size(2), 1)))],
    ids=["output_size", "output_size by 3", "a pool over one whole axis"],
)
def test_sizes_as_arguments_of_layers(model):
    m = to_trt(model.eval(), Input(min=(1, 2, 6, 6), max=(1, 2, 16, 16)), verify=False)
    for size in ((6, 7), (9, 14), (11, 16)):
        assert_matches(m, model, torch.randn(1, 2, *size))


def same_padded(kernel, stride):
    model = nn.Sequential(*(Conv2dSame(2, 2, kernel, stride) for _ in range(4))).eval()
    m = to_trt(model, Input(min=(1, 2, 100, 8), max=(1, 2, 400, 8)), verify=False)
    for height in (100, 101, 255, 400):
        assert_matches(m, model, torch.randn(1, 2, height, 8))
    return m


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (5, 2), (1, 2)])
def test_same_padding_as_in_tensorflow_keeps_sizes_short(kernel, stride):
    assert len(same_padded(kernel, stride).report.outputs[0]) < 200


def test_same_padding_with_a_kernel_shorter_than_its_stride():
    same_padded(2, 3)


def test_a_size_left_to_view_may_be_a_quotient_of_dynamic_ones():
    model = Fn(lambda x: (x.flatten(0, 1) @ x.flatten(0, 1).mT).view(x.shape[0], 4, x.shape[2], -1)).eval()
    m = to_trt(model, Input(min=(1, 4, 1, 8), max=(4, 4, 48, 8)))
    assert_matches(m, model, torch.randn(3, 4, 5, 8))


@pytest.mark.parametrize("scale", [0.5, 0.75, 1.5])
def test_round_takes_half_a_size_to_the_even_side(scale):
    model = Fn(lambda x: x[:1].repeat(round(x.shape[0] * scale), 1)).eval()
    m = to_trt(model, Input(min=(4, 2), max=(40, 2)))
    for rows in range(4, 13):
        assert_matches(m, model, torch.randn(rows, 2))


@pytest.mark.parametrize("root", [lambda n: n**0.5, lambda n: math.sqrt(n)], ids=["power", "sqrt"])
def test_tokens_become_a_square_grid_again(root):
    def unpatched(x):
        tokens = F.avg_pool2d(x, 2).flatten(2)
        side = int(root(tokens.shape[2]))
        return tokens.reshape(1, 3, side, side).mT

    m = to_trt(Fn(unpatched).eval(), Input(min=(1, 3, 4, 4), max=(1, 3, 90, 90), axes={2: "side", 3: "side"}))
    for side in 4, 15, 90:
        assert_matches(m, Fn(unpatched), torch.randn(1, 3, side, side))


def test_the_root_of_a_size_that_is_no_square_does_not_fix_it():
    model = Fn(lambda x: x * 2 if int(x.shape[0] ** 0.5) > 0 else x).eval()
    assert_matches(to_trt(model, Input(min=(2, 4), max=(2000, 4))), model, torch.randn(7, 4))


def negated_in_steps(x):
    y = x * 1
    y[1:-1:3] *= -2
    return y


@pytest.mark.parametrize(
    "fn",
    [
        negated_in_steps,
        lambda x: x.unsqueeze_(0) + 1,
        lambda x: x * torch._shape_as_tensor(x)[0],
        lambda x: x.reshape(torch.tensor(x.shape).prod()),
        lambda x: x[: torch.as_tensor([x.shape[0], 5]).min()],
        lambda x: torch.ones(x.new_tensor(x.shape, dtype=torch.int64).cumsum(0).tolist()),
        lambda x: torch.arange(x.shape[0], -x.shape[0], -1.0)[:, None] * x[0],
        lambda x: x.repeat(2, 1).view(torch.div(2 * x.shape[0], 2, rounding_mode="trunc"), 6),
    ],
    ids=[
        "a slice that may be empty",
        "unsqueeze_",
        "shape as tensor",
        "product",
        "least",
        "tolist",
        "down",
        "trunc",
    ],
)
def test_size_arithmetic(fn):
    m = to_trt(Fn(fn).eval(), ROWS)
    for n in range(1, 9):
        assert_matches(m, Fn(fn), torch.randn(n, 3))


def test_sizes_are_rounded_as_python_rounds_them():
    model = Fn(lambda x: (torch.arange(0, 1, 1 / len(x)), x[: int(len(x) * (1 / len(x)))])).eval()
    m = to_trt(model, Input(min=(1,), max=(200,)), verify=False)
    assert [len(y) for y in m.simulate(torch.ones(49))] == [50, 0]
    for n in range(1, 201, 3):
        assert_matches(m, model, torch.randn(n))


def test_a_convolution_whose_channels_were_left_to_view():
    conv = nn.Conv2d(12, 2, 1).requires_grad_(False)
    model = Fn(lambda x: conv(x.view(1, -1, x.shape[2] // 2, x.shape[3] // 2))).eval()
    assert_matches(
        to_trt(model, Input(min=(1, 3, 4, 4), max=(1, 3, 16, 16))), model, torch.randn(1, 3, 6, 14)
    )


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}])
def test_a_scale_factor_from_a_size(options):
    model = Fn(lambda x: F.interpolate(x, scale_factor=32 / x.shape[2], **options)).eval()
    m = to_trt(model, Input(min=(1, 1, 16, 16), max=(1, 1, 100, 100)), verify=False)
    for size in ((16, 16), (49, 20), (32, 45), (98, 100)):
        assert_matches(m, model, torch.randn(1, 1, *size))


def test_dynamic_sizes_of_levels_kept_in_a_tensor():
    def fn(fine, coarse):
        sizes = torch.as_tensor([level.shape[1:] for level in (fine, coarse)])
        levels = torch.cat([fine.flatten(1), coarse.flatten(1)], 1).tanh().split([h * w for h, w in sizes], 1)
        return [level.reshape(2, h, w).sum(1) / w for level, (h, w) in zip(levels, sizes)]

    m = to_trt(Fn(fn).eval(), [Input(min=(2, 1, 1), max=(2, 9, 9))] * 2)
    assert_matches(m, Fn(fn), torch.randn(2, 4, 7), torch.randn(2, 3, 1))
