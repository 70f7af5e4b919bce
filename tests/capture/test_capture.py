import collections
import copy
import dataclasses
import functools
import pickle
import subprocess
import sys
import threading
import types

import pytest
import torch
import torchvision
from torch import fx, nn
from torch.distributions import Categorical, Distribution, Normal

from converter import ConversionError, ConversionWarning, Input, Tracer, tensor_of, to_trt, trace
from converter.capture import capture
from converter.passes.fold import fold
from tests.cases.case import Fn, Net
from tests.support import assert_matches, converts

aten = torch.ops.aten


class Tangled(nn.Module):
    """An unused module, tied weights, a module called twice, and tensors that are not in the state dict."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Conv2d(3, 3, 5)
        self.second, self.first = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)
        self.tied = nn.Conv2d(3, 3, 3, padding=1)
        self.tied.weight = self.second.weight
        self.register_buffer("gain", torch.rand(3, 1, 1), persistent=False)
        self.offset = torch.rand(3, 1, 1)

    def forward(self, x):
        return self.tied(self.first(self.second(self.first(x)))) * self.gain + self.offset


def test_an_interpreter_sees_each_convolutions_real_weights():
    model, seen = Tangled().eval(), []

    class Spy(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is aten.convolution.default:
                seen.append(args[1:3])
            return super().call_function(target, args, kwargs)

    x = torch.randn(1, 3, 6, 6)
    torch.testing.assert_close(Spy(trace(model, x)).run(x), model(x))
    called = [model.first, model.second, model.first, model.tied]
    torch.testing.assert_close(seen, [(conv.weight, conv.bias) for conv in called], rtol=0, atol=0)
    converts(model, x)


def test_every_tensor_is_a_get_attr_under_its_own_name():
    model = Tangled().eval()
    graph = Tracer().trace(model, (1, 3, 6, 6))
    assert not graph.find_nodes(op="call_module")
    nodes = graph.find_nodes(op="get_attr")
    names = ["first.bias", "first.weight", "gain", "offset", "second.bias", "second.weight", "tied.bias"]
    assert sorted(node.target for node in nodes) == names
    for node in nodes:
        owner, _, name = node.target.rpartition(".")
        assert torch.equal(tensor_of(node), getattr(model.get_submodule(owner), name))
    with pytest.raises(ConversionError, match="get_attr"):
        tensor_of(graph.output_node())


def test_a_traced_graph_is_an_ordinary_module_with_weights_of_its_own():
    model, x = Tangled().eval(), torch.randn(1, 3, 6, 6)
    before = copy.deepcopy(model.state_dict())
    traced = copy.deepcopy(trace(model, x)).train().eval()
    torch.testing.assert_close(traced.double()(x.double()).float(), model(x))
    with torch.no_grad():
        trace(model, x).first.weight.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_traced_graph_refuses_shapes_that_it_was_not_traced_for():
    traced = trace(Fn(lambda x: x / x.shape[0]).eval(), (2, 3))
    with pytest.raises(ConversionError, match="fixed at 2"):
        traced(torch.ones(4, 3))
    with pytest.raises(ConversionError, match="fixed at 2"):
        to_trt(traced, Input(min=(1, 3), max=(4, 3)))


def test_a_traced_graph_converts_with_its_module_paths_and_ranges():
    model, shape = Tangled().eval(), Input(min=(1, 3, 4, 4), max=(3, 3, 9, 9))
    m = to_trt(trace(model, shape), shape)
    assert_matches(m, model, torch.randn(2, 3, 5, 8))
    assert {"first/convolution", "tied/convolution"} <= {layer.name for layer in m.engines[0].network.layers}


def test_a_symbolically_traced_module_is_a_model_like_any_other():
    converts(fx.symbolic_trace(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())), torch.randn(1, 3, 4, 4))


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    label: str


def test_a_traced_graph_keeps_the_signature_and_the_result():
    class Model(nn.Module):
        def forward(self, batch, scale=2, *, bias):
            return {"result": Result(batch["a"] * scale + bias, "sum"), "rest": [batch["b"][1], None]}

    a, b, bias = torch.randn(3, 2)
    found = trace(Model().eval(), {"batch": {"a": a, "b": [b, b]}, "bias": bias})(
        {"a": a, "b": [a, b]}, bias=bias
    )
    assert found["result"].label == "sum" and found["rest"][1] is None
    torch.testing.assert_close([found["result"].total, found["rest"][0]], [a * 2 + bias, b])


def test_a_model_in_training_mode_converts_as_in_eval_mode_and_is_left_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5))
    model[0].eval()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(ConversionWarning, match="training mode"):
        m = to_trt(model, (2, 3, 6, 6), precision="fp16")
    assert [module.training for module in model.modules()] == [True, False, True, True]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_matches(m, model.eval(), torch.randn(2, 3, 6, 6), tolerance=5e-3)


def test_a_module_that_merges_weights_in_eval_mode_leaves_the_callers_alone():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if self.training and not mode:
                self.weight.data += 1
            return super().train(mode)

    model = Merging(3, 3)
    before = model.weight.detach().clone()
    with pytest.warns(ConversionWarning):
        m = to_trt(model, (2, 3))
    assert torch.equal(model.weight, before)
    assert_matches(m, model.eval(), torch.randn(2, 3))


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(4, 6, 3, bias=False), nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(4, 6, 3, groups=2)],
    ids=["plain", "grouped", "transposed"],
)
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_folds_into_the_convolution(layer, affine):
    model, x = nn.Sequential(layer, nn.BatchNorm2d(6, affine=affine)).eval(), torch.randn(2, 4, 5, 5)
    for tensor in model[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    folded = fold(capture(model, x).graph)
    assert [n.target for n in folded.graph.nodes if n.op == "call_function"] == [aten.convolution.default]
    torch.testing.assert_close(folded(x)[0], model(x))


def test_constants_fold_unless_that_would_bloat_the_engine():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.row = nn.Parameter(torch.randn(600))

        def forward(self, x):
            return x * (self.row.exp() + torch.arange(600)) + self.row[:, None] * self.row

    model, x = Model().eval(), torch.randn(600, 600)
    folded = fold(capture(model, x).graph)
    assert not folded.graph.find_nodes(op="call_function", target=aten.exp.default)
    assert max(tensor.numel() for tensor in folded.state_dict().values()) == 600
    torch.testing.assert_close(folded(x)[0], model(x))


def test_no_grad_and_disabled_autocast_blocks_are_traced_through():
    def fn(x):
        with torch.enable_grad():
            y = x * 2
        with torch.autocast("cpu", enabled=False):
            return y + 1, y * y

    converts(fn, torch.randn(3))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain, self.count, self.history = step, torch.zeros(3), 0, []
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.step(self, x)


def test_a_failed_trace_leaves_the_buffers_alone():
    model = Stateful(lambda self, x: self.total.add_(1) + len(x.numpy().tobytes())).eval()
    with pytest.raises(ConversionError, match="cannot be traced"):
        to_trt(model, (3,))
    assert not model.total.any()


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.found = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), {}

    def forward(self, x):
        return self.body(x) + self.found["first"]


def test_a_hook_that_closes_over_the_model_reaches_its_copy():
    model = Features().eval()
    model.body[0].register_forward_hook(lambda _, args, y: model.found.update(first=y))
    model(torch.ones(2, 3))
    before = model.found["first"]
    m = to_trt(model, (2, 3))
    assert model.found["first"] is before
    assert_matches(m, model, torch.randn(2, 3))


def test_a_hook_may_reach_the_model_from_outside():
    model = Features().eval()
    outside = types.SimpleNamespace(model=model)
    model.body[0].register_forward_hook(lambda _, args, y: outside.model.found.update(first=y))
    model(torch.ones(2, 3))
    before = model.found["first"]
    m = to_trt(model, (2, 3))
    assert model.found["first"] is before
    assert_matches(m, model, torch.randn(2, 3))


def test_a_patched_forward_runs_in_eval_mode():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    inner = model[1].forward
    model[1].forward = lambda x: inner(x) * 2
    with pytest.warns(ConversionWarning, match="training mode"):
        m = to_trt(model, (4, 3))
    assert not model[1].running_mean.any()
    assert_matches(m, model.eval(), torch.randn(4, 3))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_the_callers_mode_changes_nothing(mode):
    x = torch.randn(2, 3)
    with mode():
        model = nn.Linear(3, 3).eval()
        found = to_trt(model, x).simulate(x)
    with torch.no_grad():
        torch.testing.assert_close(found, model(x))


def test_modules_may_have_any_name():
    names = ["graph", "code", "_code", "meta", "shape_env", "a b", "class", "class_", "0", 'a"b', "a\\"]
    model = nn.Sequential(collections.OrderedDict((name, nn.Linear(3, 3)) for name in names))
    x = torch.randn(2, 3)
    converts(model, x)
    torch.testing.assert_close(trace(model, x)(x), model(x))


def test_a_pickled_graph_keeps_its_checks_and_its_result():
    traced = trace(Fn(lambda x, k: Result(x * k / x.shape[0], "a")).eval(), [(2, 3), 4])
    loaded = pickle.loads(pickle.dumps(traced))
    assert loaded(torch.ones(2, 3), 4).total.eq(2).all()
    for x, k in ((torch.ones(4, 3), 4), (torch.ones(2, 3), 5)):
        with pytest.raises(ConversionError, match=r"fixed at 2|built into"):
            loaded(x, k)


def test_a_literal_may_be_nan():
    converts(lambda x, fill: x.masked_fill(x > 0, fill), torch.randn(8), float("nan"))


def test_hooks_on_a_wrapper_are_not_dropped():
    model = nn.DataParallel(nn.Linear(3, 3)).eval()
    model.register_forward_hook(lambda _, args, y: y * 2)
    with pytest.raises(ConversionError, match="hooks would be lost"):
        to_trt(model, (2, 3))


def test_a_model_need_not_be_one_that_deepcopy_takes():
    model = nn.Linear(3, 3).eval()
    model.register_forward_hook(functools.partial(lambda lock, *rest: None, threading.Lock()))
    assert_matches(to_trt(model, (2, 3)), model, torch.randn(2, 3))


def test_a_traced_graph_refuses_literals_that_it_was_not_traced_for():
    class Model(nn.Module):
        def forward(self, x, scale=1.0, shift=0, mask=None):
            return x * scale * mask + shift

    x = torch.randn(3)
    traced = trace(Model().eval(), {"x": x, "scale": 2.0, "mask": x})
    torch.testing.assert_close(traced(x, 2.0, mask=x), x * 2 * x)
    for other in ({"scale": 3.0}, {}, {"scale": 2.0, "shift": 1}):
        with pytest.raises(ConversionError, match="built into"):
            traced(x, mask=x, **other)


def test_tracing_needs_no_tensorrt_and_importing_needs_no_torch():
    script = (
        "import sys, converter; assert 'torch' not in sys.modules;"
        "sys.modules['tensorrt_rtx'] = sys.modules['tensorrt'] = None;"
        "import torch; print(converter.trace(torch.nn.Linear(2, 3).eval(), (1, 2))(torch.ones(1, 2)).shape)"
    )
    assert "[1, 3]" in subprocess.check_output([sys.executable, "-c", script], text=True)


class Flagged(nn.Module):
    def __init__(self, decide):
        super().__init__()
        self.decide, self.gate = decide, nn.Parameter(torch.tensor([0.5, -2.0]))
        self.register_buffer("ready", torch.tensor(1))

    def forward(self, x):
        return x * 2 if self.decide(self, x) else x - 1


@pytest.mark.parametrize(
    "decide",
    [lambda m, x: m.ready, lambda m, x: m.ready.item() == 0, lambda m, x: m.gate.sigmoid().max(0)[0] > 0.5],
    ids=["buffer", "item", "computed"],
)
def test_a_branch_on_the_weights_alone_is_followed(decide):
    converts(Flagged(decide), torch.randn(3))


def written_through_a_view(m, x):
    total = m.gate.clone()
    total[0].add_(x[0])
    return total.sum() > 0


@pytest.mark.parametrize(
    "decide", [lambda m, x: m.ready + x[0] > 0, written_through_a_view], ids=["input", "written"]
)
def test_a_branch_on_more_than_the_weights_is_not_taken_for_a_constant(decide):
    m = converts(Flagged(decide), torch.full((3,), 9.0))
    assert_matches(m, Flagged(decide), torch.full((3,), -9.0))


class Seq2Seq(nn.Transformer):
    def forward(self, x):
        return super().forward(x, x, tgt_mask=self.generate_square_subsequent_mask(x.shape[1]))


def test_a_transformer_with_a_causal_mask():
    shapes = Input(min=(1, 1, 8), max=(3, 9, 8))
    converts(Seq2Seq(8, 2, 1, 1, 16, batch_first=True), torch.randn(2, 5, 8), shapes=shapes)


def test_distributions(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # torch.compile turns it off in torch 2.11

    def fn(x):
        return Normal(x, x.exp()).log_prob(x * 2), Categorical(logits=x).entropy()

    converts(fn, torch.randn(3, 4))
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -1.0)


def test_torchvision_transforms_check_their_constants_while_tracing():
    converts(torchvision.models.ResNet18_Weights.DEFAULT.transforms(), torch.rand(1, 3, 250, 240))


@pytest.mark.parametrize("scale", [3.0, torch.tensor([3.0, 4.0])])
def test_what_a_model_hangs_on_a_weight_is_read(scale):
    model = Net(lambda m, x: x * m.weight * getattr(m.weight, "scale", 1), weight=nn.Parameter(torch.ones(2)))
    model.weight.scale = scale
    converts(model, torch.randn(2))


class Scaled(torch.Tensor):
    """A wrapper around codes and their scale."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *rest):
        return Scaled(**parts)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return Scaled(*(op(part, *args[1:], **kwargs or {}) for part in (args[0].codes, args[0].scale)))


def test_the_parts_of_a_tensor_subclass_are_weights():
    weight = nn.Parameter(Scaled(torch.tensor([[1, -2], [3, 4]], dtype=torch.int8), torch.rand(2)), False)
    converts(Net(lambda m, x: x @ (m.weight.codes * m.weight.scale), weight=weight), torch.randn(3, 2))


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f),
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum()),
    "jacrev": lambda f: torch.vmap(torch.func.jacrev(f)),
    "hessian": lambda f: torch.vmap(torch.func.hessian(lambda x: f(x).sum())),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_transforms_of_torch_func(name):
    model = Net(lambda m, x: TRANSFORMS[name](m.f)(x), f=nn.Sequential(nn.Linear(2, 4), nn.Tanh()))
    assert_matches(to_trt(model.eval(), Input(min=(1, 2), max=(5, 2))), model, torch.randn(1, 2))
