import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import __main__ as command
from benchmarks import generation, kernels, latency
from benchmarks.routes import ONNX, OURS, ROUTES
from converter import ConversionError, benchmark, simulator
from converter.api import benchmarking
from converter.building.builder import Builder
from converter.cli import main

MODEL = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()
SHAPE = (2, 3, 8, 8)


class Clock:
    """CUDA's events and memory counters, where each timed call takes the next of the given times."""

    def __init__(self, fake, times):
        self.times = iter(times)
        self.synchronize = self.reset_peak_memory_stats = lambda: None
        self.memory_allocated, self.max_memory_allocated = lambda: 100, lambda: 164
        self.get_device_name = lambda: "Fake GPU"
        self.Stream, self.stream = fake.torch_cuda.Stream, fake.torch_cuda.stream

    def Event(self, *, enable_timing):
        event = types.SimpleNamespace(recorded=False, done=False)

        def elapsed_time(end):
            assert enable_timing and event.recorded and end.done
            return next(self.times)

        event.record = lambda: setattr(event, "recorded", True)
        event.synchronize = lambda: setattr(event, "done", event.recorded)
        event.elapsed_time = elapsed_time
        return event


def test_without_a_gpu_nothing_is_timed(no_gpu, capsys):
    result = benchmark(MODEL, SHAPE, precision="fp16")
    assert result.engine is result.pytorch is result.speedup is None
    assert result.torch_weight_bytes == 2 * (4 * 27 + 4)
    assert result.report.seconds > 0 and result.report.verification.ran_on == "simulator"
    assert "Latency and throughput need a GPU" in str(result)
    assert main(["bench", "torch.nn:ReLU", "-i", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["speedup"] is None


def test_the_figures_come_from_cuda_events_at_one_precision(fake_gpu, monkeypatch):
    monkeypatch.setattr(benchmarking, "cuda", Clock(fake_gpu, [1, 1, 1, 5, *[3] * 4, *[4] * 4]))
    seen = []
    model = nn.Conv2d(3, 4, 3).eval()
    model.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    result = benchmark(model, SHAPE, precision="fp16", warmup=2, runs=4, verify=False)
    held = result.report.weight_bytes + result.report.activation_bytes
    assert result.engine == benchmarking.Timing(1, 5, 1000, held + 64)
    assert result.speedup == 3 and "3.00×, and 4.00× over the defaults" in str(result)
    assert result.pytorch_defaults.peak_bytes == 4 * (4 * 27 + 4) + 64
    assert seen[-12:] == [torch.float16] * 6 + [torch.float32] * 6 and model.weight.dtype == torch.float32


def test_calls_are_timed_on_the_default_stream_as_users_make_them(fake_gpu, monkeypatch):
    monkeypatch.setattr(benchmarking, "cuda", Clock(fake_gpu, [1]))
    streams = []
    benchmarking.measure(lambda: streams.append(fake_gpu.torch_cuda.current_stream().cuda_stream), 1, 0, 1, 1)
    assert streams == [0, 0]


def test_no_runs_are_refused():
    with pytest.raises(ConversionError, match="runs"):
        benchmark(MODEL, SHAPE, runs=0)


@pytest.mark.gpu
def test_both_are_timed_on_a_real_gpu():
    result = benchmark(MODEL, SHAPE, precision="fp16", runs=20)
    for timing in (result.engine, result.pytorch):
        assert 0 < timing.median_ms <= timing.p99_ms and timing.peak_bytes >= 2 * 4 * 27


@pytest.mark.parametrize(
    ("route", "precision"), [(OURS, "int8"), (OURS, "fp16"), (ONNX, "fp16"), ("PyTorch", "fp32")]
)
def test_each_route_of_the_latency_benchmark_runs(route, precision, fake_gpu, monkeypatch):
    monkeypatch.setattr(benchmarking, "cuda", Clock(fake_gpu, [2, 2]))
    monkeypatch.setattr(latency, "WARMUP", 1)
    monkeypatch.setattr(latency, "RUNS", 2)
    build = Builder.build

    def build_and_tell_the_fake(builder, *args, **kwargs):
        engine = build(builder, *args, **kwargs)
        fake_gpu.networks[engine.plan] = simulator.read(builder.network, builder.backend.trt)
        return engine

    monkeypatch.setattr(Builder, "build", build_and_tell_the_fake)
    assert latency.one("conv_residual", route, precision, 8) == {
        "median_ms": 2,
        "p99_ms": 2,
        "throughput": 4000,
    }


def test_with_a_gpu_the_race_writes_the_table_for_the_readme(fake_gpu, monkeypatch, tmp_path, capsys):
    def timed(function, model, route, precision, batch):
        if route == "torch.compile" or (route == OURS and precision == "fp32"):
            return {"error": "out of memory"}
        return {"median_ms": batch * (1 if route == OURS else 2.5), "p99_ms": 9, "throughput": 1}

    monkeypatch.setattr(latency, "in_fresh_process", timed)
    monkeypatch.setattr(latency, "LARGE", {})
    monkeypatch.setattr(generation, "in_fresh_process", lambda *given: {"tokens_per_second": 1234.0})
    monkeypatch.setattr(command.conversion, "run", lambda models: [])
    monkeypatch.setattr(command.conversion, "summary", lambda rows: [])
    monkeypatch.setattr(command, "_draw", lambda *given: None)
    command.main(["--output", str(tmp_path), "--models", "bert"])
    text = (tmp_path / "latency.md").read_text(encoding="utf-8")
    assert f"| model | precision | batch | {OURS} | PyTorch | torch.compile | ONNX |" in text
    assert "| bert | fp16 | 8 | 8.000 ms | 2.50× | fails | 2.50× |" in text
    assert "| bert | fp32 | 1 | fails | 2.500 ms | fails |" in text and "gpu Fake RTX" in text
    assert capsys.readouterr().out.count("1,234") == 2 * len(generation.MODELS) * len(generation.BATCHES)


@pytest.mark.parametrize("route", [OURS, "PyTorch"])
@pytest.mark.slow
def test_generation_is_timed_in_tokens_per_second(route, fake_gpu, monkeypatch):
    monkeypatch.setattr(benchmarking, "cuda", Clock(fake_gpu, [4, 4]))
    tiny = {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
    for name, value in {"WARMUP": 0, "RUNS": 2, "PROMPT_TOKENS": 3, "NEW_TOKENS": 4}.items():
        monkeypatch.setattr(generation, name, value)
    monkeypatch.setitem(generation.MODELS, "gpt2", tiny)
    assert generation.one("gpt2", route, 2) == {"tokens_per_second": 2 * 4 / 0.004}


def test_the_kernels_of_both_routes_are_compared(no_gpu):
    rows = [{"model": "m", "route": route, **kernels.one("conv_residual", route)} for route in (OURS, ONNX)]
    assert 0 < rows[0]["launches"] <= rows[1]["launches"] and 0 < rows[0]["bytes"] <= 1.02 * rows[1]["bytes"]
    assert f"launches: {rows[0]['launches'] / rows[1]['launches']:.3f} of ONNX's" in kernels.summary(rows)[0]


@pytest.mark.slow
def test_the_comparison_writes_its_table_json_and_chart(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--output", tmp_path, "--models", "conv_residual"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    out = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2], env=hidden)
    rows = json.loads((tmp_path / "results.json").read_text())["conversion"]
    assert [row["route"] for row in rows if row["weight_bytes"] > 0] == list(ROUTES)
    assert "as fast as ONNX" in out and (tmp_path / "conversion.png").read_bytes().startswith(b"\x89PNG")
