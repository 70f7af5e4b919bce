"""Reads the builder's list of an engine's kernels, and ties each to the model's modules and lines.

TensorRT ends its verbose log with a line for each step of the engine, even with no GPU:

    Name: __myl_AddRelu_myl0_3, LayerType: kgen, Inputs: [ { Name: x, Dimensions: [-1,64], Datatype: Half }],
    Constants: [], Outputs: [ { ... }], TacticName: ..., StreamId: 0, Metadata: [7: fc/linear][8: relu]

`Metadata` joins that of the layers which were fused into the step, and `label_layers` puts each layer's
number there. A dynamic size is listed as -1, so its value is taken from the tensors of those layers.
"""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..core.aliases import TrtObject
from ..core.kernels import Kernel

Shape = tuple[int, ...]

_STEP = re.compile(
    r"^Name: (.*?), LayerType: (\w+), (.*?)(?=^Name: |^I/O Tensors:|^Bindings:|\Z)", re.M | re.S
)
_TENSOR = re.compile(
    r"\{ Name: (.*?), (?:Location: \w+, )?Dimensions: \[([-\d,]*)\],.*?Datatype: ([^,}]*)", re.S
)
#: Standard TensorRT lists the weights of a convolution apart from its inputs.
_WEIGHTS = re.compile(r'\{"Type": "(\w+)", "Count": (\d+)\}')
_LAYER_NUMBER = re.compile(r"(?:^|[\x1e\x1f])\[(\d+): ")
_JUMP = re.compile(r"JumpTarget\w*: (.*?)(?=, )")

#: These steps launch nothing: they order streams, work out shapes, or steer loops and conditionals.
_NO_LAUNCH = ("signal", "wait", "shape_call", "jmp", "cjmp", "NoOp", "Constant", "entry", "exit")
#: Each type as either flavour writes it, with torch's name and its bits.
_TYPES = (
    ("bfloat16|bf16", "bfloat16", 16),
    ("half|fp16", "float16", 16),
    ("fp8|e4m3|e8m0", "float8", 8),
    ("fp4|e2m1", "float4", 4),
    ("int64", "int64", 64),
    ("int32", "int32", 32),
    ("uint8", "uint8", 8),
    ("int8", "int8", 8),
    ("int4", "int4", 4),
    ("bool", "bool", 8),
)
_MATRIX_LAYERS = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "ATTENTION_INPUT")


class LayerOrigin(Protocol):
    """Where in the model a layer comes from."""

    @property
    def module(self) -> str: ...

    @property
    def place(self) -> str: ...


@dataclass(frozen=True)
class InModule:
    module: str
    place: str = ""


def label_layers(network: TrtObject, trt: TrtObject, numbers: Mapping[int, int] | None = None) -> None:
    """With `numbers`, a layer is listed by its index in another copy of the network."""
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        layer.metadata = label = f"[{(numbers or {}).get(index, index)}: {layer.name[-200:]}]"
        if trt.ILayer.type.__get__(layer) == getattr(trt.LayerType, "ATTENTION_INPUT", None):
            _as(trt.IAttentionInputLayer, layer, "attention").metadata = label


def _as(kind: type, layer: TrtObject, attribute: str) -> TrtObject:
    """An attribute that only this subclass of `ILayer` has."""
    bare, layer.__class__ = layer.__class__, kind
    try:
        return getattr(layer, attribute)
    finally:
        layer.__class__ = bare


@dataclass(frozen=True)
class _Tensor:
    name: str
    dims: Shape
    dtype: str
    bits: int


@dataclass(frozen=True)
class _Listed:
    name: str
    kind: str
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    layers: list[int]
    jumps_to: list[str]
    has_tactic: bool

    @property
    def launches(self) -> bool:
        """A loop's counters are single numbers, which the host computes with no tactic."""
        on_host = not self.has_tactic and all(t.dims in ((), (1,)) for t in (*self.inputs, *self.outputs))
        return self.kind not in _NO_LAUNCH and (self.kind in ("copy", "kgen") or not on_host)


@functools.cache
def _type(text: str) -> tuple[str, int]:
    return next(
        ((name, bits) for words, name, bits in _TYPES if re.search(words, text, re.I)), ("float32", 32)
    )


def _tensors(text: str) -> list[_Tensor]:
    found = _TENSOR.findall(text)
    return [_Tensor(name, tuple(map(int, re.findall(r"-?\d+", dims))), *_type(t)) for name, dims, t in found]


def _steps(listing: str) -> Iterator[_Listed]:
    for name, kind, rest in _STEP.findall(listing):
        rest, _, metadata = rest.partition(", Metadata: ")
        taken, _, given = rest.partition(", Outputs: ")
        weights = [_Tensor("", (int(count),), *_type(dtype)) for dtype, count in _WEIGHTS.findall(given)]
        layers = list(map(int, _LAYER_NUMBER.findall(metadata)))
        tactic = re.search(r"TacticName: [^,]|TacticValue", given) is not None
        jumps = _JUMP.findall(f"{given}, ")
        yield _Listed(name, kind, _tensors(taken) + weights, _tensors(given), layers, jumps, tactic)


@dataclass(frozen=True)
class _Known:
    """A tensor whose shape is known. `dims` has -1 for each of its sizes that is dynamic."""

    shape: Shape
    dims: Shape
    #: Unlike indices and counters, which are int32 or int64.
    is_data: bool

    @property
    def dynamic(self) -> list[int]:
        return [size for size, listed in zip(self.shape, self.dims) if listed < 0]


def _resolve(tensor: _Tensor, candidates: Sequence[_Known]) -> _Known:
    """The shape of a kernel's tensor, which is taken to be one of the `candidates` in some layout.

    Given (8, 30, 16) with a dynamic batch, (-1, 16, 30) and (-1, 16) have as many elements. (-1, 32, 16) is
    padded, so the 8 carries over.
    """
    dims, is_data = tensor.dims, tensor.dtype not in ("int32", "int64")
    fixed = [size for size in dims if size >= 0]
    if len(fixed) == len(dims) or 0 in fixed or not candidates:
        return _Known(tuple(map(abs, dims)), dims, is_data)

    def fit(other: _Known) -> tuple[int, bool]:
        """How well it fits, and whether it then has as many elements."""
        pairs = list(zip(dims, other.dims)) if len(dims) == len(other.dims) else None
        others = [size for size in other.dims if size >= 0]
        if is_data != other.is_data:
            return 0, False
        if sorted(others) == sorted(fixed):
            return 6 + (pairs is not None) + (dims == other.dims), True
        if pairs and all(own == -1 or own == size for own, size in zip(dims, other.shape)):
            return 2 + 2 * all(own in (-1, listed) for own, listed in pairs), True
        if (
            pairs
            and sum(a != b for a, b in pairs) == 1
            and all(a == b or 0 < b < a <= b + 32 for a, b in pairs)
        ):
            return 5, False
        if pairs and all(a in (b, 1) for a, b in pairs):  # reduced, as to a norm's statistics
            return 4, False
        if not collections.Counter(fixed) - collections.Counter(others):
            return 3, True
        return (1, True) if math.prod(others) % math.prod(fixed) == 0 else (0, False)

    best = max(candidates, key=fit)
    rest = math.prod(best.shape) // math.prod(fixed) if fit(best)[1] else math.prod(best.dynamic)
    sizes = iter([rest, *[1] * len(dims)])
    return _Known(tuple(size if size >= 0 else next(sizes) for size in dims), dims, is_data)


class _Layers:
    """A network's layers, with the shapes that TensorRT infers for them from these inputs."""

    def __init__(self, network: TrtObject, trt: TrtObject, inputs: Mapping[str, Shape]) -> None:
        self._network, self._trt = network, trt
        #: Those of the dynamic tensors, by name.
        self.known: dict[str, _Known] = {}
        if not inputs:
            return
        tensors = {t.name: t for index in range(network.num_layers) for t in self._ends(index)}
        declared = {name: _dims(tensor) for name, tensor in tensors.items()}
        for name in inputs.keys() & tensors.keys():
            tensors[name].shape = inputs[name]
        for name in (name for name, dims in declared.items() if -1 in dims):
            is_data = tensors[name].dtype.name not in ("INT32", "INT64")
            self.known[name] = _Known(tuple(map(abs, _dims(tensors[name]))), declared[name], is_data)
        for name in inputs.keys() & tensors.keys():
            tensors[name].shape = declared[name]

    def _ends(self, index: int) -> list[TrtObject]:
        """A layer's outputs, then its inputs."""
        layer = self._network.get_layer(index)
        ends = [
            *map(layer.get_output, range(layer.num_outputs)),
            *map(layer.get_input, range(layer.num_inputs)),
        ]
        return [tensor for tensor in ends if tensor is not None]

    def _shape(self, tensor: TrtObject) -> Shape:
        return self.known[tensor.name].shape if tensor.name in self.known else tuple(map(abs, _dims(tensor)))

    def candidates(self, layers: Sequence[int]) -> list[_Known]:
        """The dynamic tensors at these layers, from the last back."""
        names = (t.name for index in sorted(layers, reverse=True) for t in self._ends(index))
        return [self.known[name] for name in names if name in self.known] if self.known else []

    def kind(self, index: int) -> str:
        return self._trt.ILayer.type.__get__(self._network.get_layer(index)).name

    def shares(self, layers: Sequence[int]) -> dict[int, float]:
        """What part these layers touch of each tensor that they pick from or update, by its element count.

        A quantized table is picked from through its dequantize layer, so its scales have the same share.
        """
        found: dict[int, float] = {}
        for index in layers:
            if (kind := self.kind(index)) in ("GATHER", "SLICE", "KV_CACHE_UPDATE"):
                layer = self._network.get_layer(index)
                part = layer.get_input(1) if kind == "KV_CACHE_UPDATE" else layer.get_output(0)
                whole, touched = (math.prod(self._shape(t)) for t in (layer.get_input(0), part))
                found[whole] = found.get(whole, 0) + touched / max(whole, 1)
        for layer in (self._network.get_layer(i) for i in layers if self.kind(i) == "DEQUANTIZE"):
            codes, scales = (math.prod(self._shape(layer.get_input(i))) for i in (0, 1))
            found[scales] = found.get(codes, 1)
        return {count: share for count, share in found.items() if share < 1}

    def flops(self, index: int) -> int:
        layer, kind, trt = self._network.get_layer(index), self.kind(index), self._trt
        if kind not in _MATRIX_LAYERS:
            return 0
        first = self._shape(layer.get_input(0))
        if kind == "ATTENTION_INPUT":
            keys, width = self._shape(layer.get_input(2))[-2:]
            return 2 * math.prod(first[:-1]) * keys * (first[-1] + width)
        result = self._shape(layer.get_output(0))
        if kind == "MATRIX_MULTIPLY":
            transposed = _as(trt.IMatrixMultiplyLayer, layer, "op0") == trt.MatrixOperation.TRANSPOSE
            return 2 * math.prod(result) * first[-2 if transposed else -1]
        owner = trt.IConvolutionLayer if kind == "CONVOLUTION" else trt.IDeconvolutionLayer
        taps = math.prod(_as(owner, layer, "kernel_size_nd"))
        positions, others = (result, first) if kind == "CONVOLUTION" else (first, result)
        return 2 * math.prod(positions) * taps * others[1] // _as(owner, layer, "num_groups")


def _dims(tensor: TrtObject) -> Shape:
    try:
        shape = tensor.shape
        return tuple([shape[axis] for axis in range(len(shape))])
    except (ValueError, RuntimeError, SystemError):  # how the bindings say that a rank is unknown
        return ()


def kernels(
    listing: str,
    network: TrtObject,
    trt: TrtObject,
    inputs: Mapping[str, Shape],
    origins: Mapping[int, LayerOrigin],
) -> tuple[Kernel, ...]:
    """The kernels of the engine that was built from `network`, with its dynamic `inputs` at these shapes.

    `origins` has the place of each layer, by number. A layer that has none stands for a module of its name.
    """
    steps, layers = list(_steps(listing)), _Layers(network, trt, inputs)
    looped, known, found = _in_loops(steps), dict(layers.known), []
    # A product's layer is also named by the small kernels that prepare its operands, which do not do its
    # work.
    by_work = sorted(steps, key=lambda step: step.kind != "kgen" or "_mha" in step.name)
    worker = {index: step.name for step in by_work for index in step.layers}

    def size(tensor: _Tensor, candidates: Sequence[_Known], shares: Mapping[int, float]) -> int:
        if (whole := known.get(tensor.name)) and whole.dims != tensor.dims:  # a view of it, or of a part
            elements = math.prod(whole.shape)
            candidates = [*(c for c in candidates if math.prod(c.shape) <= elements), whole]
        resolved = whole if whole and whole.dims == tensor.dims else _resolve(tensor, candidates)
        if resolved.dynamic:
            known.setdefault(tensor.name, resolved)
        count = math.prod(resolved.shape)
        return math.ceil(count * shares.get(count, 1) * tensor.bits / 8)

    for position, step in enumerate(steps):
        candidates = layers.candidates(step.layers) + [known[t.name] for t in step.inputs if t.name in known]
        shares = layers.shares(step.layers)
        in_place = any(layers.kind(index) == "KV_CACHE_UPDATE" for index in step.layers)
        read = sum(size(tensor, candidates, shares) for tensor in step.inputs)
        written = sum(size(tensor, candidates, shares if in_place else {}) for tensor in step.outputs)
        if not step.launches:
            continue
        flops = {index: layers.flops(index) if worker[index] == step.name else 0 for index in step.layers}
        # The main layer has the most arithmetic. Without any it is the last, as a norm is after a sum.
        ranked = sorted(flops, key=lambda i: (flops[i], layers.kind(i) not in _INCIDENTAL, i), reverse=True)
        places = [origins.get(index) or InModule(network.get_layer(index).name) for index in ranked]
        found.append(
            Kernel(
                step.name,
                step.kind,
                tuple(dict.fromkeys(place.module for place in places)),
                tuple(dict.fromkeys(place.place for place in places if place.place)),
                read,
                written,
                tuple(f"{t.dtype} ({', '.join(map(str, t.dims))})" for t in step.outputs),
                sum(flops.values()),
                position in looped,
            )
        )
    return tuple(found)


#: These layers are rarely what a kernel is for.
_INCIDENTAL = ("CAST", "SHUFFLE", "CONSTANT", "IDENTITY", "LOOP_OUTPUT", "CONDITIONAL_OUTPUT")


def _in_loops(steps: Sequence[_Listed]) -> set[int]:
    """The positions of the steps between a jump back and its target."""
    position = {step.name: index for index, step in enumerate(steps)}
    jumps = ((position.get(target, end), end) for end, step in enumerate(steps) for target in step.jumps_to)
    return {index for start, end in jumps for index in range(start, end)}
