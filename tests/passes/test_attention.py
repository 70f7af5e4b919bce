"""Attention in memory that is linear in the tokens, and with its products in half precision."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from converter import Input, to_trt
from converter.backend.lowering import chunked_attention
from converter.simulator import runner
from tests.backend.lowering.ops.networks import layer_types, randn
from tests.cases.case import Fn, Net
from tests.support import assert_matches, converts

LOWEST = torch.finfo(torch.float32).min
TABLE = randn(9, 3)


def padding(real):
    """As Transformers looks it up."""
    batch, tokens = (torch.arange(size) for size in real.shape)
    return real[batch[:, None, None, None], tokens[None, None, None]]


def window(real):
    position = torch.arange(real.shape[1]) + 5
    distance = position[:, None] - position
    return (distance >= 0) & (distance < 4) & padding(real)


def segments(real):
    segment = real.cumsum(1)
    return (segment[:, :, None] == segment[:, None])[:, None]


def written_out(x, mask):
    return (x @ x.mT / 4 + torch.where(mask, 0.0, LOWEST)).softmax(-1) @ x


FORMS = {
    "padding": lambda x, real: attend(x, x, x, padding(real).expand(-1, 1, x.shape[2], -1)),
    "window": lambda x, real: attend(x, x[:, :1], x[:, 1:], window(real), enable_gqa=True),
    "segments": lambda x, real: attend(x, x, x, segments(real)),
    "lowest number": lambda x, real: attend(x, x, x, torch.where(window(real), 0.0, LOWEST)),
    "bias of zeros": lambda x, real: attend(
        x, x, x, torch.zeros(1, 2, x.shape[2], x.shape[2]).where(padding(real), LOWEST)
    ),
    "written out": lambda x, real: written_out(x, window(real)),
}


def shapes(most):
    return [
        Input(min=(1, 2, 1, 16), opt=(2, 2, 9, 16), max=(2, 2, most, 16), axes={0: "batch", 2: "tokens"}),
        Input(min=(1, 1), opt=(2, 9), max=(2, most), dtype=torch.bool, axes={0: "batch", 1: "tokens"}),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_no_mask_of_queries_by_keys_is_in_memory(form):
    model, most = Fn(lambda x, real: FORMS[form](FORMS[form](x, real), real)).eval(), 8192
    m = to_trt(model, shapes(most), precision="fp16", verify=False)
    assert m.report.activation_bytes < most * most / 4
    assert m.report.matrix_flops == {"fp16": 1}
    real = torch.tensor([[0] * 11, [0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 1]]).bool()  # some queries see no key
    assert_matches(m, model, randn(2, 2, 11, 16), real, tolerance=5e-3)


def test_integers_from_outside_keep_their_width():
    def fn(x, ids):
        position = torch.arange(x.shape[2])
        return attend(
            x,
            x,
            x,
            (ids[:, None] == ids) | (position[:, None] * position * 2**23 > 2**33) & (position < ids[99]),
        )

    ids = torch.arange(512) // 7 << 32
    converts(fn, randn(1, 1, 512, 8), ids, precision="fp16", tolerance=5e-3)


def test_scores_beyond_fp16_keep_attention_in_fp32():
    def fn(x, real):
        return attend(x, x, x, torch.where(real, 0.0, LOWEST))

    x, real = randn(1, 1, 6, 16) * 300, torch.arange(6)[None] < 4
    assert converts(fn, x, real, precision="fp16", tolerance=5e-3).report.matrix_flops == {"fp32": 1}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, real: attend(x, x, x, is_causal=True),
        FORMS["window"],
        FORMS["bias of zeros"],
        lambda x, real: attend(x, x[0], x[0], real[:1]),
    ],
    ids=["causal", "window", "zeros", "padding"],
)
def test_attention_in_fp32_takes_a_block_of_queries_at_a_time(fn, monkeypatch):
    monkeypatch.setattr(chunked_attention, "_BLOCK", 4)
    m = to_trt(Fn(fn).eval(), shapes(8192), verify=False)
    assert "ITERATOR" in layer_types(m) and m.report.activation_bytes < 4 * 8192 * 8192
    for tokens in (1, 8, 11):
        assert_matches(m, fn, randn(2, 2, tokens, 16), randn(2, tokens) > -0.5)


def by_distance(x):
    """One number for each head and distance."""
    at = torch.arange(x.shape[2])
    return torch.embedding(TABLE[:, :2], (at[:, None] - at).clamp(-4, 4) + 4).permute(2, 0, 1).unsqueeze(0)


def relative_bias(x, real):
    """A query that is padding sees no key at all."""
    bias = by_distance(x)
    return attend(x, x, x, bias.expand(len(x), -1, -1, -1).masked_fill(~real[:, None, :, None], -torch.inf))


def transposed_bias(x, real):
    """The rows of the mask are the columns of the indices, and a value from the input joins them."""
    at = torch.arange(x.shape[2])
    bias = torch.embedding(TABLE, (at[:, None] * 2 + at) % 9).unsqueeze(-1)[:, :, 1:].transpose(0, 2)
    return attend(x, x, x, bias.permute(3, 0, 1, 2) * x[..., :1] / x.shape[2] + real[:, None, None])


def like_t5(x, real):
    scores = x @ x.mT / 4
    scores += by_distance(x) + torch.where(real[:, None, None], 0.0, LOWEST)
    return scores.float().softmax(-1).type_as(scores) @ x


def with_heads_in_the_batch(x, real):
    flat, tokens = x.flatten(0, 1), x.shape[2]
    scores = torch.baddbmm(flat[..., :1], flat, flat.mT, beta=0.5, alpha=0.25).view(-1, 2, tokens, tokens)
    scores = (scores + by_distance(x)).masked_fill(~real[:, None, None], -1e4).view(-1, tokens, tokens)
    return torch.bmm(scores.softmax(-1), flat)


def by_einsum(x, real):
    bias, x = by_distance(x), x.transpose(1, 2)
    scores = torch.einsum("b i h d, b j h d -> b h i j", x, x) / 4 + bias
    return torch.einsum("...hij,...jhd->...ihd", scores.where(window(real), -3.0).softmax(-1), x)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("fn", [relative_bias, transposed_bias, like_t5, with_heads_in_the_batch, by_einsum])
def test_a_bias_from_a_table_is_computed_for_a_block_of_queries(fn, precision, tolerance, monkeypatch):
    monkeypatch.setattr(chunked_attention, "_BLOCK", 4)
    m = to_trt(Fn(fn).eval(), shapes(8192), precision=precision, verify=False)
    assert m.report.activation_bytes < 8192 * 8192
    for tokens in (1, 8, 11):
        assert_matches(m, fn, randn(2, 2, tokens, 16), randn(2, tokens) > -0.5, tolerance=tolerance)


def test_a_written_out_query_that_sees_no_key_is_nan_in_blocks_as_in_pytorch():
    def fn(x, real):
        return (x @ x.mT).masked_fill(~window(real), -torch.inf).softmax(-1) @ x

    m, x = to_trt(Fn(fn).eval(), shapes(8192), verify=False), randn(2, 2, 11, 16)
    real = torch.arange(11).expand(2, -1) < 3
    assert "ITERATOR" in layer_types(m) and fn(x, real).isnan().any()
    torch.testing.assert_close(m.simulate(x, real), fn(x, real), equal_nan=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, real: (x @ x.mT).softmax(-2) @ x,
        lambda x, real: (x @ x.mT).softmax(-1).mT @ x,
        lambda x, real: ((p := (x @ x.mT).softmax(-1)) @ x, p),
    ],
    ids=["over the queries", "transposed", "returned"],
)
def test_scores_that_are_needed_whole_are_not_cut(fn):
    m = to_trt(Fn(fn).eval(), shapes(8192), verify=False)
    assert "ITERATOR" not in layer_types(m)
    assert_matches(m, fn, randn(2, 2, 11, 16), randn(2, 11) > 0)


@pytest.mark.parametrize("width", [8, 9, 256, 264])
@pytest.mark.parametrize(
    "fn", [attend, lambda q, k, v: (q @ k.mT / 16).softmax(-1) @ v], ids=["call", "written"]
)
def test_heads_that_the_builder_does_not_fuse_take_blocks_in_half_precision(fn, width):
    model, x = Fn(lambda x: fn(x, x.flip(-1), x + 1)).eval(), randn(1, 2, 9, width)
    tokens = Input(min=(1, 2, 1, width), max=(1, 2, 8192, width), example=x)
    m = to_trt(model, tokens, precision="fp16", verify=False)
    assert ("ITERATOR" in layer_types(m)) == (width in (8, 264))
    assert m.report.activation_bytes < 2 * 8192 * 8192
    assert_matches(m, model, x, tolerance=1e-2)


def test_the_simulator_holds_a_few_rows_of_scores_at_a_time(monkeypatch):
    x, real, seen = randn(2, 2, 11, 16), randn(2, 11) > -0.5, []
    m = converts(FORMS["written out"], x, real)
    softmax = runner.KERNELS["SOFTMAX"]
    monkeypatch.setitem(
        runner.KERNELS, "SOFTMAX", lambda layer, x: seen.append(x.shape[2]) or softmax(layer, x)
    )
    monkeypatch.setattr(runner, "_SCORES", 2 * 2 * 11 * 4)
    assert_matches(m, FORMS["written out"], x, real)
    assert seen == [4, 4, 3]


def plainly(x):
    return (x @ x.mT / 4).softmax(-1) @ x


@pytest.mark.parametrize("fn", [plainly, lambda x: attend(x, x, x)], ids=["written", "call"])
@pytest.mark.parametrize(
    "before",
    [lambda m, x: m.rnn(x)[0], lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))],
    ids=["loop", "conditional"],
)
def test_blocks_may_read_the_result_of_control_flow(before, fn):
    model = Net(lambda m, x: fn(before(m, x)), rnn=torch.nn.LSTM(16, 16, batch_first=True))
    tokens = Input(min=(2, 2, 16), opt=(2, 9, 16), max=(2, 8192, 16))
    assert converts(model, randn(2, 9, 16), shapes=tokens).report.activation_bytes < 8192 * 8192


@pytest.mark.parametrize("fn", [plainly, lambda x: attend(x, x, x)], ids=["written", "call"])
@pytest.mark.parametrize("least", [(1, 2, 0, 16), (0, 2, 1, 16)])
def test_long_attention_may_be_empty(fn, least):
    m = converts(fn, randn(1, 2, 5, 16), shapes=Input(min=least, opt=(1, 2, 5, 16), max=(2, 2, 8192, 16)))
    assert m.simulate(randn(*least)).shape == least


@pytest.mark.parametrize("masked", [False, True])
def test_one_head_over_all_the_pixels_of_an_image_stores_no_scores(masked):
    def fn(m, x):
        tokens = m.norm(m.stem(x)).flatten(2).transpose(1, 2)
        q, k, v = (layer(tokens)[:, None] for layer in (m.q, m.k, m.v))
        return m.out(attend(q, k, v, x[:, :1].flatten(2)[:, None] > -1 if masked else None)[:, 0]) + tokens

    layers = {name: torch.nn.Linear(64, 64) for name in ("q", "k", "v", "out")}
    model = Net(fn, stem=torch.nn.Conv2d(4, 64, 1), norm=torch.nn.GroupNorm(8, 64), **layers).eval()
    m = to_trt(model, (1, 4, 64, 64), precision="fp16", target="sm86")
    assert m.report.activation_bytes < 2 * 4096**2 / 2  # half of what the scores would take


@pytest.mark.parametrize("causal", [False, True])
def test_long_dynamic_attention_may_be_followed_by_a_loop(causal):
    def fn(m, x):
        return m.lstm(attend(*[m.project(x)] * 3, is_causal=causal))[0]

    model = Net(fn, project=torch.nn.Linear(64, 64), lstm=torch.nn.LSTM(64, 32, batch_first=True)).eval()
    m = to_trt(
        model, Input(min=(1, 2, 64), opt=(1, 8, 64), max=(1, 4096, 64)), precision="fp16", verify=False
    )
    assert_matches(m, model, torch.randn(1, 9, 64), tolerance=1e-2)
