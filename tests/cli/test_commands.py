import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from converter import ConversionError, load, to_trt
from converter.cli import main
from converter.cli.inputs import parse_input
from converter.core import progress
from tests.support import assert_matches

SOURCE = """
import torch
from torch import nn

def small():
    print("noise")
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())

class Two(nn.Module):
    def forward(self, x, ids):
        return x + ids

class Spectrum(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x)

class Keywords(nn.Module):
    def forward(self, **given):
        return given["a"] - given["b"]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_nets", None)


@pytest.mark.parametrize(
    "text",
    [
        "1x3x8x9",
        "1,3,8,9",
        "(1, 3, 8, 9)",
        "[1,3,8,9]",
        " 1 X 3 × 8 x 9 ",
        "1 3 8 9",
        "torch.Size([1, 3, 8, 9])",
    ],
)
def test_shapes_are_read_as_people_type_them(text):
    spec = parse_input(text)
    assert spec.min == spec.max == (1, 3, 8, 9)


def test_ranges_names_and_dtypes_are_read():
    spec = parse_input("ids=1..4..8@batchx2..16@max_len:int64")
    assert (spec.name, spec.dtype, spec.axes) == ("ids", "int64", {0: "batch", 1: "max_len"})
    assert (spec.min, spec.opt, spec.max) == ((1, 2), (4, 16), (8, 16))
    assert parse_input("x:(5,)").max == (5,) and parse_input("()").max == ()


@pytest.mark.parametrize(
    "text", ["", "1x", "1xx3", "axb", "1.5x3", "-1x3", "0x3", "8..1x3", "1,,3", "no.npy"]
)
def test_nonsense_shapes_are_refused(text):
    with pytest.raises(ConversionError):
        parse_input(text)


@pytest.mark.parametrize(
    ("name", "weights"), [("my_nets.py:small", "w.pt"), ("my_nets:small", "w.safetensors")]
)
def test_convert_saves_a_model_with_the_given_weights(name, weights, capsys):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, "w.pt")
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    argv = ["convert", name, "-i", "1..4x3x8x8", "--weights", weights, "-o", "out", "--simulation", "--json"]
    assert main(argv) == 0
    assert json.loads(capsys.readouterr().out)["verification"]["shapes"] == 3
    assert_matches(load("out"), model, torch.randn(3, 3, 8, 8))


def test_inputs_go_to_the_parameters_they_name(capsys):
    np.save("ids.npy", np.arange(3))
    assert main(["convert", "my_nets.py:Two", "-i", "ids=ids.npy", "-i", "2x3"]) == 0
    out = capsys.readouterr().out
    assert "ids: int64 (3,)" in out and "x: float32 (2, 3)" in out


def test_named_inputs_reach_a_model_that_takes_only_keywords(capsys):
    assert main(["convert", "my_nets.py:Keywords", "-i", "a=2x3", "-i", "b=3"]) == 0
    assert "b: float32 (3,)" in capsys.readouterr().out


def test_weights_whose_keys_are_no_names_are_refused(capsys):
    torch.save({1: 2}, "odd.pt")
    assert main(["convert", "my_nets.py:small", "-i", "1x3x8x8", "--weights", "odd.pt"]) == 1
    assert "not a state dict" in capsys.readouterr().err


def test_an_exported_program_brings_its_own_inputs(capsys):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval(), torch.randn(2, 3)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    assert main(["convert", "model.pt2", "-o", "out", "--simulation"]) == 0
    assert "training mode" not in capsys.readouterr().err
    assert_matches(load("out"), model, x)


@pytest.mark.parametrize("name", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_library_models_say_that_their_weights_are_random(name, capsys):
    assert main(["check", name, "--input", "1x3x64x64"]) == 0
    assert "random weights" in capsys.readouterr().err


def test_a_hugging_face_model_takes_token_ids(capsys):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    BertModel(config).save_pretrained("tiny")
    assert main(["convert", "hf:tiny", "-i", "1x2..9@tokens", "-i", "attention_mask=1x2..9@tokens"]) == 0
    assert "attention_mask: int64 (1, tokens=2..9)" in capsys.readouterr().out


def test_check_lists_what_would_not_convert_and_fails(capsys):
    assert main(["check", "my_nets.py:Spectrum", "-i", "2x8", "--json"]) == 1
    (found,) = json.loads(capsys.readouterr().out)["unsupported"]
    assert (found["op"], found["line"], found["count"]) == ("aten.special_airy_ai", 15, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("torchvision:resnet17 -i 1", "Did you mean: resnet1"),
        ("resnet18 -i 1", "torchvision:NAME"),
        ("absent.py:make -i 1", "no file absent.py"),
        ("my_nets.py:large -i 1", "has no 'large'"),
        ("absent.module:make -i 1", "No module named"),
        ("absent.pt2", "missing, damaged"),
        ("my_nets.py:small", "--input"),
        ("my_nets.py:small -i 1x3x8x8 --weights my_nets.py", "Cannot read the weights"),
        ("my_nets.py:small -i 1x3x8x8 --weights other.pt", "do not fit"),
        ("my_nets.py:small -i 1x3x8x8 --precision quarter", "Unknown precision"),
        ("my_nets.py:small -i 1x5x8x8", "3 channels"),
    ],
)
def test_mistakes_get_one_clear_error_and_write_nothing(arguments, message, capsys, folder):
    torch.save({"other": torch.ones(1)}, "other.pt")
    assert main(["convert", *arguments.split(), "-o", "out"]) == 1
    assert message in capsys.readouterr().err
    assert not (folder / "out").exists()


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_the_builder(monkeypatch, capsys, folder, interruptible):
    steps = []

    def interrupt(self, text, refresh):
        steps.append(text)
        if len(steps) == 1 and interrupting:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(progress.tqdm, "set_postfix_str", interrupt)
    interrupting = False
    to_trt(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), (1, 3, 8, 8))
    whole, interrupting = len(steps), True
    steps.clear()
    assert main(["convert", "my_nets.py:small", "-i", "1x3x8x8", "-o", "out"]) == 130
    assert 0 < len(steps) < whole and not (folder / "out").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "converter.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "convert" in done.stdout and "argparse" in done.stderr and " torch" not in done.stderr
