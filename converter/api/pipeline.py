"""The stages of a conversion, in order: capture, passes, building, guards, verification."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator

import safetensors.torch
import torch
from torch import nn

from .. import verification
from ..backend.budget.activations import build_within_budget, warn_if_costly
from ..backend.budget.total import OnHost, build_within_gpu_budget
from ..backend.budget.weight_streaming import share_weight_budget
from ..backend.building.engine import Built, Piece, bindings, build_engine, lower_piece
from ..backend.lowering.patterns.optional import optional_forms
from ..backend.partition.build_steps import build_steps, left_in_pytorch
from ..backend.partition.partitioner import partition
from ..backend.support import Support, warn_of_int8_activations
from ..building.builder import choose_backend, choose_targets
from ..capture import Capture, Inputs, capture, check_allocatable, initial_bytes, keep_outputs, observing
from ..core import gpu, progress
from ..core.aliases import Raw
from ..core.errors import BuildError, CaptureError, InputError, VerificationError, warn
from ..core.options import Options
from ..core.ports import IN_ENGINE, Binding, Port, Role
from ..core.program import Method, Program
from ..core.report import Report, Verification
from ..ir.compat.patches import interruptible, without_garbage_collection
from ..ir.graph import val
from ..passes import experts, precision, rows, swappable
from ..passes.named import named_modules
from ..passes.order import run_passes
from ..passes.precision import summary
from ..passes.precision.ops import is_quantized
from ..runtime.common.input_checks import describe
from ..runtime.portable.answers import SavedCalls, dumps
from ..runtime.torch import cuda_torch
from ..runtime.torch.loaded_program import LoadedProgram
from ..runtime.torch.swappable import fingerprint, with_weights
from ..verification.answers import record_answers
from ..verification.comparison import Comparison
from ..verification.conversion import check_range, verify_conversion, verify_distance
from ..verification.layers import compare_layers
from ..verification.randomness import Comparable, has_random_fills
from ..verification.reference import Eager
from ..verification.swapped import with_other_weights
from .mends import working_mend
from .standing_in import held_weights
from .verify_downscaled import KeptEngines, smaller_input_shape


@interruptible()
def convert(model: nn.Module, input_shape: Raw, options: Options) -> Program:
    try:
        return _convert(model, input_shape, options)
    except VerificationError as error:
        if mend := working_mend(error, options, functools.partial(_convert, model, input_shape)):
            error.args = (f"{error}\nTo mend it, convert with {mend}, which was tried and passes.",)
        raise


def _convert(model: nn.Module, input_shape: Raw, options: Options, like: OnHost | None = None) -> Program:
    """`like` is how the model was cut for the host at a larger size, which this conversion checks."""
    started, options = time.perf_counter(), precision.resolve(options, model)
    choose_targets(options, choose_backend(options))  # fail before the slow part
    if options.gpu_budget is not None and options.cache is None:
        options = dataclasses.replace(options, cache=KeptEngines())
    with progress.step("Tracing"), without_garbage_collection():
        captured = _capture(model, input_shape, options)
        check_allocatable(captured.graph, options.verify and options.gpu_budget is None)
    captured = run_passes(captured, options)
    warn_of_int8_activations(captured.graph.graph, choose_backend(options))
    summary.warn_if_mostly_fp32(captured.graph, options)
    try:
        return _build_and_verify(model, input_shape, captured, options, like, started)
    except (BuildError, VerificationError) as error:
        # With no GPU, a mismatch is a fault in the network and not in TensorRT's kernels.
        by_tensorrt = isinstance(error, BuildError) or gpu.current() is not None
        if not by_tensorrt or not (forms := optional_forms(captured.graph.graph, options)):
            raise
        why = str(error).partition("\n")[0]
    plainer = dataclasses.replace(options, attention_layer=False, skips_arms=False)
    program = _build_and_verify(model, input_shape, captured, plainer, like, started)
    warn(f"The engine was built again without {' and '.join(forms)}, and may be slower. At first: {why}")
    return program


def _build_and_verify(
    model: nn.Module,
    input_shape: Raw,
    captured: Capture,
    options: Options,
    like: OnHost | None,
    started: float,
) -> Program:
    with_weights_as_inputs, outside = swappable.as_inputs(captured)
    with _asking_pytorch_why(captured, options):
        built, tiles = _build(with_weights_as_inputs, options, like)
    if like is None:
        warn_if_costly(built)
    program = _assemble(captured, built, options, outside)

    checked, calls = None, SavedCalls(())
    if options.verify and tiles and like is None and not options.portable:  # which keeps calls at full size
        checked = _verify_smaller(model, input_shape, options, tiles)
    if options.verify and checked is None:
        check_allocatable(captured.traced, True)
        with _beside(program, captured.model, captured.inputs) as (loaded, original):
            checked = verify_conversion(loaded, original, captured, options)
            if options.portable:
                calls = record_answers(loaded, original, captured, options)
        if program.main.swappable and not is_quantized(captured.graph):
            _verify_swapped(program, captured, options)
    for engine in program.engines:  # last, so that verification reads the weights that are in memory anyway
        assert engine.network is not None
        engine.network.stop_sharing(
            x for x in captured.traced.state_dict().values() if x.layout is torch.strided
        )
    report = dataclasses.replace(
        summarize(program, type(captured.model).__name__, judged_as(options), started),
        verification=checked,
        weight_budget=options.weight_budget if built.gpu is None else built.weight_budget,
        gpu=built.gpu,
        pins=dict(captured.pins),
        fp32_accumulation=options.fp32_accumulation,
        swappable_bytes=sum(tensor.nbytes for tensor in outside.tensors.values()),
        memory=built.memory,
        splits=built.splits,
        extra_flops=built.extra_flops + (1 + built.extra_flops) * experts.extra_flops(captured.graph.graph),
        fallbacks=built.fallbacks,
        frozen_observers=observing(captured.model),
        portable=options.portable,
        saved_calls=len(calls.calls),
        **summary.summarize(captured.graph, options.tf32),
    )
    constants = dataclasses.replace(
        program.constants, answers={"forward": dumps(calls)} if calls.calls else {}
    )
    program = dataclasses.replace(program, constants=constants)
    return program.with_metadata(
        report=report.to_dict(),
        portable=options.portable,
        held=held_weights(captured),
        changing=(*captured.changing,),
    )


def _capture(model: nn.Module, input_shape: Raw, options: Options) -> Capture:
    def named(original: nn.Module) -> list[str] | None:
        return None if options.fallback is None else named_modules(options.fallback, original)

    captured = capture(model, input_shape, named, bool(options.swappable), options.max_length)
    return captured if options.outputs is None else keep_outputs(captured, options.outputs)


def _build(captured: Capture, options: Options, like: OnHost | None) -> tuple[Built, OnHost | None]:
    whole, guards = Piece.of(captured), captured.guards
    if options.fallback is not None and (parts := partition(whole, captured.model, options, guards)):
        if options.gpu_budget is not None:
            raise InputError(
                "Some of this model would stay in PyTorch, whose memory gpu_budget= cannot cap. "
                "Use memory_budget= and weight_budget=, which cap the engines."
            )
        return build_steps(whole, parts, options), None
    if options.gpu_budget is not None:
        state = sum(map(len, initial_bytes(captured.inputs).values()))
        return build_within_gpu_budget(whole, options, guards, state, like)
    if options.memory_budget is not None:
        return build_within_budget(whole, [whole], options, guards), None
    return Built((build_engine(whole, options, guards),), guards.axes), None


def _verify_smaller(
    model: nn.Module, input_shape: Raw, options: Options, tiles: OnHost
) -> Verification | None:
    """None if the model is small enough as it is, or takes no other size. Calibration data has one size."""
    if options.calibration is not None or (smaller := smaller_input_shape(model, input_shape, tiles)) is None:
        return None
    try:
        program = _convert(model, smaller[0], options, tiles)
    except (CaptureError, InputError):
        return None
    checked = Report.from_dict(program.metadata.report).verification
    assert checked is not None
    plans = {engine.plan for engine in program.engines}
    same = sum(swept.engine.plan in plans for swept in tiles.sweeps)
    note = f"verified at {smaller[1]}, where {same} of the {len(tiles.sweeps)} engines are the same"
    return dataclasses.replace(checked, notes=(note, *checked.notes))


def _assemble(captured: Capture, built: Built, options: Options, outside: swappable.Outside) -> Program:
    inputs, initial = captured.inputs.bindings(), initial_bytes(captured.inputs)
    between, mixing = built.memory.between if built.memory else 0, rows.why_dependent(captured.traced)
    given = [Port.of(each, Role.STATE if each.name in initial else Role.ARGUMENT) for each in inputs]
    method = Method(
        (
            *(_at_the_door(port, options) for port in (*given, *outside.ports())),
            *_output_ports(captured, options),
        ),
        built.steps if built.gpu else share_weight_budget(built.steps, options.weight_budget),
        built.axes,
        captured.guards.settle(),
        dataclasses.asdict(captured.inputs.calling),
        independent=(str(inputs[0].shape[0]),) if mixing is None else (),
        mixes_rows=mixing or "",
        activation_budget=options.memory_budget and options.memory_budget - between,
        remembered={name: tree for name, tree in captured.inputs.state.items() if tree},
    )
    if not outside.tensors:
        return Program.of(method, initial)
    built_in = {
        name: "" if name in captured.inputs.state else fingerprint(tensor)
        for name, tensor in swappable.named_weights(captured.model).items()
        if name not in outside.inputs
    }
    program = Program.of(method, initial, safetensors.torch.save(outside.tensors))
    return program.with_metadata(built_in=built_in)


def _output_ports(captured: Capture, options: Options) -> Iterator[Port]:
    """The signature's, with the dtypes and shapes of the graph's results."""
    signature, results = captured.signature, val(captured.graph.graph.output_node().args[0])
    for port, end in zip(signature.outputs, bindings(signature.output_names, results, captured.guards)):
        padded = {length.axis for length in port.lengths}
        shape = tuple("?" if axis in padded else size for axis, size in enumerate(end.shape))
        yield _at_the_door(dataclasses.replace(port, dtype=end.dtype, shape=shape), options)


def _at_the_door(port: Port, options: Options) -> Port:
    """With fallback, PyTorch's own pieces take and give the dtypes that TensorRT lacks."""
    widened = port.dtype in IN_ENGINE and options.fallback is None
    if widened and port.role is Role.WEIGHT:
        raise InputError(
            f"The {port.dtype} weight {port.name!r} cannot be swappable. Cast it, or leave it out."
        )
    return dataclasses.replace(port, widened=widened)


def _verify_swapped(program: Program, captured: Capture, options: Options) -> None:
    model, weights = with_other_weights(captured.model, program.main.swappable)
    format = summary.float_format(captured.graph, options.tf32)
    with _beside(with_weights(program, weights), model, captured.inputs) as (loaded, original):
        try:
            verification.verify(loaded, original, captured.inputs, format, None, options.fp32_accumulation, 1)
        except VerificationError as error:
            raise VerificationError(
                f"{error}\nThat is with other values for the swappable weights."
            ) from None


@contextlib.contextmanager
def _asking_pytorch_why(captured: Capture, options: Options) -> Iterator[None]:
    """Builds mostly fail for a range that the model cannot run, and PyTorch says that better."""
    try:
        yield
    except BuildError:
        if options.io_dtype is None:  # or the model would refuse the dtype
            check_range(captured)
        captured.guards.settle()
        raise


@interruptible()
def check(model: nn.Module, input_shape: Raw, options: Options) -> Support:
    options = precision.resolve(options, model)
    captured, _ = swappable.as_inputs(run_passes(_capture(model, input_shape, options), options))
    if options.fallback is None:
        return Support.of(lower_piece(Piece.of(captured), options, captured.guards)[1])
    parts = partition(Piece.of(captured), captured.model, options, captured.guards)
    pieces = left_in_pytorch(parts) if parts else ()
    return Support((), in_pytorch=tuple(op for piece in pieces for op in piece.ops))


@interruptible()
def compare(model: nn.Module, input_shape: Raw, options: Options) -> Comparison:
    options = precision.resolve(options, model)
    captured = _capture(model, input_shape, options)
    check_allocatable(captured.graph, True)
    captured = run_passes(captured, options)
    with progress.step("Comparing"):
        return compare_layers(captured, options, captured.inputs.examples(captured.inputs.runnable("opt")))


def verify(program: Program, model: nn.Module, inputs: Inputs, report: Report) -> Verification:
    for binding in program.main.inputs:
        spec = inputs.tensors[binding.name]
        if spec.example is None and spec.dtype.is_floating_point:  # a bare shape follows io_dtype=
            spec.dtype = getattr(torch, binding.dtype)
    with _beside(program, model, inputs) as (loaded, original):
        if report.quantized:
            return verify_distance(loaded, original, inputs, report.verification)
        format = report.float_format or report.precision
        return verification.verify(loaded, original, inputs, format, None, report.fp32_accumulation)


@contextlib.contextmanager
def _beside(program: Program, model: nn.Module, inputs: Inputs) -> Iterator[tuple[LoadedProgram, Eager]]:
    """The program and the model, ready to run on one device."""
    loaded = Comparable(program)
    device = cuda_torch.device_of({}) if loaded.on_gpu() and not program.main.on_host else None
    try:
        yield loaded, Eager(model, inputs, program.main, device)
    finally:
        loaded.close()


def summarize(program: Program, model: str, precision: str, started: float) -> Report:
    def described(ends: tuple[Binding, ...]) -> tuple[str, ...]:
        return tuple(f"{end.name}: {end.dtype} {describe(method, end)}" for end in ends)

    method = program.main
    return Report(
        model,
        precision,
        inputs=described(method.arguments),
        outputs=described(method.results),
        seconds=time.perf_counter() - started,
        draws=has_random_fills(program),
        seeded=method.takes_seed,
        guards=tuple(guard.condition for guard in method.guards),
        **program.builder_figures(),
    )


def judged_as(options: Options) -> str:
    return "tf32" if options.tf32 and options.precision == "fp32" else options.precision
