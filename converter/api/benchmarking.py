"""The engine beside PyTorch on the same GPU and inputs: in the same precision, and at PyTorch's defaults."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import cuda, nn

from ..capture import private_copy, read_inputs, restoring, running
from ..core.aliases import Json, Raw
from ..core.errors import InputError
from ..core.report import Report
from ..core.spec import Generation, is_size
from ..core.text import memory, table
from ..runtime.torch import cuda_torch
from ..verification.reference import float32_math
from .functions import to_trt

#: PyTorch has no eager int8 or fp8 for whole models on a GPU, so those engines race its fp16.
_TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.float16, "fp8": torch.float16}
_NEW_TOKENS = 32


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p99_ms: float
    #: Rows of the first input, or generated tokens, per second, over all timed calls.
    throughput: float
    #: GPU memory for weights, activations and outputs.
    peak_bytes: int


@dataclass(frozen=True)
class Benchmark:
    report: Report
    torch_weight_bytes: int
    #: None where they could not be measured, and then `note` says why.
    engine: Timing | None = None
    pytorch: Timing | None = None
    gpu: str | None = None
    note: str = ""
    #: The model in its own dtypes, with PyTorch's settings as they are. Those let convolutions use TF32.
    pytorch_defaults: Timing | None = None

    @property
    def speedup(self) -> float | None:
        """PyTorch's median latency over the engine's."""
        return self.pytorch.median_ms / self.engine.median_ms if self.engine and self.pytorch else None

    def to_dict(self) -> dict[str, Json]:
        return {**dataclasses.asdict(self), "speedup": self.speedup}

    def __str__(self) -> str:
        lines = [str(self.report), f"PyTorch's weights take {memory(self.torch_weight_bytes)}."]
        rows = [
            (
                name,
                f"{t.median_ms:.3f} ms",
                f"{t.p99_ms:.3f} ms",
                f"{t.throughput:,.0f}/s",
                memory(t.peak_bytes),
            )
            for name, t in (
                ("TensorRT", self.engine),
                ("PyTorch", self.pytorch),
                ("PyTorch, at its defaults", self.pytorch_defaults),
            )
            if t is not None
        ]
        if rows:
            lines += table([(self.gpu, "median", "p99", "throughput", "peak memory"), *rows])
        if self.speedup:
            lines.append(f"Speed-up: {self.speedup:.2f}×")
        if self.engine and self.pytorch_defaults:
            lines[-1] += (
                f", and {self.pytorch_defaults.median_ms / self.engine.median_ms:.2f}× over the defaults"
            )
        return "\n".join([*lines, self.note]).strip()


def benchmark(
    model: nn.Module, input_shape: Raw, *, warmup: int = 20, runs: int = 200, **options: Raw
) -> Benchmark:
    """Convert `model` with the options of `to_trt`, and time both at the usual shape.

    Without a GPU that can run the engine, the result has conversion time, memory and agreement only.
    """
    if not (is_size(warmup) and is_size(runs) and warmup >= 0 and runs >= 1):
        raise InputError(f"warmup must be 0 or more and runs 1 or more, not {warmup!r} and {runs!r}.")
    if not isinstance(model, nn.Module):
        raise InputError(
            f"A benchmark needs a torch.nn.Module to compare with, not a {type(model).__name__}."
        )
    converted = to_trt(model, input_shape, **options)
    report = converted.report
    dtype = _TORCH_DTYPES.get(report.precision)
    weights = _weight_bytes(model, dtype)
    if reason := next(filter(None, map(cuda_torch.why_unusable, converted.engines)), None):
        return Benchmark(report, weights, note=f"Latency and throughput need a GPU. {reason}")

    job = (_generating if isinstance(input_shape, Generation) else _calling)(model, input_shape, converted)
    # TensorRT allocates weights and activations itself, where PyTorch's counters do not see them.
    held = report.weight_bytes + report.activation_bytes
    engine = measure(lambda: job.run(converted, job.tensors), job.rows, held, warmup, runs)
    converted.close()
    result = Benchmark(report, weights, engine, gpu=cuda.get_device_name())
    if report.precision in ("int8", "fp8"):
        result = dataclasses.replace(result, note="PyTorch ran in fp16.")

    def time_pytorch(dtype: torch.dtype | None) -> Timing:
        """In `dtype`, or in the model's own."""
        copy = private_copy(model, device=cuda_torch.device_of(job.tensors), floats=lambda own: dtype or own)
        own = {name: t.to(job.dtypes[name]) for name, t in job.tensors.items()}
        cast = {name: t.to(dtype) if dtype and t.is_floating_point() else t for name, t in own.items()}
        held = _weight_bytes(model, dtype)
        with running(copy) as (eager, _), restoring(eager):
            return measure(lambda: job.run(eager, cast), job.rows, held, warmup, runs)

    try:
        with float32_math("tf32" if report.precision == "tf32" else "ieee"):
            result = dataclasses.replace(result, pytorch=time_pytorch(dtype))
        return dataclasses.replace(result, pytorch_defaults=time_pytorch(None))
    except RuntimeError as error:  # out of memory, above all: the figures so far still stand
        why, how = str(error).partition("\n")[0][:200], " at its defaults" * bool(result.pytorch)
        note = f"{result.note} PyTorch could not run the model{how} on this GPU: {why}"
        return dataclasses.replace(result, note=note.strip())


class _Job(NamedTuple):
    """What is timed: a function of either model and these tensors, which PyTorch's takes in `dtypes`."""

    run: Callable[[Raw, dict[str, torch.Tensor]], object]
    tensors: dict[str, torch.Tensor]
    dtypes: dict[str, torch.dtype]
    rows: int


def _calling(model: nn.Module, input_shape: Raw, converted: Raw) -> _Job:
    inputs = read_inputs(model, input_shape)
    examples, ends = inputs.examples(inputs.sizes("opt")), converted._loaded.method.arguments
    tensors = {b.name: cuda_torch.to_device(examples[b.name].to(getattr(torch, b.dtype))) for b in ends}
    rows = next((len(tensor) for tensor in tensors.values() if tensor.ndim), 1)
    return _Job(inputs.calling.call, tensors, {name: t.dtype for name, t in examples.items()}, rows)


def _generating(model: Raw, sizes: Generation, converted: Raw) -> _Job:
    """A full batch generates `_NEW_TOKENS` after a short prompt. Those tokens count as its rows."""
    from .generation import probing

    new, prompt = min(_NEW_TOKENS, sizes.max_tokens // 2), min(probing.CHECKED_TOKENS, sizes.max_tokens // 2)
    given = probing.random_tokens(model, sizes.max_batch, prompt)
    if model.config.is_encoder_decoder:
        given = probing.source_example(model, probing.source_input(model, sizes), sizes.max_batch)

    def run(each: Raw, tensors: dict[str, torch.Tensor]) -> object:
        return each.generate(**tensors, min_new_tokens=new, max_new_tokens=new, do_sample=False, num_beams=1)

    name = model.main_input_name
    return _Job(run, {name: cuda_torch.to_device(given)}, {name: given.dtype}, sizes.max_batch * new)


def _weight_bytes(model: nn.Module, dtype: torch.dtype | None) -> int:
    return sum(
        t.numel() * (dtype.itemsize if dtype and t.is_floating_point() else t.itemsize)
        for t in (*model.parameters(), *model.buffers())
    )


def measure(call: Callable[[], object], rows: int, held_bytes: int, warmup: int, runs: int) -> Timing:
    """Time each call alone with CUDA events, on the current stream. Between calls it holds `held_bytes`."""
    times = []
    with torch.no_grad():
        for _ in range(warmup):
            call()
        cuda.synchronize()
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        for _ in range(runs):
            start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            start.record()
            call()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return Timing(
        statistics.median(times),
        sorted(times)[math.ceil(0.99 * runs) - 1],
        1000 * rows * runs / sum(times),
        held_bytes + cuda.max_memory_allocated() - before,
    )
