"""Split graphs compute what whole ones do. These tests need no TensorRT."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from converter import Input
from converter.capture import capture
from converter.ir.graph import largest, val
from converter.ir.ops.asymmetric_conv import merge_padding
from converter.ir.traits import total_flops
from converter.tiling.analysis.dependencies import SUMMED, reduced
from converter.tiling.codegen.apply import split
from converter.tiling.planning.planner import Planner
from converter.tiling.schedule import Schedule, Stage
from tests.cases import large
from tests.cases.case import Fn
from tests.cases.zoo import UNet, sr_chain
from tests.tiling import graphs
from tests.tiling.graphs import Apply, layout_of


class ShapesChecked(fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, torch.Tensor) and val(node) is not None:
            assert result.shape == val(node).shape, node.format_node()
        return result


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def seeds(quick, thorough):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, thorough))]


@pytest.mark.parametrize("seed", seeds(12, 400))
@torch.no_grad()
def test_random_networks_cut_at_random(seed):
    model, x = graphs.network(seed)
    schedule = Schedule(capture(model, x).graph, recomputing=lambda flops, size: seed % 3 == 2)
    rng = random.Random(seed)
    planner = Planner(schedule)
    planned = planner.plan((planner.floor() + planner.unsplit().peak) / 2).stages
    for stages in (graphs.random_stages(schedule, rng), graphs.random_stages(schedule, rng), planned):
        module = split(schedule, stages)
        merge_padding(module.graph)
        close(ShapesChecked(module).run(x)[0], model(x))


@pytest.mark.parametrize("seed", seeds(3, 120))
@torch.no_grad()
def test_random_networks_cut_along_dynamic_axes(seed):
    model, x = graphs.network(seed, graphs.ANY_SIZE, ranks=(1, 2, 2), depth=3)
    rng, (_, channels, *least) = random.Random(seed), x.shape
    most = [size + rng.choice([0, 60, 61, 61]) for size in least]
    schedule = layout_of(model, Input(min=(1, channels, *least), max=(rng.choice([1, 4]), channels, *most)))
    module, batch = (
        split(schedule, graphs.random_stages(schedule, rng)),
        largest(val(schedule.inputs[0]).shape[0]),
    )
    for sizes in (least, most, *([*map(rng.randint, least, most)] for _ in range(4))):
        x = torch.randn(rng.randint(1, batch), channels, *sizes)
        close(module(x)[0], model(x))


@pytest.mark.parametrize("kept", [0, 1])
def test_a_variance_in_a_loop_is_also_cut_along_an_axis_that_it_keeps(kept):
    x = torch.randn(4, 5, 30)
    schedule = Schedule(capture(Fn(lambda x: x.var(2, keepdim=True)).eval(), x).graph)
    by_axis = {axis: dimension for dimension, axis in schedule.axes[schedule.steps[0]].items()}
    stage = Stage(0, 1, ((by_axis[min(by_axis)], 3), (by_axis[kept], 2)), loop=True)
    close(split(schedule, [stage])(x)[0], x.var(2, keepdim=True))


def one_stage(schedule, *cuts):
    """The whole graph as one stage, cut by (axis of its last step, count)."""
    stop, last = len(schedule.steps), schedule.steps[-1]
    stage = Stage(0, stop, tuple((schedule.dimension[last, axis], count) for axis, count in cuts))
    assert all(schedule.choices(stop)[dimension] == 0 for dimension, _ in stage.cuts)
    return (stage,)


@torch.no_grad()
def test_a_dynamic_axis_may_be_shorter_than_the_halo_or_the_count():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 5, padding=2), nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 3, 4, 1)
    )
    schedule = layout_of(model, Input(min=(1, 2, 1, 5), max=(4, 2, 60, 5)))
    module = split(schedule, one_stage(schedule, (0, 2), (2, 3)))
    for size in range(1, 61):
        x = torch.randn(size % 4 + 1, 2, size, 5)
        close(module(x)[0], model(x))


@torch.no_grad()
def test_a_unet_is_one_stage_with_its_skip_connections():
    model, x = UNet((4, 4, 4)), torch.randn(1, 3, 92, 76)
    schedule = layout_of(model, x)
    close(split(schedule, one_stage(schedule, (2, 3), (3, 2)))(x)[0], model(x))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@torch.no_grad()
def test_halos_are_exact_in_every_padding_mode(mode):
    model = nn.Sequential(*(nn.Conv1d(1, 1, 3, padding=1, padding_mode=mode) for _ in range(3)))
    x = torch.randn(1, 1, 100)
    schedule = layout_of(model, x)
    module = split(schedule, one_stage(schedule, (2, 4)))
    close(module(x)[0], model(x))
    # At each seam, each side repeats two results of the first layer and one of the second.
    seams = 4 if mode == "circular" else 3
    assert total_flops(module.graph) == 6 * (300 + seams * 2 * 3)


@torch.no_grad()
def test_a_pair_of_convolutions_splits_by_the_channels_between_them():
    model = nn.Sequential(
        *(nn.Conv2d(3, 30, 3), nn.InstanceNorm2d(30, affine=True), nn.PReLU(30)),
        *(nn.Conv2d(30, 30, 3, groups=30), nn.Conv2d(30, 3, 3)),
    )
    x = torch.randn(1, 3, 33, 35)
    schedule = layout_of(model, x)
    planner = Planner(schedule)
    (stage,) = planner.plan(planner.unsplit().peak / 3).stages
    assert [schedule.axes[schedule.steps[-1]][dimension] for dimension, _ in stage.cuts] == [SUMMED]
    module = split(schedule, [stage])
    close(module(x)[0], model(x))
    assert total_flops(module.graph) == total_flops(schedule.module.graph)


@pytest.mark.parametrize(
    "whole",
    [
        lambda x: x - x.mean((2, 3), keepdim=True),
        lambda x: nn.functional.instance_norm(x),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x),
        lambda x: x + x.transpose(2, 3),
        lambda x: x.flip(2, 3),
    ],
)
def test_what_needs_the_whole_image_ends_a_stage(whole):
    schedule = layout_of(
        Apply(lambda x, a, b: b(whole(a(x))), nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)), (3, 2, 9, 9)
    )
    starts = schedule.choices(len(schedule.steps))
    batch, height, width = (starts.get(schedule.dimension[schedule.steps[-1], a], 99) for a in (0, 2, 3))
    assert batch == 0 and height > 1 and width > 1


OPERATORS = {
    "stack": lambda x: torch.stack([x, x.sin()], -2),
    "select": lambda x: x[:, 1],
    "crop": lambda x: x[:, :, 1:-2, ::2],
    "glu": lambda x: F.glu(x, 1),
    "cumsum": lambda x: x.cumsum(2).flip(1),
    "reductions": lambda x: x.sum(1) + x.var(1) + x.amax((1, 2), keepdim=True)[:, 0] + x.argmax(-3),
    "norm": lambda x: x / torch.linalg.vector_norm(x, dim=1, keepdim=True),
    "reshape": lambda x: x.reshape(5, 2, 2, 6, 6).transpose(1, 2).flatten(1, 2).flatten(2).unsqueeze(0),
    "matmul": lambda x: x @ x[0].transpose(1, 2) + torch.bmm(x[:, 0], x[:, 1])[:, None],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0]),
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=2.0),
    "norms": lambda x: F.rms_norm(F.layer_norm(F.group_norm(x, 2), (6, 6)), (6,)),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    "shuffle": lambda x: F.channel_shuffle(x, 2),
    "unbatched": lambda x: F.max_pool2d(F.pad(x[0], (1, 2, 2, 1), "reflect"), 2),
    "masks": lambda x: (
        torch.where(x > 0, x.double(), 2.0).masked_fill(x[0, :, :1] < 0, 3) + torch.ones_like(x)
    ),
    "keywords": lambda x: F.gelu(torch.add(x, x.round(decimals=1), alpha=2), approximate="tanh"),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_along_each_axis_that_it_allows(name):
    x = torch.randn(5, 4, 6, 6)
    schedule, want = layout_of(Fn(OPERATORS[name]), x), OPERATORS[name](x)
    stages = [
        Stage(i, i + 1, ((d, 2),)) for i, node in enumerate(schedule.steps) for d in schedule.axes[node]
    ]
    assert stages
    for stage in stages:
        close(ShapesChecked(split(schedule, [stage])).run(x)[0], want)


@pytest.mark.parametrize("loop", [False, True])
@torch.no_grad()
def test_moments_are_stable_where_the_mean_is_large(loop):
    x = torch.randn(1, 2, 50, 40) + 3000
    schedule = layout_of(Fn(lambda x: x.var((2, 3))), x)
    (stage,) = one_stage(schedule, (reduced(2), 3), (reduced(3), 3))
    got = split(schedule, [Stage(stage.start, stage.stop, stage.cuts, loop)])(x)[0]
    torch.testing.assert_close(got, x.double().var((2, 3)).float(), atol=0, rtol=1e-3)


@torch.no_grad()
def test_strips_are_not_joined_between_sweeps():
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.Conv2d(8, 1, 3)
    )
    x = torch.randn(1, 1, 200, 200)
    planner = Planner(layout_of(model, x))
    stages = planner.plan(0.7 * planner.unsplit().peak, strips=True).stages
    assert len({stage.cuts for stage in stages}) == 1 < len(stages)
    module = split(planner.schedule, stages)
    close(module(x)[0], model(x))
    shapes = {val(node).shape for node in module.graph.nodes if node.op == "call_function"}
    assert (1, 8, 198, 198) not in shapes and any(shape[1::2] == (8, 198) for shape in shapes)


@torch.no_grad()
def test_shifted_windows_are_cut_in_both_directions_in_a_batch():
    model, x = large.SwinIR(12), torch.randn(2, 3, 64, 56)
    schedule = layout_of(model, x)
    stop = len(schedule.steps)
    cuts = tuple((schedule.dimension[schedule.steps[-1], axis], 2) for axis in (0, 2, 3))
    assert {schedule.choices(stop)[dimension] for dimension, _ in cuts[1:]} == {
        1
    }  # all but the first convolution
    close(split(schedule, [Stage(1, stop, cuts)])(x)[0], model(x))


@torch.no_grad()
def test_side_inputs_and_several_outputs():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.time = nn.Conv2d(2, 8, 3, padding=1), nn.Conv2d(8, 2, 3, 2), nn.Linear(1, 8)
            self.position = nn.Parameter(torch.randn(41, 1))

        def forward(self, x, t, mask):
            y = self.a(x) + self.time(t)[:, :, None, None] + self.position
            return y, self.b(y * mask)

    model, inputs = Conditioned(), [torch.randn(1, 2, 41, 43), torch.randn(1, 1), torch.rand(41, 43)]
    schedule = layout_of(model, inputs)
    close(split(schedule, one_stage(schedule, (2, 3), (3, 2)))(*inputs), model(*inputs))


def test_a_lower_limit_never_costs_less():
    planner = Planner(layout_of(sr_chain(), (1, 3, 200, 300)))
    whole, floor = planner.unsplit().peak, planner.floor()
    assert planner.plan(whole).stages == () and planner.plan(floor - 1) is None
    limits = [whole / 2, whole / 4, whole / 8, floor]
    plans = [planner.plan(limit) for limit in limits]
    assert all(plan.peak <= limit for plan, limit in zip(plans, limits))
    assert [plan.cost for plan in plans] == sorted(plan.cost for plan in plans)


def test_planning_allocates_no_activations():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and not result.is_meta:
                self.size = max(self.size, result.numel())
            return result

    resize = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    graph = capture(nn.Sequential(resize, sr_chain()).eval(), (1, 3, 1080, 1920)).graph
    with Largest() as largest:
        planner = Planner(Schedule(graph))
        split(planner.schedule, planner.plan(planner.unsplit().peak / 8).stages)
    assert 0 < largest.size < 10_000
