import pytest
import torch
import torch.nn.functional as F

from converter import ConversionError, Input, to_trt
from tests.backend.lowering.ops.exact import DTYPES, at_every_size, exactly, numbers
from tests.cases.case import Fn


def rearranged(x):
    return (
        x.flatten(1),
        x.flatten(-3, -2),
        x.unflatten(1, (2, -1)),
        x[:, :1].squeeze(1),
        x[:, :1, :1].squeeze((1, 2, 3)),
        x[:, :1].expand(2, -1, 3, -1, -1),
        x[:1].expand_as(x),
        x.repeat(2, 2, 1, 1, 3),
        x[:, :1].repeat(1, x.shape[0], 1, 1),
        x.tile(2),
        x.movedim(0, -1).mT,
        torch.stack([x, x], -1),
        torch.cat([x, x[:, :0], x], 1),
        torch.hstack([x, x]),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        F.channel_shuffle(x, 2),
    )


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8])
def test_rearranging(dtype):
    exactly(rearranged, numbers(3, 4, 2, 6, dtype=dtype))


def test_rearranging_a_dynamic_batch():
    at_every_size(rearranged, lambda n: [numbers(n, 4, 2, 6)], [1, 3, 5])


def test_rank_0_and_empty():
    def f(x, e):
        return x.flatten(), x.squeeze(0), x.t(), x.repeat(2, 3), x.expand(0), e.repeat(2, 2), x.repeat(0, 2)

    exactly(f, torch.tensor(3.0), torch.empty(0, 3))


def test_cat_promotes_and_skips_empty_vectors():
    def f(x, i, b, e):
        return (
            torch.cat([i, x, b], 1),
            torch.cat([e, i], -2),
            torch.cat([e, e]),
            torch.stack([b[0, 0], i[0, 0]]),
        )

    exactly(
        f, numbers(2, 3), numbers(2, 1, dtype=torch.int64), numbers(2, 2, dtype=torch.bool), torch.empty(0)
    )


def test_eight_axes_need_no_ninth():
    def f(x):
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), x.repeat([2] * 8), x.repeat_interleave(2, 5)

    exactly(f, numbers(1, 2, 1, 1, 1, 4, 2, 2))


@pytest.mark.parametrize("squeeze", [lambda x: x.squeeze(), lambda x: x.squeeze(0)])
def test_squeezing_a_dynamic_axis_is_never_baked_in(squeeze):
    at_every_size(squeeze, lambda n: [numbers(n, 3)], [2, 3, 4])
    with pytest.raises(ConversionError, match="!= 1"):
        to_trt(Fn(squeeze).eval(), Input(min=(1, 3), opt=(2, 3), max=(4, 3)), verify=False)
