import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.support import converts

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention|return_lse)")
BIAS = torch.arange(4 * 8 * 8.0).reshape(4, 8, 8).sin()


def earlier(batch, head, query, key):
    return query > key  # which leaves the first row nothing


@pytest.mark.parametrize("made_outside", [True, False])
def test_a_mask_a_table_and_grouped_heads(made_outside):
    mask = create_block_mask(earlier, None, None, 8, 8, "cpu")

    def fn(q, k, v):
        own = mask if made_outside else create_block_mask(earlier, None, None, 8, 8, q.device)
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + BIAS[h][i, j], own, 0.3, enable_gqa=True)

    converts(fn, torch.randn(2, 4, 8, 16), torch.randn(2, 2, 8, 16), torch.randn(2, 2, 8, 16))
