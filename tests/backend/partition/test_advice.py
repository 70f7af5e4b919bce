"""Each error's advice is followed here, and must lead to a model that works."""

import pickle

import numpy as np
import pytest
import scipy.ndimage
import torch
from scipy import spatial
from torch import nn

import converter
from converter import ConversionError, InputError, to_trt
from tests.cases.case import Net
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore")


def running_median(array):
    return scipy.ndimage.median_filter(array, 3)


def two_calls_of_scipy(m, x):
    smooth = running_median(m.first(x).detach().numpy() * 2)
    return m.last(torch.from_numpy(smooth)) + torch.tensor(scipy.ndimage.gaussian_filter(smooth, 1))


def own_function(m, x):
    y = m.first(x).detach()
    return m.last(torch.as_tensor(spatial.distance.cdist(y, y)).float())


class Growing(nn.Module):
    def forward(self, x):
        seen = x
        while seen.abs().sum() < 30:
            seen = torch.cat([seen, seen])
        return seen.sum(0) + x


FAILING = {
    "two_calls_of_scipy": two_calls_of_scipy,
    "own_function": own_function,
    "numpy_that_pytorch_lacks": lambda m, x: m.last(torch.tensor(np.unwrap(m.first(x).detach().numpy() * 9))),
    "a_loop_whose_shapes_grow": lambda m, x: m.last(m.growing(m.first(x))),
    "a_sparse_result": lambda m, x: torch.sparse.sum(m.first(x).relu().to_sparse(), 0).to_dense(),
    "an_operator_with_no_rule": lambda m, x: m.last(torch.special.airy_ai(m.first(x))),
}


def model_for(fn):
    return Net(fn, first=nn.Linear(4, 4), last=nn.Linear(4, 4), growing=Growing()).eval()


@pytest.mark.parametrize("name", FAILING)
def test_fallback_works_where_it_is_advised(name):
    model, x = model_for(FAILING[name]), torch.randn(4, 4)
    with pytest.raises(ConversionError, match="fallback=True"):
        to_trt(model, x)
    m = to_trt(model, x, fallback=True)
    assert m.report.matrix_flops
    assert_matches(m, model, torch.randn(4, 4))


def test_only_the_functions_stay_in_python_and_are_saved_by_name(tmp_path):
    model, x = model_for(two_calls_of_scipy), torch.randn(4, 4)
    (m := to_trt(model, x, fallback=True)).save(tmp_path, simulation=True)
    assert scipy.ndimage.median_filter.__code__.co_name == "median_filter"
    assert_matches(converter.load(tmp_path), model, x)
    assert_matches(pickle.loads(pickle.dumps(m)), model, x)


def test_a_folder_runs_no_function_that_the_user_has_not_allowed(tmp_path):
    model, x = model_for(own_function), torch.randn(4, 4)
    to_trt(model, x, fallback=True).save(tmp_path, simulation=True)
    with pytest.raises(InputError, match=r"functions=\[cdist\]"):
        converter.load(tmp_path)
    assert_matches(converter.load(tmp_path, functions=[spatial.distance.cdist]), model, x)


def test_fallback_is_not_advised_where_no_part_could_stay():
    model = model_for(lambda m, x: x * len(str(x.tolist())))
    with pytest.raises(ConversionError) as error:
        to_trt(model, (4, 4))
    assert "fallback" not in str(error.value)
