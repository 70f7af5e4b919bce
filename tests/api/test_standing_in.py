"""The converted module has the model's class and layers, and never works on a stale weight."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import converter
from converter import Input, InputError, TRTModule, record, to_trt
from tests.cases.case import Fn, Net
from tests.support import assert_matches


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 2)
        self.unused, self.act, self.stride = nn.Linear(4, 3), nn.functional.gelu, torch.tensor([8.0, 16.0])
        self.eval()

    def forward(self, x):
        self.last = x
        return self.head(self.body(x))

    def probabilities(self, x):
        return self(x).softmax(-1), self.act(self.unused(x))


def reopened(m, via, folder):
    m.save(folder, simulation=True)
    ways = {
        "itself": lambda: m,
        "pickle": lambda: pickle.loads(pickle.dumps(m)),
        "copy": lambda: copy.deepcopy(m),
    }
    return ways.get(via, lambda: converter.load(folder))().simulated()


@pytest.mark.parametrize("via", ["itself", "pickle", "copy", "load"])
def test_its_methods_and_unused_children_work(via, tmp_path):
    model, x = Decoder(), torch.full((3, 4), 0.123456)
    model(x)
    m = reopened(to_trt(model, x), via, tmp_path)
    assert isinstance(m, Decoder) and isinstance(m, TRTModule) and m.stride.tolist() == [8, 16]
    torch.testing.assert_close(m.to("cpu").float().eval().probabilities(x), model.probabilities(x))
    assert (m.head.weight.shape, next(m.parameters()).device.type) == ((2, 4), "cpu")
    assert "0.1234" not in (tmp_path / "model.json").read_text()
    for use in (
        lambda: m.head(x),
        lambda: m.head.weight.data.zero_(),
        lambda: m.load_state_dict(model.state_dict()),
    ):
        with pytest.raises((InputError, RuntimeError), match="built into the engine"):
            use()
    m.head = nn.Linear(4, 2)
    with pytest.raises(InputError, match=r"'head\.weight' is built into the engine"):
        m(x)


def test_the_model_is_left_alone_and_can_be_freed():
    model = Decoder()
    m, before, gone = to_trt(model, (3, 4)), model.unused.weight.clone(), weakref.ref(model.head.weight)
    nn.init.zeros_(m.unused.weight)
    assert model.unused.weight.equal(before) and not pickle.loads(pickle.dumps(m)).unused.weight.any()
    del model
    gc.collect()
    assert gone() is None


def test_a_child_with_a_hook_works_until_it_is_saved_and_then_says_so(tmp_path):
    model, x = Decoder(), torch.randn(3, 4)
    model.unused.register_forward_hook(lambda _, args, y: y * 2)
    torch.testing.assert_close((m := to_trt(model, x)).unused(x), model.unused(x))
    with pytest.raises(InputError, match="without its forward hooks"):
        reopened(m, "load", tmp_path).unused(x)


def test_a_swappable_weight_reaches_the_engine_however_it_is_changed():
    model, x = Decoder(), torch.randn(3, 4)
    m = to_trt(model, x, swappable=["head"]).simulated()
    changes = [
        lambda each: each.head.bias.data.add_(1),
        lambda each: each.load_state_dict({"head.weight": torch.ones(2, 4)}, strict=False),
        lambda each: setattr(each, "head", copy.deepcopy(other)),
    ]
    other = nn.Linear(4, 2)
    for change in changes:
        change(model), change(m)
        assert_matches(m, model, x)
    m.load_weights({"head.bias": torch.zeros(2)})
    assert not m.head.bias.any()


def test_numbers_that_vary(tmp_path):
    def fn(x, gain, skip, shift):
        return (x[skip:] * gain if gain > 0.5 else -x[skip:]).sum(0) + shift

    model, x = Fn(fn).eval(), torch.randn(6, 2)
    numbers = (
        Input(value=0.7, varies=True),
        Input(value=2, varies=True, min=0, max=5),
        Input(value=3, varies=True),
    )
    m = reopened(declared := to_trt(model, [x, *numbers]), "load", tmp_path)
    with record(model) as calls:
        model(x, 0.7, 2, 3), model(x, 0.7, 4, 9)
    recorded = to_trt(model, calls.widen("args_1").widen("args_2", min=0, max=5))
    for each in m, recorded:
        for numbers in (0.2, 0, -4), (3, 5, 10**6):
            assert_matches(each, model, x, *numbers)
        with pytest.raises(InputError, match="args_2"):
            each.simulate(x, 1.0, 6, 0)
    assert converter.verify(declared, model, [x, 0.1, 1, 1]).error < 1e-5


def test_a_narrower_dtype_is_cast_only_where_the_model_would_cast_it():
    def fn(step, image):
        return step[None].float() / 2 + (image / 255 if image.dtype == torch.uint8 else image)

    m = to_trt(model := Fn(fn).eval(), [torch.tensor(3.0), (2, 3)])
    assert_matches(m, model, torch.tensor(981), torch.rand(2, 3))
    with pytest.raises(InputError, match="has dtype uint8"):
        m.simulate(torch.tensor(1.0), torch.ones(2, 3, dtype=torch.uint8))


def test_calls_that_differ_in_structure_become_methods(tmp_path):
    def fn(m, x, extra=None, negate=False):
        y = m.layer(x if extra is None else x + extra)
        return {"negated": -y} if negate else y

    model, x = Net(fn, layer=nn.Linear(64, 64)).eval(), torch.randn(2, 64)
    kinds = (x,), (x, x * 2), (x, None, True)
    with record(model) as calls:
        [model(*args) for args in kinds]
    m = reopened(to_trt(model, calls), "load", tmp_path)
    for args in kinds:
        assert_matches(m, model, *args)
    assert "each of the 3 kinds" in str(m.report) and converter.verify(m, model, calls).shapes
    with pytest.raises(InputError, match="none of the kinds"):
        m(x, x, True)
    with pytest.raises(InputError, match="several kinds of call"):
        converter.runtime.load(tmp_path)


class Delegating(nn.Module):
    def forward(self, x, *args, **kwargs):
        return self.train_step(x, **kwargs) if isinstance(x, dict) else self.predict(x, **kwargs)

    def predict(self, x, augment=False, embed=None):
        return x.flip(0) if augment else x + 1

    def train_step(self, batch, loss=None):
        raise NotImplementedError


def test_a_default_may_be_restated_through_kwargs():
    m, x = to_trt(Delegating().eval(), (2,)), torch.randn(2)
    assert m.simulate(x, augment=False, embed=None).equal(x + 1)
    for other in {"augment": True}, {"loss": None}:
        with pytest.raises(InputError, match="converted without"):
            m.simulate(x, **other)


class Grid(nn.Module):
    shape, grid = None, torch.empty(0)

    def forward(self, x):
        if self.shape != x.shape:
            self.grid, self.shape = x.new_full((x.shape[1],), 0.5).cumsum(0), x.shape
        return x + self.grid


class Fusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.fused = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        self.fused.weight.data = self.a.weight.data.clone().detach() + self.b.weight.data
        return self.fused(x[:, :4])


@pytest.mark.parametrize("kind", [Grid, Fusing])
@pytest.mark.parametrize("called", [False, True])
def test_caches_of_sizes_and_of_weights(kind, called):
    model = kind().eval()
    called and model(torch.randn(2, 6))
    m = to_trt(model, Input(min=(1, 4), opt=(2, 6), max=(3, 9)))
    assert not m._loaded.method.next_state
    assert_matches(m, model, torch.randn(3, 5))


def test_an_exported_program_and_its_file(tmp_path):
    model = nn.Linear(4, 2).eval()
    program = torch.export.export(
        model, (torch.randn(3, 4),), dynamic_shapes=[{0: torch.export.Dim("rows", max=8)}]
    )
    torch.export.save(program, tmp_path / "model.pt2")
    for given in program, tmp_path / "model.pt2":
        assert_matches(to_trt(given), model, torch.randn(7, 4))
