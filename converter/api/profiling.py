"""A converted model's kernels, with their times from TensorRT's profiler where a GPU can run it."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..capture import read_inputs
from ..core.aliases import Raw
from ..core.errors import CheckError, InputError
from ..core.kernels import Kernel, KernelProfile
from ..core.ports import Binding
from ..core.program import Engine, Program
from ..core.report import Report
from ..core.sizes import evaluate
from ..runtime.engine import session
from ..runtime.torch import cuda_torch
from ..runtime.torch.loaded_program import LoadedProgram
from .functions import to_trt

#: The first calls compile and load kernels, and are not counted.
_WARMUP, _RUNS = 3, 20

#: By the number of the engine and the kernel's name, milliseconds.
_Times = dict[tuple[int, str], float]


def profile_conversion(model: Raw, input_shape: Raw, **options: Raw) -> KernelProfile:
    """Convert `model` with the options of `to_trt`, and profile it on its examples."""
    program = to_trt(model, input_shape, **options)._loaded.program
    if program.metadata.generation or not isinstance(model, nn.Module):
        return profile(program)
    inputs = read_inputs(model, input_shape)
    return profile(program, inputs.examples(inputs.sizes("opt")))


def profile(program: Program, examples: Mapping[str, torch.Tensor] | None = None) -> KernelProfile:
    """Inputs that `examples` lacks are made up, at the usual shapes."""
    report = Report.from_dict(program.metadata.report)
    listed = KernelProfile(report.title, report.kernels)
    if reason := next(filter(None, map(cuda_torch.why_unusable, program.engines)), None):
        if not report.kernels:
            raise InputError(f"This model was saved without its list of kernels. Convert it again. {reason}")
        return dataclasses.replace(listed, note=f"Times need a GPU. {reason}")
    sizes = {name: span.opt for name, span in program.main.axes.items()}
    inputs = {b.name: _input(b, sizes, (examples or {}).get(b.name)) for b in program.main.inputs}
    try:
        times = _measure(program, inputs)
    except CheckError as error:
        note = f"It was not timed, as it refuses made-up inputs: {error} Profile the model with an example."
        return dataclasses.replace(listed, note=note)
    kernels = _with_times(report.kernels, times)
    return dataclasses.replace(listed, kernels=kernels, gpu=cuda_torch.cuda.get_device_name())


def _input(binding: Binding, sizes: Mapping[str, int], example: torch.Tensor | None) -> torch.Tensor:
    dtype, shape = getattr(torch, binding.dtype), [evaluate(size, sizes) for size in binding.shape]
    if example is None:  # 0 is a valid index, and True hides nothing in a mask
        example = torch.randn(shape) if dtype.is_floating_point else torch.full(shape, dtype is torch.bool)
    return example.to(dtype)


def _measure(program: Program, inputs: Mapping[str, torch.Tensor]) -> _Times:
    """Each kernel's median time in one call. That of a kernel in a loop or a tile is for all its launches."""
    calls: list[_Times] = []
    numbers = {id(engine): index for index, engine in enumerate(program.numbered_engines)}

    def note(engine: Engine, kernel: str, ms: float) -> None:
        calls[-1][numbers[id(engine)], kernel] += ms

    loaded, token = LoadedProgram(program), session.TIMING.set(note)
    try:
        for _ in range(_WARMUP + _RUNS):
            calls.append(collections.defaultdict(float))
            loaded.compute({name: tensor.clone() for name, tensor in inputs.items()})
    finally:
        session.TIMING.reset(token)
        loaded.close()
    keys = dict.fromkeys(key for call in calls for key in call)
    return {key: statistics.median(call[key] for call in calls[_WARMUP:]) for key in keys}


def _with_times(kernels: Sequence[Kernel], times: _Times) -> tuple[Kernel, ...]:
    """What the profiler reports and the builder did not list is added, so that the times sum to the whole."""
    counts = collections.Counter((kernel.engine, kernel.name) for kernel in kernels)
    timed = [
        dataclasses.replace(kernel, ms=times[key] / counts[key]) if key in times else kernel
        for kernel in kernels
        for key in [(kernel.engine, kernel.name)]
    ]
    others = [
        Kernel(name, "", (), (), 0, 0, engine=engine, ms=ms)
        for (engine, name), ms in times.items()
        if (engine, name) not in counts
    ]
    return (*timed, *others)
