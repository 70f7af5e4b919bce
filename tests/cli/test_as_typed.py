"""Flags and files as people type and save them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from converter import load, to_trt
from converter.api.options import parse_options
from converter.cli import main
from converter.cli.inputs import parse_inputs
from converter.passes.precision import calibration
from tests.cases.case import Fn
from tests.support import assert_matches

SOURCE = """
from torch import nn

def make(classes=2, bias=True, act="ReLU", kernel=1):
    return nn.Sequential(nn.Conv2d(3, classes, kernel, bias=bias), getattr(nn, act)())

def loud():
    raise ValueError("\\x1b[1mbold\\x1b[0m")
"""


@pytest.fixture(autouse=True)
def _source(home):
    (home / "NETS.PY").write_text(SOURCE)


def converted(capsys, *argv):
    assert main(["convert", *argv, "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("typed", ["half", "float16", "FP16", " Half", "torch.float16", torch.half])
def test_precisions_have_their_usual_names(typed):
    options = parse_options({"precision": typed, "io_dtype": typed, "module_precision": {"a": typed}})
    assert (options.precision, options.io_dtype, options.module_precision["a"]) == ("fp16",) * 3


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("a:1x3,b:1x4", [("a", (1, 3), None), ("b", (1, 4), None)]),
        ("a=1,3:int64, b=1..2@n,4", [("a", (1, 3), "int64"), ("b", (2, 4), None)]),
        ("'input:0':1x3,'mask:0':2", [("input:0", (1, 3), None), ("mask:0", (2,), None)]),
        ("example.NPY:float32", [(None, (2, 3), "float32")]),
        ("ids:~/example.NPY,b:2", [("ids", (2, 3), None), ("b", (2,), None)]),
    ],
)
def test_inputs(typed, wanted, home):
    with open("example.NPY", "wb") as file:
        np.save(file, np.ones((3, 2), ">f8").T)
    assert [
        (spec.name, spec.max, spec.dtype) for spec in (each.spec for each in parse_inputs(typed))
    ] == wanted


def test_arguments_reach_the_factory_and_paths_may_start_at_home(capsys, home):
    model = nn.Sequential(nn.Conv2d(3, 5, (1, 2), bias=False), nn.Tanh())
    torch.save({"net": model.state_dict()}, "w.PTH")
    np.save("x.npy", np.random.rand(1, 3, 4, 4))
    arguments = [f"--arg={each}" for each in ("classes=5", "bias=false", "act=Tanh", "kernel=1,2")]
    paths = [
        "--weights=~/w.PTH",
        "--cache=~/cache",
        "--calibration=~/x.npy",
        "--output=~/out",
        "--simulation",
    ]
    converted(capsys, "~/NETS.PY:make", "--input=~/x.npy:FP32", *arguments, *paths)
    assert_matches(load("out"), model, torch.randn(1, 3, 4, 4))
    assert not (home / "~").exists()


@pytest.mark.parametrize("name", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_arguments_reach_a_librarys_factory(name, capsys):
    assert main(["compare", name, "-i", "1x3x32x32", "--arg", "num_classes=oops"]) == 1
    assert "Cannot create the model" in capsys.readouterr().err
    assert converted(capsys, name, "-i", "1x3x32x32", "--arg", "num_classes=5")["outputs"][0].endswith(
        "(1, 5)"
    )


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["M.PT", "m.torchscript", "M.PT2"])
def test_a_model_file(name, capsys):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Dropout()).eval(), torch.randn(2, 3)
    with open(name, "wb") as file:
        if name == "M.PT2":
            torch.export.save(torch.export.export(model, (x,)), file)
        else:
            torch.jit.save(torch.jit.script(model) if name == "M.PT" else torch.jit.trace(model, x), file)
    converted(capsys, f"~/{name}", "-i", "2x3" if name == "M.PT2" else "1..4x3", "-o", "out", "--simulation")
    assert_matches(load("out"), model, x)


@pytest.mark.parametrize(
    ("arguments", "pixel"),
    [
        ("NETS.PY:make --mean 0.5 --std (0.5,0.25,0.1)", [1, -2, -3]),
        ("NETS.PY:make --mean 0 0 0.2 --std 1", [1, 0, 0]),
        ("torchvision:squeezenet1_1", [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]),
    ],
)
def test_calibration_from_images(arguments, pixel, monkeypatch, home):
    (home / "photos").mkdir()
    Image.new("RGB", (50, 40), (255, 0, 51)).save("photos/a.png")
    seen, samples = [], calibration.samples
    monkeypatch.setattr(calibration, "samples", lambda *args: (seen.append(s) or s for s in samples(*args)))
    assert (
        main(["check", *arguments.split(), "-i", "1x3x32x32", "--precision=int8", "--calibration=photos"])
        == 0
    )
    assert next(iter(seen[0].values()))[0, :, 9, 9].tolist() == pytest.approx(pixel, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("NETS.PY:loud -i 1", "ValueError: bold"),
        ("NETS.PY:make -i 1 --arg classes", "NAME=VALUE"),
        ("NETS.PY:make -i 1 --arg clases=5", "unexpected keyword argument 'clases'"),
        ("NETS.PY:make -i empty.npy", "cut short"),
        ("NETS.PY:make -i 1 --weights empty.npy", "the file is empty"),
        ("NETS.PY:make -i 1 --weights-key ema", "--weights"),
        ("NETS.PY:make -i 1 --mean 0.5", "--calibration"),
        ("NETS.PY -i 1", "NETS.PY:Net"),
        ("w.pt -i 1", "add --weights w.pt"),
        ("w.pt -i 1 --arg a=1", "finished model"),
        ("absent.pt -i 1", "no file absent.pt"),
    ],
)
def test_mistakes(arguments, message, capsys, home):
    (home / "empty.npy").touch()
    torch.save({}, "w.pt")
    assert main(["convert", *arguments.split()]) == 1
    said = capsys.readouterr().err
    assert message in said and "\x1b" not in said and "EOFError" not in said


def test_saved_files_hold_no_folder_of_this_machine_and_inspect_checks_them_all(capsys, home):
    model = Fn(lambda x: torch.linalg.eigvalsh(x.relu()).reshape(-1, 2) * 2).eval()
    to_trt(model, (4, 4), fallback=[torch.ops.aten.linalg_eigvalsh]).save("out", simulation=True)
    text = (home / "out/model.json").read_text()
    assert "test_as_typed.py" in text and "/test_as_typed.py" not in text and '"/' not in text
    assert main(["inspect", "out"]) == 0
    (home / "out/model.1.network").write_bytes((home / "out/model.1.network").read_bytes()[:-9])
    assert main(["inspect", "out"]) == 1
    assert "model.1.network" in capsys.readouterr().err
