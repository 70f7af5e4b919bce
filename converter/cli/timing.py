"""`to-trt bench DIR`: a saved model's latency on NumPy arrays. It needs no torch."""

from __future__ import annotations

import dataclasses
import time

import numpy as np

from .. import runtime
from ..core import gpu
from ..core.aliases import Json
from ..core.errors import InputError
from ..core.program import Program
from ..core.sizes import evaluate
from ..runtime.numpy.cuda_numpy import numpy_dtype
from ..runtime.portable import answers
from ..runtime.serialization import store


@dataclasses.dataclass(frozen=True)
class Latency:
    gpu: str
    shapes: dict[str, tuple[int, ...]]
    median_ms: float
    p99_ms: float

    def to_dict(self) -> dict[str, Json]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}: {shape}" for name, shape in self.shapes.items())
        return (
            f"On {self.gpu}, at {shapes}: median {self.median_ms:.3f} ms, p99 {self.p99_ms:.3f} ms.\n"
            "That is by the host's clock, and includes the copies to and from the GPU."
        )


def time_folder(folder: str, warmup: int, runs: int) -> Latency:
    if warmup < 0 or runs < 1:
        raise InputError(f"warmup must be 0 or more and runs 1 or more, not {warmup} and {runs}.")
    inputs, times = _usual_inputs(store.load(folder)), []
    with runtime.load(folder) as model:
        for _ in range(warmup + runs):
            started = time.perf_counter()
            model.run(inputs)
            times.append(1000 * (time.perf_counter() - started))
    here, (median, p99) = gpu.current(0), np.percentile(times[warmup:], [50, 99]).tolist()
    return Latency(here.name if here else "", {name: x.shape for name, x in inputs.items()}, median, p99)


def _usual_inputs(program: Program) -> dict[str, np.ndarray]:
    """At the sizes that it is tuned for: those of a saved call, or else noise, and ones for integers."""
    method, random = program.main, np.random.default_rng(0)
    usual = {name: span.opt for name, span in method.axes.items()}
    shapes = {port: tuple(evaluate(size, usual) for size in port.shape) for port in method.arguments}
    saved = next(iter(program.constants.answers.values()), None)
    for call in answers.loads(saved).calls if saved else ():
        if all(call.inputs[port.name].shape == shape for port, shape in shapes.items()):
            return {port.name: call.inputs[port.name].astype(numpy_dtype(port)) for port in shapes}
    return {
        port.name: np.asarray(
            random.normal(size=shape) if "float" in port.dtype else np.ones(shape), numpy_dtype(port)
        )
        for port, shape in shapes.items()
    }
