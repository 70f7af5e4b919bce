"""The checks on a sweep that was read from disk."""

from __future__ import annotations

from ...core import sizes
from ...core._trt import DTYPES
from ...core.errors import FormatError
from ...core.ports import SEED
from ...core.program import Engine
from ...core.sweep import MERGES, PLACE
from .json_field import Field


def check_sweep(engine: Engine, field: Field, known: set[str]) -> None:
    """Raise unless it fits its engine and reads `known` values. Those that it writes are added."""
    sweep = engine.sweep
    assert sweep is not None
    bindings = {binding.name: binding for binding in (*engine.inputs, *engine.outputs)}
    if sweep.writes.keys() != {binding.name for binding in engine.outputs}:
        raise field["writes"].damaged("should have the engine's outputs")
    for binding in engine.inputs:
        place = binding.name == PLACE and binding.shape == (len(sweep.counts) + len(sweep.numbers),)
        if not (place or binding == SEED or binding.name in sweep.reads or 0 in binding.shape):
            raise field["reads"].damaged(f"should say what the input {binding.name!r} is")
    written = [*sweep.counts, *sweep.numbers]
    for key, parts in (("reads", sweep.reads), ("writes", sweep.writes)):
        for name, part in parts.items():
            own = field[key][name]
            own["merge"].among(MERGES, "a way to merge tiles")
            own["dtype"].among({*DTYPES, "float64"}, "a dtype")
            if key == "reads":
                own["name"].among(known, "an input or the output of an earlier step")
            rank = len(part.shape)
            fits = all(
                0 <= w.axis < rank and 0 <= w.cut < len(sweep.counts) and w.stride > 0 and w.period != 0
                for w in part.windows
            )
            if (
                not fits
                or name not in bindings
                or len(bindings[name].shape) != rank + (part.merge == "moments")
            ):
                raise own.damaged("does not fit the engine")
            written += [*part.shape, *(window.period for window in part.windows)]
    try:
        if any(size < 0 for size in written if isinstance(size, int)):
            raise FormatError
        for size in (size for size in written if isinstance(size, str)):
            sizes.parse(size)
    except FormatError:
        raise field.damaged("has a size that is none") from None
    known.update(part.name for part in sweep.writes.values())
