"""The families of operators that precision tells apart, and how much each matrix product computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...graph import largest, op_name, val


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: For each matrix product, the positions of its two factors.
FACTORS = dict.fromkeys(_names("convolution linear matmul mm bmm"), (0, 1))
FACTORS |= dict.fromkeys(_names("addmm baddbmm"), (1, 2))
ATTENTION = "scaled_dot_product_attention"
LEARNED = _names(f"convolution linear addmm embedding lstm gru rnn_tanh rnn_relu bilinear {ATTENTION}")
NORMS = _names(
    "layer_norm native_layer_norm group_norm native_group_norm instance_norm rms_norm _fused_rms_norm "
    "cosine_similarity renorm _native_batch_norm_legit"
)
STATISTICS = _names("var std var_mean std_mean norm linalg_norm linalg_vector_norm cdist pairwise_distance")
SUMS = _names("sum nansum mean nanmean")
ACCUMULATIONS = _names("cumsum cumprod prod logcumsumexp")
GROWING = _names("exp exp2 expm1 sinh cosh pow square")
BOUNDED = _names(
    "softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp log log2 log10 log1p logit"
)
SQUASHING = _names("sigmoid tanh erf sin cos sign")
#: These pass a constant on to their result as it is.
FILLS = _names(
    "add sub rsub mul neg where masked_fill full full_like new_full scalar_tensor fill index_put triu tril "
    "pad constant_pad_nd amax amin max min maximum minimum"
)
FLOORS = _names("add clamp clamp_min maximum")
PERIODIC = _names("sin cos tan lt le gt ge eq ne")
STEPPED = _names("floor ceil round trunc frac remainder fmod floor_divide")
SAMPLERS = _names("grid_sampler grid_sampler_2d grid_sampler_3d")
_MOVES = _names(
    "getitem cat stack repeat repeat_interleave index index_select gather flip roll _to_copy copy tile "
    "slice_scatter select_scatter reshape flatten"
)


def name(node: fx.Node) -> str:
    """Such as "linear". Operators of other libraries keep their prefix, so they are in no family."""
    return op_name(node).removeprefix("aten.") if node.op == "call_function" else ""


def moves(node: fx.Node) -> bool:
    """Whether a node only rearranges values."""
    return name(node) in _MOVES or getattr(node.target, "is_view", False)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or name(node) in FILLS


def is_matrix(node: fx.Node) -> bool:
    return name(node) in FACTORS or name(node) in LEARNED or name(node) == "einsum"


def at_most(size: Any) -> float:
    """A size at its largest, which is unbounded if it depends on data."""
    try:
        return largest(size)
    except (TypeError, AttributeError, KeyError, OverflowError):
        return math.inf


def contraction(node: fx.Node, shape: Callable[[fx.Node], Any] | None = None) -> float:
    """How many products go into each element of a matrix product's result: at most, or for these shapes."""

    def sizes(source: fx.Node) -> list[float]:
        return [at_most(size) for size in (shape(source) if shape else val(source).shape)]

    if name(node) == "einsum":
        terms, _, result = node.args[0].replace(" ", "").partition("->")
        lengths: dict[str, float] = {}
        for term, operand in zip(terms.split(","), node.args[1]):
            front, _, back = term.partition("...")
            lengths |= dict(zip(front, sizes(operand))) | dict(zip(back[::-1], sizes(operand)[::-1]))
        return math.prod(n for label, n in lengths.items() if label not in result)
    if name(node) == "convolution":
        return math.prod(sizes(node.args[1])[1:])
    return sizes(node.args[FACTORS[name(node)][0]])[-1] if name(node) in FACTORS else 1


def flops(node: fx.Node) -> float:
    """The work of a convolution, matrix product or attention at the largest shapes. Otherwise 0."""
    if name(node) == ATTENTION:
        query, key, value = val(node.args[:3])
        count = at_most(
            query.numel() // query.shape[-1] * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        )
    elif name(node) in FACTORS or name(node) == "einsum":
        transposed = name(node) == "convolution" and node.args[6]
        count = at_most(val(node.args[0] if transposed else node).numel()) * contraction(node)
    else:
        return 0
    return 2 * count if math.isfinite(count) else 0
