import pytest

import converter
from converter import to_trt
from tests.cases.programs import CASES
from tests.support import assert_matches, input_shape

pytestmark = pytest.mark.filterwarnings("ignore")
LOOPS = [name for name in CASES if "loop" in name or "scan" in name]


@pytest.mark.parametrize("name", CASES)
def test_it_converts_verifies_saves_and_loads(name, tmp_path):
    case = CASES[name]()
    m = to_trt(case.model, input_shape(case), **case.options)
    assert case.options.get("fallback") or len(m.engines) == 1
    m.save(tmp_path, simulation=True)
    loaded = converter.load(tmp_path)
    for inputs in (case.inputs, *case.more_inputs):
        assert_matches(loaded, case.model, *inputs)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_in_fp16(name):
    case = CASES[name]()
    m = to_trt(case.model, input_shape(case), precision="fp16")
    products = [
        layer for layer in m.engines[0].network.layers if layer.kind in ("MATRIX_MULTIPLY", "CONVOLUTION")
    ]
    assert {layer.outputs[0].dtype for layer in products} == {"float16"}
    assert_matches(m, case.model, *case.inputs, tolerance=2e-2)
