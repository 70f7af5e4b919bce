"""The whole check of a fresh conversion: the right reference, the distance, and the first wrong layer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from .. import simulator
from ..capture import Capture, Inputs, private_copy, run_eagerly
from ..core.errors import ConversionError, InputError, VerificationError
from ..core.options import Metric, Options
from ..core.program import Method
from ..core.report import Verification
from ..passes.precision.metric import by_metric
from ..passes.precision.ops import is_quantized
from ..passes.precision.summary import float_format
from ..runtime.torch.loaded_program import LoadedProgram
from . import sets
from .clipping import describe_clipping
from .comparison import Comparison
from .kernels import compare_on_gpu, faulty_fusion
from .layers import compare_layers
from .outputs import compare, format_of, verify
from .quantized import Quantized
from .randomness import same_draws
from .reference import Reference, Tensors
from .rounding import FORMATS
from .samples import Unsuited, first_accepted, values_at_fault

#: The limit for a quantized model's distance, unless the user gives one.
FAR = 0.25
_ROWS_AROUND = 6
_ACCUMULATE = (
    "The GPU may add up fp16 products in fp16: fp32_accumulation=True (--fp32-accumulation) prevents that."
)


def reference_for(captured: Capture, method: Method, original: Reference) -> Reference:
    module = captured.graph
    return (
        Quantized(module, captured.signature.output_names, method, original)
        if is_quantized(module)
        else original
    )


class _CapturedGraph:
    def __init__(self, captured: Capture, options: Options, method: Method) -> None:
        self._captured, self._options = captured, options
        self.opaque = any(e.network and simulator.missing(e.network) for e in method.engines)

    def values_at_fault(self, tensors: Tensors) -> bool:
        return values_at_fault(self._captured.traced, tensors)

    def layers(self, tensors: Tensors) -> Comparison:
        return Comparison(()) if self.opaque else compare_layers(self._captured, self._options, tensors)

    def check_layers(self, tensors: Tensors) -> bool:
        if (layers := self.layers(tensors)).wrong:
            raise _failure("A layer of the converted model does not match PyTorch.", layers)
        return not self.opaque


def _failure(problem: str, layers: Comparison) -> VerificationError:
    return VerificationError(f"{problem}\n{layers.excerpt(_ROWS_AROUND)}", comparison=layers)


def verify_conversion(
    loaded: LoadedProgram, original: Reference, captured: Capture, options: Options
) -> Verification:
    """Check the engines that were made from `captured`. A mismatch raises, with a table of the layers."""
    inputs, format = captured.inputs, float_format(captured.graph, options.tf32)
    reference = reference_for(captured, loaded.method, original)
    graph = _CapturedGraph(captured, options, loaded.method)
    try:
        checked = verify(loaded, reference, inputs, format, graph, options.fp32_accumulation)
        allowed = format_of(loaded, format, options.fp32_accumulation)
        if allowed.half_sums and checked.error > allowed.floor and not graph.opaque:
            # What is allowed to the kernels must not hide a fault in the network.
            simulated = _Answering(loaded, loaded.simulate, on_gpu=False)
            verify(simulated, reference, inputs, format, graph, shapes=1)
    except VerificationError as error:
        if error.tensors is not None:
            with _adding_to(error):
                error.comparison = compare_layers(captured, options, error.tensors)
            with _adding_to(error):
                _blame_the_rest(error, loaded, reference, captured, options)
        raise
    quantized, limit = reference is not original, options.max_error
    if not quantized and limit is None:
        return checked

    far = _distance(loaded, original, inputs, options.metric, captured.held_out)
    if captured.held_out and options.metric is None:  # The example may be unlike all calibration data.
        own = _distance(loaded, original, inputs, None)
        far = own if own.mean > max(FAR, limit or 0) else far
    layers = functools.cache(lambda: graph.layers(far.worst_on))
    notes = list(checked.notes)
    if quantized:
        if layers().wrong:
            raise _failure(f"The converted model does not match {reference.label}.", layers())
        note = "in the simulator, each layer also matches on its own inputs"
        notes.append("it has plugins, so its layers were not compared one by one" if graph.opaque else note)
    if options.calibration is not None and not captured.held_out:
        notes.append("there was too little calibration data to hold any out, so new data may be further off")
    if not far.mean <= (limit or FAR):
        advice = (
            ""
            if limit
            else " Check that the calibration data is like the real inputs, or accept it with max_error=."
        )
        closer = f" {_ACCUMULATE}" * format_of(loaded, format, options.fp32_accumulation).half_sums
        raise _failure(_too_far(far.mean, limit or FAR) + advice + closer, layers())
    return dataclasses.replace(
        checked,
        notes=tuple(notes),
        distance=far.mean,
        worst_distance=far.worst if captured.held_out else None,
        max_error=limit,
        own_metric=options.metric is not None,
    )


def check_range(captured: Capture) -> None:
    """Raise if the model itself cannot run at an end of its range, whatever the values."""
    inputs = captured.inputs
    for end in ("min", "max") if inputs.axes else ():
        try:
            first_accepted(
                lambda tensors: run_eagerly(private_copy(captured.model), inputs, tensors),
                inputs,
                inputs.runnable(end),
            )
        except Unsuited as error:
            if not values_at_fault(captured.traced, error.tensors):
                raise InputError(*error.args) from None


def verify_distance(
    loaded: LoadedProgram, original: Reference, inputs: Inputs, before: Verification | None
) -> Verification:
    """For a quantized model whose graph is no longer there. `before` is its first verification."""
    limit = before.max_error if before and before.max_error and not before.own_metric else FAR
    far = _distance(loaded, original, inputs, None)
    clipping = describe_clipping(loaded, far.worst_on)
    if not far.mean <= limit:
        advice = "Give inputs like those it was calibrated on, or calibrate on inputs like these."
        raise VerificationError("\n".join([f"{_too_far(far.mean, limit)} {advice}", *clipping]))
    note = "it is quantized, so only its distance from the original was checked"
    ran_on = "engine" if loaded.on_gpu() else "simulator"
    return Verification(ran_on, original.label, far.mean, limit, 1, (note, *clipping), distance=far.mean)


@dataclasses.dataclass(frozen=True)
class _Distances:
    mean: float
    worst: float
    worst_on: Tensors


def _distance(
    loaded: LoadedProgram,
    original: Reference,
    inputs: Inputs,
    metric: Metric | None,
    held_out: Sequence[Sequence[torch.Tensor]] = (),
) -> _Distances:
    """Over the data that calibration has not seen, or else on the largest real call, or on the example."""

    def measure(tensors: Tensors) -> float:
        with same_draws(loaded.program):
            wanted, got = original(tensors), loaded.compute(tensors)
        if metric is None:
            return sets.distance(loaded.method, got, wanted)
        return by_metric(metric, loaded.method.calling["result"], got, wanted)

    if not held_out:
        real = max(map(inputs.sizes_in, inputs.recorded), key=lambda of: math.prod(of.values()), default=None)
        tensors, found = first_accepted(measure, inputs, inputs.capped(real or inputs.sizes("opt")))
        return _Distances(found, found, tensors)
    specs = inputs.tensors.items()
    batches = [{name: t.to(spec.dtype) for (name, spec), t in zip(specs, sample)} for sample in held_out]
    each = torch.tensor([measure(batch) for batch in batches], dtype=torch.float64)
    return _Distances(float(each.mean()), float(each.max()), batches[int(each.argmax())])


def _too_far(found: float, limit: float) -> str:
    return f"The converted model is too far from the original: distance {found:.2g}, limit {limit:.2g}."


class _Answering(LoadedProgram):
    """A program whose outputs come from elsewhere than its engines."""

    def __init__(self, loaded: LoadedProgram, answer: Callable[[Tensors], Tensors], on_gpu: bool) -> None:
        self.program, self.method = loaded.program, loaded.method
        self._answer, self._on_gpu = answer, on_gpu

    def on_gpu(self) -> bool:
        return self._on_gpu

    def compute(self, tensors: Tensors) -> Tensors:
        return self._answer(tensors)


def _blame_the_rest(
    error: VerificationError, loaded: LoadedProgram, reference: Reference, captured: Capture, options: Options
) -> None:
    """Add the table to the message, or say what it cannot show."""
    layers, tensors, method = error.comparison, error.tensors, loaded.method
    assert tensors is not None
    format = format_of(loaded, float_format(captured.graph, options.tf32), options.fp32_accumulation)

    def right(answer: Callable[[Tensors], Tensors], on_gpu: bool) -> bool:
        allowed = format if on_gpu else FORMATS[format.name]
        verdicts = compare(_Answering(loaded, answer, on_gpu), reference, tensors, captured.inputs, allowed)
        return not any(verdict.problem for verdict in verdicts.values())

    def right_on_gpu(outputs: Tensors) -> bool:
        outputs = method.trim(outputs)
        return right(lambda given: outputs if given is tensors else loaded.simulate(given), True)

    if loaded.on_gpu() and right(loaded.simulate, False):
        _append(
            error,
            "The engine ran on the GPU. The simulator shows no fault in the same network, so the "
            f"difference comes from TensorRT's kernels.{f' {_ACCUMULATE}' * format.half_sums}",
        )
        error.comparison = compare_on_gpu(captured, options, tensors)
        if error.comparison.wrong:
            _append(error, error.comparison.excerpt(_ROWS_AROUND))
        elif fused := faulty_fusion(captured, options, tensors, right_on_gpu):
            _append(
                error,
                f"Each layer alone is right on the GPU. The fault is in TensorRT's fusion of {fused}\n"
                "with what follows it. Give that module another precision, or name it in fallback=.",
            )
        else:
            _append(error, "No single layer is wrong on the GPU. Try a higher precision, or another backend.")
        return
    if layers is not None:
        _append(error, layers.excerpt(_ROWS_AROUND))
        if layers.first is None:
            _append(
                error,
                "So the difference comes from tracing, or from dividing the graph into tiles or pieces.",
            )


@contextlib.contextmanager
def _adding_to(error: VerificationError) -> Iterator[None]:
    """A failure to explain a mismatch must not hide it."""
    try:
        yield
    except ConversionError as second:
        _append(error, f"The layers could not be compared: {second}")


def _append(error: VerificationError, text: str) -> None:
    error.args = (f"{error}\n{text}",)
