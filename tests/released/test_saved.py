"""Saved models and Triton repositories open, and give the answers that they gave."""

import json
import re

import pytest
import torch

import converter
from converter.cli import main
from converter.runtime import load as load_without_torch
from converter.serving import export_triton
from tests.released import MODELS, assert_answers, assert_close, assert_holds, calls, expected, unpack
from tests.serving.in_process import serve


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_with_its_report_and_runs(data, name, fake_gpu):
    m = converter.load(data / "saved" / name)
    assert_holds(m.report.to_dict(), expected("reports")[name])
    assert m.engines[0].plan == (data / "saved" / name / "model.plan").read_bytes()
    assert_answers(m.simulate, name)
    assert_answers(m, name)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_can_be_saved_again(data, name, tmp_path):
    converter.load(data / "saved" / name).save(tmp_path, simulation=True)
    assert_answers(converter.load(tmp_path).simulate, name)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "fallback"])
def test_a_model_runs_on_numpy_arrays(data, name, fake_gpu):
    fake_gpu.learn(data / "saved" / name)
    with load_without_torch(data / "saved" / name) as model:
        for call in calls(name):
            outputs = model.run({b.name: x.numpy() for b, x in zip(model.inputs, call["args"], strict=True)})
            # The new contents of a written argument come last.
            found = [torch.from_numpy(outputs[b.name]) for b in model.outputs][: len(call["result"])]
            assert_close(found, call["result"])
            assert_close(call["args"], call["after"])


@pytest.mark.parametrize(
    ("name", "shape"), [("static", (2, 3, 8, 8)), ("dynamic", (5, 3, 8, 8)), ("guarded", (2, 5))]
)
def test_a_model_still_refuses_other_shapes(data, name, shape):
    m = converter.load(data / "saved" / name)
    with pytest.raises(converter.InputError):
        m.simulate(torch.zeros(shape))


@pytest.mark.parametrize("name", MODELS)
def test_inspect_reads_a_model(data, name, capsys):
    assert main(["inspect", str(data / "saved" / name), "--json"]) == 0
    facts, report = json.loads(capsys.readouterr().out), expected("reports")[name]
    assert (facts["layers"], facts["precision"]) == (report["layers"], report["precision"])
    assert facts["pytorch_pieces"] == len(report["fallbacks"]) == (name == "fallback")


def test_a_model_exports_with_the_same_config(data, tmp_path):
    exported = export_triton(data / "saved" / "dynamic", tmp_path)
    assert (exported.backend, exported.batching) == ("python", True)
    assert (exported.path / "config.pbtxt").read_text() == (data / "triton/dynamic/config.pbtxt").read_text()


def test_an_exported_repository_serves(data, fake_gpu):
    fake_gpu.learn(data / "saved" / "dynamic")
    responses = serve(data / "triton" / "dynamic", [{"x": call["args"][0]} for call in calls("dynamic")])
    assert_close(responses, [{"output": call["result"][0]} for call in calls("dynamic")])


def test_the_files_name_no_absolute_path(data):
    files = [path for path in data.rglob("*") if path.is_file()]
    assert [path for path in files if re.search(rb"/(work|tmp|home)/|site-packages", path.read_bytes())] == []
