"""Calls with PyTorch's answers, which a portable model keeps so that it can be checked without torch.

The conversion works out how far rounding may move each element (`verification/answers.py`). What is left for
the target is to subtract and count.
"""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import FormatError

#: Of a larger output, only about so many elements are kept, evenly spread.
_MOST_ELEMENTS = 2**20


def thinned(array: np.ndarray) -> np.ndarray:
    """The step shares no factor with any axis, so that every channel, row and column is met."""
    if array.size <= _MOST_ELEMENTS:
        return array
    step = -(-array.size // _MOST_ELEMENTS)
    while math.gcd(step, array.size) > 1:
        step += 1
    return np.ascontiguousarray(array.reshape(-1)[::step])


@dataclass(frozen=True)
class Answer:
    """What one output should be."""

    shape: tuple[int, ...]
    #: PyTorch's values and how far each may be off. Both are `thinned`, unless they have `rows`.
    want: np.ndarray
    tolerance: np.ndarray
    #: How many may be further off, as rounding decides them: a tie for the largest score, say.
    spare: int = 0
    #: For detections and the like, the axis of the rows. Those may come in any order.
    rows: int | None = None

    def misses(self, got: np.ndarray) -> float:
        """How many elements, or rows, are not as they should be."""
        if self.rows is None:
            fits = got.shape == self.shape
            return int((~_close(thinned(got), self.want, self.tolerance)).sum()) if fits else math.inf
        if got.ndim != len(self.shape):
            return math.inf
        ours, theirs, tolerance = (np.moveaxis(x, self.rows, 0) for x in (got, self.want, self.tolerance))
        if ours.shape[1:] != theirs.shape[1:]:
            return math.inf
        free = set(range(len(ours)))
        for place, (row, allowed) in enumerate(zip(theirs, tolerance)):
            if place in free and _close(ours[place], row, allowed).all():
                free.remove(place)
            else:
                close = _close(ours, row, allowed).all(tuple(range(1, ours.ndim)))
                free.difference_update([int(each) for each in np.flatnonzero(close) if each in free][:1])
        return 2 * len(free) + len(theirs) - len(ours)

    def problem(self, got: np.ndarray) -> str:
        """Empty if there is none."""
        if (count := self.misses(got)) <= self.spare:
            return ""
        if count == math.inf:
            return f"has shape {got.shape}, and PyTorch's has {self.shape}"
        if self.rows is not None:
            return f"and PyTorch's have {count} rows without a partner, where rounding explains {self.spare}"
        ours, wrong = thinned(got), ~_close(thinned(got), self.want, self.tolerance)
        first = f"one is {ours[wrong][0]:.7g}, and PyTorch gives {self.want[wrong][0]:.7g}"
        return f"differs in {count:,} of {wrong.size:,} elements: {first}"


def _close(got: np.ndarray, want: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    same = (got == want) | ((got != got) & (want != want))
    if want.dtype.kind not in "fc":
        return np.asarray(same | (tolerance > 0))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(same | (np.abs(got - want) <= tolerance))


@dataclass(frozen=True)
class Call:
    #: The arguments, the state and the seed. bfloat16 is kept as float32.
    inputs: dict[str, np.ndarray]
    answers: dict[str, Answer]

    @property
    def nbytes(self) -> int:
        kept = (array for each in self.answers.values() for array in (each.want, each.tolerance))
        return sum(array.nbytes for array in (*self.inputs.values(), *kept))


@dataclass(frozen=True)
class SavedCalls:
    """Those of one method."""

    calls: Sequence[Call]
    #: The swappable weights that they were made with, which `load_weights` may since have replaced.
    weights: bytes = b""


def dumps(recorded: SavedCalls) -> bytes:
    """An .npz file, whose array `index` is JSON text that gives the numbers of the others."""
    arrays: dict[str, np.ndarray] = {"weights": np.frombuffer(recorded.weights, np.uint8)}

    def keep(array: np.ndarray) -> str:
        arrays[key := str(len(arrays))] = array
        return key

    index = [
        {
            "inputs": {name: keep(array) for name, array in call.inputs.items()},
            "answers": {
                name: vars(each) | {"want": keep(each.want), "tolerance": keep(each.tolerance)}
                for name, each in call.answers.items()
            },
        }
        for call in recorded.calls
    ]
    arrays["index"] = np.array(json.dumps(index))
    np.savez_compressed(file := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def loads(data: bytes) -> SavedCalls:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            calls = [
                Call(
                    {name: arrays[key] for name, key in call["inputs"].items()},
                    {
                        name: Answer(
                            tuple(a["shape"]),
                            arrays[a["want"]],
                            arrays[a["tolerance"]],
                            a["spare"],
                            a["rows"],
                        )
                        for name, a in call["answers"].items()
                    },
                )
                for call in json.loads(str(arrays["index"]))
            ]
            return SavedCalls(calls, arrays["weights"].tobytes())
    except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise FormatError(f"The saved answers are damaged ({error}). Save the model again.") from None
