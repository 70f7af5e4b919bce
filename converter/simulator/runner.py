"""Compute a network on the CPU."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from ..core.errors import SimulationError
from ..core.ports import IN_ENGINE
from ..network import Layer, Network, Wire
from . import dtypes
from .layers import KERNELS
from .rows import Rows
from .schedule import BOUNDARIES, Block, ControlFlow, schedule

Observer = Callable[[str, torch.Tensor], None]
Values = dict[Wire, torch.Tensor]

#: Of attention that is written out, about this many scores are in memory at a time.
_SCORES = 2**22


def missing(network: Network) -> list[str]:
    """The layer types in `network` that the simulator cannot compute."""
    return sorted({layer.kind for layer in network.layers} - {*KERNELS, *BOUNDARIES})


def run(
    network: Network, inputs: Mapping[str, torch.Tensor], observe: Observer | None = None
) -> dict[str, torch.Tensor]:
    """Compute the network's outputs, by name, from its inputs, by name.

    `observe(name, value)` sees each layer output outside loops and conditionals, and must not
    write to it. Where TensorRT would fail at run time, `SimulationError` names the layer.
    """
    # Naming the device slows every call, so it is named only where the caller has named another.
    on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    # A caller's autocast would silently change every layer's precision.
    with torch.no_grad(), torch.autocast("cpu", enabled=False), on_cpu:
        results = _block(schedule(network, by_rows=observe is None), _bind(network, inputs), observe)
        return {
            wire.name: value.to(dtypes.public(wire.dtype), copy=True, memory_format=torch.contiguous_format)
            for wire, value in zip(network.outputs, results)
        }


def _fits(shape: torch.Size, wire: Wire) -> bool:
    if wire.shape is None or shape == wire.shape:
        return True
    return len(shape) == len(wire.shape) and all(want in (-1, size) for size, want in zip(shape, wire.shape))


def _bind(network: Network, inputs: Mapping[str, torch.Tensor]) -> Values:
    names = [wire.name for wire in network.inputs]
    if set(names) != set(inputs):
        raise SimulationError(f"The network's inputs are {names}, but {list(inputs)} were given.")
    values = {}
    for wire in network.inputs:
        value = inputs[wire.name]
        if not isinstance(value, torch.Tensor):
            raise SimulationError(f"Input {wire.name!r} must be a tensor, not {type(value).__name__}.")
        if IN_ENGINE.get(str(value.dtype).removeprefix("torch.")) == wire.dtype:  # as the runtimes do
            value = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).to(
                dtypes.public(wire.dtype)
            )
        if value.dtype != dtypes.public(wire.dtype):
            raise SimulationError(f"Input {wire.name!r} must be {wire.dtype}, not {value.dtype}.")
        if not _fits(value.shape, wire):
            raise SimulationError(
                f"Input {wire.name!r} must have shape {wire.shape}, not {tuple(value.shape)}."
            )
        values[wire] = value.detach().to("cpu", dtypes.held(wire.dtype))
    for label, axes in network.named_axes.items():
        sizes = {f"axis {axis} of {name!r}": inputs[name].shape[axis] for name, axis in axes}
        if len(set(sizes.values())) > 1:
            found = ", ".join(f"{where} is {size}" for where, size in sizes.items())
            raise SimulationError(f"The axes named {label!r} must be equally long, but {found}.")
    return values


def _error(layer: Layer, cause: object) -> SimulationError:
    return SimulationError(f"Layer {layer.name!r} ({layer.kind}): {cause}")


def _block(block: Block, outer: Values, observe: Observer | None = None) -> list[torch.Tensor]:
    values = {wire: outer[wire] for wire in block.sources}
    for step, dying in block.steps:
        if isinstance(step, Layer):
            values.update(_layer(step, values))
        elif isinstance(step, Rows):
            values.update(_by_rows(step, values))
        else:
            values.update(_loop(step, values) if step.is_loop else _conditional(step, values))
        if observe is not None:
            for wire in step.outputs:
                observe(wire.name, values[wire].to(dtypes.public(wire.dtype)))
        for wire in dying:
            del values[wire]
    return [values[wire] for wire in block.results]


def _by_rows(chain: Rows, outer: Values) -> Values:
    first, last = chain.layers[0], chain.layers[-1]
    queries, keys = (outer[wire] for wire in first.sources)
    count, width = queries.shape[-2], keys.shape[-2 if first["op1"] == "TRANSPOSE" else -1]
    step = max(_SCORES // max(math.prod(queries.shape[:-2]) * width, 1), 1)
    parts: list[torch.Tensor] = []
    for start in range(0, max(count, 1), step):
        values: Values = {}
        for layer in chain.layers:
            inputs = [values[wire] if wire in values else outer[wire] for wire in layer.sources]
            for place, wire in enumerate(layer.sources[:1] if layer in (first, last) else layer.sources):
                if wire not in values and count > step and inputs[place].shape[-2] == count:
                    inputs[place] = inputs[place][..., start : start + step, :]
            values = {layer.outputs[0]: dtypes.convert(_compute(layer, inputs)[0], layer.outputs[0].dtype)}
        parts += values.values()
    return _outputs(last, torch.cat(parts, -2))


def _layer(layer: Layer, values: Values) -> Values:
    return _outputs(
        layer, *_compute(layer, [None if wire is None else values[wire] for wire in layer.inputs])
    )


def _compute(layer: Layer, inputs: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor, ...]:
    if layer.kind not in KERNELS:
        raise _error(layer, f"the simulator does not implement {layer.kind} layers. Run the engine on a GPU.")
    try:
        results = KERNELS[layer.kind](layer, *inputs)
    except (SimulationError, RuntimeError, IndexError, ValueError) as error:  # torch checks shapes too.
        raise _error(layer, error) from error
    except (KeyError, TypeError) as error:  # A mode or an input that a later TensorRT added.
        raise _error(layer, f"the simulator does not know this form of the layer ({error!r}).") from error
    return results if isinstance(results, tuple) else (results,)


def _outputs(layer: Layer, *results: torch.Tensor) -> Values:
    for wire, value in zip(layer.outputs, results):
        if not _fits(value.shape, wire):
            raise _error(
                layer, f"its output has shape {tuple(value.shape)}, but TensorRT inferred {wire.shape}."
            )
    return {wire: dtypes.convert(value, wire.dtype) for wire, value in zip(layer.outputs, results)}


def _conditional(region: ControlFlow, outer: Values) -> Values:
    condition = outer[region.layers("CONDITION")[0].sources[0]]
    entered = {layer.outputs[0]: outer[layer.sources[0]] for layer in region.layers("CONDITIONAL_INPUT")}
    results = _block(region.blocks[0 if condition else 1], outer | entered)
    outputs = {}
    for layer, value in zip(region.layers("CONDITIONAL_OUTPUT"), results):
        outputs.update(_outputs(layer, value))
    return outputs


def _loop(loop: ControlFlow, outer: Values) -> Values:
    condition, body = loop.blocks
    recurrences, iterators = loop.layers("RECURRENCE"), loop.layers("ITERATOR")
    count = next((int(outer[wire]) for wire in loop.limits("COUNT")), None)
    values = outer | {layer.outputs[0]: outer[layer.sources[0]] for layer in recurrences}
    collected: dict[Layer, list[torch.Tensor]] = {layer: [] for layer in loop.collectors}
    for trip in itertools.count() if count is None else range(count):
        if not all(_block(condition, values)):
            break
        for layer in iterators:
            values[layer.outputs[0]] = _iterate(layer, outer[layer.sources[0]], trip, count)
        results = _block(body, values)
        for layer, value in zip(recurrences, results):
            before = values[layer.outputs[0]].shape
            if value.shape != before:
                raise _error(layer, f"its shape changes from {tuple(before)} to {tuple(value.shape)}.")
            values[layer.outputs[0]] = value
        for items, value in zip(collected.values(), results[len(recurrences) :]):
            items.append(value)

    outputs = {}
    for layer in loop.layers("LOOP_OUTPUT"):
        if layer in collected:
            items = collected[layer]
            shape = items[0].shape if items else _unrun_shape(loop, layer, values)
            value = _collect(layer, items, shape, int(outer[layer.sources[1]]))
        elif any(layer.sources[0] is recurrence.outputs[0] for recurrence in recurrences):
            value = values[layer.sources[0]]
        else:
            raise _error(layer, "a last value must come from a recurrence of the same loop.")
        outputs.update(_outputs(layer, value))
    return outputs


def _iterate(layer: Layer, x: torch.Tensor, trip: int, count: int | None) -> torch.Tensor:
    if layer["reverse"]:
        if count is None:
            raise _error(layer, "a reverse iterator needs a trip count.")
        trip = count - 1 - trip
    if trip >= x.shape[layer["axis"]]:
        raise _error(layer, f"the loop reads item {trip} of an axis of length {x.shape[layer['axis']]}.")
    return x.select(layer["axis"], trip)


def _unrun_shape(loop: ControlFlow, collector: Layer, values: Values) -> tuple[int, ...]:
    """The shape of the items that a loop of no trips would have collected."""
    wire, body = collector.sources[0], loop.blocks[1]
    if wire.shape is not None and -1 not in wire.shape:
        return wire.shape
    blanks = {}
    for layer in loop.layers("ITERATOR"):
        x = values[layer.sources[0]]
        blanks[layer.outputs[0]] = x.new_zeros(x.movedim(layer["axis"], 0).shape[1:])
    return _block(body, values | blanks)[body.results.index(wire)].shape


def _collect(layer: Layer, items: list[torch.Tensor], shape: tuple[int, ...], length: int) -> torch.Tensor:
    if length < len(items):
        raise _error(layer, f"the loop makes {len(items)} trips, but the output has room for {length}.")
    if any(item.shape != shape for item in items):
        raise _error(layer, "its input changes shape from one trip to the next.")
    dtype = dtypes.held(layer.outputs[0].dtype)
    # TensorRT leaves the rest arbitrary. NaN makes a network that reads it show.
    result = torch.full((length, *shape), torch.nan if dtype.is_floating_point else 0, dtype=dtype)
    if items:
        result[: len(items)] = torch.stack(items[::-1] if layer["kind"] == "REVERSE" else items)
    return result.movedim(0, layer["axis"])
