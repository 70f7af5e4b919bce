"""Each kind of machine is told the line that serves it, and builds engines once it has followed that."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from converter import ConversionError, DeviceError, InputError, to_trt
from converter.core import install
from converter.runtime.torch import cuda_torch
from tests.fake_device.machines import MACHINES, machine

ROOT = Path(__file__).parents[2]
MODEL, SHAPE = nn.Linear(4, 4).eval(), (2, 4)


@pytest.mark.parametrize(
    ("name", "capability", "cuda", "said", "unsaid"),
    [
        ("GeForce RTX 4090", 89, 13, install.RTX, "driver"),
        ("RTX A6000", 86, 13, install.RTX, "driver"),
        ("L4", 89, 13, install.STANDARD, "rtx"),
        ("A100-SXM4-80GB", 80, 13, install.STANDARD, "rtx"),
        ("RTX PRO 6000 Blackwell Server Edition", 120, 13, install.STANDARD, "rtx"),
        ("GeForce RTX 2080", 75, 13, install.STANDARD, "rtx"),
        ("H100", 90, 13, install.STANDARD, "rtx"),
        ("H100", 90, 12, install.CUDA_12, "rtx"),
        ("GeForce RTX 3090", 86, 12, install.CUDA_12, "rtx-cu12"),
        ("GeForce RTX 5090", 120, 12, "580", "cu12"),
        ("GeForce RTX 3090", 86, 11, "580", "cu1"),
        ("Orin", 87, 12, install.JETSON, "pip"),
        ("Thor", 110, 13, install.JETSON, "pip"),
        ("V100", 70, 12, "from sm75 on", "pip"),
    ],
)
def test_the_advice(name, capability, cuda, said, unsaid, monkeypatch):
    monkeypatch.setattr(install.platform, "machine", lambda: "x86_64")
    advice = install.tensorrt(f"NVIDIA {name}", capability, cuda)
    assert said in advice and unsaid not in advice


def test_the_readme_has_the_same_lines_and_their_extras_exist():
    readme, setup = (ROOT / "README.md").read_text(), (ROOT / "setup.py").read_text()
    assert install.CUDA_12 in readme.replace(",vision", "") and install.JETSON in readme
    extras = {extra for found in re.findall(r'"\.\[([\w,]+)\]"', readme) for extra in found.split(",")}
    assert {"cu12", "cu13"} < extras and all(f'"{extra}": [' in setup for extra in extras)
    subprocess.run(["bash", "-n", ROOT / install.JETSON], check=True)


@pytest.mark.parametrize("kind", MACHINES)
def test_after_its_line_each_machine_runs_an_fp32_engine(kind):
    with machine(kind):
        m = to_trt(MODEL, SHAPE)
        assert m.engines[0].backend == ("rtx" if kind == "rtx4090" else "tensorrt")
        assert m.report.verification.ran_on == "engine"


@pytest.mark.parametrize(
    ("kind", "changes", "line"),
    [
        ("t4", {"standard": None}, install.STANDARD),
        ("h100", {"standard": None}, install.STANDARD),
        ("h100", {"standard": None, "rtx": False}, install.STANDARD),
        ("h100", {"standard": None, "cuda": 12040}, install.CUDA_12),
        ("rtx4090", {"cuda": 12080}, install.CUDA_12),
        ("orin", {"standard": None}, install.JETSON),
    ],
)
def test_before_it_the_error_gives_the_line(kind, changes, line):
    with machine(kind, **changes), pytest.raises(ConversionError, match=re.escape(line)):
        to_trt(MODEL, SHAPE)


@pytest.mark.parametrize(
    ("kind", "changes", "target", "ran_on"),
    [
        ("h100", {}, "sm86", "simulator"),
        ("h100", {"standard": None}, "sm86", "simulator"),
        ("t4", {"standard": None}, "sm86", "simulator"),
        ("rtx4090", {"cuda": 12080}, "sm89", "simulator"),
        ("rtx4090", {"gpu": ("V100", 7, 0), "standard": "11.4.0.106"}, "sm86", "simulator"),
        ("rtx4090", {"standard": "11.4.0.106"}, "sm86,sm89", "engine"),
    ],
)
def test_no_gpu_stops_a_build_for_another_target(kind, changes, target, ran_on):
    with machine(kind, **changes):
        m = to_trt(MODEL, SHAPE, target=target)
    assert (",".join(m.engines[0].targets), m.report.verification.ran_on) == (target, ran_on)


def test_a_target_that_needs_the_other_backend_names_it():
    with machine("h100", standard=None), pytest.raises(InputError, match=install.STANDARD):
        to_trt(MODEL, SHAPE, target="sm90")
    with machine("h100", rtx=False), pytest.raises(InputError, match=install.RTX):
        to_trt(MODEL, SHAPE, target="sm86")


@pytest.mark.parametrize(("cuda", "line"), [(12040, "whl/cu126"), (13000, "whl/cu130")])
def test_a_torch_that_cannot_use_the_gpu(cuda, line):
    with machine("h100", cuda=cuda) as fake:
        fake.torch_cuda.is_available = lambda: False
        with pytest.raises(DeviceError, match=line):
            cuda_torch.device_of({"x": torch.ones(1, device="meta")})


@pytest.mark.slow
@pytest.mark.parametrize("kind", MACHINES)
def test_the_gpu_tests_run_on_each_kind(kind):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "gpu", f"--fake-gpu={kind}"]
    out = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert int(re.search(r"(\d+) passed", out)[1]) > 70
    # Plugins need standard TensorRT's own builder, and no fake has CUDA's autocast.
    assert all(re.search("standard TensorRT|Triton|autocast", line) for line in re.findall("SKIPPED.*", out))
