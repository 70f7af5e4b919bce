"""Verification refuses nothing that is right, and claims nothing that it did not check."""

import pytest
import torch
from torch import nn

from converter import (
    ConversionError,
    ConversionWarning,
    Input,
    InputError,
    VerificationError,
    check,
    to_trt,
    verify,
)
from converter.backend.lowering import registry
from converter.building.builder import Builder
from converter.core.errors import BuildError
from converter.verification import reference
from tests.cases.case import Fn

aten = torch.ops.aten


def neighbours(x, edges):
    return torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]).relu()


def graph():
    torch.manual_seed(0)
    return [
        Input(min=(2, 4), max=(32, 4), example=torch.randn(9, 4)),
        Input(min=(2, 2), max=(2, 64), example=torch.randint(9, (2, 20))),
    ]


def prompt():
    return [
        Input(min=(1, 4), max=(1, 16), example=torch.tensor([[5, 0, 0, 0, 2, 7]])),
        Input(min=(1,), max=(8,), example=torch.randn(3)),
    ]


def scale_relu(monkeypatch, factor):
    relu = registry.RULES[aten.relu.default]
    monkeypatch.setitem(registry.RULES, aten.relu.default, lambda x: relu(x) * factor)


@pytest.mark.slow
def test_edges_are_brought_within_the_nodes_of_each_shape(monkeypatch):
    checked = to_trt(Fn(neighbours).eval(), graph()).report.verification
    assert (checked.shapes, checked.notes) == (4, ())
    monkeypatch.setitem(registry.RULES, aten.relu.default, lambda x: x.clamp(min=0) + (x.shape[0] == 2))
    with pytest.raises(VerificationError, match=r"\(2, 4\)"):
        to_trt(Fn(neighbours).eval(), graph())


def test_placeholders_are_thinned_to_the_features_there_are():
    model = Fn(lambda tokens, features: tokens.float().masked_scatter(tokens == 0, features)).eval()
    checked = to_trt(model, prompt()).report.verification
    assert (checked.shapes, checked.notes) == (4, ())


def test_a_bad_index_is_found_before_it_reaches_the_gpu(device):
    checked = to_trt(Fn(neighbours).eval(), graph()).report.verification
    assert (checked.shapes, checked.reference) == (4, "PyTorch on the GPU")
    with reference._IndicesOnCpuFirst() as screen, pytest.raises(IndexError):
        torch.ones(2, device=device)[torch.tensor([2], device=device)]
    assert screen.refused


def test_a_shape_that_no_made_up_values_suit_is_reported_as_not_checked():
    def fn(tokens, features):
        if not torch.compiler.is_exporting():
            assert (tokens == 0).sum() == len(features) == 3
        return tokens + features.sum()

    with pytest.warns(ConversionWarning, match="not checked at"):
        report = to_trt(Fn(fn).eval(), prompt()).report
    assert report.verification.shapes < 4 and "not checked at args_0: (1, 16)" in str(report)


def test_a_range_beyond_the_models_own_table_is_still_refused():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 2)

        def forward(self, tokens):
            return self.table((tokens != 1).cumsum(1))

    with pytest.raises(InputError, match=r"fails in PyTorch itself.*\(1, 16\)"):
        to_trt(Positions().eval(), prompt()[0])


def test_a_failure_of_the_builder_is_not_blamed_on_the_model(monkeypatch):
    def fail(*args, **named):
        raise BuildError("could not build")

    monkeypatch.setattr(Builder, "build", fail)
    with pytest.raises(BuildError, match="could not build"):
        to_trt(Fn(neighbours).eval(), graph())


@pytest.mark.parametrize("real_example", [False, True])
def test_one_output_element_is_judged_over_more_inputs(monkeypatch, real_example):
    torch.manual_seed(5)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)).eval()
    given = torch.randn(1, 32, generator=torch.Generator().manual_seed(0)) if real_example else (1, 32)
    m = to_trt(model, given, precision="bf16")
    assert m.report.verification.limit < 0.1
    scale_relu(monkeypatch, 1.5)
    with pytest.raises(VerificationError):
        to_trt(model, given, precision="bf16")


def test_under_a_limit_that_nothing_could_fail_the_layers_decide(monkeypatch):
    identity = torch.eye(32)
    model = Fn(lambda x: ((x @ identity).relu() + 100) - 99.9).eval()
    with pytest.warns(ConversionWarning, match="proves nothing"):
        m = to_trt(model, (32, 32), precision="bf16")
        assert not verify(m, model, (32, 32)).by_layers
    assert m.report.verification.unchecked == ("output",) and m.report.verification.by_layers
    assert "unchecked" in str(m.report) and "simulator matches" not in str(m.report)
    scale_relu(monkeypatch, 1.1)
    with pytest.raises(VerificationError, match=r"A layer of the converted(.|\n)*aten.relu"):
        to_trt(model, (32, 32), precision="bf16")


def test_no_line_of_pytorch_is_cited():
    with pytest.raises(ConversionError, match=r"\) in 0\n") as caught:
        to_trt(nn.Sequential(nn.Conv2d(3, 4, 3)).eval(), (1, 5, 8, 8))
    assert ".py" not in str(caught.value)
    found = check(nn.Sequential(nn.FractionalMaxPool2d(2, 3)).eval(), (1, 1, 8, 8))
    assert not found.ok and ".py" not in str(found)
