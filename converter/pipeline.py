"""The stages of a conversion, in order: capture, passes, building, guards, verification."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any

from torch import fx, nn

from . import _trt, progress, rows, verification
from .build import Piece, bindings, build_engine, lower_piece
from .builder import choose_backend, choose_targets
from .calling import Inputs
from .capture import Capture, capture
from .capture.copying import private_copy
from .capture.failures import run_eagerly
from .engine import Binding, Engine
from .errors import BuildError
from .execution import Executor
from .graph import val
from .passes import precision
from .passes.fold import fold
from .program import Program
from .report import Report, Verification
from .room import check_room
from .runtime import cuda_torch
from .runtime.checks import describe
from .spec import Options
from .support import Support
from .verification.reference import Eager


def convert(model: nn.Module, input_shape: Any, options: Options) -> Program:
    started = time.perf_counter()
    choose_targets(options, choose_backend(options))  # fail before the slow part
    with progress.step("Tracing"):
        captured = capture(model, input_shape)
        check_room(captured.graph, options.verify)
        graph = prepare(captured, options)
    program = Program(
        captured.input_bindings(),
        bindings(captured.outputs, val(graph.graph.output_node().args[0]), captured.guards),
        _build(captured, graph, options),
        captured.inputs.axes,
        writes=captured.writes,
        calling=dataclasses.asdict(captured.inputs.calling),
        independent=rows.independent_axes(captured),
    )
    for engine in program.engines:
        engine.network.stop_sharing(captured.graph.state_dict().values())
    program = _settle_guards(program, captured, options)
    checked = (
        verify(program, captured.model, captured.inputs, _judged_as(options)) if options.verify else None
    )
    report = summarize(program, type(captured.model).__name__, _judged_as(options), started)
    return dataclasses.replace(program, report=dataclasses.replace(report, verification=checked).to_dict())


def prepare(captured: Capture, options: Options) -> fx.GraphModule:
    """The graph as it is to be lowered."""
    return precision.assign(fold(captured.graph), options.precision)


def check(model: nn.Module, input_shape: Any, options: Options) -> Support:
    captured = capture(model, input_shape)
    piece = Piece(prepare(captured, options), list(captured.inputs.tensors), captured.outputs)
    return Support.of(lower_piece(piece, options, captured.guards)[1])


def verify(program: Program, model: nn.Module, inputs: Inputs, precision: str) -> Verification:
    executor = Executor(program)
    device = cuda_torch.device_of({}) if executor.on_gpu() else None
    try:
        return verification.verify(executor, Eager(model, inputs, program, device), inputs, precision)
    finally:
        executor.close()


def summarize(program: Program, model: str, precision: str, started: float) -> Report:
    def spelled(ends: tuple[Binding, ...]) -> tuple[str, ...]:
        return tuple(f"{end.name}: {end.dtype} {describe(program, end)}" for end in ends)

    engines = program.engines
    builders = {
        f"{_trt.package(e.backend)} {e.version} for {', '.join(e.targets) or 'SM 80 and later'}"
        for e in engines
    }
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


def _judged_as(options: Options) -> str:
    return "tf32" if options.tf32 and options.precision == "fp32" else options.precision


def _build(captured: Capture, graph: fx.GraphModule, options: Options) -> tuple[Engine, ...]:
    piece = Piece(graph, list(captured.inputs.tensors), captured.outputs)
    try:
        return (build_engine(piece, options, captured.guards),)
    except BuildError:
        # The usual cause is a range that the model itself cannot run, and PyTorch says that better.
        for end in ("min", "max") if captured.inputs.axes else ():
            examples = captured.inputs.examples(captured.inputs.sizes(end))
            run_eagerly(private_copy(captured.model), captured.inputs, examples)
        captured.guards.settle(lambda sizes: False)
        raise


def _settle_guards(program: Program, captured: Capture, options: Options) -> Program:
    executor, reference = Executor(program), Eager(captured.model, captured.inputs, program)
    agrees = functools.partial(verification.agrees, executor, reference, captured.inputs, _judged_as(options))
    try:
        return dataclasses.replace(program, guards=captured.guards.settle(agrees))
    finally:
        executor.close()
