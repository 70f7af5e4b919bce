import pickle

import numpy as np
import pytest
import torch
from torch import nn

from converter import ConversionError, Input, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches


class Around(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.first, self.odd, self.last = nn.Linear(4, 4), Fn(fn), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.odd(self.first(x)))


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().cumsum(0) + np.unwrap(x.detach().numpy() * 9))


def halved(x):
    while x.abs().max() > 0.7:
        x = torch.cat([x, x]) / 2
    return x[:2]


def listed(x):
    return torch.stack([x[0], *(row for row in x if row.tolist()[0] > 0.2 or "-" in str(row.tolist()[1]))])


@pytest.mark.parametrize("fn", [through_numpy, halved, listed])
def test_the_error_names_the_module_and_naming_it_works(fn):
    model, shape = Around(fn).eval(), Input(min=(2, 4), max=(40, 4))
    with pytest.raises(ConversionError, match="in odd at"):
        to_trt(model, shape)
    m = to_trt(model, shape, fallback=["odd"])
    assert len(m.engines) == (2 if fn is through_numpy else 1)
    for rows in (2, 7, 33):
        assert_matches(m, model, torch.randn(rows, 4) * 3)


def test_it_can_be_pickled_but_not_saved(tmp_path):
    model = Around(through_numpy).eval()
    m = to_trt(model, (3, 4), fallback=[Fn])
    with pytest.raises(ConversionError, match="'odd' could not be traced"):
        m.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    data = pickle.dumps(m)
    del m
    assert_matches(pickle.loads(data), model, torch.randn(3, 4))


def test_a_result_unlike_the_examples_is_an_error():
    m = to_trt(
        Around(lambda x: x[:, :2] if np.unwrap(x.detach().numpy()[..., None]).max() > 99 else x).eval(),
        (3, 4),
        fallback=["odd"],
    )
    with pytest.raises(ConversionError, match=r"'odd'.*returns torch.float32 \(3, 2\)"):
        m.simulate(torch.tensor([[1e4, 0, 0, 0], [-1e4, 0, 0, 0], [0, 0, 0, 0]]))


def test_a_write_to_its_argument_is_an_error():
    def fn(x):
        x.mul_(float(np.unwrap(x.detach().numpy()).max()))
        return x + 1

    with pytest.raises(ConversionError, match="writes to its arguments"):
        to_trt(Around(fn).eval(), (3, 4), fallback=["odd"])
