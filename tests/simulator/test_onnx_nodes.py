"""The simulator against networks and expected values that this project did not make."""

import copy
import random

import pytest

pytest.importorskip("tensorrt_rtx")
onnx = pytest.importorskip("onnx")

from benchmarks import onnx_nodes  # noqa: E402
from converter.simulator.layers import KERNELS  # noqa: E402


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in onnx_nodes.collect()}


@pytest.fixture(scope="module")
def calibration():
    return onnx_nodes.Calibration(build=False)


def unexplained(outcomes):
    return {name: o.problem for name, o in outcomes.items() if o.problem and not onnx_nodes.explanation(name)}


def test_a_seeded_slice_matches(cases, calibration):
    outcomes = calibration.sweep(random.Random(0).sample(list(cases.values()), 500))
    assert len(outcomes) > 250
    assert not unexplained(outcomes)


def test_a_wrong_kernel_is_noticed(cases, calibration, monkeypatch):
    assert not calibration.check(cases["test_relu"]).problem
    monkeypatch.setitem(KERNELS, "ACTIVATION", lambda layer, x: x)
    assert "values differ" in calibration.check(cases["test_relu"]).problem


def test_triu_matches_once_its_default_is_spelled_out(cases, calibration):
    triangles = [copy.deepcopy(case) for name, case in cases.items() if name.startswith("test_triu")]
    for case in triangles:
        case.model.graph.node[0].attribute.append(onnx.helper.make_attribute("upper", 1))
    assert {outcome.problem for outcome in calibration.sweep(triangles).values()} == {""}


@pytest.mark.slow
def test_every_case_matches_or_is_explained(cases):
    outcomes = onnx_nodes.Calibration(build=True).sweep(list(cases.values()))
    assert not unexplained(outcomes)
    built = [outcome for outcome in outcomes.values() if outcome.built]
    assert sum(not outcome.problem for outcome in built) >= 0.95 * len(built) > 1000
