import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import ConversionError, Input, check, load, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches

SMALL, LARGE = Input(min=(1, 4, 64), max=(16, 8, 64)), Input(min=(1, 6, 64), max=(2, 256, 64))


def test_one_engine_with_one_copy_of_the_weights(tmp_path):
    model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 8)).eval()
    m, whole = to_trt(model, profiles=[SMALL, LARGE]), to_trt(model, Input(min=(1, 4, 64), max=(16, 256, 64)))
    assert len(m.engines) == 1 and m.report.weight_bytes < 1.5 * whole.report.weight_bytes
    assert m.report.activation_bytes < whole.report.activation_bytes / 2
    m.save(tmp_path, simulation=True)
    for shape in ((16, 8, 64), (2, 256, 64), (1, 7, 64)):
        assert_matches(load(tmp_path), model, torch.randn(shape))
    with pytest.raises(ConversionError, match="from profiles="):
        m.simulate(torch.ones(3, 9, 64))


def test_fixed_shapes_as_profiles():
    model = nn.Conv2d(1, 2, 3).eval()
    m = to_trt(model, profiles=[(1, 1, 8, 8), (1, 1, 16, 12)])
    assert_matches(m, model, torch.randn(1, 1, 16, 12))
    with pytest.raises(ConversionError, match="right only where"):
        m.simulate(torch.ones(1, 1, 8, 12))
    assert check(model, profiles=[(1, 1, 8, 8), (1, 1, 16, 12)]).ok


@pytest.mark.slow
def test_a_memory_budget_holds_for_each():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3)).eval()
    profiles = [(4, 1, 128, 64), Input(min=(1, 1, 64, 64), max=(1, 1, 256, 64))]
    budget = to_trt(model, profiles=profiles, verify=False).report.activation_bytes * 4 // 5
    m = to_trt(model, profiles=profiles, memory_budget=budget)
    assert m.report.splits and m.report.activation_bytes <= budget


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"profiles": [(1, 4), (1, 4, 1)]}, "differ only in sizes"),
        ({"profiles": []}, "takes a list"),
        ({"profiles": [(1, 4)], "input_shape": (1, 4)}, "in place of input_shape"),
    ],
)
def test_bad_profiles(given, message):
    with pytest.raises(ConversionError, match=message):
        to_trt(nn.ReLU().eval(), **given)


def attend(x, cache):
    keys = torch.cat([cache, x], 1)
    return F.scaled_dot_product_attention(x, keys, keys), keys


def test_a_cache_may_start_empty():
    prompt = [Input(min=(1, 1, 8), max=(1, 16, 8)), torch.zeros(1, 0, 8)]
    token = [(1, 1, 8), Input(min=(1, 0, 8), max=(1, 32, 8))]
    m = to_trt(Fn(attend).eval(), profiles=[prompt, token])
    for new, old in ((16, 0), (1, 0), (1, 32)):
        assert_matches(m, Fn(attend), torch.randn(1, new, 8), torch.randn(1, old, 8))


@pytest.mark.parametrize("most", [1, 5])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.amax(0) if len(x) else torch.ones(3),
        lambda x: (x.sum(0), x.softmax(0) @ x.T, x[1:], x.flip(0)),
    ],
    ids=["a branch", "operators"],
)
def test_an_axis_from_zero(fn, most):
    m = to_trt(Fn(fn).eval(), Input(min=(0, 3), max=(most, 3)), verify=False)
    assert m.report.guards == ()
    for rows in range(most + 1):
        assert_matches(m, Fn(fn), torch.randn(rows, 3))
