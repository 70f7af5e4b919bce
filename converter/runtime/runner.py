"""A saved model as a function from NumPy arrays to NumPy arrays."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping

import numpy as np
import safetensors

from ..core.aliases import Raw
from ..core.errors import DeviceError, InputError
from ..core.program import SEED, Binding, Program
from .checks import bind_axes, check_names
from .cuda_numpy import NumpyEngine, Values, numpy_dtype
from .host.with_pycuda import NumpySweeps
from .pool import MAX_CONTEXTS, check_limit
from .saved import store
from .saved.files import PathLike
from .state import State


def load(
    folder: PathLike, device: int = 0, *, cuda_graphs: bool = False, max_contexts: int = MAX_CONTEXTS
) -> Runner:
    """Load a saved model onto a GPU, without torch. At most `max_contexts` calls run at once."""
    if type(device) is not int or not 0 <= device < 2**31:
        raise InputError(f"device must be the index of a GPU, such as 0, not {device!r}.")
    check_limit(max_contexts)
    program = store.load(folder)
    require_engines_only(program, folder)
    store.check_version(program)
    return Runner(program, device, cuda_graphs, max_contexts)


def require_engines_only(program: Program, folder: PathLike) -> None:
    if program.generation:
        raise InputError(
            f"The model in {folder} generates with Transformers' loop, so it cannot run without torch. "
            "Open it with converter.load."
        )
    if any(engine.plugins for engine in program.engines):
        raise InputError(
            f"The model in {folder} has a plugin that calls PyTorch, so it cannot run without torch. Open it "
            "with converter.load, or give kernel_plugin a Triton kernel and convert it again."
        )
    if pieces := len(program.steps) - len(program.engines):
        raise InputError(
            f"{pieces} of the {len(program.steps)} steps of the model in {folder} run in PyTorch, as it was "
            "converted with fallback=True, so it cannot run without torch. Open it with converter.load, or "
            "write rules for the operators in its report and convert it again."
        )


class Runner:
    """What `load` returns. Any number of threads may call `run`."""

    def __init__(self, program: Program, device: int, cuda_graphs: bool, max_contexts: int) -> None:
        #: Each has a `name`, a `dtype` and a `shape`, in which a string is a size that varies.
        self.inputs: tuple[Binding, ...] = program.arguments
        self.outputs: tuple[Binding, ...] = program.results
        self._program = program
        self._dtypes = {binding.name: numpy_dtype(binding) for binding in self.inputs}
        self._output_dtypes = {binding.name: numpy_dtype(binding) for binding in self.outputs}
        self._state = State[Values]()
        self._initial: Values = {
            b.name: np.frombuffer(program.initial[b.name], numpy_dtype(b)).reshape(b.shape)  # type: ignore[arg-type]
            for b in program.inputs
            if b.name in program.initial
        }
        self._next = {name: program.writes[name] for name in program.initial}
        #: Shared with its forks.
        self._closed = threading.Event()
        self._engines: list[NumpyEngine | NumpySweeps] = []
        self._weights: Values = {}
        swappable = dict(safetensors.deserialize(program.weights)) if program.swappable else {}
        if program.on_host:
            self._engines.append(NumpySweeps(program, device, {n: w["data"] for n, w in swappable.items()}))
            return
        try:
            for engine in program.engines:
                loaded = NumpyEngine(engine, device, cuda_graphs, max_contexts, self._next.values())
                self._engines.append(loaded)
                for binding in engine.inputs:
                    if tensor := swappable.pop(binding.name, None):
                        self._weights[binding.name] = loaded.keep(binding, tensor["data"])
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs by name, as new arrays. An input that the model writes in place is written here too."""
        if self._closed.is_set():
            raise DeviceError("This model has been closed. Load it again.")
        self._check(inputs)
        if self._initial:
            values = self._state.advance(lambda state: self._step({**inputs, **(state or self._initial)}))
        else:
            values = self._step(dict(inputs))[1]
        outputs = {
            name: values[name].astype(dtype, copy=False) for name, dtype in self._output_dtypes.items()
        }
        for name, output in self._program.writes.items():
            if name in inputs:
                np.copyto(inputs[name], outputs[output])
        return outputs

    def _step(self, values: Raw) -> tuple[Values, Raw]:
        values.update(self._weights)
        if self._program.takes_seed:
            values[SEED.name] = np.random.randint(2**60, size=1, dtype=np.int64)
        if self._closed.is_set():
            raise DeviceError("This model has been closed. Load it again.")
        try:
            for engine in self._engines:
                values.update(written := engine(values))
                self._program.check(written)
        finally:
            if self._closed.is_set():  # by another thread, perhaps before this call loaded the engine again
                self._unload()
        return {name: values[output] for name, output in self._next.items()}, self._program.trim(values)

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
        self._weights.clear()
        self._unload()

    def _unload(self) -> None:
        for engine in self._engines:
            engine.close()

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
        bind_axes(self._program, {name: array.shape for name, array in {**inputs, **self._initial}.items()})
        for name in self._program.writes.keys() & inputs.keys():
            written = inputs[name]
            if not written.flags.writeable or any(
                np.shares_memory(written, array) for other, array in inputs.items() if other != name
            ):
                raise InputError(
                    f"The model writes {name!r} in place, so it must be writable and share no memory "
                    "with another input. Pass a copy."
                )
