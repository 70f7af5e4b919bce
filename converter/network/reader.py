"""Read an `INetworkDefinition` back from TensorRT."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from ..core.aliases import Raw, TrtObject
from .data import DTYPE_NAMES, Attribute, Layer, Network, Weights, Wire, topological
from .layer_types import ATTRIBUTES, REGIONS, REPLACED, WEIGHTS
from .memory import SharedMemory


def read(network: TrtObject, trt: TrtObject, memory: Iterable[Raw] = ()) -> Network:
    """Turn a network of the TensorRT module `trt` into plain data that outlives it.

    Weights that lie in one of the CPU tensors in `memory` share its storage. Others are copied.
    """
    reader = _Reader(trt, SharedMemory(memory))
    inputs = [reader.wire(network.get_input(i)) for i in range(network.num_inputs)]
    layers = [reader.layer(network.get_layer(i), i) for i in range(network.num_layers)]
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
        #: Weights that several layers share are one object, so that they stay shared in any copy.
        self._weights: dict[tuple[str, int, int], Weights] = {}

    def wire(self, tensor: TrtObject) -> Wire:
        if tensor not in self._wires:
            shape = attribute_of(tensor, "shape")
            dims = None if shape is None else tuple(shape)
            self._wires[tensor] = Wire(tensor.name, DTYPE_NAMES[_name(tensor.dtype)], dims)
        return self._wires[tensor]

    def layer(self, native: TrtObject, number: int) -> Layer:
        kind = _name(self._trt.ILayer.type.__get__(native))  # Activations and pools hide `.type`.
        tensors = (native.get_input(i) for i in range(native.num_inputs))
        inputs = [None if tensor is None else self.wire(tensor) for tensor in tensors]
        outputs = [self.wire(native.get_output(i)) for i in range(native.num_outputs)]
        layer = Layer(kind, native.name, inputs, outputs, number=number)
        if kind in ATTRIBUTES:
            bare = native.__class__
            native.__class__ = getattr(self._trt, ATTRIBUTES[kind][0])
            try:
                self._describe(layer, native)
            finally:
                native.__class__ = bare
        return layer

    def _describe(self, layer: Layer, native: TrtObject) -> None:
        kind = layer.kind
        connected = {index for index, wire in enumerate(layer.inputs) if wire is not None}
        for name in ATTRIBUTES[kind][1].split():
            replaced = REPLACED.get(kind, {}).get(name) in connected
            layer.attributes[name] = None if replaced else attribute_of(native, name)
        for role in WEIGHTS.get(kind, ()):
            found = self._memory.weights(getattr(native, role))
            key = found.dtype, found.count, found.data.ctypes.data
            layer.weights[role] = self._weights.setdefault(key, found)
        if kind in REGIONS:
            layer.region = self._regions.setdefault(getattr(native, REGIONS[kind]), len(self._regions))
        elif kind == "RESIZE":
            scaled = 1 not in connected and layer["shape"] is None
            layer.attributes["scales"] = list(native.scales) if scaled else None
        elif kind == "ATTENTION_INPUT":
            layer.name = native.attention.name
            layer.attributes = _attention(native.attention)


def _attention(attention: TrtObject) -> dict[str, Attribute]:
    names = ("norm_op", "causal_kind", "query_form", "key_value_form")
    attributes = {name: attribute_of(attention, name) for name in names}
    attributes["decomposable"] = attention.decomposable
    if attributes["causal_kind"] is None:
        attributes["causal_kind"] = "UPPER_LEFT" if attention.causal else "NONE"
    if attention.normalization_quantize_scale is not None:
        attributes["quantize_to"] = DTYPE_NAMES[attention.normalization_quantize_to_type.name]
    return attributes


@functools.lru_cache(maxsize=None, typed=True)
def _name(member: TrtObject) -> str:
    """The bindings search an enumeration for a member's name each time."""
    return member.name


def attribute_of(owner: TrtObject, name: str) -> Attribute:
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
