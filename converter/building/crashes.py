"""Finds the layers on which the builder crashes, by building ever shorter beginnings of the network."""

from __future__ import annotations

import dataclasses
import time

from ..network import Layer, Network, Wire
from . import worker

#: The search ends after so long, with the stretch that it has come to.
_SECONDS = 60
_ENTERING = ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT")
_LEAVING = ("LOOP_OUTPUT", "CONDITIONAL_OUTPUT")


def likely_layers(job: worker.Job, crash: worker.Crash) -> str:
    """The rest of the error: where to look, and what to do."""
    if crash.killed:
        return (
            "The machine has probably run out of memory. Free some, or convert a smaller part of the model."
        )
    layers, deadline = job.network.layers, time.monotonic() + _SECONDS
    good, bad = 0, len(layers)
    while bad - good > 1 and time.monotonic() < deadline:
        middle = (good + bad) // 2
        good, bad = (good, middle) if _crashes(job, middle) else (middle, bad)
    stems = dict.fromkeys(layer.name.partition("#")[0] for layer in layers[max(good - 2, 0) : bad][::-1])
    return (
        f"It is likely at the layers {', '.join(map(repr, list(stems)[:4]))}. Keep that module in PyTorch "
        "with fallback=[name], or give it another precision."
    )


def _crashes(job: worker.Job, count: int) -> bool:
    """The builder drops the layers that no output needs, so only the outputs have to change."""
    if not (ends := _ends(job.network, count)):
        return False
    try:
        worker.run(dataclasses.replace(job, network=dataclasses.replace(job.network, outputs=ends)))
    except worker.Crash:
        return True
    return False


def _ends(network: Network, count: int) -> list[Wire]:
    """What the first layers give to the later ones, as far as it could be an output."""
    first, later = network.layers[:count], network.layers[count:]
    needed = {*network.outputs, *(wire for layer in later for wire in layer.sources)}
    inside, computed = set[Wire](), set(network.inputs)
    for layer in first:
        if _is_inside(layer, inside):
            inside.update(layer.outputs)
        if layer.kind != "SHAPE" and computed.intersection(layer.sources):
            computed.update(layer.outputs)
    made = (wire for layer in first if layer.kind != "ATTENTION_INPUT" for wire in layer.outputs)
    usable = (needed & computed) - inside
    return [wire for wire in made if wire in usable and wire.dtype in ("float32", "float16", "bfloat16")]


def _is_inside(layer: Layer, inside: set[Wire]) -> bool:
    return layer.kind in _ENTERING or (layer.kind not in _LEAVING and not inside.isdisjoint(layer.sources))
