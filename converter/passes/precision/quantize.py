"""Put Q/DQ where TensorRT can fuse it: on both factors of a weighted layer, and on residual branches."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from ...core.errors import InputError
from ...ir import meta
from ...ir.graph import (
    arguments,
    attribute,
    called,
    compute_dtype,
    emit,
    emit_constant,
    floats,
    is_constant,
    origin,
    statically_known,
    val,
)
from ...ir.ops.experts import EXPERTS
from ...ir.spilled import spilled
from ...ir.traits import factors, is_pointwise, moves, traits
from . import gptq
from .channels import outputs_first
from .histogram import Histogram
from .ops import DEQUANTIZE, FAKE_QUANTIZE, LARGEST, scale_of_scales, spread, to_codes

#: How many inputs share a scale. TensorRT's int4 kernels take 64 or 128, and the smaller is more accurate.
BLOCKS = {"int4": 64, "fp4": 16}
#: With more layers than this, a few can be left in int8.
_DEEP = 8


@dataclass
class Placement:
    #: Layers whose weight is to be quantized.
    weights: list[fx.Node] = field(default_factory=list)
    #: Tensors to quantize, with the nodes that are to read the quantized form.
    activations: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    #: Convolutions that stay as they are, as TensorRT would only turn them back into floats.
    without_kernel: list[fx.Node] = field(default_factory=list)


def place(graph: fx.Graph, format: str, weight_only: bool, spared: Callable[[fx.Node], object]) -> Placement:
    """What to quantize. What the model has quantized itself stays as it is."""
    placement = Placement()
    weighted = [node for node in graph.nodes if _is_weighted(node)]
    layers = [node for node in weighted if not spared(node)]
    if weight_only:
        layers = [node for node in layers if called(node) != "convolution"]
    placement.without_kernel = [node for node in layers if not _has_kernel(node, format)]
    layers = [node for node in layers if node not in placement.without_kernel]
    placement.weights = [node for node in layers if is_constant(factors(node)[1])]
    readers = [(factors(node)[0], node) for node in layers if node.target is not EXPERTS]
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        if (skip := _residual(node, {*layers}, {*weighted})) and not any(map(spared, with_activation(node))):
            readers.append((skip, node))
    for source, reader in () if weight_only else readers:
        if not is_constant(source) and not _is_on_grid(source):
            placement.activations.setdefault(source, []).append(reader)
    return placement


def _is_weighted(node: fx.Node) -> bool:
    if not factors(node) or not floats(val(node)):
        return False
    weight = factors(node)[1]
    fixed = is_constant(weight) or weight.target is DEQUANTIZE
    return fixed and val(weight).numel() > 0 and (called(node) == "convolution" or val(weight).ndim == 2)


def _has_kernel(layer: fx.Node, format: str) -> bool:
    """By TensorRT's release notes, NVIDIA's Model Optimizer, and TensorRT-RTX's lists of kernels."""
    if called(layer) != "convolution" or factors(layer)[1].target is DEQUANTIZE:
        return True
    given, (outputs, inputs, *taps) = arguments(layer), val(factors(layer)[1]).shape
    if given["transposed"] or not isinstance(groups := given["groups"], int):
        return False
    if format == "fp8":
        return groups == 1 and min(inputs, outputs) > 16 and math.prod(taps) <= 32
    return groups == 1 or inputs == outputs // groups == 1 or inputs % 4 == outputs // groups % 4 == 0


def _is_on_grid(node: fx.Node) -> bool:
    """Whether a tensor is quantized already. TensorRT moves Q/DQ past reshapes and max pooling."""
    while (moves(node) or called(node).startswith("max_pool")) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return node.target is FAKE_QUANTIZE


def with_activation(add: fx.Node) -> list[fx.Node]:
    """A sum and the activations after it. A pin on any of them leaves its residual unquantized."""
    return [add, *(user for user in add.users if is_pointwise(user) and len(user.all_input_nodes) == 1)]


def _residual(add: fx.Node, layers: set[fx.Node], weighted: set[fx.Node]) -> fx.Node | None:
    """The other operand of a sum that a convolution can absorb, if the sum is to be quantized in turn."""
    if not all(isinstance(operand, fx.Node) and floats(val(operand)) for operand in add.args):
        return None
    if not any(user in layers for node in with_activation(add) for user in node.users):
        return None
    for main, skip in (add.args, add.args[::-1]):
        absorbs = main in weighted and called(main) == "convolution" and len(main.users) == 1
        if absorbs and main is not skip and statically_known(val(main).numel() == val(skip).numel()):
            return skip if main in layers else None  # a pin only takes quantizers away
    return None


def quantize_activations(placement: Placement, histograms: dict[fx.Node, Histogram], format: str) -> None:
    """Each tensor is quantized once for each float dtype that its readers compute in."""
    for source, readers in placement.activations.items():
        made: dict[torch.dtype, fx.Node] = {}
        for reader in sorted(readers):
            dtype = compute_dtype(reader)
            if dtype not in made:
                with source.graph.inserting_before(reader):
                    settings = grid(histograms[source], format, dtype)
                    made[dtype] = emit(source.graph, reader, FAKE_QUANTIZE, source, *settings)
                meta.EXACT.set(made[dtype], None)
            reader.replace_input_with(source, made[dtype])


def grid(histogram: Histogram, format: str, dtype: torch.dtype) -> tuple[float, int, int, str]:
    """The arguments of `fake_quantize` for an activation."""
    top = LARGEST[format]
    # fp8's steps grow with the value, so clipping gains it nothing.
    clip = histogram.peak if format == "fp8" else histogram.threshold(top)
    return float(_representable(torch.tensor(clip / top), dtype)), -top - (format == "int8"), top, format


#: A weight's codes, their scales, the axis of those, and their format.
Codes = tuple[torch.Tensor, torch.Tensor, int, str]


def calibrated_int4(
    module: fx.GraphModule, layers: Sequence[fx.Node], samples: Sequence[Sequence[torch.Tensor]]
) -> dict[fx.Node, Codes]:
    """For each weight. In a deep model the last layer and the small ones get int8, which costs few bytes.

    In a language model those are the head, and the projections of grouped keys and values.
    """
    sizes = {layer: val(factors(layer)[1]).numel() for layer in layers}
    typical, found = statistics.median(sizes.values() or [0]), dict[fx.Node, Codes]()
    finer = {
        layer
        for layer in layers
        if len(layers) > _DEEP and (layer is layers[-1] or 2 * sizes[layer] < typical)
    }

    def quantize(layer: fx.Node, hessian: torch.Tensor, drift: torch.Tensor) -> torch.Tensor:
        weight, dtype, axis = factors(layer)[1], compute_dtype(layer), int(outputs_first(layer))
        if weight not in found and (layer in finer or len(hessian) % BLOCKS["int4"]):
            found[weight] = _codes(_finite(layer).float(), 1 - axis, "int8", dtype)
        elif weight not in found:
            rows = _finite(layer).float().movedim(axis, 1)
            rounded = gptq.round_weight(
                rows, hessian, drift, BLOCKS["int4"], lambda step: _representable(step, dtype)
            )
            codes, scales = (tensor.movedim(1, axis).contiguous() for tensor in rounded)
            found[weight] = spilled(codes), scales, axis, "int4"
        return DEQUANTIZE(*found[weight], torch.float32)

    gptq.in_step(module, samples, sizes, quantize)
    return found


def _finite(layer: fx.Node) -> torch.Tensor:
    if not (values := attribute(factors(layer)[1]).detach()).isfinite().all():
        raise InputError(f"A weight holds NaN or infinity, so it cannot be quantized {origin(layer)}")
    return values


def quantize_weights(layers: Iterable[fx.Node], format: str, rounded: Mapping[fx.Node, Codes]) -> None:
    """One scale for each output channel. In 4 bits, one for each block of its inputs.

    Weights that are not `rounded` already go to the nearest codes.
    """
    stored: dict[tuple[fx.Node, bool, torch.dtype], tuple[fx.Node, fx.Node, int, str]] = {}
    for layer in layers:
        weight, dtype, values = factors(layer)[1], compute_dtype(layer), _finite(layer)
        key = (weight, outputs_first(layer), dtype)
        with layer.graph.inserting_before(layer):
            if key not in stored:
                codes, scale, axis, used = rounded.get(weight) or _codes(
                    values.float(), 0 if outputs_first(layer) else 1, format, dtype
                )
                stored[key] = (*constants(layer.graph, weight.target, codes, scale), axis, used)
            made = emit(layer.graph, layer, DEQUANTIZE, *stored[key], values.dtype)
        meta.EXACT.set(made, values)
        layer.update_arg(traits(layer).factors[1], made)


def constants(
    graph: fx.Graph, stem: str, codes: torch.Tensor, scale: torch.Tensor
) -> tuple[fx.Node, fx.Node]:
    """The first two arguments of `dequantize`."""
    return emit_constant(graph, f"{stem}_codes", codes), emit_constant(graph, f"{stem}_scale", scale.double())


def _codes(weight: torch.Tensor, axis: int, format: str, dtype: torch.dtype) -> Codes:
    if format in BLOCKS and weight.shape[1 - axis] % BLOCKS[format] == 0:
        axis = 1 - axis
        peaks = weight.abs().unflatten(axis, (-1, BLOCKS[format])).amax(axis + 1)
    else:
        format = {"int4": "int8", "fp4": "fp8"}.get(format, format)
        peaks = weight.abs().movedim(axis, 0).flatten(1).amax(1)
    top = LARGEST[format]
    scale = _representable(peaks / top, dtype)
    if format == "fp4":  # whose scales are themselves stored in fp8
        unit = scale_of_scales(peaks / top)
        scale = (peaks / top / unit).clamp(min=2**-9).to(torch.float8_e4m3fn).float() * unit
    codes = to_codes(weight / spread(scale, weight.shape, axis), -top, top, format)
    return spilled(codes if format.startswith("fp") else codes.to(torch.int8)), scale, axis, format


def _representable(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The next positive value of `dtype`, so that a scale is the same number in the graph and the engine."""
    nearest = torch.where(scale > 0, scale, 1).to(dtype)
    return torch.where(nearest.float() < scale, nearest.nextafter(nearest + torch.inf), nearest).float()
