import pytest

from converter import to_trt
from tests.backend.lowering.ops.networks import converts_over
from tests.cases.reported import CASES
from tests.support import assert_matches, input_shape


@pytest.mark.parametrize("name", CASES)
def test_reported_case(name):
    case = CASES[name]()
    m = to_trt(case.model, input_shape(case))
    assert not m.report.fallbacks
    for inputs in (case.inputs, *case.more_inputs):
        assert_matches(m, case.model, *inputs)


def test_a_write_to_a_slice_with_a_batch_of_one_or_two():
    def decode(x):
        boxes = x.sigmoid()
        boxes[..., :2] = boxes[..., :2] * 2
        return boxes

    converts_over(decode, (2, 5, 6), (1, 5, 6))
