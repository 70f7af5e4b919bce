"""A network as one safetensors file: weights as raw bytes, everything else as JSON in its metadata."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
import safetensors.numpy

from ..core.errors import FormatError
from .data import Attribute, Layer, Network, Weights, Wire, byte_count

_FORMAT = "trt-converter network"
_VERSION = 1
_CURE = "Save the model again, with simulation=True if it is not portable."


class _StoredLayer(TypedDict):
    """A `Layer` with a number for each wire, and for its weights a dtype, a count and an array's key."""

    kind: str
    name: str
    inputs: list[int | None]
    outputs: list[int]
    attributes: dict[str, Attribute]
    weights: dict[str, tuple[str, int, str]]
    region: int | None


class _StoredNetwork(TypedDict):
    wires: list[tuple[str, str, list[int] | None]]
    inputs: list[int]
    outputs: list[int]
    layers: list[_StoredLayer]
    named_axes: dict[str, list[tuple[str, int]]]


def dumps(network: Network) -> bytes:
    wires: dict[Wire, int] = {}
    arrays: dict[str, np.ndarray] = {}
    keys: dict[tuple[int, int], str] = {}

    def numbers(group: Sequence[Wire | None]) -> list[int | None]:
        return [None if wire is None else wires.setdefault(wire, len(wires)) for wire in group]

    def store(weights: Weights) -> tuple[str, int, str]:
        # Layers that share weights share one entry.
        key = keys.setdefault((weights.data.ctypes.data, len(weights.data)), str(len(keys)))
        arrays[key] = weights.data
        return weights.dtype, weights.count, key

    layers = [
        {key: value for key, value in vars(layer).items() if key != "number"}
        | {
            "inputs": numbers(layer.inputs),
            "outputs": numbers(layer.outputs),
            "weights": {role: store(weights) for role, weights in layer.weights.items()},
        }
        for layer in network.layers
    ]
    graph = {"inputs": numbers(network.inputs), "outputs": numbers(network.outputs), "layers": layers}
    described = [[wire.name, wire.dtype, wire.shape] for wire in wires]
    text = json.dumps(graph | {"wires": described, "named_axes": network.named_axes})
    metadata = {"format": _FORMAT, "version": str(_VERSION), "network": text, "sha256": _digest(text, arrays)}
    return safetensors.numpy.save(arrays, metadata)


def loads(data: bytes) -> Network:
    try:
        # The library gives metadata only for a file. The header follows its own 8-byte length.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
        if metadata.get("format") != _FORMAT:
            raise FormatError(f"This safetensors file does not hold a network. {_CURE}")
        if int(metadata["version"]) > _VERSION:
            raise FormatError(
                f"The saved network has format version {metadata['version']}, and this release reads up "
                f"to {_VERSION}. Upgrade it: pip install --upgrade trt-converter"
            )
        arrays = safetensors.numpy.load(data)
        if metadata["sha256"] != _digest(metadata["network"], arrays):
            raise ValueError("its checksum is wrong")
        return _network(json.loads(metadata["network"]), arrays)
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(f"The saved network is damaged ({error}). {_CURE}") from error


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for key in sorted(arrays):
        digest.update(arrays[key].data)
    return digest.hexdigest()


def _network(graph: _StoredNetwork, arrays: Mapping[str, np.ndarray]) -> Network:
    wires = [Wire(name, dtype, None if dims is None else tuple(dims)) for name, dtype, dims in graph["wires"]]
    tensors = {key: np.require(array, requirements="W") for key, array in arrays.items()}

    def connect(numbers: list[int]) -> list[Wire]:
        return [wires[number] for number in numbers]

    def fetch(dtype: str, count: int, key: str) -> Weights:
        data = tensors[key]
        if data.dtype != np.uint8 or data.shape != (byte_count(dtype, count),):
            raise ValueError(f"weights {key} have the wrong size")
        return Weights(dtype, count, data)

    def layer(fields: _StoredLayer) -> Layer:
        weights = {role: fetch(*entry) for role, entry in fields["weights"].items()}
        inputs = [None if number is None else wires[number] for number in fields["inputs"]]
        outputs = connect(fields["outputs"])
        return Layer(
            fields["kind"], fields["name"], inputs, outputs, fields["attributes"], weights, fields["region"]
        )

    layers = [layer(fields) for fields in graph["layers"]]
    return Network(connect(graph["inputs"]), connect(graph["outputs"]), layers, graph["named_axes"])
