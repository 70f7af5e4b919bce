import itertools
import logging
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.models.swin_transformer import SwinTransformer
from torchvision.transforms import v2

from converter import ConversionError, ConversionWarning, Input, load, to_trt, trace
from converter.capture.branches.explorer import MAX_PATHS
from converter.ir.symbolic.range_solver import Region
from tests.cases.case import Fn
from tests.support import assert_matches

ROWS = Input(min=(1, 3), opt=(4, 3), max=(8, 3))
FRAMES = Input(min=(1, 3, 16, 16), opt=(1, 3, 40, 60), max=(1, 3, 100, 100))
FRAME_SIZES = [(16, 16), (49, 20), (20, 49), (64, 64), (64, 30), (98, 100), (100, 17), (32, 32), (32, 33)]


def covers(model, shapes, calls, **options):
    """One engine with no guard gives the model's answer at all these shapes."""
    model = (model if isinstance(model, nn.Module) else Fn(model)).eval()
    m = to_trt(model, shapes, **{"verify": False} | options)
    assert m.report.guards == ()
    for shape in calls:
        assert_matches(m, model, torch.randn(shape) * 5)
    return m


def covers_rows(model, **options):
    return covers(model, ROWS, [(n, 3) for n in range(1, 9)], **options)


def covers_frames(model):
    return covers(model, FRAMES, [(1, 3, *size) for size in FRAME_SIZES])


def in_pairs(x):
    if x.shape[0] % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return x.view(-1, 2, 3).sum(1)


def writes(x):
    y = x * 1
    if x.shape[0] > 4:
        y[4] = 0
    else:
        y.mul_(3)
    return y


def flagged(x):
    small = True if x.shape[0] < 3 else False  # noqa: SIM210
    y = x.cumsum(0)
    return y.sin() if small else y


BRANCHES = {
    "parity": lambda x: x + 1 if x.shape[0] % 2 == 0 else x * 100,
    "one": lambda x: x * 100 if x.shape[0] == 1 else x + 1,
    "a side that fits one size": lambda x: x.view(3) * 2 if x.shape[0] == 1 else x.sum(0),
    "an index past the other side's end": lambda x: x[5] if x.shape[0] > 5 else x[0],
    "different shapes": lambda x: x[:2] if x.shape[0] > 5 else x.repeat(2, 1),
    "a float": lambda x: x * 2 if x.shape[0] / 3 > 1.5 else x,
    "in": lambda x: -x if x.shape[0] in (2, 7) else x,
    "squeeze": lambda x: x.squeeze().cumsum(0).reshape(-1, 3),
    "a returned number": lambda x: (x + 1, torch.tensor(1.5) * (2 if x.shape[0] > 2 else 3)),
    "padding": in_pairs,
    "writes": writes,
    "a flag": flagged,
    "few values as text": lambda x: x * {"7": 2}.get(f"{x.shape[0]}", 1),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_both_sides_of_a_branch_are_built_in(name):
    covers_rows(BRANCHES[name])


def test_a_loop_over_a_short_axis_is_followed_for_each_length():
    def fn(x):
        return torch.stack([row * i for i, row in enumerate(x)])

    covers(fn, Input(min=(1, 3), max=(3, 3)), [(1, 3), (2, 3), (3, 3)])


def test_a_branch_for_one_size_is_not_dropped_for_agreeing_on_the_example():
    model = Fn(lambda x, mask: x.mean(1) if x.shape[0] == 1 else (x * mask).sum(1) / mask.sum(1)).eval()
    m = to_trt(model, [Input(min=(1, 4), max=(8, 4), example=torch.ones(2, 4))] * 2)
    x, mask = torch.tensor([[1.0, 2, 3, 10]]), torch.tensor([[1.0, 1, 0, 0]])
    assert m.simulate(x, mask).tolist() == [4]
    assert m.simulate(x.repeat(2, 1), mask.repeat(2, 1)).tolist() == [1.5, 1.5]


def test_branches_within_branches_are_found():
    def fn(x):
        a, b, c = x.shape
        return x * 2 if a == 1 and 2 < b < 5 and c == 3 else x + 0

    covers(fn, Input(min=(1, 1, 1), max=(2, 5, 4)), itertools.product((1, 2), range(1, 6), (2, 3)))


def test_a_branch_survives_saving_and_tracing(tmp_path):
    model = Fn(in_pairs).eval()
    to_trt(model, ROWS).save(tmp_path, simulation=True)
    traced = trace(model, ROWS)
    for x in (torch.randn(5, 3), torch.randn(6, 3)):
        assert_matches(load(tmp_path), model, x)
        torch.testing.assert_close(traced(x), model(x))


def test_a_side_that_changes_nothing_costs_nothing():
    def always(x):
        return F.pad(x, (0, 0, 0, -x.shape[0] % 4)).exp()

    def if_needed(x):
        return (F.pad(x, (0, 0, 0, -x.shape[0] % 4)) if x.shape[0] % 4 else x).exp()

    assert covers_rows(if_needed).report.layers == covers_rows(always).report.layers


def test_layers_that_both_sides_run_are_built_once():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Linear(3, 4096)

        def forward(self, x):
            shift = x.shape[0] > 4
            y = self.wide(x.roll(1, 0) if shift else x)
            return y.roll(-1, 1).tanh() if shift else y

    graph = trace(Shifted().eval(), ROWS).graph
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)) == 1
    covers_rows(Shifted())


class Bit(nn.Module):
    def __init__(self, bit):
        super().__init__()
        self.bit = bit

    def forward(self, x):
        return x + self.bit if x.shape[0] // 2**self.bit % 2 else x * 1.5


def test_branches_in_different_modules_do_not_multiply():
    model = nn.Sequential(*map(Bit, range(8)))
    assert 2 ** len(model) > MAX_PATHS
    covers(model, Input(min=(1,), max=(256,)), [(n,) for n in (1, 77, 170, 255, 256)])


def test_a_module_whose_sides_return_different_things_is_joined_further_out():
    class Maybe(nn.Module):
        def forward(self, x):
            return (x.sum(), 2) if x.shape[0] > 3 else (None, 5)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.maybe = Maybe()

        def forward(self, x):
            total, factor = self.maybe(x)
            return x * factor + (0 if total is None else total)

    covers_rows(Outer())


def test_what_a_side_leaves_in_its_arguments_is_followed():
    class Collect(nn.Module):
        def forward(self, x, found, notes):
            found.append(x * 2 if x.shape[0] > 2 else x - 1)
            if x.shape[0] > 6:
                notes["large"] = True

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.collect = Collect()

        def forward(self, x):
            found, notes = [], {}
            self.collect(x, found, notes)
            return found[0] + len(notes)

    covers_rows(Outer())


def test_a_write_reaches_an_argument_that_only_one_side_returns():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.maybe = Fn(lambda x: x if x.shape[0] < 3 else x * 2)

        def forward(self, x):
            y = x + 1
            return y, self.maybe(y).add_(1)

    covers_rows(Outer())


def test_sizes_at_which_the_model_catches_an_operators_error_are_refused():
    def fn(x):
        try:
            return x.view(-1, 6).sum(0)
        except RuntimeError:
            return x[0].repeat(2)

    with pytest.raises(ConversionError, match=r"x.view\(-1, 6\)"):
        to_trt(Fn(fn).eval(), ROWS, verify=False)


def test_sizes_that_the_model_asserts_against_are_refused_with_its_line():
    def fn(x):
        assert x.shape[0] != 5
        return x + 1

    m = to_trt(Fn(fn).eval(), ROWS)
    assert_matches(m, Fn(fn), torch.randn(6, 3))
    with pytest.raises(ConversionError, match=r"assert x.shape\[0\] != 5"):
        m.simulate(torch.ones(5, 3))


def test_sides_that_no_engine_can_join_warn_or_are_refused():
    with pytest.warns(ConversionWarning, match="(?s)branches on a size.*different ranks"):
        m = to_trt(Fn(lambda x: x[0] if x.shape[0] == 3 else x).eval(), ROWS)
    with pytest.raises(ConversionError, match="right only where"):
        m.simulate(torch.ones(3, 3))
    with pytest.raises(ConversionError, match=r"(?s)x.squeeze\(\).*takes another path"):
        to_trt(Fn(lambda x: x.squeeze() + 1).eval(), ROWS)


def test_past_the_limit_on_paths_other_sizes_are_refused_after_a_warning(monkeypatch):
    monkeypatch.setattr("converter.capture.branches.explorer.MAX_PATHS", 3)

    def fn(x):
        for n in (2, 3, 5, 8):
            if x.shape[0] == n:
                return x * n
        return x + 1

    with pytest.warns(ConversionWarning, match="more than 3 paths"):
        m = to_trt(Fn(fn).eval(), ROWS)
    for n in (1, 2, 3, 4, 7):
        assert_matches(m, Fn(fn), torch.randn(n, 3))
    for n in (5, 8):
        with pytest.raises(ConversionError, match="right only where"):
            m.simulate(torch.ones(n, 3))


@pytest.mark.parametrize(
    "text",
    [lambda x: f"{x.shape[0]}", lambda x: str(x.shape), lambda x: "%s" % len(x), lambda x: repr(x.numel())],  # noqa: UP031
    ids=["f-string", "shape", "percent", "repr"],
)
def test_a_size_that_is_used_as_text_is_refused(text):
    model = Fn(lambda x: x * 2 if "7" in text(x) else x).eval()
    with pytest.raises(ConversionError, match=r"fixes it at 40 at test_size_branches"):
        to_trt(model, Input(min=(1,), max=(40,)))


def test_a_size_in_a_message_stays_dynamic():
    def fn(x):
        torch._assert(x.shape[0] < 99, f"got {x.shape}")
        message = f"rows: {x.shape[0]}"
        logging.getLogger(__name__).debug(message)
        return x + 1

    covers(fn, Input(min=(1,), max=(40,)), [(7,)])


def letterbox(x):
    h, w = x.shape[2:]
    ratio = min(64 / h, 64 / w)
    size = round(h * ratio), round(w * ratio)
    if (h, w) != size:
        x = F.interpolate(x, size, mode="bilinear")
    dh, dw = (64 - size[0]) / 2, (64 - size[1]) / 2
    return F.pad(x, (round(dw - 0.1), round(dw + 0.1), round(dh - 0.1), round(dh + 0.1)), value=0.4)


def longest_side(x):
    h, w = x.shape[2:]
    size = (64, int(w * (64 / h))) if h > w else (int(h * (64 / w)), 64)
    return F.pad(F.interpolate(x, size), (0, 64 - size[1], 0, 64 - size[0]))


@pytest.mark.parametrize("fn", [letterbox, longest_side])
def test_a_letterbox_takes_portrait_frames_and_gives_one_size(fn):
    assert covers_frames(fn).report.outputs == ("output: float32 (1, 3, 64, 64)",)


@pytest.mark.parametrize("size", [(32, 32), pytest.param(32, marks=pytest.mark.slow)])
def test_torchvisions_resize(size):
    covers_frames(v2.Resize(size))


def test_dinov2_at_its_native_size_and_others():
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=70
    )
    sizes = [(70, 70), (56, 70), (28, 30)]
    covers(
        transformers.Dinov2Model(config),
        Input(min=(1, 3, 28, 28), max=(1, 3, 70, 70)),
        [(1, 3, *s) for s in sizes],
    )


@pytest.mark.slow
def test_depth_anything_at_its_native_size_and_others():
    backbone = transformers.Dinov2Config(
        hidden_size=8,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=518,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        neck_hidden_sizes=[4] * 4,
        fusion_hidden_size=4,
        head_hidden_size=4,
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    sizes = [(518, 518), (280, 518), (230, 300)]
    covers(model, Input(min=(1, 3, 224, 224), max=(1, 3, 518, 518)), [(1, 3, *size) for size in sizes])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "least"),
    [
        (lambda: SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=3), 32),
        (
            lambda: transformers.SwinModel(
                transformers.SwinConfig(embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
            ),
            48,
        ),
    ],
    ids=["torchvision", "transformers"],
)
def test_swin_at_any_size(make, least):
    shapes = [(1, 3, least, 70), (2, 3, 64, least + 1), (1, 3, 96, 96)]
    covers(make(), Input(min=(1, 3, least, least), opt=(2, 3, 64, 64), max=(2, 3, 96, 96)), shapes)


def test_a_branch_may_lie_between_calls_of_torch_cond():
    def step(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x + 1, (x,))

    def model(x):
        x = step(x)
        return step(x * 3 if x.shape[0] > 4 else x - 1)

    covers(model, Input(min=(2, 3), max=(8, 3)), [(rows, 3) for rows in range(2, 9)])


def test_the_arm_that_is_not_taken_may_divide_by_zero():
    covers_rows(lambda x: x * (100 // n + 7 % n if (n := x.shape[0] - 1) > 0 else 1))


@pytest.mark.parametrize("rows", [iter, torch.unbind, lambda x: x.T.unbind(1)])
def test_the_rows_of_a_dynamic_batch_have_no_batch_axis(rows):
    covers_rows(lambda x: torch.stack([row.softmax(0) for row in rows(x)]))


def test_a_condition_is_proven_by_its_own_range_whatever_else_is_tied_to_it():
    n, count = sympy.symbols("n count", integer=True)
    region = Region({n: (4, 24), count: (0, math.inf)}.get).given(count < 2**30 * n)
    assert region.decide(sympy.Eq((n + -n % 512) % 512, 0, evaluate=False)) is True
    assert region.decide(n > 9) is None
