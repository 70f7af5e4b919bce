import math

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from converter import ConversionError, to_trt
from tests.backend.lowering.ops.networks import HALF, converts_over, randn, randomized
from tests.support import converts


@pytest.mark.parametrize("options", [{}, HALF])
def test_masks_and_groups(options):
    allowed = randn(5, 7) > 0
    allowed[2] = False

    def fn(q, k, v, mask):
        added = torch.where(mask, q[0, :, :, :1] * k[0, 0, :, 0], -math.inf)
        return [
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.7),
            attend(k, q, q, is_causal=True),
            attend(q, k[:, :2], v[:, :2], mask, enable_gqa=True),
            *(attend(q, k, v, m) for m in (mask, allowed, added, mask[:2, None, None])),
        ]

    converts(fn, randn(2, 4, 5, 8), randn(2, 4, 7, 8), randn(2, 4, 7, 9)[..., 1:], allowed, **options)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 8), (5, 7)],
        [(2, 5, 8), (2, 7, 8), (2, 7, 8), (2, 1, 7)],
        [(2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (3, 1, 5, 7)],
        [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), (5, 7)],
        [(2, 3, 5, 8), (1, 1, 7, 8), (7, 8), (5, 1)],
        [(2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8), (5, 7)],
        [(2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8), (5, 0)],
    ],
)
def test_ranks_and_broadcasting(shapes):
    def fn(q, k, v, mask):
        return attend(q, k, v, mask), attend(q, k, v, mask > 0), attend(q, k, v, is_causal=True)

    converts(fn, *(randn(*shape) for shape in shapes))


def test_dynamic_batch_and_length():
    def fn(x):
        shared = x[:, :2]
        return attend(x, shared, shared, is_causal=True, enable_gqa=True), attend(
            x, x, x, x[:, :1, None, :, 0] > 0
        )

    converts_over(fn, (2, 4, 5, 8), (1, 4, 1, 8), (3, 4, 12, 8))


def test_multi_head_attention_with_weights():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True)

        def forward(self, x):
            return self.attention(x, x, x)

    converts_over(randomized(Model()), (5, 2, 8), (1, 1, 8), (9, 3, 8))


def test_dropout_is_refused():
    with pytest.raises(ConversionError, match="dropout"):
        converts(lambda x: attend(x, x, x, dropout_p=0.5), randn(1, 2, 3, 8))


SHARED = {
    "queries": lambda q, k, v: attend(q, k, v) + attend(q, k.sin(), v.sin()),
    "scaled queries": lambda q, k, v: [attend(q * 0.5, x, v, scale=1.0) for x in (k, v)],
    "scaled keys": lambda q, k, v: (attend(q, k / 2, v), k / 2),
    "transposed keys": lambda q, k, v: (attend(q, (k.mT * 2).mT, v), k.mT * 2),
    "shifted keys": lambda q, k, v: (attend(q, k * 2 + v, v), k * 2),
    "scores": lambda q, k, v: (attend(q, k, v, scale=0.5), (q * 0.5) @ k.mT),
    "three axes": lambda q, k, v: (attend(q[0], k[0] * 2, v[0]), attend(q[0], v[0], k[0]), k[0] * 2),
}


@pytest.mark.parametrize("options", [{}, HALF])
@pytest.mark.parametrize("name", SHARED)
def test_scaled_tensors_may_have_other_readers(name, options):
    converts(SHARED[name], randn(2, 4, 5, 8), randn(2, 4, 7, 8), randn(2, 4, 7, 9)[..., 1:], **options)


def test_an_encoder_with_padding_verifies():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    given = {"src": randn(2, 6, 8), "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [3]])}
    torch.testing.assert_close(to_trt(model, given).simulate(**given), model(**given).detach())
