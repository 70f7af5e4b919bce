import math

import pytest
import torch

from .net import NAN, Net, configure, same, trt


def attend(net, queries, keys, values, **attributes):
    """Each argument lists, for each head, one feature for each token."""
    q, k, v = (
        net.input(torch.tensor(x, dtype=torch.float32)[None, ..., None]) for x in (queries, keys, values)
    )
    layer = net.attention(q, k, v, trt.AttentionNormalizationOp.SOFTMAX, False)
    return net.run(configure(layer, decomposable=True, **attributes))[0, ..., 0]


def test_scores_are_not_scaled():
    net = Net()
    q, k = net.input(torch.ones(1, 1, 1, 4)), net.input([[[[0.0] * 4, [math.log(3) / 4] * 4]]])
    v = net.input([[[[0.0] * 4, [8.0] * 4]]])
    layer = net.attention(q, k, v, trt.AttentionNormalizationOp.SOFTMAX, False)
    same(net.run(configure(layer, decomposable=True)), [[[[6.0] * 4]]])


@pytest.mark.parametrize(
    ("kind", "expected"), [("NONE", [4, 4]), ("UPPER_LEFT", [2, 3]), ("LOWER_RIGHT", [3, 4])]
)
def test_causal_kinds(kind, expected):
    y = attend(Net(), [[0, 0]], [[0, 0, 0]], [[2, 4, 6]], causal_kind=getattr(trt.CausalMaskKind, kind))
    same(y, [expected])


@pytest.mark.parametrize(
    ("mask", "expected"),
    [([[False, True], [False, False]], [8, NAN]), ([[0, math.log(3)], [0, -math.inf]], [7, 4])],
)
def test_masks_allow_or_add(mask, expected):
    net = Net()
    same(attend(net, [[0, 0]], [[0, 0]], [[4, 8]], mask=net.input([[mask]])), [expected])


def test_neighbouring_query_heads_share_a_key_head():
    same(attend(Net(), [[0]] * 4, [[0]] * 2, [[1], [2]]), [[1], [1], [2], [2]])


def test_key_lengths_hide_the_padding():
    net = Net()
    same(attend(net, [[0]], [[0, 0, 0]], [[2, 4, 99]], key_value_lengths=net.input([2], torch.int32)), [[3]])


def test_no_normalization():
    same(attend(Net(), [[2]], [[1, 3]], [[10, 1]], norm_op=trt.AttentionNormalizationOp.NONE), [[26]])


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5, 6]), (True, [-2, 1, 3, 4, 5, 6])]
)
def test_rotary_embedding_turns_the_first_pair_by_a_right_angle(interleaved, expected):
    net = Net()
    cos, sin = net.const([[1.0, 1], [0, 1]]), net.const([[0.0, 0], [1, 0]])
    layer = net.rotary_embedding(net.input([[[[1.0, 2, 3, 4, 5, 6]]]]), cos, sin, interleaved, 4)
    layer.set_input(3, net.input([[1]]))
    same(net.run(layer).flatten(), expected)


def test_kv_cache_update_writes_at_each_items_own_position():
    net = Net()
    cache, update = net.input(torch.zeros(2, 1, 3, 1)), net.input([[[[7.0]]], [[[8.0]]]])
    layer = net.kv_cache_update(cache, update, net.input([2, 0], torch.int32), trt.KVCacheMode.LINEAR)
    same(net.run(layer).reshape(2, 3), [[0, 0, 7], [8, 0, 0]])
