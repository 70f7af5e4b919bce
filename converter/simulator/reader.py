"""Read an `INetworkDefinition` back from TensorRT."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from ..core.aliases import TrtObject
from . import dtypes
from .memory import SharedMemory
from .network import Attribute, Layer, Network, Wire, topological

_WINDOW = "stride_nd pre_padding post_padding padding_mode"
_CONVOLUTION = f"{_WINDOW} kernel_size_nd num_output_maps dilation_nd num_groups"

#: For each layer type that has any: its class in the bindings, and its attributes.
_ATTRIBUTES = {
    "ACTIVATION": ("IActivationLayer", "type alpha beta"),
    "ASSERTION": ("IAssertionLayer", "message"),
    "ATTENTION_INPUT": ("IAttentionInputLayer", ""),
    "CONCATENATION": ("IConcatenationLayer", "axis"),
    "CONDITION": ("IConditionLayer", ""),
    "CONDITIONAL_INPUT": ("IIfConditionalInputLayer", ""),
    "CONDITIONAL_OUTPUT": ("IIfConditionalOutputLayer", ""),
    "CONSTANT": ("IConstantLayer", "shape"),
    "CONVOLUTION": ("IConvolutionLayer", _CONVOLUTION),
    "CUMULATIVE": ("ICumulativeLayer", "op exclusive reverse"),
    "DECONVOLUTION": ("IDeconvolutionLayer", _CONVOLUTION),
    "DEQUANTIZE": ("IDequantizeLayer", "axis block_shape"),
    "EINSUM": ("IEinsumLayer", "equation"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "FILL": ("IFillLayer", "operation shape alpha beta"),
    "GATHER": ("IGatherLayer", "mode axis num_elementwise_dims"),
    "GRID_SAMPLE": ("IGridSampleLayer", "interpolation_mode align_corners sample_mode"),
    "ITERATOR": ("IIteratorLayer", "axis reverse"),
    "KV_CACHE_UPDATE": ("IKVCacheUpdateLayer", "cache_mode update_form"),
    "LOOP_OUTPUT": ("ILoopOutputLayer", "kind axis"),
    "LRN": ("ILRNLayer", "window_size alpha beta k"),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", "op0 op1"),
    "NMS": ("INMSLayer", "bounding_box_format topk_box_limit"),
    "NORMALIZATION": ("INormalizationLayer", "axes epsilon num_groups is_v2"),
    "ONE_HOT": ("IOneHotLayer", "axis"),
    "PADDING": ("IPaddingLayer", "pre_padding_nd post_padding_nd"),
    "POOLING": (
        "IPoolingLayer",
        f"{_WINDOW} type window_size_nd blend_factor average_count_excludes_padding",
    ),
    "QUANTIZE": ("IQuantizeLayer", "axis block_shape"),
    "RECURRENCE": ("IRecurrenceLayer", ""),
    "REDUCE": ("IReduceLayer", "op axes keep_dims"),
    "RESIZE": (
        "IResizeLayer",
        "shape resize_mode coordinate_transformation selector_for_single_pixel nearest_rounding "
        "cubic_coeff exclude_outside",
    ),
    "REVERSE_SEQUENCE": ("IReverseSequenceLayer", "batch_axis sequence_axis"),
    "ROTARY_EMBEDDING": ("IRotaryEmbeddingLayer", "interleaved rotary_embedding_dim"),
    "SCALE": ("IScaleLayer", "mode channel_axis"),
    "SCATTER": ("IScatterLayer", "mode axis"),
    "SHUFFLE": ("IShuffleLayer", "first_transpose reshape_dims second_transpose zero_is_placeholder"),
    "SLICE": ("ISliceLayer", "mode start shape stride axes"),
    "SOFTMAX": ("ISoftMaxLayer", "axes"),
    "TOPK": ("ITopKLayer", "op k axes"),
    "TRIP_LIMIT": ("ITripLimitLayer", "kind"),
    "UNARY": ("IUnaryLayer", "op"),
}

#: Attributes that the input of this index replaces. Reading one of them then logs an error.
_REPLACED = {
    "FILL": {"shape": 0, "alpha": 1, "beta": 2},
    "RESIZE": {"shape": 1},
    "SHUFFLE": {"reshape_dims": 1},
    "SLICE": {"start": 1, "shape": 2, "stride": 3, "axes": 5},
    "TOPK": {"k": 1},
}

_WEIGHTS = {
    "CONSTANT": ("weights",),
    "CONVOLUTION": ("kernel", "bias"),
    "DECONVOLUTION": ("kernel", "bias"),
    "SCALE": ("shift", "scale", "power"),
}

_REGIONS = dict.fromkeys(("TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT"), "loop")
_REGIONS |= dict.fromkeys(("CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT"), "conditional")


def read(network: TrtObject, trt: TrtObject, memory: Iterable[torch.Tensor] = ()) -> Network:
    """Turn a network of the TensorRT module `trt` into plain data that outlives it.

    Weights that lie in one of the CPU tensors in `memory` share its storage. Others are copied.
    """
    reader = _Reader(trt, SharedMemory(memory))
    inputs = [reader.wire(network.get_input(i)) for i in range(network.num_inputs)]
    layers = [reader.layer(network.get_layer(i)) for i in range(network.num_layers)]
    outputs = [reader.wire(network.get_output(i)) for i in range(network.num_outputs)]
    makers = {wire: layer for layer in layers for wire in layer.outputs}

    def needs(layer: Layer) -> list[Layer]:
        wires = layer.sources[:1] if layer.kind == "RECURRENCE" else layer.sources
        return [makers[wire] for wire in wires if wire in makers]

    return Network(inputs, outputs, topological(layers, needs), _named_axes(network))


def _named_axes(network: TrtObject) -> dict[str, list[tuple[str, int]]]:
    groups: dict[str, list[tuple[str, int]]] = {}
    for tensor in map(network.get_input, range(network.num_inputs)):
        for axis in range(len(tensor.shape)):
            if name := tensor.get_dimension_name(axis):
                groups.setdefault(name, []).append((tensor.name, axis))
    return groups


class _Reader:
    def __init__(self, trt: TrtObject, memory: SharedMemory) -> None:
        self._trt = trt
        self._memory = memory
        # The bindings give one Python object for each C++ object as long as that Python object
        # lives. These keys keep them alive.
        self._wires: dict[TrtObject, Wire] = {}
        self._regions: dict[TrtObject, int] = {}

    def wire(self, tensor: TrtObject) -> Wire:
        if tensor not in self._wires:
            shape = _attribute(tensor, "shape")
            dims = None if shape is None else tuple(shape)
            self._wires[tensor] = Wire(tensor.name, dtypes.NAMES[_name(tensor.dtype)], dims)
        return self._wires[tensor]

    def layer(self, native: TrtObject) -> Layer:
        kind = _name(self._trt.ILayer.type.__get__(native))  # Activations and pools hide `.type`.
        tensors = (native.get_input(i) for i in range(native.num_inputs))
        inputs = [None if tensor is None else self.wire(tensor) for tensor in tensors]
        outputs = [self.wire(native.get_output(i)) for i in range(native.num_outputs)]
        layer = Layer(kind, native.name, inputs, outputs)
        if kind in _ATTRIBUTES:
            bare = native.__class__
            native.__class__ = getattr(self._trt, _ATTRIBUTES[kind][0])
            try:
                self._describe(layer, native)
            finally:
                native.__class__ = bare
        return layer

    def _describe(self, layer: Layer, native: TrtObject) -> None:
        kind = layer.kind
        connected = {index for index, wire in enumerate(layer.inputs) if wire is not None}
        for name in _ATTRIBUTES[kind][1].split():
            replaced = _REPLACED.get(kind, {}).get(name) in connected
            layer.attributes[name] = None if replaced else _attribute(native, name)
        for role in _WEIGHTS.get(kind, ()):
            layer.weights[role] = self._memory.weights(getattr(native, role))
        if kind in _REGIONS:
            layer.region = self._regions.setdefault(getattr(native, _REGIONS[kind]), len(self._regions))
        elif kind == "RESIZE":
            scaled = 1 not in connected and layer["shape"] is None
            layer.attributes["scales"] = list(native.scales) if scaled else None
        elif kind == "ATTENTION_INPUT":
            layer.name = native.attention.name
            layer.attributes = _attention(native.attention)


def _attention(attention: TrtObject) -> dict[str, Attribute]:
    names = ("norm_op", "causal_kind", "query_form", "key_value_form")
    attributes = {name: _attribute(attention, name) for name in names}
    if attributes["causal_kind"] is None:
        attributes["causal_kind"] = "UPPER_LEFT" if attention.causal else "NONE"
    if attention.normalization_quantize_scale is not None:
        attributes["quantize_to"] = dtypes.NAMES[attention.normalization_quantize_to_type.name]
    return attributes


@functools.lru_cache(maxsize=None, typed=True)
def _name(member: TrtObject) -> str:
    """The bindings search an enumeration for a member's name each time."""
    return member.name


def _attribute(owner: TrtObject, name: str) -> Attribute:
    """An attribute as JSON data. None if it is unset, or newer than this release of TensorRT."""
    try:
        value = getattr(owner, name)
        if value is None or isinstance(value, (int, float, str)):
            return value
        if hasattr(type(value), "name"):
            return _name(value)
        # Indexing, because iterating ends in a C++ exception, which costs more than all the rest.
        return [value[i] for i in range(len(value))]
    except (AttributeError, ValueError, RuntimeError):  # Unset dimensions have a length of -1, or raise.
        return None
