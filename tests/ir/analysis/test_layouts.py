import pytest
import torch

from converter import ConversionError, load, to_trt, trace
from tests.capture.branches.test_size_branches import ROWS, covers_rows
from tests.cases.case import Fn
from tests.support import assert_matches, converts


@pytest.mark.parametrize(
    "part",
    [
        lambda y: y[:, :2].contiguous(),
        lambda y: y.t().contiguous(),
        lambda y: y.t().reshape(-1),
        lambda y: y[:, 1:].flatten(),
        lambda y: y[::2].contiguous(),
        lambda y: y[:5].t().ravel(),
    ],
    ids=["contiguous", "transposed", "reshape", "flatten", "every other row", "ravel"],
)
def test_a_write_reaches_its_base_at_just_the_sizes_where_it_does_in_pytorch(part):
    def fn(x):
        y = x * 1
        part(y).clamp_(-4, 4)
        return y

    covers_rows(fn)


def test_a_write_to_the_base_reaches_what_is_a_view_at_one_size():
    def fn(x):
        y = x * 1
        part = y[:, :2].contiguous()
        y.zero_()
        return part

    covers_rows(fn)


def clamped_through_a_copy(x):
    x.contiguous().clamp_(max=1)
    return x * 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.as_strided((2,), (1,)) * 1,
        lambda x: (x + 1).as_strided((2,), (1,)),
        lambda x: x * x.stride(0),
        lambda x: x + 1 if x.is_contiguous() else x - 1,
        clamped_through_a_copy,
    ],
    ids=["as_strided", "of a result", "stride", "is_contiguous", "a write"],
)
def test_a_model_that_depends_on_strides_refuses_other_strides(fn, tmp_path):
    converts(fn, torch.arange(6.0).view(2, 3)).save(tmp_path, simulation=True)
    for run in (load(tmp_path).simulate, trace(Fn(fn).eval(), (2, 3))):
        with pytest.raises(ConversionError, match="lies in memory at test_layouts"):
            run(torch.arange(6.0).view(3, 2).T)


def test_an_offset_into_memory_needs_an_input_at_its_start():
    m = converts(lambda x: x.as_strided((2,), (1,), 1) * 1, torch.arange(4.0))
    with pytest.raises(ConversionError, match="lies in memory"):
        m.simulate(torch.arange(6.0)[2:])


def test_other_models_take_any_strides():
    def fn(x):
        if not x.is_contiguous():
            x = x.contiguous()
        return (x * 2).reshape(-1).relu_()

    assert_matches(to_trt(Fn(fn).eval(), ROWS), Fn(fn), torch.randn(3, 5).T)
