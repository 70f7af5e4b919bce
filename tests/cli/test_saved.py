"""Commands for a saved model, and the kinds of `--input` beyond shapes."""

import json

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import skimage.data
import torch

import converter
from converter.cli import main
from tests.runtime.portable.support import without_torch

MODELS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x, iters=1, scale=1.0, mode="mean", flip=False, shift: torch.Tensor | None = None):
        y = getattr(self.conv(x.flip(3) if flip else x), mode)((2, 3))
        for _ in range(iters):
            y = y * scale
        return y if shift is None else y + shift

class Picks(nn.Module):
    def forward(self, x):
        return x[x[:, 0] > 0]
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved_models.py").write_text(MODELS)
    PIL.Image.fromarray(skimage.data.chelsea()).save("my cat.JPG")


def net():
    exec(MODELS, names := {})
    return names["Net"]()


def succeeds(capsys, *words):
    status, (out, err) = main(list(words)), capsys.readouterr()
    assert status == 0, err
    return out


def test_literals_are_no_tensors(capsys):
    given = ["1x3x8x8", "iters=3", "scale=0.5", "mode=amax", "flip=true", "shift=8"]
    succeeds(
        capsys,
        "convert",
        "saved_models.py:Net",
        *(f"-i{each}" for each in given),
        "-o",
        "out",
        "--simulation",
    )
    x, others = (
        torch.randn(1, 3, 8, 8),
        {"iters": 3, "scale": 0.5, "mode": "amax", "flip": True, "shift": torch.randn(8)},
    )
    torch.testing.assert_close(converter.load("out").simulate(x, **others), net()(x, **others))


def test_a_photograph_is_prepared_by_run_as_it_was_for_the_conversion(capsys, no_gpu):
    flags = ["-i", "1..4x3x32x48=my cat.JPG", "--mean", "0.5", "--std", "0.25", "--portable"]
    succeeds(capsys, "convert", "saved_models.py:Net", *flags, "-o", "out")
    assert "largest: [" in succeeds(capsys, "run", "out", "-i", "my cat.JPG", "-o", "y.npz")
    pixels = np.array(PIL.ImageOps.fit(PIL.Image.open("my cat.JPG"), (48, 32), PIL.Image.BILINEAR))
    x = (torch.tensor(pixels).movedim(2, 0)[None] / 255 - 0.5) / 0.25
    np.testing.assert_allclose(np.load("y.npz")["output"], net()(x).detach(), atol=1e-5)
    assert "gave PyTorch's answers" in succeeds(capsys, "verify", "out")


def test_a_range_with_an_example_and_the_commands_on_a_gpu(capsys, fake_gpu):
    np.save("x.npy", x := np.random.default_rng(0).random((2, 3, 8, 8), np.float32))
    succeeds(capsys, "convert", "saved_models.py:Net", "-i", "x=1..4x3x8x8=x.npy", "-o", "out", "--portable")
    assert "gave PyTorch's answers" in succeeds(capsys, "build", "out")
    succeeds(capsys, "run", "out", "-i", "x=x.npy", "-o", "y.npz")
    np.testing.assert_allclose(np.load("y.npz")["output"], net()(torch.tensor(x)).detach(), atol=1e-5)
    assert json.loads(succeeds(capsys, "bench", "out", "--runs", "3", "--json"))["shapes"] == {
        "x": [4, 3, 8, 8]
    }
    assert main(["run", "out", "-i", "x.npy", "-i", "x.npy"]) == 1
    assert "no input left" in capsys.readouterr().err


def test_inspect_shows_the_buffer_and_how_to_load_the_plan(capsys):
    succeeds(
        capsys, "convert", "saved_models.py:Picks", "-i", "1..10..300x4", "-o", "my out", "--backend", "rtx"
    )
    shown = without_torch("inspect", "my out").stdout
    assert "its buffer is (300, 4), 4.7 KiB" in shown
    assert "tensorrt_rtx '--loadEngine=my out/model.plan' --shapes=x:10x4" in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo11n", "yolov8n-seg", "yolo26n"])
def test_a_checkpoint_of_ultralytics(name, capsys, tmp_path):
    ultralytics = pytest.importorskip("ultralytics")
    from ultralytics.nn.backends.base import BaseBackend

    ultralytics.YOLO(f"{name}.yaml").save("best.pt")
    flags = ["-i", "1..2x3x64x64", "--precision", "fp16", "--portable"]
    succeeds(capsys, "convert", "best.pt", *flags, "-o", "out")
    assert "batching on" in succeeds(capsys, "export-triton", "out", "-o", "models")
    succeeds(capsys, "build", "out", "--target", "sm86", "-o", "built.engine")
    succeeds(capsys, "convert", "best.pt", "-i", "1x3x64x64", "--precision", "fp16", "-o", "direct.engine")
    assert converter.load("out").engines[0].inputs[0].name == "images"
    for file in ("built.engine", "direct.engine"):
        start, header = BaseBackend.engine_header(file)
        assert (header["stride"], header["imgsz"], len(header["names"])) == (32, [64, 64], 80)
        assert b"failed_check" not in (tmp_path / file).read_bytes()[start:]
