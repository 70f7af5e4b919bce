"""Any two options either work together, or are refused with a reason that names one of them."""

import itertools
import random

import pytest
import torch
from torch import nn

import converter
from converter import Input, InputError
from converter.api.options import _READERS

SHAPE = Input(min=(1, 16, 8, 8), opt=(2, 16, 8, 8), max=(4, 16, 8, 8))
X = torch.randn(2, 16, 8, 8, generator=torch.Generator().manual_seed(0))
#: Each has what it cannot go without.
OPTIONS = {
    "precision": {"precision": "fp16"},
    "calibration": {"calibration": [X], "precision": "int8"},
    "weight_only": {"weight_only": "int8"},
    "module_precision": {"module_precision": {"head": "fp16"}},
    "io_dtype": {"io_dtype": "fp16"},
    "max_error": {"max_error": 0.1},
    "tune": {"tune": True, "max_error": 0.1, "calibration": [X], "weight_only": "int8"},
    "metric": {"metric": lambda got, want: (got["scores"] - want["scores"]).abs().max(), "max_error": 0.1},
    "truncate_double": {"truncate_double": True},
    "tf32": {"tf32": True},
    "fp32_accumulation": {"fp32_accumulation": True},
    "target": {"target": "sm89"},
    "backend": {"backend": "rtx"},
    "builder": {"builder": {"optimization_level": 1}},
    "portable": {"portable": True},
    "verify": {"verify": False},
    "cache": {"cache": "engines"},
    "fallback": {"fallback": ["act"]},
    "max_length": {"max_length": 8},
    "outputs": {"outputs": ["scores"]},
    "swappable": {"swappable": ["head.bias"]},
    "memory_budget": {"memory_budget": "64MiB"},
    "gpu_budget": {"gpu_budget": "128MiB"},
    "weight_budget": {"weight_budget": "1MiB"},
    "profiles": {"profiles": [Input((2, 16, 8, 8)), Input(min=(3, 16, 8, 8), max=(4, 16, 8, 8))]},
}
PAIRS = list(itertools.combinations(OPTIONS, 2))
QUICK = set(random.Random(0).sample(PAIRS, 30))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.act, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Linear(16, 16)

    def forward(self, x):
        features = self.act(self.conv(x)).mean((2, 3))
        return {"scores": self.head(features), "features": features}


def test_every_option_is_tried():
    assert OPTIONS.keys() == {*_READERS, "profiles"}


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, marks=[] if pair in QUICK else pytest.mark.slow, id="+".join(pair))
        for pair in PAIRS
    ],
)
def test_a_pair_works_or_is_refused_with_its_reason(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, options = Classifier().eval(), OPTIONS[pair[0]] | OPTIONS[pair[1]]
    shape = None if "profiles" in options else SHAPE
    try:
        m = converter.to_trt(model, shape, **options)
    except InputError as error:
        assert any(f"{name}=" in str(error) for name in options) and "Unknown" not in str(error)
        return
    got, want = m.simulate(X.to(m.dtype))["scores"], model(X)["scores"]
    assert (got - want).norm() < 0.05 * want.norm()
    assert converter.check(model, shape, **options).ok
    assert converter.compare(model, shape, **options).rows


@pytest.mark.parametrize("function", [converter.check, converter.compare])
def test_the_other_functions_take_profiles(function):
    result = function(Classifier().eval(), **OPTIONS["profiles"])
    assert result.ok if function is converter.check else result.rows
