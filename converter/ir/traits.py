"""What passes need to know about each operator, in one table.

An operator has at most one row, and needs none to convert. Without one it is pointwise if PyTorch tags it so,
and otherwise taken to mix all axes, to cost nothing, and to be safe in half precision.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum, Flag, auto

import torch
from torch import fx

from .compat import private
from .graph import Size, at_most, attribute, bind_schema, called, on_copies, val


class Access(Enum):
    """Which elements of the operands go into an element of the result."""

    UNKNOWN = auto()
    POINTWISE = auto()
    #: One value all over a shape that it is told.
    FILL = auto()
    BROADCAST = auto()
    #: Keeps the order of the elements.
    RESHAPE = auto()
    PERMUTE = auto()
    SLICE = auto()
    SPLIT = auto()
    CONCAT = auto()
    STACK = auto()
    #: A view with any strides, so it may show an element several times.
    STRIDED = auto()
    #: The first operand, with the second in place of a slice.
    SCATTER = auto()
    LOOKUP = auto()
    PAD = auto()
    #: Along `dim` or `dims`, or without those along all.
    ALONG_DIM = auto()
    #: Along the last axis, or as many as `normalized_shape` has.
    ALONG_LAST = auto()
    ALONG_CHANNELS = auto()
    PER_CHANNEL = auto()
    PER_SAMPLE = auto()
    CONVOLUTION = auto()
    POOL = auto()
    ADAPTIVE_POOL = auto()
    RESIZE = auto()
    PIXEL_SHUFFLE = auto()
    MATMUL = auto()
    ATTENTION = auto()


class Cost(Enum):
    #: Arithmetic that is not worth counting.
    LIGHT = auto()
    #: Reads only the shapes and dtypes of its operands.
    FILL = auto()
    #: Gives its operands' values, as a view or a plain copy.
    COPY = auto()
    #: Gives its operands' values, each from a position that it works out.
    GATHER = auto()
    #: Sums of products, which `flops` counts.
    MATRIX = auto()


class Family(Flag):
    """What rounding and a narrow range do to an operator."""

    NONE = 0
    #: A layer whose weights give values of no special meaning.
    LEARNED = auto()
    NORM = auto()
    #: Sums squares, and its result may not fit half precision.
    STATISTIC = auto()
    SUM = auto()
    ACCUMULATION = auto()
    GROWING = auto()
    #: Has exponentials or logarithms inside, and a result that fits.
    BOUNDED = auto()
    SQUASHING = auto()
    #: A constant, such as a mask's, reaches the result as large as it was.
    PASSES_CONSTANTS = auto()
    #: Can keep a value from zero with a tiny constant.
    FLOOR = auto()
    #: These three need the absolute precision of an angle, a threshold or a coordinate.
    PERIODIC = auto()
    STEPPED = auto()
    SAMPLER = auto()
    #: Works out in fp32 where each pixel lies, so its error grows with the size of the image.
    INTERPOLATES = auto()
    #: Where values tie, it may pick other indices than PyTorch.
    TIES = auto()
    #: On integers it is undefined for a zero divisor.
    DIVIDES = auto()
    #: Draws numbers whose rarest values half precision would round to 0, 1 or infinity.
    TAILED = auto()


@dataclasses.dataclass(frozen=True)
class Traits:
    access: Access = Access.UNKNOWN
    family: Family = Family.NONE
    cost: Cost = Cost.LIGHT
    #: For a product of two operands, their positions.
    factors: tuple[int, ...] = ()


def _each_rank(*names: str) -> str:
    return " ".join(name.format(rank) for name in names for rank in (1, 2, 3))


_A, _F, _C = Access, Family, Cost

#: Names are ATen's unless they have a library's before them. Pointwise is said only where a tag is missing.
ROWS: list[tuple[str, Traits]] = [
    # Pointwise
    ("relu6 hardtanh hardswish hardsigmoid leaky_relu elu selu celu gelu silu mish", Traits(_A.POINTWISE)),
    ("softplus log_sigmoid threshold clip dropout __and__ __or__", Traits(_A.POINTWISE)),
    ("fake_quantize_per_tensor_affine", Traits(_A.POINTWISE)),
    ("rsub where masked_fill fill", Traits(_A.POINTWISE, _F.PASSES_CONSTANTS)),
    ("sub mul neg minimum", Traits(family=_F.PASSES_CONSTANTS)),
    ("add maximum", Traits(family=_F.PASSES_CONSTANTS | _F.FLOOR)),
    ("clamp clamp_min", Traits(family=_F.FLOOR)),
    ("exp exp2 expm1 sinh cosh pow square", Traits(family=_F.GROWING)),
    ("log log2 log10 log1p logit", Traits(family=_F.BOUNDED)),
    ("sigmoid tanh erf sign", Traits(family=_F.SQUASHING)),
    ("sin cos", Traits(family=_F.SQUASHING | _F.PERIODIC)),
    ("tan lt le gt ge eq ne", Traits(family=_F.PERIODIC)),
    ("floor ceil round trunc frac", Traits(family=_F.STEPPED)),
    ("div", Traits(family=_F.DIVIDES)),
    ("floor_divide remainder fmod", Traits(_A.POINTWISE, _F.STEPPED | _F.DIVIDES)),
    # Constants
    ("zeros_like ones_like empty_like", Traits(_A.POINTWISE, cost=_C.FILL)),
    ("full_like", Traits(_A.POINTWISE, _F.PASSES_CONSTANTS, _C.FILL)),
    ("zeros ones new_zeros new_ones new_empty", Traits(_A.FILL, cost=_C.FILL)),
    ("full new_full", Traits(_A.FILL, _F.PASSES_CONSTANTS, _C.FILL)),
    ("scalar_tensor index_put triu tril", Traits(family=_F.PASSES_CONSTANTS)),
    ("pad constant_pad_nd", Traits(_A.PAD, _F.PASSES_CONSTANTS)),
    # Views and copies
    ("alias detach contiguous to type_as _to_copy", Traits(_A.POINTWISE, cost=_C.COPY)),
    ("copy", Traits(_A.POINTWISE, cost=_C.GATHER)),
    ("view view_as _unsafe_view reshape reshape_as ravel", Traits(_A.RESHAPE, cost=_C.COPY)),
    ("flatten unflatten squeeze unsqueeze", Traits(_A.RESHAPE, cost=_C.COPY)),
    ("permute transpose t numpy_T mT movedim moveaxis swapaxes swapdims", Traits(_A.PERMUTE, cost=_C.COPY)),
    ("expand expand_as broadcast_to broadcast_tensors", Traits(_A.BROADCAST, cost=_C.COPY)),
    ("unfold as_strided", Traits(_A.STRIDED, cost=_C.COPY)),
    ("slice", Traits(_A.SLICE, cost=_C.COPY)),
    ("select", Traits(_A.ALONG_DIM, cost=_C.COPY)),
    ("split split_with_sizes chunk tensor_split unbind", Traits(_A.SPLIT, cost=_C.COPY)),
    ("cat concat concatenate", Traits(_A.CONCAT, cost=_C.COPY)),
    ("stack", Traits(_A.STACK, cost=_C.COPY)),
    ("narrow repeat", Traits(cost=_C.COPY)),
    ("index index_select gather repeat_interleave tile", Traits(cost=_C.GATHER)),
    ("flip roll", Traits(_A.ALONG_DIM, cost=_C.GATHER)),
    ("slice_scatter select_scatter", Traits(_A.SCATTER, cost=_C.GATHER)),
    ("pixel_shuffle pixel_unshuffle", Traits(_A.PIXEL_SHUFFLE)),
    ("channel_shuffle", Traits(_A.ALONG_CHANNELS)),
    # Reductions and scans
    ("sum mean", Traits(_A.ALONG_DIM, _F.SUM)),
    ("nansum nanmean", Traits(family=_F.SUM)),
    ("cumsum", Traits(_A.ALONG_DIM, _F.ACCUMULATION)),
    ("cumprod prod logcumsumexp", Traits(family=_F.ACCUMULATION)),
    ("var std linalg_vector_norm", Traits(_A.ALONG_DIM, _F.STATISTIC)),
    ("var_mean std_mean norm linalg_norm cdist pairwise_distance", Traits(family=_F.STATISTIC)),
    ("softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp", Traits(_A.ALONG_DIM, _F.BOUNDED)),
    ("glu", Traits(_A.ALONG_DIM)),
    ("amax amin", Traits(_A.ALONG_DIM, _F.PASSES_CONSTANTS)),
    ("max min", Traits(_A.ALONG_DIM, _F.PASSES_CONSTANTS | _F.TIES)),
    ("argmax argmin topk sort", Traits(_A.ALONG_DIM, _F.TIES)),
    ("argsort kthvalue median mode", Traits(family=_F.TIES)),
    # Fourier transforms
    (
        " ".join(f"fft_{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2")),
        Traits(_A.ALONG_DIM),
    ),
    ("stft trt_converter.dft view_as_complex", Traits(_A.ALONG_LAST)),
    # Random numbers
    ("rand rand_like uniform_ exponential_ cauchy_ log_normal_", Traits(family=_F.TAILED)),
    # Normalization
    ("batch_norm prelu", Traits(_A.PER_CHANNEL)),
    ("instance_norm", Traits(_A.PER_CHANNEL, _F.NORM)),
    ("group_norm", Traits(_A.PER_SAMPLE, _F.NORM)),
    ("layer_norm rms_norm", Traits(_A.ALONG_LAST, _F.NORM)),
    ("native_layer_norm native_group_norm _native_batch_norm_legit _fused_rms_norm", Traits(family=_F.NORM)),
    ("cosine_similarity renorm", Traits(family=_F.NORM)),
    # Pooling and resampling
    (_each_rank("max_pool{}d", "avg_pool{}d"), Traits(_A.POOL)),
    (_each_rank("max_pool{}d_with_indices"), Traits(_A.POOL, _F.TIES)),
    (_each_rank("adaptive_avg_pool{}d"), Traits(_A.ADAPTIVE_POOL)),
    (_each_rank("adaptive_max_pool{}d"), Traits(_A.ADAPTIVE_POOL, _F.TIES)),
    ("fractional_max_pool2d fractional_max_pool3d", Traits(family=_F.TIES)),
    (_each_rank("upsample_nearest{}d", "_upsample_nearest_exact{}d"), Traits(_A.RESIZE)),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", Traits(_A.RESIZE, _F.INTERPOLATES)),
    ("upsample_bicubic2d", Traits(_A.RESIZE, _F.INTERPOLATES)),
    ("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa", Traits(family=_F.INTERPOLATES)),
    ("grid_sampler grid_sampler_2d grid_sampler_3d", Traits(family=_F.SAMPLER)),
    # Products and layers
    ("convolution", Traits(_A.CONVOLUTION, _F.LEARNED, _C.MATRIX, factors=(0, 1))),
    ("linear", Traits(_A.ALONG_LAST, _F.LEARNED, _C.MATRIX, factors=(0, 1))),
    ("trt_converter.experts", Traits(family=_F.LEARNED, cost=_C.MATRIX, factors=(0, 1))),
    ("matmul mm bmm", Traits(_A.MATMUL, cost=_C.MATRIX, factors=(0, 1))),
    ("addmm", Traits(family=_F.LEARNED, cost=_C.MATRIX, factors=(1, 2))),
    ("baddbmm", Traits(cost=_C.MATRIX, factors=(1, 2))),
    ("einsum", Traits(cost=_C.MATRIX)),
    ("scaled_dot_product_attention", Traits(_A.ATTENTION, _F.LEARNED, _C.MATRIX)),
    ("embedding", Traits(_A.LOOKUP, _F.LEARNED)),
    ("trt_converter.packed_rnn lstm gru rnn_tanh rnn_relu bilinear conv_tbc", Traits(family=_F.LEARNED)),
    (_each_rank("conv{}d", "conv_transpose{}d"), Traits(family=_F.LEARNED)),  # until capture renames them
]

_BY_NAME = {name: row for names, row in ROWS for name in names.split()}
#: These share no more than their names with a row.
_NAMESAKES = (torch.ops.aten.view.dtype, torch.ops.aten.where.default)


def traits_named(name: str) -> Traits:
    """The row with this name, whatever PyTorch's tags say of its overloads."""
    return _BY_NAME.get(name.removeprefix("aten."), Traits())


@functools.cache
def _of_overload(op: private.OpOverload) -> Traits:
    row = Traits() if op in _NAMESAKES else traits_named(str(op.overloadpacket))
    return dataclasses.replace(row, access=Access.POINTWISE) if torch.Tag.pointwise in op.tags else row


def operator_traits(op: object) -> Traits:
    if op is operator.getitem:
        return Traits(cost=Cost.COPY)
    return _of_overload(op) if isinstance(op, private.OpOverload) else Traits()


def traits(node: fx.Node) -> Traits:
    if node.target is on_copies:  # its arguments and results are not laid out as the operator's
        return Traits(family=operator_traits(node.args[0]).family)
    return operator_traits(node.target)


def in_family(node: fx.Node, family: Family) -> bool:
    return bool(traits(node).family & family)


def may_draw(op: object) -> bool:
    """Whether an operator draws random numbers for some arguments. Attention does, for its dropout."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def is_random(node: fx.Node) -> bool:
    """Whether this call draws random numbers. One whose dropout is switched off does not."""
    op, *args = node.args if node.target is on_copies else (node.target, *node.args)
    if not may_draw(op):
        return False
    given = bind_schema(op, args, node.kwargs)
    return all(
        given.get(switch) not in (0, False) for switch in ("dropout_p", "dropout", "train", "training")
    )


def is_pointwise(node: fx.Node) -> bool:
    return traits(node).access is Access.POINTWISE


def is_softmax(node: fx.Node) -> bool:
    return called(node) in ("softmax", "_softmax", "_safe_softmax")


def is_matrix(node: fx.Node) -> bool:
    """Whether a node is a matrix product, or another layer with weights."""
    return traits(node).cost is Cost.MATRIX or in_family(node, Family.LEARNED)


def only_copies(node: fx.Node) -> bool:
    return traits(node).cost is Cost.COPY or getattr(node.target, "is_view", False)


def moves(node: fx.Node) -> bool:
    """Whether a node only rearranges values."""
    return only_copies(node) or traits(node).cost is Cost.GATHER


def takes_shape(node: fx.Node) -> bool:
    """Whether the sizes among a node's arguments only shape its result, and take no part in its values."""
    return traits(node).access in (Access.RESHAPE, Access.FILL, Access.BROADCAST)


def factors(node: fx.Node) -> list[fx.Node]:
    """The two operands of a product, or nothing."""
    return [node.args[index] for index in traits(node).factors]


def attention_mask(node: fx.Node) -> fx.Node | None:
    """The mask, if the node is attention and has one."""
    if traits(node).access is not Access.ATTENTION:
        return None
    return node.args[3] if node.args[3:] else node.kwargs.get("attn_mask")


def has_many_scores(queries: Size, keys: Size) -> bool:
    """Whether a mask of queries by keys can be large enough to matter."""
    return at_most(queries) * at_most(keys) >= 512 * 512


def contraction(node: fx.Node, shape: Callable[[fx.Node], Sequence[Size]] | None = None) -> float:
    """How many products go into each element of a matrix product's result: at most, or for these shapes."""

    def sizes(source: fx.Node) -> list[float]:
        return [at_most(size) for size in (shape(source) if shape else val(source).shape)]

    if called(node) == "einsum":
        terms, _, result = node.args[0].replace(" ", "").partition("->")
        lengths: dict[str, float] = {}
        for term, operand in zip(terms.split(","), node.args[1]):
            front, _, back = term.partition("...")
            lengths |= dict(zip(front, sizes(operand))) | dict(zip(back[::-1], sizes(operand)[::-1]))
        return math.prod(n for label, n in lengths.items() if label not in result)
    if called(node) == "convolution":
        return math.prod(sizes(node.args[1])[1:])
    return sizes(factors(node)[0])[-1] if factors(node) else 1


def flops(node: fx.Node) -> int:
    """Two for each multiply-add at the largest shapes. Other operators, and unbounded sizes, count as 0."""
    if node.target is torch.ops.higher_order.map_impl:
        return int(at_most(val(node.args[1][0]).shape[0], 0)) * total_flops(attribute(node.args[0]).graph)
    if traits(node).access is Access.ATTENTION:
        query, key, value = val(node.args[:3])
        rows = math.prod(query.shape[:-1])
        count = at_most(rows * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    elif traits(node).cost is Cost.MATRIX:
        transposed = called(node) == "convolution" and node.args[6]
        count = at_most(val(node.args[0] if transposed else node).numel()) * contraction(node)
    else:
        return 0
    return 2 * int(count) if math.isfinite(count) else 0


def total_flops(graph: fx.Graph) -> int:
    return sum(map(flops, graph.nodes))
