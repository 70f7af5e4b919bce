"""Finds attention that is written out as layers. A few rows at a time, its scores need little memory."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from ..network import Layer, Wire

_POINTWISE = ("ELEMENTWISE", "SELECT", "CAST", "UNARY", "ACTIVATION")
#: The most pointwise layers between the first product and the softmax.
_DEPTH = 12


@dataclass(eq=False)
class Rows:
    """Layers from one matrix product to another, each the only reader of the one before. Rows stay apart."""

    layers: list[Layer]

    @property
    def sources(self) -> list[Wire]:
        own = {layer.outputs[0] for layer in self.layers}
        return [wire for layer in self.layers for wire in layer.sources if wire not in own]

    @property
    def outputs(self) -> list[Wire]:
        return self.layers[-1].outputs


def find_rows(layers: Sequence[Layer], read_elsewhere: Sequence[Wire]) -> list[Rows]:
    makers = {wire: layer for layer in layers for wire in layer.outputs}
    readers = {wire: layer for layer in layers for wire in layer.sources}
    reads = collections.Counter([*read_elsewhere, *(wire for layer in layers for wire in layer.sources)])

    def is_product(layer: Layer) -> bool:
        return layer.kind == "MATRIX_MULTIPLY" and layer["op0"] == "NONE" and layer["op1"] != "VECTOR"

    def leading_to(wire: Wire, depth: int) -> list[Layer]:
        if reads[wire] != 1 or (layer := makers.get(wire)) is None or not depth:
            return []
        if layer.kind not in _POINTWISE:
            return [layer] if is_product(layer) else []
        earlier = next(filter(None, (leading_to(source, depth - 1) for source in layer.sources)), None)
        return [*earlier, layer] if earlier else []

    found: list[Rows] = []
    for layer in layers:
        if layer.kind != "SOFTMAX" or layer["axes"] << 1 != 1 << len(layer.sources[0].shape or ()):
            continue
        if not (chain := leading_to(layer.sources[0], _DEPTH)) or any(
            chain[0] is r.layers[-1] for r in found
        ):
            continue
        chain.append(layer)
        while reads[wire := chain[-1].outputs[0]] == 1 and (reader := readers.get(wire)):
            if is_product(reader) and reader.sources[0] is wire:
                found.append(Rows([*chain, reader]))
            if reader.kind != "CAST":
                break
            chain.append(reader)
    return found
