import pytest
import torch
from torch import nn

from converter import Input, InputError, to_trt
from converter.core.errors import CaptureError
from tests.cases.case import Fn, Net
from tests.cases.loops import CASES
from tests.support import assert_matches, input_shape


def loops_in(m):
    return sum(layer.kind == "TRIP_LIMIT" for engine in m.engines for layer in engine.network.layers)


@pytest.mark.parametrize("name", CASES)
def test_it_is_a_loop_in_the_engine(name):
    case = CASES[name]()
    m = to_trt(case.model, input_shape(case), **case.options)
    assert len(m.engines) == 1
    assert loops_in(m)
    for inputs in (case.inputs, *case.more_inputs):
        assert_matches(m, case.model, *inputs)


def test_the_network_does_not_grow_with_the_trips():
    def until_small(trips):
        def fn(x):
            for _ in range(trips):
                x = x.sin()
                if x.abs().max() < 0.3:
                    break
            return x

        return to_trt(Fn(fn).eval(), torch.randn(4)).report.layers

    assert until_small(25) == until_small(2500)


def test_a_list_needs_a_bound_and_passing_it_raises():
    case = CASES["list_that_only_max_length_bounds"]()
    with pytest.raises(CaptureError, match="max_length="):
        to_trt(case.model, case.inputs)
    m = to_trt(case.model, case.inputs, max_length=6)
    assert len(m.simulate(torch.full((2, 4), 3.0**6))) == 7
    with pytest.raises(InputError, match="more than 6 trips"):
        m.simulate(torch.full((2, 4), 3.0**6 + 9))


def test_an_index_is_checked_on_every_trip():
    def fn(m, ids):
        state = torch.zeros(4)
        for t in range(len(ids)):
            state = (state + m.table(ids[t])).tanh()
        return state

    m = to_trt(Net(fn, table=nn.Embedding(5, 4)).eval(), Input(min=(1,), max=(40,), example=torch.arange(5)))
    assert loops_in(m)
    with pytest.raises(InputError, match="index"):
        m.simulate(torch.tensor([0, 5, 1]))


def test_a_body_that_changes_python_state_is_not_rolled():
    def fn(x):
        signs = {"next": "plus"}
        for row in x:
            x = x + row if signs["next"] == "plus" else x - row
            signs["next"] = {"plus": "minus", "minus": "again", "again": "plus"}[signs["next"]]
        return x

    model = Fn(fn).eval()
    m = to_trt(model, Input(min=(1, 2), max=(6, 2)))
    for rows in range(1, 7):
        assert_matches(m, model, torch.randn(rows, 2))
