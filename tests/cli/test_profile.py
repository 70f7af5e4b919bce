import json
import re

import pytest
import torch
from torch import nn

from converter import Input, to_trt
from converter.cli import main
from tests.fake_device.machines import machine
from tests.fake_device.trt_runtime import KERNEL_MS

SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(16, 512), nn.Linear(512, 256)

    def forward(self, x):
        print("noise")
        x = self.small(x).relu()
        return self.large(x)
"""
MODEL = ["profiled.py:Net", "-i", "1..64x16", "--precision", "fp16"]


@pytest.fixture(autouse=True)
def source(home):
    (home / "profiled.py").write_text(SOURCE)


def as_json(capsys, *arguments):
    capsys.readouterr()
    assert main(["profile", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_modules_are_listed_costliest_first_with_their_lines(no_gpu, capsys, home):
    assert main(["profile", *MODEL, "--plot", "kernels.svg"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"(?m)^large .* profiled.py:12\nsmall .* profiled.py:11", out)
    assert "Times need a GPU" in out and " ms" not in out
    assert "MiB read and written" in (home / "kernels.svg").read_text()


def test_a_saved_model_has_the_same_kernels(no_gpu, capsys):
    converted = as_json(capsys, *MODEL)
    assert converted["launches"] == len(converted["kernels"]) and converted["gpu"] is None
    assert converted["bytes"] == sum(module["bytes"] for module in converted["modules"])
    assert main(["convert", *MODEL, "-o", "out"]) == 0
    assert as_json(capsys, "out") == as_json(capsys, "~/out/") == converted
    assert main(["profile", "out", "--precision", "fp32"]) == 1
    assert "converted already" in capsys.readouterr().err


def test_a_folder_that_holds_no_model_is_refused(capsys, home):
    (home / "empty").mkdir()
    assert main(["profile", "empty"]) == 1
    assert "model.json" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["rtx4090", "h100"])
def test_a_gpu_adds_each_kernels_time(kind, capsys):
    with machine(kind) as fake:
        found = as_json(capsys, *MODEL)
        assert main(["convert", *MODEL, "-o", "out"]) == 0
        assert as_json(capsys, "out")["kernels"] == found["kernels"]
        assert main(["profile", "out", "--plot", "times.png"]) == 0
        assert not fake.contexts
    assert [kernel["ms"] for kernel in found["kernels"]] == [KERNEL_MS] * found["launches"]
    assert f"{KERNEL_MS * found['launches']:.3f} ms on {found['gpu']}" in capsys.readouterr().out


def test_the_times_of_tiles_add_up(fake_gpu, capsys):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).eval()
    to_trt(model, Input((1, 8, 700, 700)), gpu_budget="12MiB", verify=False).save("out")
    assert all(kernel["ms"] > KERNEL_MS for kernel in as_json(capsys, "out")["kernels"])


@pytest.mark.gpu
def test_kernels_are_timed_on_a_real_gpu(capsys):
    found = as_json(capsys, *MODEL)
    assert found["gpu"] and sum(module["ms"] or 0 for module in found["modules"] if module["flops"]) > 0
    assert torch.tensor([kernel["ms"] or 0 for kernel in found["kernels"]]).isfinite().all()
