"""Mixtures of experts whose weights are one tensor."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from converter import Input, to_trt
from tests.backend.lowering.ops.networks import randn
from tests.cases.case import Net
from tests.support import assert_matches, converts

transformers = pytest.importorskip("transformers")


def mixtral(form, width=64, experts=4):
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=experts,
        use_cache=False,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    return transformers.MixtralModel._from_config(config, experts_implementation=form).eval()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", ["grouped_mm", "batched_mm"])
def test_a_small_mixtral(form, precision):
    ids = Input(min=(1, 1), max=(2, 12), example=torch.randint(50, (2, 7)))
    report = to_trt(mixtral(form), {"input_ids": ids}, precision=precision).report
    assert len([kernel for kernel in report.kernels if not kernel.looped]) < 80


@pytest.mark.parametrize("form", ["grouped_mm", pytest.param("batched_mm", marks=pytest.mark.slow)])
def test_memory_follows_the_tokens_and_the_weights_can_be_quantized(form):
    block, tokens = mixtral(form, width=128, experts=12).layers[0].mlp, 512
    plain, small = (
        to_trt(block, (1, tokens, 128), verify=False, weight_only=only) for only in (None, "int8")
    )
    workspace, one_experts_result = 8 * 2**20, 2 * tokens * 512 * 4
    assert plain.report.activation_bytes < workspace + 6 * one_experts_result
    assert small.report.weight_bytes < 0.3 * plain.report.weight_bytes
    assert_matches(plain, block, randn(1, tokens, 128))


FORMS = {
    "einsum": lambda w, x, ids: torch.einsum("ti,taoi->tao", x, w[ids]),
    "einsum for each choice": lambda w, x, ids: torch.einsum(
        "tao,taoi->ita", x[:, None, :5].expand(-1, 2, -1), w[ids]
    ),
    "rows first": lambda w, x, ids: x[:, None, :5].expand(-1, 3, -1) @ w.index_select(0, ids[:, 0] % 4),
    "one vector": lambda w, x, ids: w[ids] @ x[:1].T,
}


@pytest.mark.parametrize("form", FORMS)
def test_other_ways_to_write_it(form):
    model = Net(lambda m, x, ids: FORMS[form](m.weights, x, ids), weights=nn.Parameter(randn(4, 5, 6)))
    m = converts(model, randn(7, 6), torch.arange(14).reshape(7, 2) * 3 % 8 - 4)
    assert all(
        "experts" in layer.name for layer in m.engines[0].network.layers if layer.kind == "MATRIX_MULTIPLY"
    )


def any_rows(most, **options):
    model = Net(
        lambda m, x, ids: (m.weights[ids] @ x[..., None])[..., 0], weights=nn.Parameter(randn(8, 128, 64))
    )
    ends = {"min": (1,), "max": (most,), "axes": {0: "rows"}}
    shapes = [
        Input(min=(1, 64), opt=(2, 64), max=(most, 64), axes={0: "rows"}),
        Input(**ends, example=torch.tensor([7, 2])),
    ]
    return model, to_trt(model, shapes, **options)


def test_a_few_rows_read_only_their_experts_and_many_compute_little_more_than_their_own():
    model, m = any_rows(1024)
    outside_loops = sum(kernel.read_bytes for kernel in m.report.kernels if not kernel.looped)
    assert outside_loops < 1.2 * model.weights[:2].nbytes
    for ids in torch.tensor([3]), torch.arange(16) % 8, torch.full((17,), 7), torch.randint(8, (1024,)):
        with FlopCounterMode(display=False) as counter:
            got = m.simulate(x := randn(len(ids), 64), ids)
        torch.testing.assert_close(got, model(x, ids), atol=1e-4, rtol=0)
    assert 1 <= counter.get_total_flops() / (2 * 1024 * 128 * 64) <= 1.25


@pytest.mark.parametrize(("format", "target"), [("int4", "sm86"), ("fp8", "sm89"), ("fp4", "sm120")])
def test_only_the_chosen_experts_are_dequantized(format, target):
    model, m = any_rows(40, precision="fp16", weight_only=format, target=target)
    assert max(kernel.written_bytes for kernel in m.report.kernels) < model.weights.nbytes / 2
    assert m.report.verification.distance < 0.2


def test_a_grouped_product():
    def grouped(m, x, counts):
        return torch._grouped_mm(x, m.weights, counts.cumsum(0, dtype=torch.int32))

    converts(
        Net(grouped, weights=nn.Parameter(randn(3, 8, 16).bfloat16())),
        randn(9, 8).bfloat16(),
        torch.tensor([4, 0, 5]),
    )
