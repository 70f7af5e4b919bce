"""The zoo and the hard cases, lowered for each generation of TensorRT and built elsewhere."""

import pytest

from converter import to_trt
from tests.cases.hard import CASES
from tests.cases.programs import CASES as PROGRAMS
from tests.cases.zoo import ZOO
from tests.support import input_shape, skipping_what_torch_cannot_trace

from .support import assert_travels

VERSIONS = ("10.3", "10.8", "10.15", "11")
LOOPS = {name: case for name, case in PROGRAMS.items() if "loop" in name or "scan" in name}
QUICK = {("llama", "10.3")}


@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param(name, version, marks=() if (name, version) in QUICK else pytest.mark.slow)
        for version in VERSIONS
        for name in (*CASES, *ZOO, *LOOPS)
    ],
)
def test_it_is_built_without_torch_and_gives_the_answers(name, version, tmp_path, fake_gpu):
    case = (ZOO | CASES | LOOPS)[name]()
    options = case.options | ({"precision": "fp16"} if name in ZOO else {})
    with skipping_what_torch_cannot_trace(case.model, *case.inputs):
        m = to_trt(case.model, input_shape(case), portable=version, **options)
    assert_travels(m, tmp_path, fake_gpu)
