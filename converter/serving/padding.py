"""Joins requests into one batch, and cuts the results apart again.

With `pad={"ids": 0, "mask": 0}`, requests of 3 and 5 tokens become one of two rows of 5. An output that
has the axis of the tokens is then cut back to 3 for the first.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.program import Method
from ..core.sizes import evaluate
from ..runtime.common.input_checks import bind_axes

Arrays = dict[str, np.ndarray]


class Joiner:
    """For a method whose tensors all start with the batch axis. `fills` has a value for each padded input."""

    def __init__(self, method: Method, fills: Mapping[str, Raw]) -> None:
        ports = {port.name: port for port in method.arguments}
        for name, fill in fills.items():
            if name not in ports:
                raise InputError(f"pad= names {name!r}, and the model's inputs are {list(ports)}.")
            if not any(isinstance(size, str) for size in ports[name].shape[1:]):
                raise InputError(f"pad= names {name!r}, which has no axis that varies beside the batch.")
            whole = isinstance(fill, numbers.Real) and float(fill).is_integer()
            if not (whole or (isinstance(fill, numbers.Real) and "float" in ports[name].dtype)):
                raise InputError(f"pad= takes a {ports[name].dtype} value for {name!r}, not {fill!r}.")
        self._method, self._fills = method, fills
        self.axes = {size for name in fills for size in ports[name].shape[1:] if isinstance(size, str)}
        for port in ports.values():
            if port.name not in fills and (shared := self.axes.intersection(port.shape)):
                raise InputError(
                    f"{port.name!r} has the axis {min(shared)!r} too, so pad= needs a value for it."
                )

    def run_together(self, run: Callable[[Arrays], Arrays], calls: Sequence[Arrays]) -> list[Arrays]:
        """Each call's own results. Triton sees to it that the other axes agree, and that the batch fits."""
        own = [self.sizes(call) for call in calls]
        return self.run_at(run, calls, {axis: max(sizes[axis] for sizes in own) for axis in self.axes})

    def sizes(self, call: Arrays) -> dict[str, int]:
        return bind_axes(self._method, {name: array.shape for name, array in call.items()})

    def run_at(
        self, run: Callable[[Arrays], Arrays], calls: Sequence[Arrays], sizes: Mapping[str, int]
    ) -> list[Arrays]:
        def padded(name: str, shape: Sequence[object], array: np.ndarray) -> np.ndarray:
            ends = [(0, sizes.get(str(size), have) - have) for size, have in zip(shape, array.shape)]
            return np.pad(array, ends, constant_values=self._fills[name]) if name in self._fills else array

        ports = self._method.arguments
        outputs = run(
            {p.name: np.concatenate([padded(p.name, p.shape, c[p.name]) for c in calls]) for p in ports}
        )
        results, start = [], 0
        for call in calls:
            own, rows = self.sizes(call), slice(start, start := start + len(call[ports[0].name]))
            results.append(
                {
                    port.name: outputs[port.name][
                        (rows, *(slice(None if n == "?" else evaluate(n, own)) for n in port.shape[1:]))
                    ]
                    for port in self._method.results
                }
            )
        return results
