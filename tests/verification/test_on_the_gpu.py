"""What the GPU's kernels may do is allowed for, and what they get wrong is found there."""

import types
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

from converter import Input, VerificationError, simulator, to_trt, verify
from converter.simulator.layers import KERNELS
from converter.verification.rounding import FORMATS, Format, Rounding
from tests.cases.case import Fn
from tests.fake_device import trt_runtime
from tests.passes.precision.models import SHAPE, Net, batches
from tests.verification.test_first_wrong_layer import plant

PRODUCT, CONVOLUTION = KERNELS["MATRIX_MULTIPLY"], KERNELS["CONVOLUTION"]


def summed_in_half(a, b):
    """`a @ b` as a tensor core with an fp16 accumulator computes it."""
    total = 0
    for rows, columns in zip(a.float().split(8, -1), b.float().split(8, -2)):
        total = (total + rows @ columns).half().float()
    return total


def product_in_half(layer, a, b):
    if layer.outputs[0].dtype != "float16":
        return PRODUCT(layer, a, b)
    return summed_in_half(a, b.mT if layer["op1"] == "TRANSPOSE" else b)


def convolution_in_half(layer, x, *rest):
    if layer.outputs[0].dtype != "float16":
        return CONVOLUTION(layer, x, *rest)
    total = bias = CONVOLUTION(layer, x * 0, *rest)
    for channel in torch.eye(x.shape[1]):  # nine products at a time
        total = (total + CONVOLUTION(layer, x * channel[:, None, None], *rest) - bias).half().float()
    return total


@pytest.fixture
def kernels(fake_gpu, monkeypatch):
    """Gives the fake GPU other kernels than the simulator's, by a function of the network that it runs."""

    def install(choose):
        def run(network, inputs):
            with mock.patch.dict(KERNELS, choose(network)):
                return simulator.run(network, inputs)

        monkeypatch.setattr(trt_runtime, "simulator", types.SimpleNamespace(run=run))

    return install


@pytest.fixture
def half_sums(kernels):
    kernels(lambda network: {"MATRIX_MULTIPLY": product_in_half, "CONVOLUTION": convolution_in_half})


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)).eval(), (8, 768)


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 1024, 3), nn.ReLU(), nn.Conv2d(1024, 16, 3)).eval(), (1, 3, 10, 10)


def vgg():
    torch.manual_seed(0)
    return torchvision.models.vgg11().eval(), (1, 3, 32, 32)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_allowance_is_the_error_of_an_fp16_accumulator(offset):
    torch.manual_seed(0)
    a, b = ((torch.randn(shape) / 4 + offset).half().float() for shape in ((32, 2048), (2048, 32)))
    with Rounding(FORMATS["fp16"].in_kernels()):
        drawn = a @ b
    assert (drawn - a @ b).std() / (summed_in_half(a, b) - a @ b).std() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("make", [mlp, convolutions, pytest.param(vgg, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_fp16_accumulator_passes_on_the_gpu(make, half_sums, monkeypatch):
    model, shape = make()
    m = to_trt(model, shape, precision="fp16")
    checked = m.report.verification
    assert checked.ran_on == "engine" and checked.limit < 8 * checked.error
    monkeypatch.setattr(Format, "in_kernels", lambda self: self)
    with pytest.raises(VerificationError):
        verify(m, model, shape)


def test_the_allowance_hides_no_fault_in_the_network(half_sums, monkeypatch):
    plant(monkeypatch, torch.ops.aten.linear.default, lambda y, *_: y * 1.012, lambda x, *_: x.shape[1] > 768)
    verify(to_trt(*mlp(), precision="fp16", verify=False), *mlp())
    with pytest.raises(VerificationError, match="first grows in 2"):
        to_trt(*mlp(), precision="fp16")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_passes_for_an_onnx_file_too(half_sums, tmp_path):
    model, shape = mlp()
    torch.onnx.export(model, (torch.randn(shape),), tmp_path / "mlp.onnx", dynamo=False)
    assert 2e-3 < to_trt(tmp_path / "mlp.onnx", precision="fp16").report.verification.error < 0.02


@pytest.mark.parametrize("make", [mlp, convolutions])
def test_fp32_accumulation_is_named_and_mends_it(make, half_sums):
    model, shape = make()
    with pytest.raises(VerificationError, match=r"too far.*fp32_accumulation=True"):
        to_trt(model, shape, precision="fp16", max_error=6e-4)
    assert to_trt(model, shape, precision="fp16", max_error=6e-4, fp32_accumulation=True).report.verification


def test_fp32_accumulation_keeps_matrices_in_fp16_and_leaves_int8_alone():
    def products(m):
        layers = m.engines[0].network.layers
        return {
            layer.outputs[0].dtype
            for layer in layers
            if layer.kind in ("MATRIX_MULTIPLY", "ATTENTION_OUTPUT")
        }

    plain, wide = (to_trt(*mlp(), precision="fp16", fp32_accumulation=flag) for flag in (False, True))
    assert products(wide) == {"float32"} and wide.report.weight_bytes < 1.05 * plain.report.weight_bytes
    attention = Fn(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)).eval()
    assert products(to_trt(attention, (1, 2, 8, 8), precision="fp16", fp32_accumulation=True)) == {"float32"}
    options = {"precision": "int8", "calibration": batches(), "fp32_accumulation": True}
    assert products(to_trt(Net(), SHAPE, **options)) == {"float16"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wrong_kernel_is_found_on_the_gpu(kernels, precision):
    kernels(lambda network: {"MATRIX_MULTIPLY": lambda *args: PRODUCT(*args) * 1.2})
    with pytest.raises(
        VerificationError, match=r"simulator shows no fault(.|\n)*grows in head.*GPU"
    ) as caught:
        to_trt(Net(), Input(min=(1, *SHAPE[1:]), max=SHAPE), precision=precision)
    assert caught.value.comparison.mend == "fallback=['head']"
    assert ("fp32_accumulation=True" in str(caught.value)) == (precision == "fp16")


@pytest.mark.slow
def test_a_wrong_fusion_is_found_on_the_gpu(kernels):
    def fusing(network):
        def product(layer, a, b):
            fused = layer.name.startswith("2/") and layer.outputs[0] not in network.outputs
            return PRODUCT(layer, a, b) * (1 + fused)

        return {"MATRIX_MULTIPLY": product}

    kernels(fusing)
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8, bias=False), nn.Tanh())))
    with pytest.raises(VerificationError, match=r"fusion of aten.linear in 2\n"):
        to_trt(model.eval(), (4, 8))
