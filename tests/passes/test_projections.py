"""The products before attention are rearranged, and give what they gave."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from converter import Input, to_trt
from tests.backend.lowering.ops.networks import randn, randomized
from tests.cases.case import Net
from tests.support import assert_matches, converts

WIDTH, HEADS = 64, 4


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def merged(m, y):
    return m.out(y.transpose(1, 2).flatten(2))


def separate(m, x):
    return merged(m, attend(heads(m.q(x)), heads(m.k(x)), heads(m.v(x))))


def scaled(m, x):
    return merged(m, attend(heads(m.q(x) * 0.3), heads(m.k(x)) * -2, heads(m.v(x) * 1.5), scale=0.2))


def packed(m, x):
    return merged(m, attend(*m.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4), is_causal=True))


def chunks(m, x):
    v, q, k = map(heads, m.qkv(x).chunk(3, -1))
    return merged(m, attend(q, k, v))


def interleaved(m, x):
    return merged(m, attend(*heads(m.qkv(x)).chunk(3, -1)))


def cross(m, x):
    memory = x[:, :2].sin()
    return merged(m, attend(heads(m.q(x)), heads(m.k(memory)), heads(m.v(memory))))


def masked(m, x):
    """Some rows see no key, and then not the values' bias either."""
    mask = (x[:, None, :, :1] > 0) & (x[:, None, None, :, 1] > 0)
    return merged(m, attend(heads(m.q(x)), heads(m.k(x)), heads(m.v(x)), mask))


def keys_returned(m, x):
    k, v = heads(m.k(x)), heads(m.v(x))
    return merged(m, attend(heads(m.q(x)), k, v)), k, v


def values_gated(m, x):
    return merged(m, attend(heads(m.q(x)), heads(m.k(x)), heads(m.v(x))).relu())


def written_out(m, x):
    q, k, v = map(heads, (m.q(x), m.k(x), m.v(x)))
    return merged(m, (q @ k.mT / 4).softmax(-1) @ v)


def one_layer_twice(m, x):
    shared = heads(m.k(x))
    return merged(m, attend(shared, shared, heads(m.v(x)))) + m.out(x)


def built_in(m, x):
    return m.whole(x, x, x, need_weights=False)[0]


FORMS = [
    *(separate, scaled, packed, chunks, interleaved, cross, masked),
    *(keys_returned, values_gated, written_out, one_layer_twice, built_in),
]


def model_of(form):
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    whole = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    model = randomized(Net(form, qkv=nn.Linear(WIDTH, 3 * WIDTH), whole=whole, **layers))
    for weight in model.parameters():
        weight.data *= 0.3 if weight.ndim == 2 else 1
    return model


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_the_results_stay(form, batch):
    model, shapes = model_of(form), Input(min=(1, 2, WIDTH), max=(batch, 40, WIDTH))
    m = converts(model, randn(batch, 9, WIDTH), shapes=shapes)
    assert_matches(m, model, randn(1, 2, WIDTH))


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        {"precision": "bf16"},
        {"precision": "fp16", "module_precision": {"k": "fp32"}},
        {"precision": "fp16", "weight_only": "int8"},
        {"precision": "int8", "calibration": [randn(1, 9, WIDTH), randn(1, 9, WIDTH) * 1.1]},
        {"swappable": ["v"]},
        {"fallback": ["out"]},
    ],
    ids=lambda options: " ".join(value if isinstance(value, str) else key for key, value in options.items()),
)
@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
def test_they_verify_with_other_options(options):
    assert to_trt(model_of(separate), randn(1, 9, WIDTH), **options).report.verification


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("form", [separate, packed, chunks])
def test_one_kernel_at_most_comes_between_the_products_and_attention(form, batch):
    options = {"precision": "fp16", "io_dtype": "fp16", "target": "sm86", "verify": False}
    found = to_trt(model_of(form), torch.zeros(batch, 128, WIDTH), **options).report.kernels
    assert [index for index, kernel in enumerate(found) if "_mha" in kernel.name] in ([1], [2])
