import copy
import functools
import json
import pickle

import pytest
import torch
from torch import nn

import converter
from converter import (
    ConversionWarning,
    FormatError,
    Input,
    InputError,
    VerificationError,
    check,
    to_trt,
    verify,
)
from converter.backend.lowering import registry
from converter.building.builder import Builder
from converter.serving import export_triton
from tests.support import assert_matches

ROWS = Input(min=(1, 16), max=(4, 16))


class Adapted(nn.Module):
    def __init__(self, merged=False):
        super().__init__()
        self.base, self.merged = nn.Linear(16, 16), merged
        self.lora_a, self.lora_b = nn.Linear(16, 2, bias=False), nn.Parameter(torch.zeros(16, 2))

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + self.lora_a(x) @ (self.lora_b * 2).T


def net():
    return nn.Sequential(Adapted(), nn.Tanh(), Adapted(), nn.Linear(16, 3)).eval()


def retrain(model, *parts):
    """New values in the model, for the entries whose names contain one of `parts`."""
    changed = {
        name: torch.rand_like(value) + 0.5 if "var" in name else torch.randn_like(value) / 4
        for name, value in model.state_dict().items()
        if value.is_floating_point() and any(part in name for part in parts)
    }
    model.load_state_dict(changed, strict=False)
    return changed


@pytest.fixture(scope="module")
def _converted():
    model = net()
    return model, to_trt(model, ROWS, swappable=["*.lora_*", "3"])


@pytest.fixture
def converted(_converted):
    return copy.deepcopy(_converted)


def test_new_weights_need_no_build(converted, monkeypatch, tmp_path):
    (model, m), x = converted, torch.randn(3, 16)
    monkeypatch.delattr(Builder, "build")
    assert "swappable" in str(m.report) and m.report.inputs == ("input: float32 (input_0=1..4, 16)",)
    before, fork = m.simulate(x), m.fork()
    m.load_weights(adapter := retrain(model, "lora"))
    adapter["0.lora_b"].zero_()
    assert not torch.allclose(m.simulate(x), before)
    m.load_weights(retrain(model, "3.bias"))
    m.save(tmp_path, simulation=True)
    for each in (
        m,
        fork,
        converter.load(tmp_path),
        pickle.loads(pickle.dumps(m)),
        m.configure(max_contexts=1),
    ):
        assert_matches(each, model, x)
    verify(m, model, ROWS)
    retrain(model, "3.weight")
    with pytest.raises(VerificationError):
        verify(m, model, ROWS)
    (loaded := converter.load(tmp_path)).load_weights(model.state_dict())
    assert_matches(loaded, model, x)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"0.lora_B": torch.ones(16, 2)}, "no weight of the model; did you mean '0.lora_b'"),
        ({"0.lora_b": torch.ones(16, 4)}, r"has shape \(16, 4\)"),
        ({"0.lora_b": torch.ones(16, 2, dtype=torch.int64)}, "is int64"),
        ({"0.lora_b": torch.full((16, 2), 1e300, dtype=torch.float64)}, "too large for float32"),
        ({"0.lora_b": [1.0]}, "not a tensor"),
        ({"0.base.bias": torch.ones(16)}, "has changed, but is built into the engine"),
    ],
)
def test_what_does_not_fit_changes_nothing(converted, wrong, message):
    model, m = converted
    with pytest.raises(InputError, match=message):
        m.load_weights({"3.bias": torch.ones(3), **wrong})
    assert_matches(m, model, torch.randn(2, 16))


def test_other_misuse(converted):
    for given, message in [({}, "none of them is swappable"), ("adapter.pt", "takes a dict")]:
        with pytest.raises(InputError, match=message):
            converted[1].load_weights(given)
    with pytest.raises(InputError, match="swappable="):
        to_trt(nn.ReLU().eval(), (2,)).load_weights({})
    for patterns, message in [(["0.lora_B"], "Did you mean '0.lora_b'"), ([3], "takes names")]:
        with pytest.raises(InputError, match=message):
            check(net(), ROWS, swappable=patterns)


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["plain", "graphs"])
def test_on_the_device_in_both_runtimes(device, cuda_graphs, tmp_path):
    model, x = net(), torch.randn(3, 16)
    m = to_trt(model, ROWS, swappable="*.lora_*").configure(cuda_graphs=cuda_graphs)
    for _ in range(2):
        m.load_weights({name: value.to(device) for name, value in retrain(model, "lora").items()})
        for _ in range(3):
            torch.testing.assert_close(m(x.to(device)).cpu(), model(x), rtol=1e-4, atol=1e-4)
    m.save(tmp_path / "saved")
    assert export_triton(tmp_path / "saved", tmp_path / "repository").backend == "python"
    pytest.importorskip("pycuda.driver")
    with converter.runtime.load(tmp_path / "saved", cuda_graphs=cuda_graphs) as runner:
        for _ in range(3):
            got = torch.from_numpy(runner.run({"input": x.numpy()})["output"])
            torch.testing.assert_close(got, model(x), rtol=1e-4, atol=1e-4)


def test_calls_copy_no_weights_and_close_frees_them(fake_gpu, converted, tmp_path):
    m, x = converted[1].configure(cuda_graphs=True), torch.randn(3, 16)
    m(x)
    assert (
        fake_gpu.contexts[0]._addresses["3.weight"]
        == m._loaded._weights["forward"].on(x.device)["3.weight"].data_ptr()
    )
    m.close()
    m.save(tmp_path)
    with converter.runtime.load(tmp_path) as runner:
        runner.run({"input": x.numpy()})
        before = fake_gpu.counts["allocate"]
        runner.run({"input": x.numpy()})
        assert fake_gpu.counts["allocate"] == before
    assert fake_gpu.alive() == []


def test_a_damaged_description_is_refused(converted, tmp_path):
    converted[1].save(tmp_path)
    document = json.loads((tmp_path / "model.json").read_text())
    next(
        binding
        for binding in document["methods"]["forward"]["steps"][0]["inputs"]
        if binding["name"] == "3.bias"
    )["shape"] = [30]
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(FormatError, match="does not fit the method's swappable weights"):
        converter.load(tmp_path)


def convolutional():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
    return nn.Sequential(*layers, nn.Softplus(), nn.Conv2d(32, 2, 1)).eval()


@pytest.mark.filterwarnings("ignore:.*(int8|will run in PyTorch)")
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"precision": "fp16"}, 1e-2),
        ({"precision": "bf16"}, 1e-1),
        ({"precision": "int8", "calibration": [torch.randn(4, 3, 8, 8)]}, 0.2),
        ({"fallback": ["1", "4"]}, 1e-4),
    ],
    ids=["fp32", "fp16", "bf16", "int8", "fallback"],
)
def test_convolutions_and_batch_norm_with_other_options(options, tolerance):
    model, x = convolutional(), torch.randn(1, 3, 8, 8)
    m = to_trt(model, x, swappable=["5"] if "calibration" in options else ["0.bias", "1", "5"], **options)
    m.load_weights(retrain(model, *(["5."] if "calibration" in options else ["0.bias", "1.", "5."])))
    assert_matches(m, model, x, tolerance=tolerance)
    if options.get("precision") == "fp16":
        assert {b.dtype for b in m.engines[0].inputs if b.name == "5.weight"} == {"float16"}
        with pytest.raises(InputError, match="too large for float16"):
            m.load_weights({"5.weight": torch.full((2, 32, 1, 1), 1e6)})


def test_a_tiled_engine():
    model, x = convolutional(), torch.randn(1, 3, 384, 384)
    m = to_trt(model, x, swappable=["3"], memory_budget="28MiB", verify=False)
    assert m.report.splits
    m.load_weights(retrain(model, "3."))
    assert_matches(m, model, x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return self.head(self.embed(ids)) * self.calls


def test_tied_weights_change_together_beside_state():
    model, ids = Tied().eval(), torch.tensor([1, 6])
    m = to_trt(model, ids, swappable=["head"])
    m.load_weights({"head.weight": retrain(model, "head")["head.weight"]})
    for _ in range(2):
        assert_matches(m, model, ids)
    m.load_weights(model.state_dict())
    with pytest.raises(InputError, match="is tied to"):
        m.load_weights({"embed.weight": torch.ones(7, 4), "head.weight": torch.zeros(7, 4)})


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.table = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2, 16))
        self.row = self.table.detach()[1]

    def forward(self, x):
        return x * self.gate + self.table[0] + self.row if self.gate > 0 else x


def test_a_weight_whose_change_would_be_missed_is_refused():
    for model, pattern, message in [
        (Gate(), "gate", "Python code reads its value"),
        (Gate(), "table", "stored view 'row'"),
        (Adapted(merged=True), "lora_*", "does not read 'lora_b'"),
    ]:
        with pytest.raises(InputError, match=message):
            to_trt(model.eval(), ROWS, swappable=[pattern])
    model = nn.Sequential(Adapted(), Adapted(merged=True)).eval()
    with pytest.warns(ConversionWarning, match="does not read '1.lora_b'"):
        m = to_trt(model, ROWS, swappable=["*.lora_*"])
    with pytest.raises(InputError, match=r"'1\.lora_b' has changed"):
        m.load_weights(retrain(model, "lora"))


def test_a_fault_that_a_zero_adapter_hides_is_found(monkeypatch):
    registry.load_plugins()
    model = net()
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setitem(registry.RULES, torch.ops.aten.mul.Tensor, lambda x, factor: x)
    with pytest.raises(VerificationError, match="other values for the swappable weights"):
        to_trt(model, ROWS, swappable=["*.lora_*"])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Caching(nn.Linear):
    scaled = None

    @functools.cached_property
    def squared(self):
        return self.weight.detach().square()

    def forward(self, x):
        if self.scaled is None:
            self.scaled = self.weight.detach() * 3
        if "sum" not in self.sums:
            self.sums["sum"] = self.weight.detach().sum(1)
        return super().forward(x) + x @ (self.scaled + self.squared) + self.sums["sum"] + self.table


def test_what_was_cached_before_conversion_follows_the_new_weights():
    model, fresh, x = Caching(3, 3).eval(), Caching(3, 3).eval(), torch.randn(2, 3)
    for each in model, fresh:
        each.sums, each.table = {}, torch.arange(3.0)
    model(x)
    m = to_trt(model, x, swappable=["weight", "bias"])
    m.load_weights(fresh.state_dict())
    assert_matches(m, fresh, x)
    assert model.scaled is not None and model.sums
