"""Where the bound of a length comes from, and what happens beyond it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import constrain_range

import converter
from converter import InputError, UnsupportedError, to_trt
from converter.cli import main
from tests.cases.case import Fn
from tests.support import assert_matches, converts, skipping_what_torch_cannot_trace


def upsampled(x, n):
    return F.conv_transpose1d(torch.arange(n.item())[None, None] * x, torch.ones(1, 1, 4), stride=4)


def test_max_length_bounds_the_number_and_later_lengths_follow():
    m = converts(upsampled, torch.ones(1), torch.tensor(3), max_length=10)
    assert m.engines[0].outputs[0].shape == (1, 1, 40)
    assert_matches(m, Fn(upsampled), torch.ones(1), torch.tensor(10))
    with pytest.raises(InputError, match=r"exceeds max_length=10.*test_bounds.py:\d+"):
        m.simulate(torch.ones(1), torch.tensor(11))


def test_a_length_with_no_bound_is_refused():
    model, inputs = Fn(upsampled).eval(), [torch.ones(1), torch.tensor(3)]
    with (
        pytest.raises(UnsupportedError, match=r"(?s)aten.arange.*test_bounds.py.*max_length="),
        skipping_what_torch_cannot_trace(model, *inputs),
    ):
        to_trt(model, inputs)


def test_max_length_leaves_other_bounds_alone():
    converts(lambda x: x[x > 0], torch.ones(8), max_length=2)


def test_a_check_lowers_the_bound():
    def function(x):
        kept = x[x > 0]
        torch._check(kept.shape[0] < 4)
        return kept

    m = converts(function, torch.arange(-5.0, 4))
    assert m.engines[0].outputs[0].shape == (3,)
    with pytest.raises(InputError, match=r"torch._check"):
        m.simulate(torch.arange(-4.0, 5))


def test_a_range_that_nothing_asserts_is_checked_too():
    def function(x):
        kept = x[x > 0]
        constrain_range(kept.shape[0], min=0, max=3)
        return kept

    m = converts(function, torch.arange(-5.0, 4))
    with pytest.raises(InputError, match="exceeds 3"):
        m.simulate(torch.arange(-4.0, 5))


def test_a_rounded_length_is_rounded_as_python_does():
    def function(x):
        return torch.ones(math.floor((x > 0).nonzero().shape[0] * 0.57))

    m = converts(function, torch.ones(300))
    for count in (0, 7, 100, 200, 300):  # 100 * 0.57 is just under 57 in float64, and 57 in float32
        assert_matches(m, Fn(function), (torch.arange(300) < count).float())


def test_a_bound_too_large_for_an_engine_is_refused():
    with pytest.raises(UnsupportedError, match=r"10,000,000,000 elements.*torch._check"):
        to_trt(Fn(lambda x: torch.outer(x[x > 3], x[x > 3])).eval(), (100_000,))


@pytest.mark.parametrize("given", [0, -1, 2.5, True, "9", 2**31])
def test_a_bad_max_length_is_refused(given):
    with pytest.raises(InputError, match="max_length= must be a whole number"):
        to_trt(Fn(upsampled), [(1,), ()], max_length=given)


def test_squeeze_refuses_the_length_that_would_change_the_rank():
    m = converts(lambda x: x.nonzero().squeeze(), torch.tensor([1, 0, 1]))
    with pytest.raises(InputError, match="squeeze would drop"):
        m.simulate(torch.tensor([1, 0, 0]))


def test_an_expert_is_bounded_by_the_tokens_and_not_by_their_choices():
    m = converts(lambda x: torch.where(x.topk(3).indices == 1)[0], torch.randn(10, 4))
    assert m.engines[0].outputs[0].shape == (10,)


def test_an_output_with_two_lengths_is_saved_and_cut(device, tmp_path):
    model, x = Fn(lambda x: x[x > 0][:, None] * x[x < 0]).eval(), torch.tensor([1.0, -2, 3, -4, -5])
    to_trt(model, x).save(tmp_path)
    torch.testing.assert_close(converter.load(tmp_path)(x.to(device)).cpu(), model(x))


def counting():
    return Fn(lambda n: torch.arange(n.sum().item() + 1) * 2.0).eval()


def test_the_flag(tmp_path):
    main(["convert", f"{__name__}:counting", "-i", "4:int64", "--max-length", "7", "-o", str(tmp_path)])
    assert converter.load(tmp_path).engines[0].outputs[0].shape == (8,)
