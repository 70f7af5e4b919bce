"""Measures a model's ranges on its example, without running a very large one at full size."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container

from torch import fx

from ...capture import Capture, capture
from ...core.aliases import Raw
from ...core.errors import ConversionError, InputError, warn
from ...core.sizes import evaluate
from ...core.spec import Input
from ...ir.graph import floats, val
from ..fold import fold
from .existing import adopt
from .ranges import Ranges, measure

#: The example is cropped if a tensor would have more elements than this.
MAX_ELEMENTS = 2**24
#: By an input's rank, the length that its axes are cut to. Powers of two suit strided models.
_SIDES = {2: 16384, 3: 4096, 4: 256}


def example_ranges(module: fx.GraphModule, captured: Capture) -> Ranges:
    sizes = captured.inputs.runnable("opt")
    if _largest_tensor(module, captured, sizes) > MAX_ELEMENTS and (ranges := _cropped(module, captured)):
        return ranges
    try:
        return measure(module, [captured.inputs.examples(sizes).values()])
    except InputError as error:
        warn(
            f"The ranges of the model's values are unknown, so fp16 may overflow: {error}\n"
            "Give a real input as the example."
        )
        return Ranges()


def _largest_tensor(module: fx.GraphModule, captured: Capture, sizes: dict[str, int]) -> int:
    calls = (node for node in module.graph.nodes if node.op != "get_attr")
    shapes = {tuple(map(captured.guards.stored_size, t.shape)) for node in calls for t in floats(val(node))}
    return max(
        (math.prod(evaluate(n, sizes) for n in shape) for shape in shapes if "?" not in shape), default=0
    )


def _cropped(module: fx.GraphModule, captured: Capture) -> Ranges | None:
    """Sizes are built into a graph, so the model is traced again, at a smaller shape that it takes."""
    inputs = captured.inputs

    def as_input_shape(*args: Raw, **kwargs: Raw) -> Raw:
        return dict(zip(inputs.calling.parameters, args), **kwargs) if kwargs else list(args)

    tried = [inputs.shapes(inputs.sizes("opt"))]
    for whole in ((), (1,), range(1, 8)):  # crop every axis, all but the channels, or only the batch
        shapes = {name: _crop(shape, whole) for name, shape in tried[0].items()}
        if shapes not in tried:
            tried.append(shapes)
            specs = {name: _cropped_input(inputs.tensors[name], shape) for name, shape in shapes.items()}
            with contextlib.suppress(ConversionError):
                small = capture(captured.model, inputs.calling.call(as_input_shape, specs))
                graph = adopt(fold(small.graph))
                return measure(graph, [small.inputs.examples({}).values()]).moved(graph.graph, module.graph)
    return None


def _crop(shape: tuple[int, ...], whole: Container[int]) -> tuple[int, ...]:
    limits = [1, *[_SIDES.get(len(shape), 64)] * len(shape)] if len(shape) > 1 else shape
    return tuple(n if axis in whole else min(n, limits[axis]) for axis, n in enumerate(shape))


def _cropped_input(spec: Input, shape: tuple[int, ...]) -> Input:
    if spec.example is None:
        return Input(shape, dtype=spec.dtype)
    return Input(example=spec.example[tuple(map(slice, shape))], dtype=spec.dtype)
