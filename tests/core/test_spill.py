"""Large plans and weights go through a temporary file, with the same result, also when the disk is full."""

import errno
import io
import pickle
import tempfile

import psutil
import pytest
import torch
from torch import nn

from converter import Input, load, to_trt
from converter.core import spill
from converter.ir.spilled import spilled


class Disk(io.BytesIO):
    """A file with room for 100 bytes."""

    def write(self, data):
        if self.tell() == 100:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(bytes(data)[: 100 - self.tell()])


def no_folder(**options):
    raise FileNotFoundError(errno.ENOENT, "No usable temporary directory found")


@pytest.mark.parametrize("disk", [tempfile.TemporaryFile, lambda **options: Disk(), no_folder])
def test_a_large_model_converts_the_same(disk, monkeypatch, tmp_path):
    model, x = nn.Sequential(nn.Linear(7, 9), nn.ReLU(), nn.Linear(9, 3)).eval(), torch.randn(2, 7)
    small, opened = to_trt(model, x), []
    monkeypatch.setattr(spill, "LARGE_BYTES", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: opened.append(1) or disk(**options))
    large = to_trt(model, x)
    assert len(opened) == 1 and large.engines[0].plan == small.engines[0].plan
    for weight in model.parameters():
        weight.data.zero_().untyped_storage().resize_(0)
    large.save(tmp_path / "saved", simulation=True)
    for each in (large, load(tmp_path / "saved"), pickle.loads(pickle.dumps(large))):
        assert torch.equal(each.simulate(x), small.simulate(x))


def test_a_build_that_fails_gives_no_plan():
    assert spill.collected(lambda write: write(b"the start") or False) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn])
def test_a_derived_weight_is_mapped_from_a_file_that_leaves_no_trace(dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    weight, descriptors = (torch.randn(2048, 1100) * 9).to(dtype).T, psutil.Process().num_fds()
    made = spilled(weight)
    assert torch.equal(made.float(), weight.float()) and made.dtype is dtype
    assert any(str(tmp_path) in area.path for area in psutil.Process().memory_maps())
    assert not list(tmp_path.iterdir()) and psutil.Process().num_fds() <= descriptors
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", no_folder)
    assert spilled(weight) is weight


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48, bias=False), nn.Linear(48, 32)

    def forward(self, x):
        return self.down(self.up(x) * nn.functional.silu(self.gate(x)))


@pytest.mark.parametrize("batch", [1, 3])
def test_the_gates_of_a_large_model_are_joined_at_no_cost_in_kernels(batch, monkeypatch):
    model, shape = Gated().eval(), Input(min=(1, 1, 32), max=(batch, 9, 32))
    apart = to_trt(model, shape, precision="fp16", verify=False)
    monkeypatch.setattr(spill, "LARGE_BYTES", 1)
    joined = to_trt(model, shape, precision="fp16")
    assert [layer.kind for layer in joined.engines[0].network.layers].count("MATRIX_MULTIPLY") == 2
    assert len(joined.report.kernels) <= len(apart.report.kernels)
