import pytest

from converter import to_trt
from tests.cases.reported import CASES
from tests.support import assert_matches, input_shape


@pytest.mark.parametrize("name", CASES)
def test_reported_case(name):
    case = CASES[name]()
    m = to_trt(case.model, input_shape(case))
    assert not m.report.fallbacks
    for inputs in (case.inputs, *case.more_inputs):
        assert_matches(m, case.model, *inputs)
