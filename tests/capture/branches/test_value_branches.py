import contextlib

import pytest
import torch
from torch import nn

from converter import ConversionError, Input, load, to_trt
from tests.cases.case import Fn
from tests.support import assert_matches, converts, skipping_what_torch_cannot_trace


def calls():
    """Some rows pass `x[:, 0] > 0`, all do, or none does."""
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    return [x, x + 9, x - 9, x * 0, -x, torch.full((6, 4), 3.0)]


def early_return(x):
    boxes = x[x[:, 0] > 0]
    if boxes.shape[0] == 0:
        return torch.zeros(0, 2), torch.zeros(0, dtype=torch.int64)
    scores, labels = boxes.max(1)
    best = scores.argsort(descending=True, stable=True)[:3]
    return boxes[best, :2] * boxes.max(), labels[best]


def placeholder_row(x):
    boxes = x[x[:, 0] > 0]
    return boxes * 2 if len(boxes) > 0 else x.new_zeros(1, 4)


def pooled(x):
    boxes = x[x[:, 0] > 0]
    return boxes.max(0)[0] if boxes.numel() else torch.zeros(4)


def capped(x):
    boxes = x[x[:, 0] > 0]
    if boxes.shape[0] > 2:
        boxes = boxes[boxes[:, 1].topk(2)[1]]
    return boxes.sin()


def masked_write(x):
    y = x * 1
    if (mask := y > 1).any():
        y[mask] = y[mask].mean()
    return y


def guarded_index(x):
    index = x[0].long()
    return x[index] if ((index >= 0) & (index < 6)).all() else x[:4] * 0


def guarded_length(x):
    n = x[0, 0].long().item()
    return x[:n].sum(0) if 0 < n <= 6 else x[0]


def skips_idle_experts(x):
    y = torch.zeros_like(x)
    for expert in range(2):
        (rows,) = torch.where(x.argmax(1) == expert)
        if rows.numel() == 0:
            continue
        y.index_add_(0, rows, x[rows] * (expert + 2))
    return y


def best_row(x):
    kept = x[x[:, 0] > 0]
    return kept[kept[:, 1].argmax()] if kept.shape[0] > 0 else torch.zeros(4)


def smoothed_if_long(x):
    kept = x[x[:, 0] > 0]
    return torch.conv1d(kept.T, torch.ones(4, 4, 3)).T if kept.shape[0] > 2 else kept


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x):
        choice, y = x.argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (mask := choice == number).any():
                y[mask] = expert(x[mask])
        return y


BRANCHES = {
    "a sum": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "equal": lambda x: x + 1 if torch.equal(x, x * 2) else x,
    "a float": lambda x: x * 3 if x.mean().item() > 0.5 else x,
    "two lengths": lambda x: x[:2] if x.sum() > 0 else x,
    **{
        fn.__name__: fn
        for fn in (early_return, placeholder_row, pooled, capped, masked_write, guarded_index, guarded_length)
    },
    "an index from a value": best_row,
    "a length that would be negative": smoothed_if_long,
    "continue": skips_idle_experts,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_both_sides_are_built_into_one_engine(name):
    model = Fn(BRANCHES[name]).eval()
    needs_newer = name in ("an index from a value", "a length that would be negative")
    with (
        skipping_what_torch_cannot_trace(model, torch.ones(6, 4)) if needs_newer else contextlib.nullcontext()
    ):
        m = to_trt(model, (6, 4), verify=False)
    assert len(m.engines) == 1
    for x in calls():
        assert_matches(m, model, x)


def test_a_branch_on_a_length_with_a_dynamic_axis_is_verified_and_saved(tmp_path):
    model = Fn(early_return).eval()
    to_trt(model, Input(min=(1, 4), max=(9, 4))).save(tmp_path, simulation=True)
    for x in (*calls(), torch.ones(1, 4), -torch.ones(9, 4)):
        assert_matches(load(tmp_path), model, x)


def test_experts_that_are_skipped_when_idle():
    model = Experts(3).eval()
    m = to_trt(model, (6, 4))
    for x in calls():
        assert_matches(m, model, x)


def test_assert_and_raise_become_checks():
    def fn(x):
        assert (x < 5).all(), "too large"
        if x.min() < -5:
            raise ValueError("too small")
        return x + 1

    m, (usual, large, small, *_) = to_trt(Fn(fn).eval(), (6, 4)), calls()
    assert_matches(m, Fn(fn), usual)
    for x, line in ((large, "too large"), (small, r"x.min\(\) < -5")):
        with pytest.raises(ConversionError, match=line):
            m.simulate(x)


def test_an_assertion_on_one_side_holds_only_there():
    def fn(x):
        if x[0, 0] > 0:
            assert x.abs().max() < 5
            x = x * 2
        return x - 1

    m, (usual, large, small, *_) = to_trt(Fn(fn).eval(), (6, 4)), calls()
    for x in (usual, -usual, small):
        assert_matches(m, Fn(fn), x)
    with pytest.raises(ConversionError, match=r"assert x\.abs"):
        m.simulate(large)


def halved(x):
    while x.abs().max() > 1:
        x = torch.cat([x, x]) / 2
    return x


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Fn(halved), "while x.abs"),
        (Fn(lambda x: x.sum() if x.sum() > 0 else x), "different ranks"),
        (Fn(lambda x: None if x.sum() > 0 else x), "return different things"),
        (Experts(4), "more than 4 paths"),
    ],
    ids=["while", "ranks", "None", "paths"],
)
def test_what_cannot_be_joined_is_refused_with_its_line(model, reason, monkeypatch):
    monkeypatch.setattr("converter.capture.branches.explorer.MAX_PATHS", 4)
    with pytest.raises(ConversionError, match=f"(?s)control flow depends on the values.*{reason}"):
        to_trt(model.eval(), (6, 4))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.abs().max().item() <= 100 else torch.zeros_like(x),
        lambda x: torch.zeros_like(x) if x.sum().item() > 100 else x + 1,
        lambda x: x + 1 if (v := x.sum().item()) < 0 else x + 2 if v >= 0 else torch.zeros_like(x),
        lambda x: torch.zeros_like(x) if (v := x.sum().item()) != v else x,
    ],
    ids=["at most", "above", "neither", "unequal to itself"],
)
def test_nan_takes_the_arm_that_it_takes_in_python(fn):
    m = converts(fn, torch.ones(3))
    for value in torch.nan, -200.0, 5.0, 200.0:
        assert_matches(m, fn, torch.tensor([1.0, value, 2.0]))


def test_a_line_may_start_with_the_word_while():
    def fn(x):
        while_scale = 2 if x.sum() > 0 else 3
        return x * while_scale

    assert_matches(converts(fn, torch.ones(3)), fn, -torch.ones(3))
