"""Models that step outside plain feed-forward arithmetic, each as one verified engine."""

import pytest

from converter import to_trt
from tests.cases.hard import CASES
from tests.serving.in_process import assert_served
from tests.support import assert_matches, input_shape, skipping_what_torch_cannot_trace

KINDS = (
    "experts",
    "fft",
    "float64",
    "graph",
    "lengths",
    "select",
    "sizes",
    "groups",
    "other_forces",
    "packed",
    "other_image_tokens",
    "recurrence",
)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(KINDS)])
def test_hard_case(name):
    case = CASES[name]()
    with skipping_what_torch_cannot_trace(case.model, *case.inputs):
        m = to_trt(case.model, input_shape(case), **case.options)
    assert not m.report.fallbacks
    for inputs in (case.inputs, *case.more_inputs):
        assert_matches(m, case.reference or case.model, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_it_verifies_and_is_saved_and_served(name, precision, tmp_path, fake_gpu):
    case = CASES[name]()
    with skipping_what_torch_cannot_trace(case.model, *case.inputs):
        m = to_trt(case.model, input_shape(case), precision=precision, **case.options)
    assert len(m.engines) == 1 and not m.report.fallbacks and not m.report.verification.unchecked
    assert_served(m, tmp_path, fake_gpu, case.model, input_shape(case))
