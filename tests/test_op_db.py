"""The rules against PyTorch's own operator samples. benchmarks/op_db.py sweeps them all."""

import os
import random

import pytest
import torch

pytest.importorskip("expecttest")

from benchmarks import op_db
from converter.backend.lowering import registry
from tests.support import OLDER_TORCH


def require(floor, results):
    """On an older torch, the entries that it cannot trace may make up the number, and the test is skipped."""
    matched = sum(result.status == "matched" for result in results)
    refused = [result for result in results if result.status == "refused"]
    untraceable = [result.name for result in refused if any(op_db.UNTRACEABLE in n for n in result.notes)]
    if OLDER_TORCH and matched < floor <= matched + len(untraceable):
        pytest.skip(f"torch {torch.__version__} cannot trace {', '.join(untraceable)}")
    assert matched >= floor


def test_a_seeded_slice_builds_and_matches():
    picked = random.Random(0).sample(op_db.entries(), 30)
    results = [op_db.sweep_entry(op, dtype, op_db.Plan(together=3)) for op, dtype in picked]
    assert [result for result in results if result.status in ("wrong", "crashed")] == []
    require(21, results)


@pytest.mark.parametrize(
    ("faulty", "status"),
    [(lambda x: x.sin() * 1.001, "wrong"), (lambda x: x.sin().long(), "crashed"), (None, "refused")],
)
def test_the_sweep_notices_a_faulty_rule(monkeypatch, faulty, status):
    for op in (torch.ops.aten.sinh.default, torch.ops.prims.sinh.default):
        monkeypatch.setitem(registry.RULES, op, faulty)
        monkeypatch.setitem(registry.BUILT_IN, op, faulty)
    ((op, dtype),) = op_db.entries(["sinh"], ["float32"])
    assert op_db.sweep_entry(op, dtype, op_db.Plan(build=False)).status == status


def test_what_torch_cannot_trace_is_told_from_what_has_no_rule():
    picked = op_db.entries(["cov", "igamma"], ["float32"])
    notes = {op.name: op_db.sweep_entry(op, dtype, op_db.Plan(build=False)).notes for op, dtype in picked}
    assert op_db.UNTRACEABLE in notes["cov"][0] and op_db.UNTRACEABLE not in notes["igamma"][0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dead_process_costs_one_entry(monkeypatch):
    def sweep_entry(op, dtype, plan):
        return os._exit(3) if dtype == "int64" else op_db.Result(op.name, dtype, "matched", [])

    monkeypatch.setattr(op_db, "sweep_entry", sweep_entry)
    results = op_db.sweep(op_db.entries(["sin"]), op_db.Plan())
    assert [result.status for result in results] == ["matched", "crashed", "matched"]


@pytest.mark.slow
def test_the_whole_suite():
    results = list(op_db.sweep(op_db.entries(), op_db.Plan(together=3)))
    assert [result for result in results if result.status in ("wrong", "crashed")] == []
    # The README's figure. An older torch has fewer entries, of which no more may be refused.
    floats = [result for result in results if result.dtype == "float32"]
    counted = sum(result.status not in op_db.UNCOUNTED for result in floats)
    require(565 - (max(621 - counted, 0) if OLDER_TORCH else 0), floats)
