"""`memory_budget=` and `weight_budget=`, against the real builder."""

import random
import re

import pytest
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

from benchmarks.memory_budget import GOALS, MIB, network
from converter import BudgetError, ConversionError, Input, load, to_trt
from converter.cli import main
from converter.core.units import read_bytes
from converter.tiling.planning.planner import Planner, Tiling
from tests.cases import large
from tests.tiling import graphs

QUICK = ("pointwise_chain", "sr_chain", "sr_chain_4k", "vgg16_features", "unet", "unet_any_size")
SHAPE = (1, 3, 201, 187)


def chain(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), *middle
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1)).eval()


def fitted_tightly(model, shape, **options):
    """Converted and verified, in two thirds of the memory."""
    whole = to_trt(model, shape, verify=False, **options).report.activation_bytes
    converted = to_trt(model, shape, memory_budget=whole * 2 // 3, **options)
    report = converted.report
    assert report.splits and report.verification and not report.guards
    assert (report.memory.before, report.memory.after) == (whole, report.activation_bytes)
    assert report.activation_bytes <= whole * 2 // 3
    return converted


@pytest.mark.parametrize(
    ("given", "size"),
    [
        *[
            ("256MiB", 2**28),
            ("256 MB", 256 * 10**6),
            ("1.5G", 3 * 2**29),
            ("48m", 48 * MIB),
            (" 2 kB ", 2000),
        ],
        *[("1000", 1000), ("12 B", 12), (".5GiB", 2**29), (4096, 4096), (1e9, 10**9)],
    ],
)
def test_budgets_are_read_as_people_write_them(given, size):
    assert read_bytes("it", given) == size


@pytest.mark.parametrize(
    "given",
    ["", "lots", "MB", "-1MB", "0", "0.5", "1,5G", "1 2MB", "5 MiBs", "50%", 0, -1, 0.5, True, [1], 1e999],
)
def test_nonsense_is_refused(given):
    with pytest.raises(ConversionError, match="256MiB"):
        to_trt(chain(), SHAPE, memory_budget=given)


def test_a_model_that_fits_is_left_alone():
    plain, fitted = (to_trt(chain(), SHAPE, memory_budget=b, verify=False).report for b in (None, "1G"))
    assert (fitted.splits, fitted.extra_flops) == ((), 0)
    assert (fitted.layers, fitted.activation_bytes) == (plain.layers, plain.activation_bytes)


def test_a_model_with_no_layers_fits():
    assert to_trt(nn.Identity().eval(), (2, 3), memory_budget="1M").report.splits == ()


def test_a_budget_is_met_reported_and_saved(tmp_path):
    converted = fitted_tightly(chain(), SHAPE)
    report = converted.report
    assert len(converted.engines) == 1 and 0 < report.extra_flops < 0.1
    assert report.memory.inputs == report.memory.outputs == 3 * 201 * 187 * 4
    assert re.search(r"0 to 4: .* tiles by (height|width)", str(report))
    assert all(label in str(report) for label in ("before", "not counted", "extra FLOPs"))
    converted.save(tmp_path / "saved")
    assert load(tmp_path / "saved").report == report


def test_a_batch_is_split_for_nothing():
    report = fitted_tightly(chain(nn.GroupNorm(1, 32)), (6, 3, 96, 96)).report
    assert report.splits[0].along == ("batch",) and report.extra_flops == 0


@pytest.mark.parametrize(
    ("least", "most", "axis"),
    [((1, 3, 96, 96), (6, 3, 96, 96), "batch"), ((1, 3, 4, 4), (1, 3, 256, 160), "height")],
)
def test_the_budget_holds_at_the_largest_shape(least, most, axis):
    assert fitted_tightly(chain(), Input(min=least, max=most)).report.splits[0].along == (axis,)


def test_fixed_axes_are_cut_where_the_dynamic_one_cannot_be():
    report = fitted_tightly(chain(nn.Softmax(0)), Input(min=(1, 3, 96, 96), max=(6, 3, 96, 96))).report
    assert all("batch" not in split.along for split in report.splits)


@pytest.mark.slow
def test_a_dynamic_bicubic_resize_is_cut():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Upsample(None, 2, "bicubic"), nn.Conv2d(32, 3, 3)).eval()
    fitted_tightly(model, Input(min=(1, 3, 8, 8), max=(1, 3, 256, 256)))


@pytest.mark.slow
def test_a_unet_of_any_size_is_one_loop():
    model = large.UNet(2, 16, "BatchNorm").eval()
    (split,) = fitted_tightly(model, Input(min=(1, 1, 8, 8), max=(1, 1, 380, 301))).report.splits
    assert (split.first, split.last) == ("down.0.0", "head")


@pytest.mark.parametrize("least", [(1, 3, 301, 287), pytest.param((1, 3, 2, 3), marks=pytest.mark.slow)])
def test_tiles_pass_through_statistics_in_half_precision(least):
    model = chain(
        nn.GroupNorm(4, 32), nn.Conv2d(32, 96, 1), nn.ReLU(), nn.Conv2d(96, 32, 1), nn.InstanceNorm2d(32)
    )
    report = fitted_tightly(model, Input(min=least, max=(1, 3, 301, 287)), precision="fp16").report
    assert report.extra_flops < 0.1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "statistic",
    [lambda: nn.GroupNorm(8, 64), lambda: SqueezeExcitation(64, 8)],
    ids=["group norm", "squeeze and excitation"],
)
@pytest.mark.slow
def test_strips_take_each_others_place_between_statistics(statistic, precision):
    blocks = (layer for _ in range(2) for layer in (statistic(), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)))
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), *blocks, nn.Conv2d(64, 3, 1)).eval()
    options = {"input_shape": (1, 64, 512, 512), "precision": precision, "verify": False}
    budget = to_trt(model, **options).report.activation_bytes * 3 // 4
    report = to_trt(model, memory_budget=budget, **options).report
    assert report.activation_bytes <= budget and report.extra_flops < 0.05


@pytest.mark.parametrize("swappable", ["0", "2"])
def test_swappable_weights_do_not_stand_in_the_way_of_tiles(swappable):
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1)).eval()
    options = {"input_shape": (1, 3, 1024, 1024), "swappable": [swappable]}
    assert to_trt(model, gpu_budget="16MiB", **options).report.gpu_bytes <= 16 * MIB
    assert to_trt(model, memory_budget="32MiB", **options).report.activation_bytes <= 32 * MIB


def test_a_cheap_tensor_is_computed_again_after_its_statistics():
    model = nn.Sequential(nn.Conv2d(1, 64, 1), nn.GroupNorm(2, 64), nn.ReLU(), nn.Conv2d(64, 1, 3)).eval()
    report = to_trt(model, (1, 1, 320, 320), memory_budget="20MiB").report
    assert report.activation_bytes < 64 * 320 * 320 * 4 and 0.1 < report.extra_flops < 0.25


def test_attention_is_cut_by_queries():
    def attend(x, project):
        return nn.functional.scaled_dot_product_attention(*project(x).chunk(3, -1), is_causal=True)

    report = fitted_tightly(graphs.Apply(attend, nn.Linear(8, 24)).eval(), (1, 1, 1500, 8)).report
    assert report.extra_flops == 0


def test_a_costly_tiling_is_warned_of():
    model = chain(
        nn.Conv2d(32, 32, 1), nn.Softmax(1), nn.Conv2d(32, 32, 3, padding=40, dilation=40, groups=2)
    )
    with pytest.warns(UserWarning, match=r"tiles add \d+% to the model's FLOPs"):
        assert to_trt(model, (1, 3, 400, 400), memory_budget="19MiB", verify=False).report.extra_flops > 0.25


def test_sizes_that_are_rounded_from_a_scale_get_a_budget_that_is_met():
    model = nn.Sequential(nn.Upsample(None, 1.5), nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 3, 3)).eval()
    report = to_trt(model, Input(min=(1, 3, 8, 8), max=(1, 3, 256, 256)), memory_budget="30MiB").report
    assert report.splits
    assert report.activation_bytes <= 30 * 2**20


def test_a_model_that_reads_a_rounded_size_is_split():
    class Flattened(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y.reshape(1, 3, y.shape[2] * y.shape[3])

    model = Flattened(nn.Upsample(None, 1.5), nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 3, 3)).eval()
    report = to_trt(model, Input(min=(1, 3, 8, 8), max=(1, 3, 256, 256)), memory_budget="32MiB").report
    assert report.splits
    assert report.activation_bytes <= 32 * 2**20


@pytest.mark.slow
def test_a_refusal_names_a_budget_that_is_met_and_the_layer_in_the_way():
    model = chain(nn.GroupNorm(1, 32))
    with pytest.raises(
        BudgetError, match=r"(?s)aten.group_norm in 3.*needs all of its input.*gpu_budget"
    ) as caught:
        to_trt(model, SHAPE, memory_budget="1KiB", verify=False)
    (suggested,) = re.findall(r"memory_budget='(.*?)'", str(caught.value))
    assert caught.value.layer == "3"
    for budget in (caught.value.smallest, suggested):
        report = to_trt(model, SHAPE, memory_budget=budget, verify=False).report
        assert report.activation_bytes <= read_bytes("it", budget)


def test_a_refusal_names_the_layer_that_has_no_tiles():
    model = chain(graphs.Apply(lambda x: x.flatten(1).cumsum(1).view_as(x)))
    with pytest.raises(BudgetError, match=r"(?s)aten.cumsum in 3.*cannot be computed in tiles"):
        to_trt(model, SHAPE, memory_budget="1KiB", verify=False)


@pytest.mark.slow
def test_a_refusal_does_not_blame_the_small_layers_behind_a_global_pool():
    gate = graphs.Apply(
        lambda x, *parts: x * parts[1](parts[0](x)), nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1)
    )
    with pytest.raises(BudgetError, match=r"aten.adaptive_avg_pool2d in 3.parts.0"):
        to_trt(chain(gate), SHAPE, memory_budget="1KiB", verify=False)


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(i, marks=pytest.mark.slow) for i in range(3, 60))])
def test_random_networks_verify_when_cut_at_random(seed, monkeypatch):
    def at_random(planner, limit, strips=False):
        stages = graphs.random_stages(planner.schedule, random.Random(seed), loops=seed % 2 * planner.loops)
        loops = sorted((stage for stage in stages if stage.loop), key=lambda stage: stage.start - stage.stop)
        return Tiling(tuple(loops[:1] or stages), 0.0)

    # These networks are too small to gain from tiles, so take the split build whatever its size.
    monkeypatch.setattr(Planner, "plan", at_random)
    monkeypatch.setattr(
        "converter.backend.budget.search.Attempt.size", property(lambda a: 0 if a.plan.stages else 2)
    )
    report = to_trt(*graphs.network(seed, depth=3), memory_budget=1).report
    assert report.splits and report.verification


def test_weights_are_streamed(device):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).eval(), torch.randn(2, 256)
    converted = to_trt(model, x, weight_budget="64KiB")
    assert converted.engines[0].weight_budget == 2**16
    assert "streamed beyond 64.0 KiB" in str(converted.report)
    torch.testing.assert_close(converted(x.to(device)).cpu(), model(x))


def test_the_command_draws_memory(tmp_path, capsys):
    given = [
        "memory",
        "tests.backend.budget.test_budget:chain",
        "-i",
        "1x3x512x512",
        "--memory-budget",
        "32M",
    ]
    assert main([*given, "--plot", str(tmp_path / "memory.svg")]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^2 .* MiB .* MiB +#+\.+$", out, re.MULTILINE) and "tiles by" in out
    assert "<svg" in (tmp_path / "memory.svg").read_text()
    assert main([*given, "--plot", str(tmp_path / "memory.txt")]) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in GOALS]
)
@pytest.mark.slow
def test_the_large_networks_meet_their_budgets(name):
    (model, shape), (budget, extra) = network(name), GOALS[name]
    options = {"precision": "fp16", "target": "sm86", "verify": False}
    converted = to_trt(model, shape, memory_budget=budget * MIB, **options)
    (engine,) = converted.engines
    assert engine.activation_bytes <= budget * MIB and converted.report.extra_flops <= extra
