"""Write a network into an `INetworkDefinition`: the inverse of `reader.py`.

Each layer is added with the arguments that its `add_` function needs. Its other inputs and attributes are
then set, where they differ from what the new layer has. An attribute that an older TensorRT lacks is left
out: lowering for that version has not changed it.
"""

from __future__ import annotations

from collections.abc import Callable

from ..core.aliases import TrtObject
from ..core.errors import BuildError
from .data import DTYPE_NAMES, Attribute, Layer, Network, Wire
from .layer_types import REGIONS
from .reader import attribute_of

#: For each type of layer: its `add_` function, how many inputs that takes, and its further arguments. Those
#: are attributes, each after the name of its enumeration if it has one, or weights, or the result's dtype.
_ADDED = {
    "ACTIVATION": "activation 1 ActivationType:type",
    "ASSERTION": "assertion 1 message",
    "CAST": "cast 1 dtype",
    "CONSTANT": "constant 0 shape weights",
    "CONVOLUTION": "convolution_nd 1 num_output_maps kernel_size_nd kernel bias",
    "CUMULATIVE": "cumulative 2 CumulativeOperation:op exclusive reverse",
    "DECONVOLUTION": "deconvolution_nd 1 num_output_maps kernel_size_nd kernel bias",
    "DEQUANTIZE": "dequantize 2 dtype",
    "ELEMENTWISE": "elementwise 2 ElementWiseOperation:op",
    "FILL": "fill 0 shape FillOperation:operation dtype",
    "GATHER": "gather_v2 2 GatherMode:mode",
    "GRID_SAMPLE": "grid_sample 2",
    "IDENTITY": "identity 1",
    "KV_CACHE_UPDATE": "kv_cache_update 3 KVCacheMode:cache_mode",
    "LRN": "lrn 1 window_size alpha beta k",
    "NMS": "nms 3",
    "NON_ZERO": "non_zero 1",
    "ONE_HOT": "one_hot 3 axis",
    "PADDING": "padding_nd 1 pre_padding_nd post_padding_nd",
    "PARAMETRIC_RELU": "parametric_relu 2",
    "POOLING": "pooling_nd 1 PoolingType:type window_size_nd",
    "QUANTIZE": "quantize 2 dtype",
    "RAGGED_SOFTMAX": "ragged_softmax 2",
    "REDUCE": "reduce 1 ReduceOperation:op axes keep_dims",
    "RESIZE": "resize 1",
    "REVERSE_SEQUENCE": "reverse_sequence 2",
    "ROTARY_EMBEDDING": "rotary_embedding 3 interleaved rotary_embedding_dim",
    "SCALE": "scale_nd 1 ScaleMode:mode shift scale power channel_axis",
    "SCATTER": "scatter 3 ScatterMode:mode",
    "SELECT": "select 3",
    "SHAPE": "shape 1",
    "SHUFFLE": "shuffle 1",
    "SLICE": "slice 1 start shape stride",
    "SOFTMAX": "softmax 1",
    "SQUEEZE": "squeeze 2",
    "TOPK": "topk 1 TopKOperation:op k axes",
    "UNARY": "unary 1 UnaryOperation:op",
    "UNSQUEEZE": "unsqueeze 2",
}
#: These take their arguments in another order, or belong to something else than the network.
_SPECIAL = {
    "ATTENTION_INPUT",
    "ATTENTION_OUTPUT",
    "CONCATENATION",
    "EINSUM",
    "MATRIX_MULTIPLY",
    "NORMALIZATION",
}
_TYPES = {ours: theirs for theirs, ours in DTYPE_NAMES.items()}
#: Attributes that only describe a layer, or that its `add_` function has settled.
_FIXED = ("is_v2", "quantize_to", "causal_kind")


def unwritable(network: Network) -> list[str]:
    """The layer types in `network` that are not wholly data, such as plugins."""
    return sorted({layer.kind for layer in network.layers} - {*_ADDED, *_SPECIAL, *REGIONS})


def write(network: Network, native: TrtObject, trt: TrtObject) -> dict[Layer, int]:
    """Add `network` to the empty `native`, and give the index of each layer there.

    TensorRT keeps pointers to the weights, so `network` must outlive the build.
    """
    writer = _Writer(native, trt)
    for wire in network.inputs:
        writer.tensors[wire] = native.add_input(wire.name, writer.dtype(wire.dtype), wire.shape)
    by_name = {wire.name: writer.tensors[wire] for wire in network.inputs}
    for label, axes in network.named_axes.items():
        for name, axis in axes:
            by_name[name].set_dimension_name(axis, label)
    indices = {layer: writer.add(layer) for layer in network.layers}
    # TensorRT infers types when it is asked, and can go round in a circle once a loop is closed.
    for tensor in writer.tensors.values() if writer.recurrences else ():
        tensor.dtype  # noqa: B018
    for layer, made in writer.recurrences:
        made.set_input(1, writer.tensors[layer.sources[1]])
    for wire in network.outputs:
        writer.tensors[wire].name = wire.name
        native.mark_output(writer.tensors[wire])
    return indices


class _Writer:
    def __init__(self, native: TrtObject, trt: TrtObject) -> None:
        self._native, self._trt = native, trt
        self.tensors: dict[Wire, TrtObject] = {}
        #: Their next values are computed later in the network.
        self.recurrences: list[tuple[Layer, TrtObject]] = []
        self._regions: dict[int | None, TrtObject] = {}

    def dtype(self, name: str) -> TrtObject:
        return getattr(self._trt.DataType, _TYPES[name])

    def add(self, layer: Layer) -> int:
        index = self._native.num_layers
        inputs = [self.tensors.get(wire) if wire else None for wire in layer.inputs]
        if layer.kind == "ATTENTION_OUTPUT":  # TensorRT has added it with its input layer
            self.tensors[layer.outputs[0]] = inputs[0]
            return index - 1
        try:
            made, taken = self._create(layer, inputs)
            if made is None:
                raise ValueError("its arguments were refused")
            for place in range(taken, len(inputs)):
                if inputs[place] is not None:
                    made.set_input(place, inputs[place])
            self._set_attributes(layer, made)
        except (AttributeError, TypeError, ValueError) as error:
            raise BuildError(
                f"TensorRT {self._trt.__version__} cannot hold {layer.name!r} ({layer.kind}): {error}"
            ) from None
        made.name = layer.name
        self.tensors.update({wire: made.get_output(place) for place, wire in enumerate(layer.outputs)})
        return index

    def _create(self, layer: Layer, inputs: list[TrtObject]) -> tuple[TrtObject, int]:
        """The new layer, and how many of the inputs it has already."""
        native, trt, kind = self._native, self._trt, layer.kind
        if kind in _ADDED:
            function, count, *names = _ADDED[kind].split()
            arguments = [self._argument(layer, name) for name in names]
            return getattr(native, f"add_{function}")(*inputs[: int(count)], *arguments), int(count)
        if kind in REGIONS:
            return self._boundary(layer, inputs)
        if kind == "CONCATENATION":
            return native.add_concatenation(inputs), len(inputs)
        if kind == "EINSUM":
            return native.add_einsum(inputs, layer["equation"]), len(inputs)
        if kind == "MATRIX_MULTIPLY":
            left, right = (getattr(trt.MatrixOperation, layer[name]) for name in ("op0", "op1"))
            return native.add_matrix_multiply(inputs[0], left, inputs[1], right), 2
        if kind == "NORMALIZATION":
            add = native.add_normalization_v2 if layer["is_v2"] else native.add_normalization
            return add(*inputs, layer["axes"]), 3
        return self._attention(layer, inputs), len(inputs)

    def _argument(self, layer: Layer, name: str) -> TrtObject:
        enumeration, _, name = name.rpartition(":")
        if name == "dtype":
            return self.dtype(layer.outputs[0].dtype)
        if name in layer.weights:
            weights = layer.weights[name]
            where = (weights.data.ctypes.data, weights.count) if weights.count else ()
            return self._trt.Weights(self.dtype(weights.dtype), *where)
        if enumeration:
            return getattr(getattr(self._trt, enumeration), layer[name])
        if layer[name] is None:  # an input takes its place
            return (
                1 if name == "k" else [0] if layer.kind == "FILL" else [0] * len(layer.outputs[0].shape or ())
            )
        return layer[name]

    def _boundary(self, layer: Layer, inputs: list[TrtObject]) -> tuple[TrtObject, int]:
        native, trt, kind = self._native, self._trt, layer.kind
        if layer.region not in self._regions:
            self._regions[layer.region] = (
                native.add_loop() if REGIONS[kind] == "loop" else native.add_if_conditional()
            )
        region, first = self._regions[layer.region], inputs[0]
        adders: dict[str, Callable[[], TrtObject]] = {
            "TRIP_LIMIT": lambda: region.add_trip_limit(first, getattr(trt.TripLimit, layer["kind"])),
            "RECURRENCE": lambda: region.add_recurrence(first),
            "ITERATOR": lambda: region.add_iterator(first, layer["axis"], layer["reverse"]),
            "LOOP_OUTPUT": lambda: region.add_loop_output(first, getattr(trt.LoopOutput, layer["kind"])),
            "CONDITION": lambda: region.set_condition(first),
            "CONDITIONAL_INPUT": lambda: region.add_input(first),
            "CONDITIONAL_OUTPUT": lambda: region.add_output(*inputs),
        }
        made = adders[kind]()
        if kind == "RECURRENCE":
            self.recurrences.append((layer, made))
        return made, 1 if kind == "LOOP_OUTPUT" else 2

    def _attention(self, layer: Layer, inputs: list[TrtObject]) -> TrtObject:
        native, trt = self._native, self._trt
        norm = getattr(trt.AttentionNormalizationOp, layer["norm_op"])
        if hasattr(native, "add_attention_v2"):
            made = native.add_attention_v2(
                *inputs[:3], norm, getattr(trt.CausalMaskKind, layer["causal_kind"])
            )
        else:
            made = native.add_attention(*inputs[:3], norm, layer["causal_kind"] != "NONE")
        optional = ("mask", "normalization_quantize_scale", "query_lengths", "key_value_lengths")
        for name, tensor in zip(optional, inputs[3:]):
            if tensor is not None:
                setattr(made, name, tensor)
        if "quantize_to" in layer.attributes:
            made.normalization_quantize_to_type = self.dtype(layer["quantize_to"])
        return made

    def _set_attributes(self, layer: Layer, made: TrtObject) -> None:
        for name, value in layer.attributes.items():
            if value is None or name in _FIXED or (name == "scales" and not value):
                continue
            if hasattr(type(made), name) and (name == "scales" or attribute_of(made, name) != value):
                setattr(made, name, self._value(made, name, value))

    def _value(self, made: TrtObject, name: str, value: Attribute) -> TrtObject:
        if isinstance(value, str) and not isinstance(present := getattr(made, name), str):
            return getattr(type(present), value)
        return self._trt.Permutation(value) if name.endswith("_transpose") else value
