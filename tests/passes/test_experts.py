"""Mixtures of experts whose weights are one tensor."""

import pytest
import torch
from torch import nn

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
    assert 2 < report.extra_flops < 3 and "extra FLOPs" in str(report)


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
    assert sum(layer.kind == "MATRIX_MULTIPLY" for layer in m.engines[0].network.layers) == 4


def test_a_few_tokens_read_only_their_own_experts():
    model = Net(lambda m, x, ids: m.weights[ids] @ x, weights=nn.Parameter(randn(8, 5, 6)))
    assert converts(model, randn(2, 6, 1), torch.tensor([7, 2])).report.extra_flops == 0
