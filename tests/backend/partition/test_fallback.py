"""`fallback=`: what stays in PyTorch, between as few engines as possible."""

import copy
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch._higher_order_ops import while_loop
from torch._higher_order_ops.map import map as map_rows

from converter import (
    ConversionWarning,
    Input,
    UnsupportedError,
    VerificationError,
    check,
    load,
    to_trt,
    verify,
)
from converter.cli import main
from converter.core.errors import ConversionError, DeviceError, FormatError, InputError
from converter.core.program import TorchPiece
from converter.runtime.torch.fallback import PieceInterpreter
from tests.cases.case import Fn
from tests.cases.opaque import Bend, ThreeUnsupported, warp
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:.*The report lists each PyTorch piece")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def layout(m):
    """A letter for each step: E for an engine, P for PyTorch."""
    return "".join("P" if isinstance(step, TorchPiece) else "E" for step in m._loaded.method.steps)


def kept(m):
    return [op for piece in m.report.fallbacks for op in piece.ops]


def split(model, shapes, fallback=True, **options):
    model = model.eval() if isinstance(model, nn.Module) else Fn(model).eval()
    return to_trt(model, shapes, fallback=fallback, **options), model


class Layers(nn.Module):
    """`function(x, a, b)`, where `a` and `b` are linear layers."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(x, self.a, self.b)


def convert_three():
    model = ThreeUnsupported().eval()
    with pytest.warns(ConversionWarning, match="opaque.warp.*will run in PyTorch, beside 4 engines"):
        return to_trt(model, Input(min=(1, 4, 4), max=(5, 4, 4)), fallback=True), model


@pytest.fixture(scope="module")
def three():
    return convert_three()


def test_without_fallback_one_error_names_all_three():
    with pytest.raises(UnsupportedError) as caught:
        to_trt(ThreeUnsupported().eval(), (2, 4, 4))
    assert {"opaque.warp", "aten.special_airy_ai", "aten.igamma"} == {
        op.op for op in caught.value.unsupported
    }
    assert all(f"opaque.py:{op.line}" in str(caught.value) for op in caught.value.unsupported)
    assert check(ThreeUnsupported().eval(), (2, 4, 4), fallback=True).ok


def test_three_unsupported_operators_match_and_are_reported(three):
    m, model = three
    assert layout(m) == "EPEPEPE"
    for batch in (1, 3, 5):
        assert_matches(m, model, torch.randn(batch, 4, 4))
    assert [piece.step for piece in m.report.fallbacks] == [1, 3, 5]
    op = m.report.fallbacks[0].ops[0]
    assert (op.op, op.module, op.reason) == ("opaque.warp", "bend", "no rule")
    assert "warp(x" in op.code and f"opaque.py:{op.line}" in str(m.report)


def test_runs_on_the_device_whatever_the_callers_modes(device):
    m, model = convert_three()
    m = copy.deepcopy(m)
    x = torch.randn(3, 4, 4)
    with torch.autocast(device.type, torch.bfloat16):
        y = m(x.to(device).requires_grad_())
    assert y.device == device and not y.requires_grad
    torch.testing.assert_close(y.cpu(), model(x), atol=1e-4, rtol=1e-4)


def test_never_runs_on_the_cpu_in_silence(three, no_gpu):
    with pytest.raises(DeviceError, match="simulate"):
        three[0](torch.randn(3, 4, 4))


def test_a_new_process_loads_it_once_the_operator_is_imported(three, tmp_path):
    m, model = three
    m.save(tmp_path, simulation=True)
    script = """
import sys, torch, converter
try:
    converter.load(sys.argv[1])
except converter.ConversionError as error:
    print(error)
import tests.cases.opaque
m = converter.load(sys.argv[1])
print(len(m.report.fallbacks), m.simulate(torch.linspace(-1, 2, 32).reshape(2, 4, 4)).flatten().tolist())
"""
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, capture_output=True, text=True)
    refusal, result = done.stdout.splitlines()
    assert "opaque.warp" in refusal and "import tests.cases.opaque" in refusal
    assert result.startswith("3 ")
    want = model(torch.linspace(-1, 2, 32).reshape(2, 4, 4)).flatten()
    torch.testing.assert_close(torch.tensor(json.loads(result[2:])), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "target",
    [{"function": "eval"}, {"op": ["aten.save.default", ""]}, {"op": ["aten.from_file.default", ""]}, {}, 3],
)
def test_a_saved_piece_can_name_only_tensor_operators(three, tmp_path, target):
    three[0].save(tmp_path)
    document = json.loads((tmp_path / "model.json").read_text())
    document["methods"]["forward"]["steps"][1]["graph"]["calls"][0]["call"][0] = target
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(FormatError, match="damaged"):
        load(tmp_path)


def test_parallel_branches_share_engines():
    m, _ = split(Layers(lambda x, a, b: warp(a(x), 1.0).exp() + warp(b(x), 2.0).sin() + x.cos()), (3, 4))
    assert layout(m) == "EPE"


def test_no_engine_only_copies():
    m, _ = split(Layers(lambda x, a, b: warp(warp(a(x), 1.0).t().reshape(2, 6), 2.0)[0]), (3, 4))
    assert layout(m) == "EP"
    assert "only copy" in str(m.report)


def test_a_model_that_converts_whole_is_one_engine(recwarn):
    m, _ = split(Layers(lambda x, a, b: b(a(x))), (3, 4))
    assert (layout(m), m.report.fallbacks, len(recwarn)) == ("E", (), 0)


def test_a_model_with_no_engine_says_so():
    with pytest.warns(ConversionWarning, match="whole model stays in PyTorch"):
        m, model = split(lambda x: warp(x, 2.0), (3, 4))
    assert_matches(m, model, torch.randn(3, 4))


def test_results_are_never_the_inputs_the_weights_or_each_other():
    def function(x, a, b):
        y = warp(a(x), 1.0)
        return x.clone(), a.bias.clone(), y, y.clone(), b(y), x.t().clone()

    m, model = split(Layers(function), (3, 4))
    x = torch.randn(3, 4)
    results = m.simulate(x)
    assert len({t.untyped_storage().data_ptr() for t in (x, *results)}) == 7
    results[1].zero_()
    assert_matches(m, model, x)


def test_an_input_written_in_place():
    m, model = split(Layers(lambda x, a, b: b(x.add_(warp(a(x), 1.0)))), (3, 4))
    ours = (theirs := torch.randn(3, 4)).clone()
    with torch.no_grad():
        torch.testing.assert_close(m.simulate(ours), model(theirs))
    torch.testing.assert_close(ours, theirs)


def test_values_that_tensorrt_lacks_stay_between_pytorch_operators():
    phase = torch.randn(4, dtype=torch.complex64)

    def function(x, a, b):
        z = torch.linalg.eigvals(a(x)).sum() * phase * 2j
        return b(torch.view_as_real(z).sum(-1).clamp(max=float("inf")) + x[0].double().cumsum(0).float())

    m, _ = split(Layers(function), (4, 4))
    assert layout(m) == "EPE"


def test_branches_that_stay_in_pytorch():
    def function(x, a, b):
        y = a(x)
        return b(torch.cond(x.sum() > 0, lambda y: warp(y, 2.0), lambda y: y * 3, (y,)))

    m, model = split(Layers(function), (3, 4), verify=False)
    for sign in (1, -1):
        assert_matches(m, model, torch.rand(3, 4) * sign)


def test_loops_that_stay_in_pytorch():
    def function(x, a, b):
        _, y = while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, warp(y, 0.5)), (torch.tensor(0), a(x)))
        return b(map_rows(lambda row: warp(row, 2.0), y))

    m, model = split(Layers(function), (3, 4), verify=False)
    x = torch.randn(3, 4)
    torch.testing.assert_close(m.simulate(x), model.b(warp(warp(warp(warp(model.a(x), 0.5), 0.5), 0.5), 2.0)))


@torch.library.custom_op("opaque::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.view(-1).mul_(2)


def test_an_operator_that_writes_its_argument():
    def function(x, a, b):
        y = a(x)
        before, turned = y + 0, warp(y, 1.0).t().contiguous()
        double_(y)
        double_(turned)
        return b(y) + before, turned

    m, model = split(Layers(function), (3, 4))
    assert_matches(m, model, torch.randn(3, 4))


def test_a_model_on_the_device(device):
    model = Layers(lambda x, a, b: b(warp(a(x), 1.0) + torch.poisson(torch.zeros(4, device=x.device)))).to(
        device
    )
    m, _ = split(model, x := torch.randn(3, 4, device=device))
    assert m.report.verification.ran_on == "engine"
    torch.testing.assert_close(m(x), model(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.stem2 = nn.Conv2d(2, 2, 1), nn.Sequential(nn.GELU(), nn.Linear(4, 4))

    def forward(self, x):
        return self.stem2(self.stem(x.tanh())).sigmoid()


@pytest.mark.parametrize(
    ("entries", "ops"),
    [
        (["stem"], ["convolution"]),
        ("stem2", ["gelu", "linear"]),
        ([nn.GELU, "Linear"], ["gelu", "linear"]),
        ([torch.ops.aten.conv2d, F.gelu], ["convolution", "gelu"]),
        (["aten::tanh", torch.ops.aten.sigmoid.default], ["tanh", "sigmoid"]),
    ],
)
def test_modules_and_operators_can_be_named(entries, ops, recwarn):
    m, _ = split(Block(), (1, 2, 3, 4), entries)
    assert [(op.op, op.reason) for op in kept(m)] == [
        (f"aten.{op}", "it is named in fallback=") for op in ops
    ]
    assert not recwarn


def test_a_list_also_lets_the_unsupported_fall_back():
    m, _ = split(Layers(lambda x, a, b: warp(b(a(x)), 1.0)), (3, 4), ["a"])
    assert layout(m) == "PEP"


def test_a_name_that_matches_nothing_is_not_ignored():
    with pytest.raises(InputError, match="Did you mean 'stem'"):
        check(Block().eval(), (1, 2, 3, 4), fallback=["stme"])
    with pytest.raises(InputError, match="fallback= takes"):
        check(Block().eval(), (1, 2, 3, 4), fallback=1)
    with pytest.warns(ConversionWarning, match="'ReLU', which has no operation"):
        check(Block().eval(), (1, 2, 3, 4), fallback=[nn.ReLU])


def test_an_engine_learns_a_size_that_none_of_its_inputs_has(device):
    def function(x, a, b):
        pooled = warp(a(x).mean(0), float(2))
        return b(pooled.expand(x.shape[0], 4)) * x.shape[0], warp(pooled, 1.0).repeat(x.shape[0] // 2 + 1)

    m, model = split(Layers(function), Input(min=(1, 4), max=(7, 4)))
    x = torch.randn(5, 4)
    torch.testing.assert_close(m(x.to(device)), model(x), check_device=False)


def test_boundary_shapes_are_expressions():
    conv = nn.Conv2d(2, 2, 3, stride=2)

    def function(x):
        y = warp(F.conv2d(x, conv.weight, stride=2), 1.0)
        return y.flatten(2).softmax(-1) * x.shape[2]

    m, model = split(function, Input(min=(1, 2, 5, 5), max=(2, 2, 12, 9)))
    assert layout(m) == "EPE"
    assert_matches(m, model, torch.randn(2, 2, 8, 7))


def test_a_size_that_falls_as_an_axis_grows_is_not_handed_to_an_engine():
    m, model = split(
        Layers(lambda x, a, b: b(warp(a(x)[: x.shape[0] % 3 + 2], 1.0)).sum(0).exp()),
        Input(min=(6, 4), max=(12, 4)),
    )
    assert "does not grow" in str(m.report)
    for batch in range(6, 13):
        assert_matches(m, model, torch.randn(batch, 4))


def test_heavy_layers_after_a_mask_go_back_into_an_engine(device):
    model = Layers(lambda x, a, b: b(a(x)[x[:, 0] > 0]).relu())
    m, model = split(model, Input(min=(2, 4), max=(9, 4)), ["aten.index"])
    assert layout(m) == "EPE"
    for x in (torch.randn(7, 4), torch.rand(9, 4), -torch.rand(3, 4)):
        torch.testing.assert_close(m(x.to(device)).cpu(), model(x))


def test_light_layers_after_a_mask_stay_in_pytorch():
    m, _ = split(Layers(lambda x, a, b: a(x)[x > 0] * 2 + 1), (5, 4), ["aten.index"])
    assert layout(m) == "EP"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: b(a(x)[(x[:, 0] > 0).nonzero()[:, 0]]).sum(0) / x[x > 0].shape[0],
        lambda x, a, b: b(a(x)[torch.unique((x[:, 0].abs() * 2).long().clamp(max=5))]),
        lambda x, a, b: b(torch.cat([x, a(x)[x[:, 0] > 0][:3]])),
        lambda x, a, b: warp(a(x), 1.0) * x.max().item() + torch.arange((x > 0).sum().item()).sum(),
    ],
)
def test_shapes_that_depend_on_data(function):
    m, model = split(Layers(function), (6, 4))
    for _ in range(3):
        assert_matches(m, model, torch.randn(6, 4))


def test_a_size_with_no_bound_stays_in_pytorch():
    m, _ = split(Layers(lambda x, a, b: b(a(x).repeat_interleave((x[:, 0] > 0) + 1, dim=0))), (6, 4))
    assert layout(m) == "EP" and "no known bound" in str(m.report)


def test_nms_can_be_kept_with_an_engine_after_it():
    def function(x, a, b):
        boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:].abs() + 1], 1)
        return b(boxes[torchvision.ops.nms(boxes, a(x)[:, 0], 0.3)])

    m, model = split(Layers(function), (12, 4), [torchvision.ops.nms])
    assert layout(m) == "EPE" and kept(m)[0].op == "torchvision.nms"
    assert_matches(m, model, torch.randn(12, 4))


def test_a_bound_from_torch_check_is_enforced():
    def function(x, a, b):
        rows = x[x[:, 0] > 1]
        torch._check(rows.shape[0] <= 4)
        return a(rows)

    m, _ = split(Layers(function), (8, 4), ["aten.index"])
    with pytest.raises(InputError, match="size of 8, but the engine that reads it was built for 0 to 4"):
        m.simulate(torch.full((8, 4), 2.0))


def test_a_count_that_rounding_decides_is_no_mismatch():
    m, _ = split(Layers(lambda x, a, b: x[a(x).sin() * 30 % 1 > 0.5]), (4000, 4), precision="fp16")
    assert "that rounding decides" in str(m.report.verification)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: b(a(x) + torch.randn_like(x.t()).t()) + (torch.rand(5), torch.rand(4))[1],
        lambda x, a, b: b(F.dropout(a(x), 0.5, training=True) + torch.empty_like(x).normal_()),
        lambda x, a, b: b(x[torch.multinomial(a(x).softmax(-1), 1)[:, 0] % 3]),
    ],
)
@pytest.mark.filterwarnings("ignore:fallback= names")
def test_random_operators_verify_and_stay_random(function):
    model = Layers(function)
    state = torch.get_rng_state()
    m = to_trt(model.eval(), (30, 4), fallback=["randn_like", "dropout", "multinomial"])
    assert m.report.fallbacks
    assert torch.equal(state, torch.get_rng_state())
    x = torch.randn(30, 4)
    assert not torch.equal(m.simulate(x), m.simulate(x))
    model.b.bias.data += 0.1
    with pytest.raises(VerificationError):
        verify(m, model, (30, 4))


@torch.library.custom_op("opaque::liar", mutates_args=())
def liar(x: torch.Tensor) -> torch.Tensor:
    return x.half()


liar.register_fake(torch.empty_like)


def test_an_operator_that_belies_its_fake_never_reaches_an_engine():
    m, _ = split(lambda x: liar(x).exp(), (3, 4), verify=False)
    with pytest.raises(InputError, match=r"float16 \(3, 4\).*register_fake"):
        m.simulate(torch.randn(3, 4))


def test_pieces_follow_the_device():
    m, _ = split(Layers(lambda x, a, b: a(x + torch.rand(4))), (3, 4), ["a", "aten.add"], verify=False)
    (piece,) = m._loaded.method.steps
    (result,) = PieceInterpreter(piece)(
        {"x": torch.empty(3, 4, device="meta")}, torch.device("meta")
    ).values()
    assert result.is_meta


SEEN, ALIVE = [], []


@torch.library.custom_op("opaque::count_alive", mutates_args=())
def count_alive(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(weakref.ref(x.untyped_storage()))
    ALIVE.append(sum(ref() is not None for ref in SEEN))
    return x + 1


count_alive.register_fake(torch.empty_like)


def test_values_are_freed_when_dead():
    m, _ = split(lambda x: count_alive(count_alive(count_alive(warp(x, 1.0))).exp()), (3,), verify=False)
    m.simulate(torch.ones(3))
    assert layout(m) == "PEP" and ALIVE == [1, 1, 1]


def test_tensors_between_pieces_count_towards_the_budget():
    convolutions = [nn.Conv2d(*sizes, 3, padding=1) for sizes in ((2, 64), (64, 2), (2, 64), (64, 2))]
    model = nn.Sequential(*convolutions[:2], Bend(), *convolutions[2:])
    m, _ = split(model, (1, 2, 256, 256), memory_budget="32MiB")
    assert layout(m) == "EPE" and m.report.splits
    assert m.report.memory.between == 2 * (2 * 256 * 256 * 4)  # what the PyTorch piece reads and writes
    assert m.report.activation_bytes + m.report.memory.between <= 32 * 2**20
    with pytest.raises(ConversionError, match="pass between engines and PyTorch"):
        split(nn.Sequential(model[0], Bend(), model[1]), (1, 2, 256, 256), memory_budget="32MiB")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions(precision):
    data = [torch.randn(8, 4) for _ in range(4)]
    model = Layers(lambda x, a, b: b(warp(a(x), 1.0)))
    m, _ = split(model, (8, 4), precision=precision, calibration=data)
    assert layout(m) == "EPE"
    assert_matches(m, model, data[0], tolerance=0.05)


def test_the_command_line(capsys):
    arguments = ["tests.cases.opaque:ThreeUnsupported", "-i", "2x4x4", "--json"]
    assert main(["check", *arguments]) == 1
    capsys.readouterr()
    assert main(["convert", *arguments, "--keep", "layers", "--no-verify"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "opaque.warp" in [op["op"] for piece in report["fallbacks"] for op in piece["ops"]]


def test_check_lists_what_would_stay_in_pytorch():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), Fn(lambda x: torch.igamma(x, x))).eval()
    result = check(model, (4, 4), fallback=["1"])
    assert result.ok and not result.unsupported
    assert [(op.op, op.module) for op in result.in_pytorch] == [
        ("aten.gelu", "1"),
        ("aten.igamma", "2"),
    ]
    assert "2 operations left in PyTorch" in str(result) and "igamma" in str(result)
    assert len(result.to_dict()["in_pytorch"]) == 2
    assert str(check(model[:2].eval(), (4, 4), fallback=True)) == "Every operation converts."
