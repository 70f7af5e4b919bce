"""`torch.compile(model, backend="to_trt")`."""

import functools
import gc

import pytest
import torch
from torch import nn

from converter import UnsupportedError
from converter.api import pipeline
from converter.api.compile.weights import checksum
from converter.core.errors import DeviceError, InputError
from tests.cases.opaque import Bend
from tests.support import assert_matches


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The programs that have been converted."""
    torch.manual_seed(0)
    torch.compiler.reset()
    programs, convert = [], pipeline.convert

    def recording(*arguments):
        programs.append(convert(*arguments))
        return programs[-1]

    monkeypatch.setattr(pipeline, "convert", recording)
    return programs


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="to_trt", dynamic=dynamic, options=options or None)


same = functools.partial(assert_matches, atol=1e-4, rtol=1e-4)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 3)

    def forward(self, x):
        y = self.stem(x)
        return self.left(y) if x.sum() > 0 else self.right(y).tanh()


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return self.layer(x).relu() + self.shift


def test_control_flow_that_depends_on_data(device, built):
    model = Gated().eval().to(device)
    fast = compiled(model)
    for sign in (1, -1, 1, -1):
        same(fast, model, torch.rand(3, 4, device=device) * sign)
    assert len(built) == 3
    # The weights are in the engines, not among their inputs.
    assert all(len(program.main.inputs) == 1 for program in built)
    assert all(program.metadata.report["verification"]["ran_on"] == "engine" for program in built)


def test_no_gpu_is_an_error_unless_the_simulator_is_asked_for(no_gpu):
    model, x = Small().eval(), torch.randn(3, 4)
    with pytest.raises(DeviceError, match='"simulate": True'):
        compiled(model)(x)
    same(compiled(model, simulate=True), model, x)


def swap(model):
    model.layer.weight = nn.Parameter(torch.randn_like(model.layer.weight))


@pytest.mark.parametrize(
    ("change", "frozen"),
    [
        (lambda model: model.layer.weight.data.neg_(), False),
        (lambda model: model.shift.data.copy_(model.shift.flip(0)), False),
        (swap, False),
        (swap, True),
        (lambda model: model.load_state_dict(Small().state_dict()), True),
    ],
)
def test_changed_weights_are_never_stale(device, built, change, frozen):
    model, x = Small().eval().to(device), torch.randn(3, 4, device=device)
    fast = compiled(model, frozen=frozen, verify=False)
    for _ in range(2):
        same(fast, model, x)
    change(model)
    for _ in range(2):
        same(fast, model, x)
    assert len(built) == 2


def test_the_checksum_sees_any_one_change():
    weights = [torch.randn(100, 100), torch.randn(3).half(), torch.tensor(2), torch.empty(0)]
    seen = {tuple(checksum(weights))}
    for change in (
        torch.neg,
        torch.t,
        lambda w: w.flip(0),
        lambda w: w.roll(1),
        lambda w: w.nextafter(w + 1),
    ):
        seen.add(tuple(checksum([change(weights[0]), *weights[1:]])))
    assert len(seen) == 6


def test_one_graph_serves_several_instances_and_frees_their_engines(fake_gpu, built):
    models, x = [Small().eval() for _ in range(2)], torch.randn(3, 4)
    run = compiled(lambda model, x: model(x), verify=False)
    for index in (0, 1, 0, 1):
        torch.testing.assert_close(run(models[index], x), models[index](x))
    assert len(built) == len(fake_gpu.contexts) == 2
    del models[1]
    gc.collect()
    assert len(fake_gpu.contexts) == 1


def test_a_growing_size_needs_few_engines(device, built):
    layer = nn.Linear(4, 4).to(device)

    def function(x):
        return layer(x).reshape(x.shape[0] * 2, 2) / x.shape[0], x.shape[0] + 1

    fast = compiled(function, verify=False)
    for size in range(2, 14):
        same(fast, function, torch.randn(size, 4, device=device))
    assert len(built) == 3


def test_a_range_that_the_model_cannot_run_gives_way_to_one_shape(device):
    table = torch.randn(6, 4, device=device)

    def function(x):
        return x + table[torch.arange(x.shape[0], device=x.device)]

    same(compiled(function, dynamic=True), function, torch.randn(5, 4, device=device))


def test_numbers_that_change(device):
    def function(x, count, scale):
        return x[:count] * scale

    fast, x = compiled(function, verify=False), torch.randn(6, device=device)
    for count, scale in ((2, 0.5), (3, 1.5), (4, 2.5), (4, 0.1), (3, 1.5)):
        same(fast, function, x, count, scale)


def test_views_and_writes_across_a_graph_break(device):
    def function(x):
        y = (x.mul_(2) + 1).t()
        row, column, first, wide = y[0], y[:, 1], x[1:], y[:1].expand(2, 3)
        torch._dynamo.graph_break()
        row.add_(10)
        first.zero_()
        torch._dynamo.graph_break()
        return y.t().view(-1) + 1, column, wide

    ours = (theirs := torch.randn(3, 4, device=device)).clone()
    torch.testing.assert_close(compiled(function)(ours), function(theirs))
    torch.testing.assert_close(ours, theirs)


def test_a_write_to_one_of_two_views_needs_fallback(device):
    def function(x, row):
        row.add_(1)
        return x * 2

    x = torch.zeros(2, 2, device=device)
    with pytest.raises(InputError, match="two views"):
        compiled(function)(x, x[0])
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert compiled(function, fallback=True)(x, x[0]).tolist() == [[2, 2], [0, 0]]


class Counting(Small):
    def forward(self, x):
        self.shift += 1
        return super().forward(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_that_the_model_writes(device, built, mode):
    model, x = Counting().eval().to(device), torch.randn(3, 4, device=device)
    fast, start = compiled(model), model.shift.clone()
    with mode():
        for step in (1, 2):
            torch.testing.assert_close(fast(x), model.layer(x).relu() + start + step)
    assert len(built) == 1


def test_gradients_are_refused_only_when_asked_for(device):
    model, x = Small().eval().to(device), torch.randn(3, 4, device=device)
    y = compiled(model)(x)
    torch.testing.assert_close(y, model(x))
    with pytest.raises(InputError, match="no gradients"):
        y.mul_(2).sum().backward()


def test_batch_norm_in_training_mode_is_refused(device):
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        compiled(Gated().to(device))(torch.randn(3, 4, device=device))


class Bent(Small):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Bend())

    def forward(self, x):
        return self.inner(super().forward(x))


def test_unsupported_operators_need_fallback(device):
    model, x = Bent().eval().to(device), torch.randn(3, 4, device=device)
    with pytest.raises(UnsupportedError, match=r"opaque.warp +inner.0 +opaque.py:\d+"):
        compiled(model)(x)
    with pytest.warns(UserWarning, match="will run in PyTorch"):
        same(compiled(model, fallback=True), model, x)


def test_options_reach_the_conversion_or_are_refused(device, built):
    model, x = Small().eval().to(device), torch.randn(3, 4, device=device)
    compiled(model, precision="fp16")(x)
    assert built[0].metadata.report["precision"] == "fp16"
    with pytest.raises(InputError, match="Unknown option 'precison'"):
        compiled(model, precison="fp16")(x)
    with pytest.raises(InputError, match="mode="):
        torch.compile(model, backend="to_trt", mode="max-autotune")(x)


def test_the_callers_autocast_decides_only_the_dtypes(device):
    model, x = Small().eval().to(device), torch.randn(3, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        got, want = compiled(model.layer.forward)(x), model.layer(x)
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.03)
