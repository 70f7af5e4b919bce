"""The dtypes that TensorRT lacks, which the runtimes convert."""

import json

import pytest
import torch

import converter
from converter import Input, UnsupportedError, to_trt
from tests.cases.case import Fn
from tests.support import assert_near, converts


def mixed(samples, gain, spectrum):
    return (
        samples / 32768 * gain.float(),
        samples * 3,
        gain * gain,
        (spectrum * spectrum.conj().flip(0)).T,
        spectrum,
    )


def call(rows=3):
    samples = torch.tensor([-32768, 32767, 12000], dtype=torch.int16)
    return samples, torch.randn(3, dtype=torch.float64), torch.randn(rows, 2, dtype=torch.complex64)


def test_in_and_out_with_a_dynamic_size(tmp_path):
    shapes = [*call()[:2], Input(min=(1, 2), max=(8, 2), dtype=torch.complex64)]
    to_trt(Fn(mixed).eval(), shapes).save(tmp_path, simulation=True)
    assert_near(converter.load(tmp_path).simulate(*(args := call(5))), mixed(*args), 1e-6)
    (step,) = json.loads((tmp_path / "model.json").read_text())["methods"]["forward"]["steps"]
    assert [(end["dtype"], end["shape"][-1]) for end in step["inputs"]] == [
        ("int32", 3),
        ("float32", 3),
        ("float32", 2),
    ]


def test_the_numpy_runtime(tmp_path, device):
    to_trt(Fn(mixed).eval(), args := call()).save(tmp_path, simulation=True)
    with converter.runtime.load(tmp_path) as runner:
        found = runner.run({end.name: x.numpy() for end, x in zip(runner.inputs, args)})
    assert_near([torch.from_numpy(x) for x in found.values()], list(mixed(*args)), 1e-6)


def test_int16_wraps():
    x = torch.tensor([-32768, -3, 200, 32767], dtype=torch.int16)
    converts(
        lambda x, n: (x * x, -x, x.abs(), (x + 1) // 7, x >> 2, n.short(), x.sum(), x.cumsum(0)),
        x,
        x.long() * 99,
    )


def test_a_difference_of_float64_arguments_is_refused():
    times = torch.tensor([1.7e9, 1.7e9 + 1], dtype=torch.float64)
    with pytest.raises(UnsupportedError, match="truncate_double"):
        to_trt(Fn(lambda t: t.diff().float()).eval(), times)
