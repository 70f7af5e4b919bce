"""The self-test on the fake device. Its workers are forked here, so that they have the fake too."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from converter import simulator
from converter.api.doctor import checks, examination, examine, features, layers
from converter.building.builder import Builder
from converter.cli import main
from converter.core import install
from converter.core.options import Options
from converter.simulator.layers import KERNELS
from converter.simulator.schedule import BOUNDARIES
from tests.fake_device.machines import machine
from tests.fake_device.trt_runtime import ICudaEngine

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    work = examination._work

    def on_one_thread(*arguments):  # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        work(*arguments)

    if not torch.cuda.is_available():
        monkeypatch.setattr(examination, "_work", on_one_thread)
        monkeypatch.setattr(examination, "_PROCESSES", multiprocessing.get_context("fork"))
        for name in ("BATCH", "WARMUP", "RUNS"):
            monkeypatch.setattr(features, name, 1)


fake_only = pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has CUDA cannot be forked")


def sabotage(monkeypatch, **faults):
    """On the device alone, pass the results of these layer types through these functions."""
    compute = ICudaEngine._compute

    def faulty(kernel, fault):
        return lambda *arguments: fault(kernel(*arguments))

    kernels = {kind: faulty(KERNELS[kind], fault) for kind, fault in faults.items()}
    monkeypatch.setattr(ICudaEngine, "_compute", mock.patch.dict(KERNELS, kernels)(compute))


def named(results, status):
    return {result.name.partition(": ")[2]: result.detail for result in results if result.status == status}


@fake_only
@pytest.mark.slow
def test_a_sound_gpu_passes_everything(capsys):
    with machine("rtx4090"):
        assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["machine"]["GPU"] == "GeForce RTX 4090 (sm89)" and found["machine"]["torch"]
    results = [examination.Result(**result) for result in found["checks"]]
    assert named(results, "skipped").keys() == {"standard TensorRT", "NON_ZERO", "NMS"}
    assert {result.name.partition(":")[0] for result in results} == set(examination.GROUPS)
    assert "accumulate in fp32" in named(results, "ok")["sums in fp16 products"]


@pytest.mark.gpu
def test_this_gpu_passes_everything():
    assert named(examine(), "failed") == {}


def test_each_layer_type_has_a_check():
    covered = {kind for title in checks.CHECKS["layers"] for kind in title.split(", ")}
    # The cache layer writes into its input, so it is among the features.
    assert {*KERNELS, *BOUNDARIES} - covered == {"KV_CACHE_UPDATE"}


@pytest.mark.parametrize("kind", ["NON_ZERO", "NMS"])
def test_the_networks_that_only_standard_tensorrt_builds(kind):
    _, pytorch, inputs = layers.BY_HAND[kind]
    with machine("h100"):
        network = layers.define(Builder(Options()), kind)
    got = simulator.run(network, {f"x{index}": x for index, x in enumerate(inputs)})["y"]
    torch.testing.assert_close(got, pytorch(*inputs))


@fake_only
def test_a_wrong_layer_a_crash_and_a_hang_each_fail_their_own_check(monkeypatch, capsys):
    sabotage(
        monkeypatch,
        SOFTMAX=lambda y: y * 1.01,
        CUMULATIVE=lambda y: os.kill(os.getpid(), signal.SIGKILL),
        POOLING=lambda y: (print("noise"), 1 / 0),
    )
    with machine("h100"):
        assert main(["doctor", *(f"--only={name}" for name in (": softmax", ": CUMUL", "POOL", "LRN"))]) == 1
        out = capsys.readouterr().out
        assert "FAILED   layers: CUMULATIVE\n           It crashed the process (Killed)" in out
        assert "FAILED   layers: SOFTMAX" in out and "TensorRT's kernels differ" in out
        assert "ZeroDivisionError" in out and "ok       layers: LRN" in out
        assert out.endswith("1 ok, 0 skipped, 3 failed\n")
    monkeypatch.setitem(checks.CHECKS, "layers", {"hangs": lambda: time.sleep(600), "goes on": lambda: None})
    monkeypatch.setattr(examination, "SECONDS_PER_CHECK", 4)
    with machine("h100"):
        assert [(r.status, r.detail[:17]) for r in examine(["layers"])] == [
            ("failed", "It did not finish"),
            ("ok", ""),
        ]


@fake_only
def test_a_fault_in_a_kernel_gets_a_new_process(monkeypatch):
    def lose():
        fake.torch_cuda.synchronize = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
        fake.torch_cuda.synchronize()

    monkeypatch.setitem(
        checks.CHECKS, "layers", {"lose": lose, "next": lambda: fake.torch_cuda.synchronize()}
    )
    with machine("h100") as fake:
        assert [result.status for result in examine(["layers"])] == ["failed", "ok"]


@fake_only
@pytest.mark.parametrize(
    ("title", "faults"),
    [
        ("int8 activations", {"DEQUANTIZE": lambda y: y * 1.2}),
        ("causal attention", {"ATTENTION_INPUT": lambda y: torch.cat([y[:, :, :512], -y[:, :, 512:]], 2)}),
        ("ReLU6", {"MATRIX_MULTIPLY": torch.neg}),
    ],
)
def test_a_broken_assumption_fails(title, faults, monkeypatch):
    sabotage(monkeypatch, **faults)
    with machine("rtx4090"):
        (result,) = examine([title])
    assert result.status == "failed" and "from the simulator's" in result.detail


@fake_only
@pytest.mark.parametrize(
    ("kind", "line"), [("h100", install.STANDARD), ("t4", install.STANDARD), ("orin", install.JETSON)]
)
def test_a_gpu_that_lacks_its_tensorrt_is_given_the_line(kind, line):
    with machine(kind, standard=None):
        results = list(examine())
    assert named(results, "failed").keys() == {"this GPU"} and line in named(results, "failed")["this GPU"]
    assert all(result.name.startswith("installation") for result in results)


@fake_only
def test_sums_in_fp16_are_told_of_and_fail_only_where_fp32_was_asked_for(monkeypatch):
    sabotage(monkeypatch, MATRIX_MULTIPLY=lambda y: y.clamp(max=2048))
    with machine("rtx4090"):
        allowed, asked = examine(["sums in fp16", "fp32_accumulation"])
    assert (allowed.status, asked.status) == ("ok", "failed") and "accumulate in fp16" in allowed.detail


def doctor(path, *flags):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(path), str(Path(__file__).parents[2])])
    command = [sys.executable, "-m", "converter.cli", "doctor", *flags]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_with_no_gpu_it_builds_an_engine_and_says_what_is_missing(tmp_path):
    done = doctor(tmp_path)
    assert done.returncode == 0 and "no usable GPU" in done.stdout and "tensorrt-rtx" in done.stdout
    assert "built an engine, and the simulator matches PyTorch" in done.stdout
    assert "layers:" not in done.stdout


@pytest.mark.parametrize(
    ("code", "said"),
    [("raise ImportError('libcudss.so.0: not found')", "libcudss"), ("import os; os._exit(3)", "status 3")],
)
def test_a_broken_torch_is_reported(tmp_path, code, said):
    (tmp_path / "torch.py").write_text(code)
    done = doctor(tmp_path, "--json")
    (result,) = json.loads(done.stdout)["checks"]
    assert done.returncode == 1 and "importing torch" in result["name"] and said in result["detail"]
