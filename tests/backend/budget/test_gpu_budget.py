"""`gpu_budget=`, against the real builder and on the fake device."""

import json
import pickle
import random

import pytest
import torch
from torch import nn

from benchmarks.memory_budget import MIB, network
from converter import BudgetError, ConversionError, Input, load, runtime, to_trt
from converter.backend.budget.total import _Build
from converter.cli import main
from converter.core.errors import FormatError
from converter.serving import export_triton
from converter.tiling.codegen.offload import SweepPlanner
from converter.tiling.schedule import Stage
from tests.backend.budget.test_budget import chain
from tests.cases import large
from tests.cases.case import Fn
from tests.tiling import graphs

BUDGET = 11 * MIB


def normed():
    return chain(nn.GroupNorm(4, 32))


@pytest.fixture(scope="module")
def on_host():
    """Its largest image is 40 GB between two layers."""
    images = Input(min=(1, 3, 1, 1), max=(1, 3, 16384, 20000))
    return to_trt(normed(), images, gpu_budget=BUDGET)


def close(got, want):
    torch.testing.assert_close(torch.as_tensor(got), want, atol=1e-4, rtol=1e-3)


def test_a_model_that_fits_stays_whole_and_counts_everything(fake_gpu, tmp_path):
    converted, x = to_trt(chain(), (1, 3, 32, 32), gpu_budget="64MiB"), torch.randn(1, 3, 32, 32)
    report = converted.report
    assert not report.splits and not report.gpu.host and "CUDA's own context" in str(report)
    assert report.gpu_bytes == report.weight_bytes + report.activation_bytes + 2 * x.nbytes
    converted.close()
    converted.save(tmp_path)
    with runtime.load(tmp_path) as runner:
        runner.run({"input": x.numpy()})
    assert fake_gpu.peak == report.gpu_bytes


def test_tiles_in_the_engine_come_first():
    report = to_trt(chain(), (1, 3, 256, 256), gpu_budget="16MiB", verify=False).report
    assert report.splits and not report.gpu.host and report.weight_budget is None
    assert report.gpu_bytes <= 16 * MIB


def test_weights_are_streamed_where_they_do_not_fit():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).eval()
    converted = to_trt(model, (1, 1024), gpu_budget="20MiB", verify=False)
    assert 0 < converted.engines[0].weight_budget == converted.report.weight_budget < 5 * MIB
    assert converted.report.gpu_bytes <= 20 * MIB and not converted.report.gpu.host
    with pytest.raises(BudgetError, match=r"weights take 8\.0 MiB, also when they are streamed") as caught:
        to_trt(model, (1, 1024), gpu_budget="1MiB", verify=False)
    assert to_trt(model, (1, 1024), gpu_budget=caught.value.smallest, verify=False).report.gpu_bytes


def test_a_huge_model_is_verified_at_a_size_that_it_names(on_host):
    report = on_host.report
    assert report.gpu_bytes <= BUDGET and report.gpu.copied > report.gpu.host > 32 * 4 * 16384 * 20000
    count = len(on_host.engines)
    assert "verified at input: (1, 3, " in report.verification.notes[0]
    assert f"{count} of the {count} engines are the same" in report.verification.notes[0]


@torch.no_grad()
def test_it_runs_on_cpu_tensors_of_any_size(on_host, fake_gpu):
    for size in ((1, 2), (301, 190)):
        x = torch.randn(1, 3, *size) + 3
        close(on_host(x), normed()(x))
    assert fake_gpu.counts["execute"] > 4 * len(on_host.engines)
    close(pickle.loads(pickle.dumps(on_host)).simulate(x[..., :9, :9]), normed()(x[..., :9, :9]))
    with pytest.raises(ConversionError, match="takes and returns CPU tensors"):
        on_host(torch.empty(1, 3, 8, 8, device="meta"))


@torch.no_grad()
def test_the_saved_model_stays_within_the_budget_without_torch(on_host, fake_gpu, tmp_path):
    on_host.save(tmp_path / "saved", simulation=True)
    assert load(tmp_path / "saved").report == on_host.report
    x = torch.randn(1, 3, 190, 301)
    with runtime.load(tmp_path / "saved") as runner:
        fake_gpu.fail["execute"] = 1
        with pytest.raises(ConversionError, match="could not run"):
            runner.run({"input": x.numpy()})
        (y,) = runner.run({"input": x.numpy()}).values()
    close(y, normed()(x))
    assert (
        0.9 * on_host.report.gpu_bytes < fake_gpu.peak <= on_host.report.gpu_bytes and not fake_gpu.allocated
    )
    assert export_triton(tmp_path / "saved", tmp_path / "repository").backend == "python"


@pytest.mark.parametrize(
    "damage",
    [
        lambda sweep: sweep["reads"]["in_0"].update(name="nothing"),
        lambda sweep: sweep["reads"]["in_0"]["windows"][0].update(stride=0),
        lambda sweep: sweep["writes"]["out_0"].update(merge="median"),
        lambda sweep: sweep["counts"].append(3),
        lambda sweep: sweep["numbers"].__setitem__(0, "import os"),
    ],
)
def test_a_damaged_sweep_is_refused(on_host, tmp_path, damage):
    on_host.save(tmp_path)
    document = json.loads((tmp_path / "model.json").read_text())
    damage(document["methods"]["forward"]["steps"][0]["sweep"])
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(FormatError, match=r"steps\[0\]\.sweep"):
        load(tmp_path)


def cut_at_random(monkeypatch, seed):
    """These networks are too small to need the host, so they are sent there. Gives the cuts as they come."""
    made = []

    def plan(planner, limit):
        schedule, stages, done = planner.schedule, [], 0
        for stage in [*reversed(graphs.random_stages(schedule, random.Random(seed))), None]:
            start, stop = (stage.start, stage.stop) if stage else (len(schedule.steps),) * 2
            cuts = tuple(cut for cut in stage.cuts if cut[0] not in schedule.channels) if stage else ()
            made.extend(cuts)
            if cuts or not stage:
                stages += [Stage(done, start, (), True)] * (done < start) + [
                    Stage(start, stop, cuts, True)
                ] * bool(cuts)
                done = stop
        return stages

    monkeypatch.setattr(_Build, "in_engine", lambda *_: None)
    monkeypatch.setattr(SweepPlanner, "plan", plan)
    monkeypatch.setattr(SweepPlanner, "peak", lambda *_: 0)
    return made


@pytest.mark.parametrize("seed", [2, 3, *(pytest.param(i, marks=pytest.mark.slow) for i in range(4, 60))])
def test_random_networks_verify_when_cut_at_random(seed, monkeypatch):
    cuts = cut_at_random(monkeypatch, seed)
    if seed % 2:
        model, x = graphs.network(seed, graphs.ANY_SIZE, ranks=(1, 2), depth=2)
        shape = Input(min=x.shape, max=(3, 4, *(size + 21 for size in x.shape[2:])))
    else:
        model, shape = graphs.network(seed, ranks=(1, 2), depth=3)
    report = to_trt(model, shape, gpu_budget="1GiB").report
    assert bool(report.splits) == bool(cuts) and report.gpu.host and report.verification


@pytest.mark.parametrize("kept", [0, 1])
def test_a_variance_is_also_cut_along_an_axis_that_it_keeps(kept, monkeypatch):
    def plan(planner, limit):
        by_axis = {axis: d for d, axis in planner.schedule.axes[planner.schedule.steps[0]].items()}
        cuts = (by_axis[min(by_axis)], 3), (by_axis[kept], 2)
        return [Stage(0, 1, cuts, True), Stage(1, len(planner.schedule.steps), (), True)]

    cut_at_random(monkeypatch, 0)
    monkeypatch.setattr(SweepPlanner, "plan", plan)
    report = to_trt(Fn(lambda x: x.var(2, keepdim=True) * 2).eval(), (4, 5, 30), gpu_budget="1GiB").report
    assert report.splits and report.gpu.host and report.verification


def test_attention_takes_its_keys_in_tiles(monkeypatch):
    def plan(planner, limit):
        schedule, last = planner.schedule, len(planner.schedule.steps) - 1
        cuts = tuple((d, 3) for d, axis in schedule.axes[schedule.steps[last - 1]].items() if axis in (2, -4))
        assert len(cuts) == 2
        return [
            Stage(0, last - 1, (), True),
            Stage(last - 1, last, cuts, True),
            Stage(last, last + 1, (), True),
        ]

    cut_at_random(monkeypatch, 0)
    monkeypatch.setattr(SweepPlanner, "plan", plan)
    model = graphs.Apply(lambda x: nn.functional.scaled_dot_product_attention(3 * x, x.sin(), x + 1)).eval()
    assert to_trt(model, (1, 2, 50, 8), gpu_budget="1GiB").report.verification


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_with_state_run_on_the_host(dtype, monkeypatch, fake_gpu):
    class Smoothed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.GroupNorm(1, 2)
            self.register_buffer("last", torch.zeros(1, 2, 20, 20))

        def forward(self, x):
            self.last = 0.5 * self.last + self.norm(x)
            return self.last * 2, x.mean((2, 3)), x

    cut_at_random(monkeypatch, 0)
    model, x = Smoothed().eval().to(dtype), torch.randn(1, 2, 20, 20, dtype=dtype)
    converted = to_trt(model, x, gpu_budget="1GiB")
    for _ in range(2):
        torch.testing.assert_close(converted(x), model(x), atol=0.05, rtol=0.02)


def test_pytorch_pieces_are_refused():
    with pytest.raises(ConversionError, match="stay in PyTorch"):
        to_trt(chain(), (1, 3, 8, 8), gpu_budget="1GiB", fallback=[nn.ReLU])


def test_the_command_takes_a_budget(tmp_path, capsys):
    given = ["convert", "tests.backend.budget.test_budget:chain", "-i", "1x3x8x8", "--gpu-budget", "64M"]
    assert main([*given, "-o", str(tmp_path / "saved")]) == 0
    assert "of 64.0 MiB" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, None) for name in large.LARGE),
        ("sr_chain", (1, 3, 8640, 15360)),
        ("unet3d", (1, 1, 512, 512, 512)),
    ],
)
def test_the_large_networks_fit_in_96_mib(name, shape):
    model, own = network(name)
    report = to_trt(model, shape or own, precision="fp16", target="sm86", gpu_budget="96MiB").report
    assert report.gpu_bytes <= 96 * MIB and report.verification
