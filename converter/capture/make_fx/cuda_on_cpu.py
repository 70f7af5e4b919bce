"""Runs a model that was written for a GPU on the CPU: "cuda" is the CPU there, with CUDA's autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...ir.compat import patches, private
from ...ir.graph import HALF_DTYPES

_Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_CPU = torch.device("cpu")
_MOVES = (torch.Tensor.to, torch.Tensor.type)

#: The functions behind the operators in ATen's `autocast_mode.h`, by what they cast their operands to.
_LOWER = """conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul rmatmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot linalg_matmul lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm gru rnn_tanh rnn_relu
    scaled_dot_product_attention multi_head_attention_forward"""
_FP32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rdiv rtruediv rsqrt sinh tan pow
    rpow square softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm
    cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss cross_entropy hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss
    soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist
    renorm logsumexp interpolate prod softmax softmin log_softmax cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_norm sum norm normalize"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sample index_put tensordot scatter_add"
AUTOCAST = {name: names for names in (_LOWER, _FP32, _WIDEST) for name in names.split()}


class CudaOnCpu:
    """Follows the autocast regions of one call of a model, and adapts its PyTorch calls to the CPU."""

    def __init__(self) -> None:
        #: The dtype of each open region, or None where it turns autocast off.
        self._regions: list[torch.dtype | None] = []

    @property
    def autocast_off(self) -> bool:
        """Whether the model has said so, which it does where it needs fp32."""
        return self._regions[-1:] == [None]

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return patches.as_on_a_gpu(self._regions)

    def adapt(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return _itself, args[:1], {}
        if func in _MOVES and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        lower = self._regions[-1] if self._regions and kwargs.get("out") is None else None
        if lower and (rule := AUTOCAST.get(getattr(func, "__name__", "").replace("__", ""))):
            args, kwargs = _cast((args, kwargs), lower if rule is _LOWER else torch.float32, rule)
        return func, args, kwargs


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _on_cpu(value: Any) -> Any:
    if type(value) is int or (isinstance(value, torch.device) and value.type == "cuda"):
        return _CPU
    if isinstance(value, str):  # a device, or a type such as "torch.cuda.FloatTensor"
        return "cpu" if value.startswith("cuda") else value.replace(".cuda.", ".")
    return getattr(value, "dtype", None) if getattr(value, "__module__", "") == "torch.cuda" else value


def _cast(given: Any, dtype: torch.dtype, rule: str) -> Any:
    eligible = (torch.float32, *HALF_DTYPES)
    found = {leaf.dtype for leaf in private.tree_leaves(given) if isinstance(leaf, torch.Tensor)}
    if rule is _WIDEST and torch.float32 not in found:
        return given

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.dtype in eligible and tensor.dtype != dtype else tensor

    return private.tree_map_only(torch.Tensor, cast, given)


class _Adapting(TorchFunctionMode):
    def __init__(self, device: CudaOnCpu) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():  # the branches of torch.cond
            func, args, kwargs = self.device.adapt(func, args, kwargs)
        return func(*args, **kwargs)


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """For a call that is not traced."""
    with (device := CudaOnCpu()).installed(), _Adapting(device):
        yield
