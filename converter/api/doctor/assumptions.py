"""What TensorRT does not promise, or has been reported to get wrong, and conversions must still get right."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, nn, randn
from torch.nn import functional as F

from ...core.errors import VerificationError
from ..functions import to_trt
from .checks import FP16, FunctionModule, agree, check, compare, on_gpu


def _few_values(*shape: int) -> Tensor:
    """Whole numbers, most of which occur many times."""
    return torch.randint(4, shape).float()


def _loses_small_terms(fp32_accumulation: bool) -> bool:
    """Whether an fp16 product drops 4,095 small terms beside one large one, as a sum in fp16 does."""
    x = torch.ones(64, 4096)
    weight = torch.full((64, 4096), 2.0**-6).index_fill(1, torch.tensor(0), 2048)
    model = FunctionModule(lambda x: F.linear(x, weight))
    m = to_trt(model, x, precision="fp16", fp32_accumulation=fp32_accumulation, verify=False)
    with contextlib.closing(m):
        return bool((on_gpu(m, x)[0] - 2112).abs().max() > 2)


@check("sums in fp16 products")
def _accumulation() -> str:
    mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
    agree(mlp, randn(16, 768), precision="fp16", verify=True, limit=FP16)
    return f"this GPU's kernels accumulate in {'fp16' if _loses_small_terms(False) else 'fp32'}"


@check("fp32_accumulation=True")
def _fp32_accumulation() -> None:
    if _loses_small_terms(True):
        raise VerificationError("The product lost small terms, so TensorRT added them up in fp16.")


@check("causal attention in fp16 over 1,024 tokens")
def _causal_attention() -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    agree(attend, *randn(3, 1, 2, 1024, 64), precision="fp16", limit=FP16)


@check("masked attention in fp16")
def _masked_attention() -> None:
    """With padding, with a mask for each query that hides a whole row, with a bias, and with grouped keys."""

    def attend(q: Tensor, k: Tensor, v: Tensor, padding: Tensor, mask: Tensor) -> list[Tensor]:
        bias = torch.where(mask, q[:, :1, :, :1], -torch.inf)
        results = [F.scaled_dot_product_attention(q, k, v, each) for each in (padding, mask, bias)]
        return [*results, F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], mask, enable_gqa=True)]

    padding = torch.arange(96) < torch.tensor([96, 40, 0]).reshape(3, 1, 1, 1)
    mask = (padding & (randn(96, 96) > 0)).index_fill(2, torch.tensor(5), False)
    agree(attend, *randn(3, 3, 4, 96, 64), padding, mask, precision="fp16", limit=FP16)


@check("statistics of norms in fp16")
def _statistics() -> None:
    """TensorRT's norms are given fp16 tensors, and must sum in fp32. These squares overflow fp16."""

    def normalize(x: Tensor) -> list[Tensor]:
        return [F.group_norm(x, 4), F.instance_norm(x), F.layer_norm(x, x.shape[-1:])]

    agree(normalize, (randn(2, 16, 32, 64) * 1000).half().float(), precision="fp16", limit=FP16)


@check("running sums along two axes")
def _running_sums() -> None:
    agree(lambda x: x.cumsum(1) - 2 * x.cumsum(2), randn(2, 12, 12))


@check("branches that run one arm")
def _arms() -> None:
    weight = randn(16, 16)

    def branch(x: Tensor) -> Tensor:
        return F.linear(x, weight).relu() if x.sum() > 0 else F.linear(x + 1, weight.T)

    for sign in (1, -1):
        agree(branch, randn(4, 16).abs() * sign)


@check("casts between uint8 and other integers")
def _casts() -> None:
    def cast(x: Tensor, n: Tensor) -> list[Tensor]:
        return [x.int(), x.long(), x.to(torch.int8), x.float(), n.byte(), n.int().byte(), x + 200]

    agree(cast, torch.arange(256).byte(), torch.arange(-300, 300))


@check("int8 activations")
def _quantized_activations() -> None:
    """Inputs beyond the calibrated range are clipped, unless TensorRT quantizes only the weights."""
    model, x = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Linear(6, 16)).eval(), randn(2, 16, 8, 8)
    with contextlib.closing(to_trt(model, x, precision="int8", calibration=[x], verify=False)) as m:
        simulated = [m.simulate(x * 8)]
        compare(on_gpu(m, x * 8), simulated, simulated, 0.1)


@check("duplicate scatter indices")
def _duplicates() -> None:
    def scatter(x: Tensor, index: Tensor, values: Tensor) -> list[Tensor]:
        written = x.scatter(1, index, values)
        return [written, x.scatter_add(1, index, values), x.scatter(1, index, 7.0)]

    agree(scatter, randn(8, 16), _few_values(8, 200).long(), randn(8, 200))


@check("ties in TopK")
def _ties() -> None:
    def order(x: Tensor) -> list[Tensor]:
        ascending, descending = (x.sort(stable=True, descending=down)[1] for down in (False, True))
        return [x.argmax(1), x.argmin(1), x.max(0)[1], x.topk(5)[0], ascending, descending]

    agree(order, _few_values(8, 1000))


@check("equality after an fp16 reduction")
def _equality() -> None:
    def largest(x: Tensor) -> list[Tensor]:
        y = x * 1.7 + 0.3  # A fused kernel may hold this in fp32 for one reader, and round it for the other.
        return [y.argmax(1), y.max(1)[1], y.argmin(1)]

    agree(largest, randn(64, 100).argsort(1) / 7, precision="fp16")


@check("scattering booleans")
def _booleans() -> None:
    def scatter(x: Tensor, index: Tensor) -> list[Tensor]:
        return [(x > 0).scatter(1, index, x[:, :5] < 0), (x > 0).index_fill(1, index[0], True)]

    agree(scatter, randn(8, 16), randn(8, 16).argsort(1)[:, :5].contiguous())


@check("ReLU6 after a matrix product")
def _upper_bound() -> None:
    agree(nn.Sequential(nn.Linear(64, 64), nn.ReLU6()), randn(32, 64) * 20)


@check("fresh random numbers")
def _draws() -> None:
    def draw(x: Tensor) -> list[Tensor]:
        return [torch.randn_like(x), torch.randn_like(x), (torch.rand_like(x) - 0.5) * 12**0.5]

    x = torch.zeros(10_000)
    with contextlib.closing(to_trt(FunctionModule(draw), x)) as m:
        drawn = torch.stack([*on_gpu(m, x), *on_gpu(m, x)])
    if (drawn @ drawn.T / len(x) - torch.eye(len(drawn))).abs().max() > 0.1:
        raise VerificationError("Draws repeat between layers or calls, or have the wrong spread.")
