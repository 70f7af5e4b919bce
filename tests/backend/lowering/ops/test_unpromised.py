"""The rules give PyTorch's results without leaning on what TensorRT leaves open."""

import pytest
import torch
import torch.nn.functional as F

from converter import ConversionWarning, to_trt
from converter.simulator.layers import KERNELS
from tests.backend.lowering.ops.exact import exactly, numbers, positions
from tests.backend.lowering.ops.networks import HALF, converts_over, hide_layers, layer_types, randn
from tests.backend.lowering.ops.values import layers_of
from tests.support import converts


@pytest.fixture
def unkind(monkeypatch):
    """A TopK that gives ties to the highest index, and a scatter that takes no element twice."""
    topk, scatter = KERNELS["TOPK"], KERNELS["SCATTER"]

    def last_first(layer, x, *count):
        values, order = topk(layer, x.flip(1), *count)
        return values, x.shape[1] - 1 - order

    def distinct(layer, x, index, updates):
        assert x.dtype != torch.bool
        scatter(layer, x.long(), index, torch.arange(updates.numel()).reshape(updates.shape))
        return scatter(layer, x, index, updates)

    monkeypatch.setitem(KERNELS, "TOPK", last_first)
    monkeypatch.setitem(KERNELS, "SCATTER", distinct)


def test_ties(unkind):
    def fn(x, long):
        return (
            x.sort(stable=True),
            x.argsort(dim=0, descending=True, stable=True),
            x.mode(0),
            long.argsort(stable=True),
        )

    long = numbers(3901, below=3)
    long[-5:] = torch.nan  # these tie with what fills the last run
    exactly(fn, numbers(7, 9, below=3), long)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_repeated_indices(unkind, dtype):
    def fn(x, index, source):
        rows = x.index_copy(0, index[:, 0], source)
        return rows, x.scatter(0, index, source), x.scatter_add(0, index, source)

    exactly(fn, numbers(3, 4, dtype=dtype), positions(9, 4, below=3), numbers(9, 4, dtype=dtype))


def test_uint8_is_cast_only_to_and_from_floats():
    def fn(x, n):
        return x.long(), x.bool(), x.to(torch.int8), x.bfloat16(), x + 200, n.byte(), (n > 0).byte()

    m = exactly(fn, torch.arange(256).byte(), torch.arange(-300, 300))
    casts = [layer for layer in layers_of(m) if layer.kind == "CAST"]
    pairs = [{cast.sources[0].dtype, cast.outputs[0].dtype} for cast in casts]
    assert {dtype for pair in pairs if "uint8" in pair for dtype in pair} == {"uint8", "float32"}


def test_a_position_is_not_found_by_equality_in_fp16():
    def fn(x):
        return x.argmax(1), F.max_pool2d(x, 2, return_indices=True)[1]

    m = converts(fn, randn(2, 4, 6).half())
    equalities = [layer for layer in layers_of(m) if layer.kind == "ELEMENTWISE" and layer["op"] == "EQUAL"]
    assert {layer.sources[0].dtype for layer in equalities} == {"float32"}


@pytest.mark.parametrize(
    ("hidden", "longest", "fused"),
    [(["attention_v2"], 512, False), ([], 511, False), ([], 512, True)],
)
def test_only_long_causal_attention_takes_the_layer_of_tensorrt_11(hidden, longest, fused, monkeypatch):
    hide_layers(monkeypatch, *hidden)

    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    m = converts_over(fn, (1, 2, 5, 16), (1, 2, longest, 16), **HALF)
    assert ("ATTENTION_INPUT" in layer_types(m)) == fused


def test_int8_activations_on_tensorrt_rtx_get_a_warning(recwarn):
    model, x = torch.nn.Linear(8, 8).eval(), randn(4, 8)
    to_trt(model, x, weight_only="int8", backend="rtx", verify=False)
    assert not recwarn
    with pytest.warns(ConversionWarning, match="for weights only"):
        to_trt(model, x, precision="int8", calibration=[x], backend="rtx", verify=False)
