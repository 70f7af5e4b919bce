import dataclasses
import json
import subprocess
import sys

import pytest

from converter import cli
from converter.runtime.serialization import store
from tests.runtime.serialization.test_store import FORMAT_1

MODEL = "import torch\ndef make(): return torch.nn.Conv2d(3, 4, 3).eval()\n"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "net.py").write_text(MODEL)
    options = [
        "--precision",
        "fp16",
        "--backend",
        "rtx",
        "--target",
        "sm86",
        "--cache",
        str(folder / "cache"),
    ]
    model = [f"{folder / 'net.py'}:make", "--input", "x=1..8@batchx3x16x16"]
    assert cli.main(["convert", *model, *options, "-o", str(folder / "out")]) == 0
    return folder


def test_convert_fills_the_cache(converted):
    (entry,) = (converted / "cache").iterdir()
    (cached,), (saved,) = store.load(entry).engines, store.load(converted / "out").engines
    assert cached.listing and dataclasses.replace(cached, listing="") == saved


def test_inspect_needs_neither_torch_nor_tensorrt(converted):
    code = (
        "import sys; sys.modules.update(torch=None, tensorrt=None, tensorrt_rtx=None)\n"
        "from converter.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "inspect", converted / "out"]
    lines = [" ".join(line.split()) for line in subprocess.check_output(command, text=True).splitlines()]
    assert {
        "Outputs output float32 (batch, 4, 14, 14)",
        "Axes batch: 1 to 8, tuned for 8; its rows are independent",
        "Precision fp16",
        f"TensorRT tensorrt-rtx=={store.load(converted / 'out').engines[0].version}",
        "GPUs sm86",
    } <= set(lines)


def test_inspect_as_json(capsys):
    assert cli.main(["inspect", str(FORMAT_1), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["axes"] == {"n": {"min": 2, "opt": 4, "max": 8, "step": 1}}
    assert (facts["engines"], facts["pytorch_pieces"], facts["activation_bytes"]) == (2, 1, 2048)
    assert facts["requires"] == ["tensorrt-rtx==1.7.1.116"]


def test_export_triton_replaces_only_when_asked(converted, tmp_path, capsys):
    command = ["export-triton", str(converted / "out"), "-o", str(tmp_path)]
    assert cli.main(command) == 0
    assert "python backend, dynamic batching on" in capsys.readouterr().out
    assert cli.main([*command, "--no-batching"]) == 1
    assert "--force" in capsys.readouterr().err
    assert cli.main([*command, "--no-batching", "--force"]) == 0
    assert "max_batch_size: 0" in (tmp_path / "out" / "config.pbtxt").read_text()
