"""Large plans and weights go through a temporary file, with the same result, also when the disk is full."""

import errno
import io
import pickle
import tempfile

import pytest
import torch
from torch import nn

from converter import load, to_trt
from converter.core import spill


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
