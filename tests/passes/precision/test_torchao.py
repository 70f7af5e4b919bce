"""Models that torchao has quantized convert with their own codes and scales."""

import pytest
import torch
import torchao.quantization as ao
from torch import nn
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

from converter import Input, InputError, VerificationError, to_trt
from converter.capture.model import from_torchao
from tests.passes.precision.models import layers, off_by
from tests.support import OLDER_TORCH
from tests.verification.test_first_wrong_layer import plant

pytestmark = pytest.mark.filterwarnings("ignore:NVIDIA lists int8")
SHAPES = Input(min=(1, 1, 128), max=(2, 20, 128))


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128, bias=False)).eval().to(dtype)


def quantized(config, dtype=torch.float32):
    ao.quantize_(model := mlp(dtype), config)
    return model


def dynamic_fp8(granularity, dtype):
    """`quantize_` asks for a GPU, though the kernel also runs on a CPU."""
    model, settings = mlp(dtype), QuantizeTensorToFloat8Kwargs(granularity=granularity)
    for layer in model[::2]:
        weight = ao.Float8Tensor.from_hp(
            layer.weight, granularity=granularity, mm_config=ao.Float8MMConfig(), act_quant_kwargs=settings
        )
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def intx(group, **options):
    return ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(group), **options)


DYNAMIC = ao.Int8DynamicActivationInt8WeightConfig
#: The model, the format of its weights, and how far it may be from torchao's own results.
MODELS = {
    "int8": (lambda: quantized(ao.Int8WeightOnlyConfig()), "int8", 1e-5),
    "int8 in groups": (lambda: quantized(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))), "int8", 1e-5),
    "int8 in bf16": (lambda: quantized(ao.Int8WeightOnlyConfig(), torch.bfloat16), "int8", 1e-2),
    "int4": (lambda: quantized(intx(128)), "int4", 1e-5),
    "int4 in small groups": (lambda: quantized(intx(32)), "int4", 1e-5),
    "int4, asymmetric": (lambda: quantized(intx(64, mapping_type=ao.MappingType.ASYMMETRIC)), "int4", 1e-5),
    "int4, packed": (lambda: quantized(PrototypeInt4WeightOnlyConfig(64), torch.bfloat16), "int4", 1e-2),
    "int8 dynamic": (lambda: quantized(DYNAMIC()), "int8", 6e-3),
    "int8 dynamic in bf16": (lambda: quantized(DYNAMIC(), torch.bfloat16), "int8", 2e-2),
    "int8 dynamic, int4": (
        lambda: quantized(ao.Int8DynamicActivationIntxWeightConfig(torch.int4)),
        "int4",
        3e-3,
    ),
    "fp8": (lambda: quantized(ao.Float8WeightOnlyConfig()), "float8_e4m3fn", 1e-5),
    "fp8 dynamic": (lambda: dynamic_fp8(ao.PerTensor(), torch.float32), "float8_e4m3fn", 6e-3),
    "fp8 dynamic by rows": (lambda: dynamic_fp8(ao.PerRow(), torch.bfloat16), "float8_e4m3fn", 3e-2),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_converts_and_gives_torchaos_results(name):
    make, format, limit = MODELS[name]
    model = make()
    kind, m = type(model[0].weight), to_trt(model, SHAPES)
    made = {wire for layer in layers(m, "CONSTANT") for wire in layer.outputs}
    read = {wire for layer in m.engines[0].network.layers for wire in layer.sources}
    weights = (layer for layer in layers(m, "DEQUANTIZE") if layer.inputs[0] in made)
    stored = [layer.inputs[0].dtype for layer in weights if layer.outputs[0] in read]
    assert stored == [format] * 2 and type(model[0].weight) is kind
    assert m.report.weight_bytes < 2 * 128 * 256 * (0.9 if format == "int4" else 1.4)
    if OLDER_TORCH and name == "fp8 dynamic by rows":
        pytest.skip("this torch cannot run a product with a scale for each row on the CPU")
    assert off_by(m, model, torch.randn(2, 7, 128).to(model[0].weight.dtype)) < limit
    assert not m.report.verification.unchecked


def test_dynamic_int8_multiplies_in_int8_and_takes_rows_of_zeros():
    model, x = quantized(DYNAMIC()), torch.randn(2, 4, 128) * torch.tensor([0, 1e-3, 1, 30])[:, None]
    m = to_trt(model, SHAPES, precision="fp16")
    assert m.report.matrix_flops == {"int8": 1} and off_by(m, model, x) < 2e-2


def test_an_embedding_and_a_weight_that_is_read_directly():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.out = nn.Embedding(16, 64), nn.Linear(64, 64)

        def forward(self, ids):
            return nn.functional.linear(self.out(self.table(ids).to(self.out.weight.dtype)), self.out.weight)

    ao.quantize_(model := Tied().eval(), intx(64), lambda module, name: hasattr(module, "weight"))
    m = to_trt(model, ids := torch.tensor([[3, 15, 0]]))
    assert off_by(m, model, ids) < 1e-5


def test_the_target_must_have_the_format():
    with pytest.raises(InputError, match="sm86 has no fp8"):
        to_trt(MODELS["fp8"][0](), SHAPES, target="sm86")


def test_a_misread_weight_and_a_wrong_layer_are_found(monkeypatch):
    model, unpack = MODELS["int8"][0](), from_torchao._unpack
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=r"0.weight .* do not give torchao's"),
    ):
        patch.setattr(from_torchao, "_unpack", lambda w: (unpack(w)[0], unpack(w)[1] * 1.01, None))
        to_trt(model, SHAPES)
    plant(monkeypatch, torch.ops.aten.linear.default, lambda y, *_: y * 1.02, lambda *_: True)
    with pytest.raises(VerificationError):
        to_trt(quantized(DYNAMIC()), SHAPES)


def test_an_unknown_layout_is_refused_by_name():
    model = mlp(torch.bfloat16)
    model[2].weight = nn.Parameter(ao.to_nf4(model[2].weight, 64, 256), requires_grad=False)
    with pytest.raises(InputError, match=r"2.weight is a NF4Tensor of torchao"):
        to_trt(model, SHAPES)
