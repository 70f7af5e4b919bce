"""A model whose tensors live on the host may be too large to verify, so the same tiles are tried on less."""

from __future__ import annotations

import math

from torch import nn

from ..backend.budget.total import OnHost
from ..capture import read_inputs
from ..core.aliases import Raw
from ..core.program import Engine
from ..core.spec import Input
from ..tiling.analysis import sizes_in_bytes

#: A model with no tensor of this many bytes is verified at its own size.
_LARGE = 2**25


class KeptEngines(dict[str, Engine]):
    """An engine cache for one conversion, so that the smaller one gets the very same engines."""

    def __init__(self) -> None:
        self._timings: dict[str, bytes] = {}

    def put(self, key: str, engine: Engine) -> None:
        self[key] = engine

    def get_timings(self, key: str) -> bytes:
        return self._timings.get(key, b"")

    def put_timings(self, key: str, data: bytes) -> None:
        self._timings[key] = data


def smaller_input_shape(model: nn.Module, input_shape: Raw, tiles: OnHost) -> tuple[Raw, str] | None:
    """An `input_shape` and how to say it, unless that would save little."""
    inputs = read_inputs(model, input_shape)
    shapes = dict(zip(inputs.tensors, tiles.smaller_inputs()))
    before, after = (
        sum(map(math.prod, found)) for found in ([s.max for s in inputs.tensors.values()], shapes.values())
    )
    if max(map(sizes_in_bytes.tensor_bytes, tiles.schedule.steps)) < _LARGE or after > before / 2:
        return None

    def as_input_shape(*args: Raw, **kwargs: Raw) -> Raw:
        return dict(zip(inputs.calling.parameters, args), **kwargs) if kwargs else list(args)

    specs = {name: _smaller(inputs.tensors[name], shape) for name, shape in shapes.items()}
    return inputs.calling.call(as_input_shape, specs), ", ".join(
        f"{name}: {s.max}" for name, s in specs.items()
    )


def _smaller(spec: Input, shape: tuple[int, ...]) -> Input:
    shape = tuple(
        -(-n // spec.multiple_of.get(i, 1)) * spec.multiple_of.get(i, 1) for i, n in enumerate(shape)
    )
    low, opt = (tuple(map(min, own, shape)) for own in (spec.min, spec.opt))
    example = None if spec.example is None else spec.example[tuple(map(slice, shape))]
    axes = {axis: name for axis, name in spec.axes.items() if low[axis] < shape[axis]}
    return Input(
        min=low,
        opt=opt,
        max=shape,
        dtype=spec.dtype,
        example=example,
        axes=axes,
        multiple_of=spec.multiple_of,
    )
