"""The stages of a conversion, in order: capture, passes, building, guards, verification."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from . import gpu, padding, precision, progress, verification
from .builder import choose_backend, choose_targets
from .building import Piece, bindings, lower_piece
from .capture import Capture, capture
from .capture.copying import private_copy
from .capture.failures import run_eagerly
from .capture.room import check_room
from .errors import BuildError
from .extensions import PADDED_FORMS
from .fallback import Built, build_steps
from .fallback.named import is_named
from .fallback.partition import partition
from .graph import val
from .inputs import Inputs
from .module.execution import Executor
from .passes import rows
from .passes.complex import without_complex
from .passes.fold import fold
from .passes.precision import summary
from .program import Binding, Program
from .report import Report, Verification
from .runtime import cuda_torch
from .runtime.checks import describe
from .spec import Options
from .support import Support
from .verification.comparison import Comparison
from .verification.conversion import reference_for, verify_conversion, verify_distance
from .verification.layers import compare_layers
from .verification.reference import Eager


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes many objects that stay alive, and each collection would walk all of PyTorch's too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def convert(model: nn.Module, input_shape: Any, options: Options) -> Program:
    started, options = time.perf_counter(), precision.resolve(options, model)
    choose_targets(options, choose_backend(options))  # fail before the slow part
    with progress.step("Tracing"), _without_garbage_collection():
        captured = _capture(model, input_shape, options)
        check_room(captured.graph, options.verify)
    graph = prepare(captured, options)
    built = _build(captured, graph, options)
    inputs = captured.inputs.bindings()
    program = Program(
        inputs,
        bindings(captured.outputs, val(graph.graph.output_node().args[0]), captured.guards),
        built.steps,
        built.axes,
        writes=captured.writes,
        calling=dataclasses.asdict(captured.inputs.calling),
        independent=(str(inputs[0].shape[0]),) if rows.independent(captured.graph) else (),
    )
    for engine in program.engines:
        engine.network.stop_sharing(captured.graph.state_dict().values())
    program = _settle_guards(padding.trimmed(program, captured), graph, captured, options)
    checked = None
    if options.verify:
        with _beside(program, captured.model, captured.inputs) as (executor, original):
            checked = verify_conversion(executor, original, graph, captured, options)
    report = summarize(program, type(captured.model).__name__, judged_as(options), started)
    report = dataclasses.replace(report, verification=checked, **summary.summarize(graph, options.tf32))
    return dataclasses.replace(program, report=dataclasses.replace(report, **built.facts).to_dict())


def _capture(model: nn.Module, input_shape: Any, options: Options) -> Capture:
    captured = capture(model, input_shape)
    paddable = [node for node in captured.graph.graph.nodes if node.target in PADDED_FORMS]
    kept = any(is_named(node, captured.model, options.fallback or ()) for node in paddable)
    return captured if kept else padding.pad(captured)


def prepare(captured: Capture, options: Options) -> fx.GraphModule:
    """The graph as it is to be lowered."""
    graph = fold(without_complex(captured.graph))
    return precision.apply(graph, captured, precision.resolve(options, captured.model))


def check(model: nn.Module, input_shape: Any, options: Options) -> Support:
    options = precision.resolve(options, model)
    captured = _capture(model, input_shape, options)
    piece = Piece(prepare(captured, options), list(captured.inputs.tensors), captured.outputs)
    if options.fallback is not None:
        partition(piece, captured.model, options, captured.guards)  # for its errors
        return Support(())
    return Support.of(lower_piece(piece, options, captured.guards)[1])


def compare(model: nn.Module, input_shape: Any, options: Options) -> Comparison:
    captured = _capture(model, input_shape, options)
    check_room(captured.graph, True)
    graph = prepare(captured, options)
    with progress.step("Comparing"):
        return compare_layers(
            graph, captured, options, captured.inputs.examples(captured.inputs.sizes("opt"))
        )


def verify(program: Program, model: nn.Module, inputs: Inputs, report: Report) -> Verification:
    for binding in program.inputs:
        spec = inputs.tensors[binding.name]
        if spec.example is None and spec.dtype.is_floating_point:  # a bare shape follows io_dtype=
            spec.dtype = getattr(torch, binding.dtype)
    with _beside(program, model, inputs) as (executor, original):
        if report.quantized:
            limit = report.verification.max_error if report.verification else None
            return verify_distance(executor, original, inputs, limit)
        return verification.verify(executor, original, inputs, report.float_format or report.precision)


@contextlib.contextmanager
def _beside(program: Program, model: nn.Module, inputs: Inputs) -> Iterator[tuple[Executor, Eager]]:
    """The program and the model, ready to run on one device."""
    executor = Executor(program)
    device = cuda_torch.device_of({}) if executor.on_gpu() else None
    try:
        yield executor, Eager(model, inputs, program, device)
    finally:
        executor.close()


def summarize(program: Program, model: str, precision: str, started: float) -> Report:
    def spelled(ends: tuple[Binding, ...]) -> tuple[str, ...]:
        return tuple(f"{end.name}: {end.dtype} {describe(program, end)}" for end in ends)

    engines = program.engines
    builders = {gpu.describe_builder(engine.backend, engine.version, engine.targets) for engine in engines}
    return Report(
        model,
        precision,
        ", ".join(builders) or "nothing",
        spelled(program.inputs),
        spelled(program.outputs),
        layers=sum(engine.layers for engine in engines),
        activation_bytes=sum(engine.activation_bytes for engine in engines),
        weight_bytes=sum(engine.weight_bytes for engine in engines),
        seconds=time.perf_counter() - started,
        guards=tuple(guard.condition for guard in program.guards),
    )


def judged_as(options: Options) -> str:
    return "tf32" if options.tf32 and options.precision == "fp32" else options.precision


def _build(captured: Capture, graph: fx.GraphModule, options: Options) -> Built:
    piece = Piece(graph, list(captured.inputs.tensors), captured.outputs)
    try:
        return build_steps(piece, captured.model, options, captured.guards)
    except BuildError:
        # The usual cause is a range that the model itself cannot run, and PyTorch says that better.
        for end in ("min", "max") if captured.inputs.axes else ():
            examples = captured.inputs.examples(captured.inputs.sizes(end))
            if options.io_dtype is None:  # or the model would refuse the dtype
                run_eagerly(private_copy(captured.model), captured.inputs, examples)
        captured.guards.settle(lambda sizes: False)
        raise


def _settle_guards(program: Program, graph: fx.GraphModule, captured: Capture, options: Options) -> Program:
    executor, format = Executor(program), summary.float_format(graph, options.tf32)
    reference = reference_for(graph, captured, program, Eager(captured.model, captured.inputs, program))
    agrees = functools.partial(verification.agrees, executor, reference, captured.inputs, format)
    try:
        return dataclasses.replace(program, guards=captured.guards.settle(agrees))
    finally:
        executor.close()
