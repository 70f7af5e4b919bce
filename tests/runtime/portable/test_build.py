"""`converter.runtime.build`, on the fake GPU."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import converter
from converter import (
    BudgetError,
    DeviceError,
    Generation,
    Input,
    InputError,
    VerificationError,
    runtime,
    to_trt,
)
from converter.building.builder import Builder
from converter.runtime.portable.answers import Answer, thinned
from converter.runtime.serialization import store
from tests.cases.streaming import CHUNK, Streaming
from tests.fake_device.machines import machine

from .support import assert_travels, without_torch

ROWS = Input(min=(1, 64), max=(8, 64))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).eval()


def convolutions():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 1, 1)
    return nn.Sequential(*layers).eval()


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()


class Detections(nn.Module):
    def forward(self, x):
        kept = x[x[:, 0] > 0]
        return kept, kept.argmax(1), x + torch.randn_like(x)


KINDS = {
    "fp16": (mlp, ROWS, {"precision": "fp16"}),
    "bf16": (mlp, ROWS, {"precision": "bf16", "io_dtype": "bf16"}),
    "int8": (mlp, ROWS, {"precision": "int8", "calibration": list(torch.randn(8, 8, 64))}),
    "int4": (mlp, ROWS, {"precision": "fp16", "weight_only": "int4"}),
    "state": (lambda: Streaming().eval(), CHUNK, {}),
    "profiles": (mlp, None, {"profiles": [Input((1, 64)), Input(min=(2, 64), max=(9, 64))]}),
    "streamed": (mlp, ROWS, {"weight_budget": "1KiB"}),
    "tiles": (convolutions, (1, 1, 256, 256), {"memory_budget": "10MiB"}),
    "host tiles": (
        lambda: nn.Sequential(nn.MaxPool2d(8), nn.Tanh()).eval(),
        (1, 1, 1024, 1024),
        {"gpu_budget": "3MiB"},
    ),
    "rows and draws": (lambda: Detections().eval(), Input(min=(1, 4), max=(30, 4)), {}),
    "pieces": (mlp, ROWS, {"fallback": ["1"]}),
    "generation": (language_model, Generation(2, 16), {"precision": "fp16", "portable": "10.15"}),
}


def slow(kind):
    return pytest.param(kind, marks=pytest.mark.slow)


@pytest.fixture
def saved(tmp_path):
    to_trt(mlp(), ROWS, portable=True, memory_budget="10MiB", target="sm89").save(tmp_path / "saved")
    return tmp_path / "saved"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
@pytest.mark.parametrize("kind", [slow(k) if k in ("tiles", "bf16", "streamed") else k for k in KINDS])
def test_each_kind_of_model_is_built_and_checked(kind, tmp_path, fake_gpu):
    make, shape, options = KINDS[kind]
    m = to_trt(make(), shape, **{"portable": True, **options})
    m.save(tmp_path)
    built = runtime.build(tmp_path)
    assert built.checked.calls == m.report.saved_calls > 0
    again = converter.load(tmp_path)
    assert again.report.checked_on == fake_gpu.gpus[0][0]
    assert [dataclasses.replace(e, plan=b"") for e in again.engines] == [
        dataclasses.replace(e, plan=b"") for e in m.engines
    ]
    assert (again.report.memory, again.report.gpu) == (m.report.memory, m.report.gpu)
    assert bool(m.report.gpu and m.report.gpu.host) == (kind == "host tiles")
    assert any(engine.in_place for engine in m.engines) == (kind == "generation")


def test_swapped_weights_travel_and_are_not_held_against_the_answers(tmp_path, fake_gpu):
    m = to_trt(mlp(), ROWS, portable=True, swappable=["2.bias"])
    m.load_weights({"2.bias": torch.full((32,), 50.0)})
    assert_travels(m, tmp_path, fake_gpu)
    with runtime.load(tmp_path / "built") as model:
        assert model.run({"input": np.zeros((1, 64), np.float32)})["output"].min() > 40


@pytest.mark.parametrize("kind", ["fp16", "int8", *map(slow, ("int4", "generation", "host tiles"))])
@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
def test_a_sabotaged_layer_fails_the_build_and_nothing_is_written(kind, tmp_path, fake_gpu, monkeypatch):
    make, shape, options = KINDS[kind]
    to_trt(make(), shape, **{"portable": True, **options}).save(tmp_path / "saved")
    before, build = contents(tmp_path / "saved"), Builder.build

    def sabotage(builder, *arguments, data):
        """As if TensorRT had chosen a wrong kernel: the device computes another function."""
        engine = build(builder, *arguments, data=data)
        wrong = next(layer for layer in data.layers if layer.kind == "ACTIVATION")
        wrong.attributes["type"] = "SOFTSIGN"
        return engine

    monkeypatch.setattr(Builder, "build", sabotage)
    for out in (None, tmp_path / "built"):
        with pytest.raises(VerificationError, match="does not give PyTorch's answers"):
            runtime.build(tmp_path / "saved", out)
    assert contents(tmp_path / "saved") == before and not (tmp_path / "built").exists()


def test_budgets_are_proven_by_the_new_builder(saved, fake_gpu, monkeypatch):
    build = Builder.build
    monkeypatch.setattr(
        Builder, "build", lambda *a, **k: dataclasses.replace(build(*a, **k), activation_bytes=12 * 2**20)
    )
    before = contents(saved)
    with pytest.raises(BudgetError, match=r"takes 12.0 MiB.*smaller by at least 2.0 MiB.*--memory-budget"):
        runtime.build(saved)
    assert contents(saved) == before
    assert runtime.build(saved, memory_budget="13MiB").report.memory.after == 12 * 2**20


def test_on_a_jetson_the_error_gives_the_command_and_the_command_works(saved):
    with machine("orin"):
        with pytest.raises(DeviceError, match=f"to-trt build {saved}"):
            runtime.load(saved)
        assert runtime.build(saved).report.builder == "tensorrt 10.3.0 for sm87"
        with runtime.load(saved) as model:
            x = torch.randn(3, 64)
            np.testing.assert_allclose(
                model.run({"input": x.numpy()})["output"], mlp()(x).detach(), atol=1e-5
            )


def test_an_engine_for_another_gpu_names_the_command(saved, fake_gpu):
    with pytest.raises(DeviceError, match=r"cannot run an engine built for sm89.*to-trt build"):
        runtime.load(saved)


def test_a_tensorrt_older_than_promised_is_refused(tmp_path):
    to_trt(mlp(), ROWS, portable="10.15").save(tmp_path)
    with machine("orin"), pytest.raises(DeviceError, match=r"needs TensorRT 10.15 or later"):
        runtime.build(tmp_path)


def test_only_a_portable_model_has_examples_in_its_folder(tmp_path, saved):
    to_trt(mlp(), ROWS).save(tmp_path / "plain", simulation=True)
    assert not store.load(tmp_path / "plain").constants.answers
    assert "holds the inputs and PyTorch's answers" in str(converter.load(saved).report)
    with pytest.raises(InputError, match="is not portable"):
        runtime.build(tmp_path / "plain", target="sm86")
    with pytest.raises(InputError, match="holds no answers"):
        runtime.verify(tmp_path / "plain")


def test_with_no_gpu(saved, no_gpu):
    with pytest.raises(DeviceError, match="--target"):
        runtime.build(saved)
    assert "CPU simulator" in str(runtime.verify(saved))
    assert "no usable GPU" in without_torch("verify", saved).stderr


def test_rows_may_come_in_any_order_but_not_go_missing():
    want = np.array([[1.0, 2], [3, 4], [5, 6]])
    answer = Answer(want.shape, want, np.full(want.shape, 0.01), rows=0)
    assert [answer.misses(got) for got in (want[::-1], want[:2], want[[0, 0, 1]], want + 1)] == [0, 1, 2, 6]


def test_a_thinned_output_still_has_every_column():
    columns = np.broadcast_to(np.arange(12, dtype=np.int8), (2**19, 12))
    assert set(thinned(columns)) == set(range(12)) and thinned(columns).size <= 2**20
