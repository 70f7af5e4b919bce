"""A saved model as a function of arrays, by whatever means this machine has."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator

import numpy as np

from ...core import gpu
from ...core.errors import DeviceError
from ...core.ports import SEED
from ...core.program import Method, Program
from ...core.text import plural
from ..common.executor import execute
from ..common.input_checks import bind_axes
from ..numpy.cuda_numpy import numpy_dtype
from ..numpy.device import NumpyDevice, initial_arrays
from ..serialization import store
from ..serialization.atomic_io import PathLike

Arrays = dict[str, np.ndarray]


def why_not_here(program: Program) -> str | None:
    """Why this GPU cannot run its engines."""
    here = gpu.current()
    return next(filter(None, (gpu.why_not(e.backend, e.targets, here) for e in program.engines)), None)


def must_simulate(program: Program, folder: PathLike) -> bool:
    """False where the engines can run. Raises where the simulator cannot either."""
    try:
        if reason := why_not_here(program):
            raise DeviceError(reason)
        store.check_version(program, folder)
    except DeviceError as error:
        if not _has_torch():
            raise
        if not all(engine.network for engine in program.engines):
            raise DeviceError(
                f"{error}\nTo run it in the CPU simulator, save it with --simulation."
            ) from None
        return True
    return False


def require_torch_for_pieces(program: Program) -> None:
    if program.pieces and not _has_torch():
        raise DeviceError(
            f"This model was converted with fallback=, so PyTorch runs {plural(program.pieces, 'step')} of "
            "it. It needs torch here too, both to be checked and to run."
        )


@contextlib.contextmanager
def running(program: Program, simulated: bool) -> Iterator[Callable[[Arrays], Arrays]]:
    """Its main method. bfloat16 is given and taken as float32. State that is not given is the initial one."""
    require_torch_for_pieces(program)
    method, weights = program.main, next(iter(program.constants.weights.values()), b"")
    state = _widened(initial_arrays(program))
    with contextlib.ExitStack() as stack:
        if simulated or program.pieces:
            from ..torch.on_arrays import on_arrays

            run = stack.enter_context(on_arrays(program, simulated))
        else:
            device = stack.enter_context(
                contextlib.closing(_Seeded(method, weights, gpu.this_threads_device()))
            )
            run = functools.partial(device.run, method)
        yield lambda inputs: _widened(run(state | inputs))


def _widened(arrays: Arrays) -> Arrays:
    return {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}


class _Seeded(NumpyDevice):
    """With the seed of a saved call, if that is among the inputs."""

    def run(self, method: Method, inputs: Arrays) -> Arrays:
        self._seed = inputs.get(SEED.name, super().seed())
        given = {port.name: inputs[port.name].astype(numpy_dtype(port)) for port in method.inputs}
        bind_axes(method, {name: array.shape for name, array in given.items()})
        return execute(method, self, given)

    def seed(self) -> np.ndarray:
        return self._seed


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None
