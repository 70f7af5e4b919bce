"""Turn a model's own fake-quantization into Q/DQ with the same scales."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import fx

from ...capture import Capture
from ...core.errors import InputError, warn
from ...core.options import Options
from ...ir.graph import (
    arguments,
    attribute,
    copy_module,
    emit,
    emit_constant,
    finish,
    is_constant,
    op_name,
    origin,
    val,
)
from ...ir.ops.stored_weights import NEAREST_CODES, SCALED_CODES, over_blocks
from .ops import DEQUANTIZE, FAKE_QUANTIZE, LARGEST, spread, to_codes
from .quantize import constants

_FAKE = ("aten.fake_quantize_per_tensor_affine", "aten.fake_quantize_per_channel_affine")
#: The form that torchao's pt2e flow leaves: pairs of operators, with the weights stored as integers.
_QUANTIZE = ("quantized_decomposed.quantize_per_tensor", "quantized_decomposed.quantize_per_channel")
_DEQUANTIZE = ("quantized_decomposed.dequantize_per_tensor", "quantized_decomposed.dequantize_per_channel")
#: What capture makes of torchao's tensor subclasses.
_STORED = (str(SCALED_CODES.overloadpacket), str(NEAREST_CODES.overloadpacket))
#: What each of Model Optimizer's quantizers calls.
_MODELOPT = "tensorrt.quantize_op"


def adopt_quantization(captured: Capture, options: Options) -> Capture:
    return dataclasses.replace(captured, graph=adopt(captured.graph))


def adopt(module: fx.GraphModule) -> fx.GraphModule:
    """`module` must have had its constants folded."""
    if not any(op_name(node) in (*_FAKE, *_DEQUANTIZE, *_STORED, _MODELOPT) for node in module.graph.nodes):
        return module
    module, inexact = copy_module(module), []
    for node in list(module.graph.nodes):
        if op_name(node) in _STORED:
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(_stored(node))
        elif op_name(node) == _MODELOPT:
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(_modelopt(node))
        elif op_name(node) in (*_FAKE, *_DEQUANTIZE) and (found := _read(node)):
            source, scale, zero, _, low, high = found
            if not (scale > 0).all() or not scale.isfinite().all():
                raise InputError(f"A quantization scale is not a positive number {origin(node)}")
            fits = low - zero.max() >= -128 and high - zero.min() <= 127
            with module.graph.inserting_before(node):
                if is_constant(source):
                    made = _weight(node, *found)
                    fits = made.target is DEQUANTIZE
                elif scale.numel() == 1:
                    ends = (low - int(zero), high - int(zero))
                    made = emit(module.graph, node, FAKE_QUANTIZE, source, float(scale), *ends, "int8")
                else:
                    continue
            node.replace_all_uses_with(made)
            inexact += [] if fits else [node]
    if inexact:
        warn(
            f"{len(inexact)} of the model's quantizers have a zero point or a range that TensorRT's int8 "
            f"lacks, the first {origin(inexact[0])}\nThey are computed exactly, but in floats, which gains "
            "no speed. Quantize symmetrically, from -128 to 127."
        )
    return finish(module)


def _stored(node: fx.Node) -> fx.Node:
    graph, source = node.graph, node.args[0]
    if node.target is NEAREST_CODES:
        top, format = LARGEST[node.args[1]], node.args[1]
        return emit(graph, node, FAKE_QUANTIZE, source, 1.0, -top - (format == "int8"), top, format)
    (codes, scale), (format, dtype) = map(attribute, node.args[:2]), node.args[2:]
    block = codes.shape[-1] // scale.shape[-1]
    if format == "int4" and codes.ndim == 2 and block % 64 == 0:  # TensorRT takes blocks of 64 and 128
        scale = over_blocks(scale, torch.Size([len(codes), codes.shape[1] // math.gcd(block, 128)]))
        return emit(graph, node, DEQUANTIZE, *constants(graph, source.target, codes, scale), 1, format, dtype)
    # Otherwise each block becomes a row, which has a scale of its own.
    rows = codes if scale.shape[1:].numel() == 1 else codes.reshape(-1, block)
    scale = over_blocks(
        scale, scale.shape if rows is codes else torch.Size([*codes.shape[:-1], scale.shape[-1]])
    )
    scale = scale.flatten().repeat_interleave(len(rows) // scale.numel())
    format = "int8" if format == "int4" and rows.numel() % 2 else format
    made = emit(graph, node, DEQUANTIZE, *constants(graph, source.target, rows, scale), 0, format, dtype)
    return made if rows is codes else emit(graph, node, torch.ops.aten.reshape.default, made, [*codes.shape])


def _modelopt(node: fx.Node) -> fx.Node:
    """Its grid is given by `amax`, the value of the largest code. The node itself if that is not fixed."""
    given, source = arguments(node), node.args[0]
    format = {0: "int8", 4: "fp8"}.get(given["exponent_bits"])
    if not is_constant(given["amax"]) or format is None:
        return node
    top = LARGEST[format] if format == "fp8" else 2 ** (given["num_bits"] - 1 + given["unsigned"]) - 1
    low = 0 if given["unsigned"] else -top if given["narrow_range"] or format == "fp8" else -top - 1
    amax = attribute(given["amax"]).detach().float()
    scale = amax.where(amax > 0, 1) / top
    if not is_constant(source):
        fits = scale.numel() == 1 and amax > 2**-24
        return emit(node.graph, node, FAKE_QUANTIZE, source, float(scale), low, top, format) if fits else node
    values = node.target(attribute(source).detach(), amax, *node.args[2:], **node.kwargs)
    axes = [axis for axis, size in enumerate(scale.shape, values.ndim - scale.ndim) if size > 1] or [0]
    if values.ndim < 2 or axes[1:] or (format == "int8" and top > 127):
        return emit_constant(node.graph, source.target, values)
    codes = to_codes(values.float() / scale, low, top, format)
    stored = constants(
        node.graph, source.target, codes.char() if format == "int8" else codes, scale.flatten()
    )
    return emit(node.graph, node, DEQUANTIZE, *stored, axes[0], format, values.dtype)


def _settings(node: fx.Node) -> tuple[torch.Tensor, torch.Tensor, int, int, int] | None:
    """A quantizer's scale, zero point, axis and range, if they are fixed."""
    given = arguments(node)
    scale, zero = given.get("scale", given.get("scales")), given.get("zero_point", given.get("zero_points"))
    if any(isinstance(part, fx.Node) and not is_constant(part) for part in (scale, zero)):
        return None
    scale, zero = (
        torch.as_tensor(attribute(x) if is_constant(x) else x or 0).detach() for x in (scale, zero)
    )
    if not torch.equal(zero.float(), zero.float().round()):
        return None
    return (
        scale.float().flatten(),
        zero.long().flatten(),
        given.get("axis", 0),
        given["quant_min"],
        given["quant_max"],
    )


def _read(node: fx.Node) -> tuple[fx.Node, torch.Tensor, torch.Tensor, int, int, int] | None:
    """What a node quantizes, then its settings."""
    source, settings = node.args[0], _settings(node)
    if settings is None:
        return None
    if op_name(node) in _DEQUANTIZE:
        if val(source).is_floating_point():
            return None
        if not is_constant(source):
            theirs = _settings(source) if op_name(source) in _QUANTIZE else None
            if not theirs or not all(map(torch.equal, theirs[:2], settings[:2])):
                return None
            source, settings = source.args[0], theirs
    return (
        (source, *settings)
        if not val(source).is_floating_point() or val(source).dtype == val(node).dtype
        else None
    )


def _weight(
    node: fx.Node, source: fx.Node, scale: torch.Tensor, zero: torch.Tensor, axis: int, low: int, high: int
) -> fx.Node:
    values, dtype = attribute(source).detach(), val(node).dtype
    axis %= max(values.ndim, 1)
    steps, zeros = spread(scale, values.shape, axis), spread(zero, values.shape, axis)
    if values.is_floating_point():  # PyTorch multiplies by the reciprocal, which decides the ties
        values = ((values.float() * (1 / steps)).round() + zeros).clamp(low, high)
    codes = (values.long() - zeros).reshape(values.shape)
    if codes.ndim < 2 or codes.min() < -128 or codes.max() > 127:
        return emit_constant(node.graph, source.target, (codes * steps).reshape(codes.shape).to(dtype))
    stored = constants(node.graph, source.target, codes.to(torch.int8), scale)
    return emit(node.graph, node, DEQUANTIZE, *stored, axis, "int8", dtype)
