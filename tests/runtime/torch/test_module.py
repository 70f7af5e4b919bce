"""The converted model as a module: arguments in, results out, on a GPU and after loading."""

import collections
import collections.abc
import copy
import dataclasses
import inspect
import json

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import converter
from converter import ConversionError, Input, load, to_trt
from tests.cases.case import Fn

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Box:
    corner: torch.Tensor
    label: str


class Model(nn.Module):
    def forward(self, x, extra, size=(1, 1), mode="add", mask=None, *, gain=2):
        y = x + extra["parts"][1] if mode == "add" else x - extra["parts"][0]
        return y * gain * size[0]


@pytest.fixture(scope="module")
def converted():
    extra = {"parts": [(2, 3), (2, 3)]}
    return to_trt(Model().eval(), {"x": (2, 3), "extra": extra, "size": Input(value=(5, 7)), "gain": 3})


def test_arguments_may_be_nested_literal_positional_or_keywords(converted):
    x, a, b = torch.randn(3, 2, 3)
    extra = {"parts": [a, b]}
    torch.testing.assert_close(converted.simulate(x, extra, (5, 7), gain=3), (x + b) * 15)
    torch.testing.assert_close(
        converted.simulate(gain=3, size=[5, 7], mask=None, extra=extra, x=x), (x + b) * 15
    )
    assert list(inspect.signature(converted.forward).parameters) == ["x", "extra", "size", "gain"]


X = torch.ones(2, 3)
GOOD = {"x": X, "extra": {"parts": [X, X]}, "size": (5, 7), "gain": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": 4}, "gain was 3"),
        ({"size": (5, 8)}, r"size\[1\] was 7"),
        ({"mode": "sub"}, "without the argument 'mode'"),
        ({"mask": X}, "without the argument 'mask'"),
        ({"extra": {"parts": [X]}}, "entries"),
        ({"x": None}, "'x' is missing"),
        ({"x": X.numpy()}, "must be a torch.Tensor"),
        ({"x": X.double()}, "float64, but the engine takes float32"),
        ({"x": X[:1]}, "fixed at 2"),
    ],
)
def test_a_call_that_differs_from_the_conversion_is_refused(converted, change, message):
    with pytest.raises(ConversionError, match=message):
        converted.simulate(**GOOD | change)


def test_without_a_gpu_a_call_raises_and_points_to_simulate(converted, no_gpu):
    with pytest.raises(ConversionError, match="simulate"):
        converted(**GOOD)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: [a, (b, None, 3)],
        lambda a, b: collections.OrderedDict(out=a, aux={1: b}),
        lambda a, b: Pair(a, b),
        lambda a, b: Box(a, "cat"),
        lambda a, b: BaseModelOutput(last_hidden_state=a, hidden_states=(b, a)),
        lambda a, b: a.max(0),
    ],
    ids=["nested", "dicts", "namedtuple", "dataclass", "hugging face", "return type"],
)
def test_results_keep_their_structure_through_saving(wrap, device, tmp_path):
    model, x = Fn(lambda x: wrap(x + 1, x * 2)).eval(), torch.arange(6.0, device=device).reshape(3, 2).T
    m = to_trt(model, x)
    m.save(tmp_path)
    for instance in (m, load(tmp_path), copy.deepcopy(m)):
        assert type(instance(x)) is type(model(x))
        assert repr(instance(x)) == repr(model(x))


def test_a_write_to_an_input_shows_on_every_call(device):
    model = Fn(lambda x: x[:1].mul_(2).sum() + x).eval()
    m, ours, theirs = to_trt(model, (2, 3)), X.to(device, copy=True), X.to(device, copy=True)
    for _ in range(2):
        torch.testing.assert_close([m(ours), ours], [model(theirs), theirs])


def test_a_written_input_may_not_share_memory_with_another():
    m, both = to_trt(Fn(lambda a, b: a.add_(1) * b).eval(), [(2, 3), (2, 3)]), torch.ones(2, 2, 3)
    assert m.simulate(both[0], both[1]).eq(2).all()
    with pytest.raises(ConversionError, match="shares memory"):
        m.simulate(both[0], both[0])


def test_the_report_and_plan_survive_saving_and_simulation_is_optional(converted, tmp_path):
    converted.save(tmp_path)
    loaded = load(tmp_path)
    assert loaded.report == converted.report
    assert loaded.engines[0].plan == converted.engines[0].plan == (tmp_path / "model.plan").read_bytes()
    with pytest.raises(ConversionError, match="simulation=True"):
        loaded.simulate(**GOOD)


def test_simulate_does_not_follow_later_changes_to_the_model():
    model = nn.Linear(3, 3).eval()
    m, before = to_trt(model, X), model(X).detach()
    with torch.no_grad():
        model.weight.zero_()
    torch.testing.assert_close(m.simulate(X), before)


def saved_with(tmp_path, change):
    converter.to_trt(Fn(lambda x: {"y": x + 1}).eval(), (2,)).save(tmp_path, simulation=True)
    document = json.loads((tmp_path / "model.json").read_text())
    change(document["methods"]["forward"]["calling"])
    (tmp_path / "model.json").write_text(json.dumps(document))
    return tmp_path


@pytest.mark.parametrize(
    "change",
    [
        lambda calling: calling.clear(),
        lambda calling: calling.update(arguments=[]),
        lambda calling: calling.update(parameters=3),
        lambda calling: calling["result"].update(kind="set"),
        lambda calling: calling["result"].update(items=[["y"]]),
        lambda calling: calling["result"]["items"][0][1].update(name="nothing"),
    ],
)
def test_a_damaged_description_of_the_call_is_named(tmp_path, change):
    with pytest.raises(converter.FormatError, match="calling does not describe its calls"):
        converter.load(saved_with(tmp_path, change))


class Opening(collections.abc.Mapping):
    """As `shelve`'s mappings, which open a file when they are made."""

    def __init__(self, items):
        raise AssertionError("it was constructed")

    __getitem__ = __iter__ = __len__ = None


def test_a_file_cannot_have_just_any_mapping_constructed(tmp_path):
    folder = saved_with(tmp_path, lambda calling: calling["result"].update({"class": f"{__name__}:Opening"}))
    assert type(converter.load(folder).simulate(torch.ones(2))) is dict
