"""Each use of a ragged tensor gives PyTorch's answer for every length, and fails where PyTorch fails."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

from converter import Input, InputError, to_trt
from converter.capture import capture
from converter.core.options import Options
from converter.core.ports import Role
from converter.core.program import Method
from converter.passes.ragged import pad_ragged
from tests.passes import invariants
from tests.support import OLDER_TORCH, skipping_what_torch_cannot_trace

from .uses import USES, Use, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

DYNAMIC = Input(min=(3, 4), opt=(6, 4), max=(9, 4))
#: PyTorch broadcasts a length of 1, which the tracer took not to happen.
REFUSED = {"lengths_taken_as_equal": 1, "length_taken_as_fixed": 1}
if OLDER_TORCH:  # whose tracer requires that there are rows to reduce
    REFUSED["softmax"] = 0


def agrees_at_every_length(name, run, totals):
    model, answered = Use(name), 0
    for total in totals:
        for chosen in sorted({0, 1, 2, 3, 5, total}.intersection(range(total + 1))):
            x = rows(total, chosen, seed=chosen)
            try:
                want = None if REFUSED.get(name) == chosen else tree_leaves(model(x))
            except (RuntimeError, IndexError, ValueError):
                want = None
            if want is None:
                with pytest.raises(InputError, match=r"uses\.py:\d+"):
                    run(x)
            else:
                torch.testing.assert_close(tree_leaves(run(x)), want, rtol=1e-4, atol=1e-5, equal_nan=True)
                answered += 1
    assert answered


@pytest.mark.parametrize(
    "shape, totals",
    [pytest.param(DYNAMIC, [3, 9], marks=pytest.mark.slow), ((7, 4), [7])],
    ids=["dynamic", "fixed"],
)
@pytest.mark.parametrize("name", USES)
def test_the_padded_graph_in_pytorch(name, shape, totals):
    with skipping_what_torch_cannot_trace(Use(name), rows(6, 3), dynamic_shapes=[{0: torch.export.Dim.AUTO}]):
        captured = capture(Use(name).eval(), shape)
    captured = invariants.checked(pad_ragged)(captured, Options(max_length=40))
    signature = captured.signature
    program = Method(signature.outputs, ())
    for node in captured.graph.graph.nodes:
        assert not re.search(r"\bu\d", str(getattr(node.meta.get("val"), "shape", ""))), "nothing is ragged"

    def run(x):
        values = dict(zip(signature.output_names, captured.graph(x)))
        program.check(values)
        program.trim(values)
        return [values[port.name] for port in signature.outputs if port.role is Role.RESULT]

    agrees_at_every_length(name, run, totals)


@pytest.mark.slow
@pytest.mark.parametrize("shape, totals", [(DYNAMIC, [3, 9]), ((7, 4), [7])], ids=["dynamic", "fixed"])
@pytest.mark.parametrize("name", USES)
def test_the_engine(name, shape, totals):
    m = to_trt(Use(name).eval(), shape, verify=False, max_length=40)
    assert len(m.engines) == 1 and not m.report.guards
    agrees_at_every_length(name, m.simulate, totals)
