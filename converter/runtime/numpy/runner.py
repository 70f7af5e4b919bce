"""A saved model as a function from NumPy arrays to NumPy arrays."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping

import numpy as np

from ...core.aliases import Raw
from ...core.errors import DeviceError, InputError
from ...core.ports import Binding
from ...core.program import Program
from ..common.executor import execute
from ..common.input_checks import bind_axes, check_names
from ..common.state import State
from ..engine.pool import MAX_CONTEXTS, check_limit
from ..serialization import store
from ..serialization.atomic_io import PathLike
from .cuda_numpy import Values, numpy_dtype
from .device import NumpyDevice, initial_arrays


def load(
    folder: PathLike, device: int = 0, *, cuda_graphs: bool = False, max_contexts: int = MAX_CONTEXTS
) -> Runner:
    """Load a saved model onto a GPU, without torch. At most `max_contexts` calls run at once."""
    if type(device) is not int or not 0 <= device < 2**31:
        raise InputError(f"device must be the index of a GPU, such as 0, not {device!r}.")
    check_limit(max_contexts)
    program = store.load(folder)
    require_engines_only(program, folder)
    store.check_version(program, folder)
    return Runner(program, device, cuda_graphs, max_contexts)


def require_engines_only(program: Program, folder: PathLike) -> None:
    if len(program.methods) > 1 and not program.metadata.generation:
        raise InputError(
            "This model takes several kinds of call, and only converter.load can choose among them."
        )
    if program.metadata.generation:
        raise InputError(
            f"The model in {folder} generates with Transformers' loop, so it cannot run without torch. "
            "Open it with converter.load."
        )
    if any(engine.plugins for engine in program.engines):
        raise InputError(
            f"The model in {folder} has a plugin that calls PyTorch, so it cannot run without torch. Open it "
            "with converter.load, or give kernel_plugin a Triton kernel and convert it again."
        )
    if pieces := program.pieces:
        steps = len(program.main.steps)
        raise InputError(
            f"{pieces} of the {steps} steps of the model in {folder} run in PyTorch, as it was "
            "converted with fallback=True, so it cannot run without torch. Open it with converter.load, or "
            "write rules for the operators in its report and convert it again."
        )


class Runner:
    """What `load` returns. Any number of threads may call `run`."""

    def __init__(self, program: Program, device: int, cuda_graphs: bool, max_contexts: int) -> None:
        self.method = method = program.main
        #: Each has a `name`, a `dtype` and a `shape`, in which a string is a size that varies.
        self.inputs: tuple[Binding, ...] = tuple(port.binding for port in method.arguments)
        self.outputs: tuple[Binding, ...] = tuple(port.binding for port in method.results)
        self._dtypes = {binding.name: numpy_dtype(binding) for binding in self.inputs}
        self._output_dtypes = {binding.name: numpy_dtype(binding) for binding in self.outputs}
        self._state = State[Values]()
        self._initial: Values = dict(initial_arrays(program))
        #: Shared with its forks.
        self._closed = threading.Event()
        weights = next(iter(program.constants.weights.values()), b"")
        state = {*method.next_state.values()} - {port.name for port in method.outputs if port.widened}
        self._device = NumpyDevice(method, weights, device, cuda_graphs, max_contexts, resident=state)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs by name, as new arrays. An input that the model writes in place is written here too."""
        self._require_open()
        self._check(inputs)
        if self._initial:
            values = self._state.advance(lambda state: self._step({**inputs, **(state or self._initial)}))
        else:
            values = self._step(inputs)[1]
        outputs = {
            name: values[name].astype(dtype, copy=False) for name, dtype in self._output_dtypes.items()
        }
        for name, output in self.method.writes.items():
            if name in inputs:
                np.copyto(inputs[name], outputs[output])
        return outputs

    def _step(self, inputs: Raw) -> tuple[Values, Raw]:
        """The next state, and all outputs."""
        self._require_open()
        try:
            values = execute(self.method, self._device, inputs)
        except KeyError:  # another thread has closed it, and taken the weights away
            self._require_open()
            raise
        finally:
            if self._closed.is_set():  # by another thread, perhaps before this call loaded the engine again
                self._device.close()
        return {name: values[output] for name, output in self.method.next_state.items()}, values

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise DeviceError("This model has been closed. Load it again.")

    def reset(self) -> None:
        """Go back to the state that the model had when it was converted."""
        self._state.reset()

    def fork(self) -> Runner:
        """The same engines with a copy of the state, for another stream. Closing either closes both."""
        other = copy.copy(self)
        other._state = self._state.fork()
        return other

    def close(self) -> None:
        """Wait for calls under way, and free the memory on the GPU and the pinned memory."""
        self._closed.set()
        self._state.reset()
        self._device.close()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(self, inputs: Mapping[str, np.ndarray]) -> None:
        if not isinstance(inputs, Mapping):
            example = ", ".join(f"{name!r}: array" for name in self._dtypes)
            raise InputError(f"run takes a dict of arrays, {{{example}}}, not a {type(inputs).__name__}.")
        if inputs.keys() != self._dtypes.keys():
            check_names(self.inputs, inputs)
        for name, dtype in self._dtypes.items():
            array = inputs[name]
            if not isinstance(array, (np.ndarray, np.generic)):
                raise InputError(
                    f"Input {name!r} is a {type(array).__name__}, not a NumPy array. "
                    f"Convert it: np.asarray(value, dtype='{dtype}')"
                )
            if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
                raise InputError(
                    f"Input {name!r} is {array.dtype}, but the engine takes {dtype}. "
                    f"Convert it: array.astype('{dtype}')"
                )
        bind_axes(self.method, {name: array.shape for name, array in {**inputs, **self._initial}.items()})
        for name in self.method.writes.keys() & inputs.keys():
            written = inputs[name]
            if not written.flags.writeable or any(
                np.shares_memory(written, array) for other, array in inputs.items() if other != name
            ):
                raise InputError(
                    f"The model writes {name!r} in place, so it must be writable and share no memory "
                    "with another input. Pass a copy."
                )
