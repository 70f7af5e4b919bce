"""Cutting tiles from arrays on the host, and putting the results together. None of it knows of a GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType

import numpy as np

from ...core import progress
from ...core.ports import SEED, Binding
from ...core.program import Engine, Method
from ...core.sizes import Size, evaluate
from ...core.sweep import PLACE, Part, Window

Arrays = dict[str, np.ndarray]
Place = tuple[int, ...]


def raw_dtype(name: str) -> np.dtype:
    """NumPy's dtype, or for bfloat16 one of its size. Only statistics in fp32 are computed with."""
    return np.dtype("uint16" if name == "bfloat16" else name)


def shape_at(shape: tuple[Size, ...], axes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, axes) for size in shape)


class Tiles:
    """One engine's tiles in one call."""

    def __init__(
        self, engine: Engine, values: Arrays, axes: Mapping[str, int], done: Callable[[], object]
    ) -> None:
        assert engine.sweep is not None
        self.engine, self.sweep, self._values, self._axes, self._done = (
            engine,
            engine.sweep,
            values,
            axes,
            done,
        )
        self.shapes = {b.name: shape_at(b.shape, axes) for b in (*engine.inputs, *engine.outputs)}
        self._results = {
            name: np.empty(shape_at(part.shape, axes), raw_dtype(part.dtype))
            for name, part in self.sweep.writes.items()
        }
        #: For each statistic and part of its result, what the tiles so far have given.
        self._partial: dict[tuple[str, Place], np.ndarray] = {}

    def __iter__(self) -> Iterator[Place]:
        return itertools.product(*map(range, shape_at(self.sweep.counts, self._axes)))

    def read(self, binding: Binding, place: Place, tile: np.ndarray) -> None:
        """Fill `tile` with an input of the engine."""
        if binding.name == PLACE:
            tile[:] = *place, *shape_at(self.sweep.numbers, self._axes)
        elif binding == SEED:
            tile[:] = self._values[SEED.name]
        elif part := self.sweep.reads.get(binding.name):
            whole = self._values[part.name]
            runs = [self._runs(window, place, whole, tile) for window in part.windows]
            for chosen in itertools.product(*runs):
                there, here = ({w.axis: run[side] for w, run in zip(part.windows, chosen)} for side in (0, 1))
                tile[_index(here)] = whole[_index(there)]

    def write(self, place: Place, tiles: Arrays) -> None:
        """Take the engine's outputs, which may be overwritten afterwards."""
        for name, part in self.sweep.writes.items():
            own = tuple(place[window.cut] for window in part.windows)
            if not part.merge:
                _put(self._results[name], part, own, tiles[name])
            elif (name, own) in self._partial:
                self._partial[name, own] = _merged(part.merge, self._partial[name, own], tiles[name])
            else:
                self._partial[name, own] = tiles[name].astype(np.float64)
        self._done()

    def results(self) -> Arrays:
        for (name, place), total in self._partial.items():
            part = self.sweep.writes[name]
            value = (
                total[2] if part.merge == "moments" else total[..., :-1] if part.merge == "softmax" else total
            )
            _put(self._results[name], part, place, value)
        return {self.sweep.writes[name].name: array for name, array in self._results.items()}

    def _runs(
        self, window: Window, place: Place, whole: np.ndarray, tile: np.ndarray
    ) -> Iterator[tuple[slice, slice]]:
        """Along one axis, pieces of the whole and where they go in the tile."""
        first, length = place[window.cut] * window.stride + window.start, tile.shape[window.axis]
        period, done = min(evaluate(window.period, self._axes), whole.shape[window.axis]), 0
        while done < length:
            start = (first + done) % period
            count = min(period - start, length - done)
            yield slice(start, start + count), slice(done, done + count)
            done += count


def _index(slices: Mapping[int, slice]) -> tuple[slice | EllipsisType, ...]:
    return *(slices.get(axis, slice(None)) for axis in range(max(slices, default=-1) + 1)), ...


def _put(whole: np.ndarray, part: Part, place: Place, tile: np.ndarray) -> None:
    """The last tiles reach beyond the ends, and that is dropped."""
    target = whole[
        _index({w.axis: slice(i * w.stride, (i + 1) * w.stride) for w, i in zip(part.windows, place)})
    ]
    target[...] = np.asarray(tile)[_index(dict(enumerate(map(slice, target.shape))))]


def _merged(how: str, total: np.ndarray, part: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # NaN and infinity pass on, as they do on the GPU
        if how == "moments":  # a weight, a mean, and the weighted squares about that mean
            weight, apart = total[0] + part[0], part[1] - total[1]
            share = part[0] / np.where(weight > 0, weight, 1)
            return np.stack(
                [weight, total[1] + apart * share, total[2] + part[2] + apart**2 * total[0] * share]
            )
        if how == "softmax":  # weighted values, and last the logarithm of the sum of their weights
            both = np.logaddexp(total[..., -1:], part[..., -1:])
            values = sum(x[..., :-1] * np.exp(x[..., -1:] - both) for x in (total, part))
            return np.concatenate([values, both], -1)
        return {"sum": np.add, "max": np.maximum, "min": np.minimum}[how](total, part)


def run_sweeps(
    method: Method, inputs: Arrays, axes: Mapping[str, int], run: Callable[[int, Tiles], None]
) -> Arrays:
    """The values that the method keeps. `run` passes all tiles through the engine of that number."""
    sweeps = [engine.sweep for engine in method.engines if engine.sweep]
    last = {part.name: i for i, sweep in enumerate(sweeps) for part in sweep.reads.values()}
    values, outputs = dict(inputs), {binding.name for binding in method.outputs}
    outputs |= {*method.checks, *method.assumptions, *(length.count for _, length in method.padding)}
    with progress.bar(
        "Tiles", total=sum(math.prod(shape_at(s.counts, axes)) for s in sweeps), unit="tile"
    ) as bar:
        for index, engine in enumerate(method.engines):
            run(index, tiles := Tiles(engine, values, axes, bar.update))
            values.update(tiles.results())
            for name in [name for name, i in last.items() if i == index and name not in outputs]:
                del values[name]
    return values
