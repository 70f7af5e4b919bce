"""ONNX files as models: NVIDIA's parser makes the network, and the rest is as for a PyTorch model."""

from __future__ import annotations

import dataclasses
import os
import time

from ... import verification
from ...backend.building.engine import build_network
from ...backend.support import Support, UnsupportedError
from ...building.builder import choose_backend, choose_targets
from ...capture import Inputs
from ...core import progress
from ...core.aliases import Raw
from ...core.errors import BuildError, InputError
from ...core.options import Options
from ...core.ports import SEED, Binding
from ...core.profile import Profile
from ...core.program import Method, Program
from ...core.report import Verification
from ...runtime.torch.loaded_program import LoadedProgram
from ...simulator import Network
from ...verification.samples import first_accepted
from .. import pipeline

try:
    import onnx
except ImportError:
    raise InputError("Reading an ONNX file needs two packages: pip install onnx onnxruntime") from None

from . import half_precision, parsing, reading, shapes
from .reference import Evaluated

#: The other options act on a graph of PyTorch operators.
_OPTIONS = ("precision", "tf32", "target", "backend", "builder", "verify", "cache", "weight_budget")


def convert(path: str | os.PathLike[str], input_shape: Raw, options: Options) -> Program:
    started = time.perf_counter()
    source, inputs, model = _prepare(path, input_shape, options)
    builder, network, support = parsing.parse(model, source.path, options)
    if not support.ok:
        raise UnsupportedError(support)
    # Before the slow part, as it may refuse the model.
    reference = Evaluated(source) if options.verify else None
    given = inputs.bindings()
    outputs = tuple(
        Binding(wire.name, wire.dtype, shapes.output_shape(declared, wire.shape, inputs))
        for wire, declared in zip(network.outputs, model.graph.output)
    )
    _check_ends(network, given, model)
    try:
        engine = build_network(builder, network, given, outputs, Profile.of(given, inputs.axes))
    except BuildError as error:
        # The usual cause is a range that the model cannot run, and the reference says that better.
        for end in ("min", "max") if reference and inputs.axes else ():
            first_accepted(reference, inputs, inputs.sizes(end))  # type: ignore[arg-type]
        cause, _, cure = str(error).rpartition("\n")
        if "fallback" in cure:
            cure = "Try other shapes or another precision, or convert the PyTorch model itself."
        raise BuildError(f"{cause}\n{cure}") from None
    engine = dataclasses.replace(engine, weight_budget=options.weight_budget)
    program = Program.of(
        Method.of(given, outputs, [engine], axes=inputs.axes, calling=dataclasses.asdict(inputs.calling))
    )
    precision = pipeline.judged_as(dataclasses.replace(options, precision=half_precision.coarsest(model)))
    checked = _verify(program, reference, inputs, precision) if reference else None
    report = pipeline.summarize(program, source.path.name, precision, started)
    report = dataclasses.replace(report, verification=checked, weight_budget=options.weight_budget)
    return program.with_metadata(report=report.to_dict())


def check(path: str | os.PathLike[str], input_shape: Raw, options: Options) -> Support:
    source, _, model = _prepare(path, input_shape, options)
    return parsing.parse(model, source.path, options)[2]


def verify(program: Program, path: str | os.PathLike[str], input_shape: Raw, precision: str) -> Verification:
    source = reading.read(path)
    ours, theirs = [b.name for b in program.main.outputs], [value.name for value in source.model.graph.output]
    if ours != theirs:
        raise InputError(f"The engine's outputs are {ours}, but those of {source.path} are {theirs}.")
    return _verify(program, Evaluated(source), shapes.read_inputs(source, input_shape), precision)


def _verify(program: Program, reference: Evaluated, inputs: Inputs, precision: str) -> Verification:
    loaded = LoadedProgram(program)
    try:
        return verification.verify(loaded, reference, inputs, precision)
    finally:
        loaded.close()


def _prepare(
    path: str | os.PathLike[str], input_shape: Raw, options: Options
) -> tuple[reading.Source, Inputs, onnx.ModelProto]:
    """The file, its inputs, and the model for the parser: at those shapes and in that precision."""
    plain = Options()
    for name in [field.name for field in dataclasses.fields(options) if field.name not in _OPTIONS]:
        if getattr(options, name) is not getattr(plain, name):
            raise InputError(
                f"{name}= does not apply to an ONNX file, as it works on PyTorch's operators. "
                "Leave it out, or convert the PyTorch model that the file came from."
            )
    if options.precision not in ("auto", "fp32", *half_precision.TYPES):
        raise InputError(
            f"precision={options.precision!r} does not apply to an ONNX file. Convert the PyTorch model that "
            "it came from, or quantize the file first: QuantizeLinear and DequantizeLinear are converted."
        )
    choose_targets(options, choose_backend(options))
    with progress.step("Reading"):
        source = reading.read(path)
        inputs = shapes.read_inputs(source, input_shape)
        model = shapes.at_shapes(source, inputs)
        if options.precision not in ("auto", own := half_precision.coarsest(model)) and own != "fp32":
            raise InputError(
                f"{source.path.name} is already in {own}, so precision={options.precision!r} cannot apply. "
                "Leave it out, or export the model in fp32."
            )
        if options.precision in half_precision.TYPES and own == "fp32":
            half_precision.lower(model, source.path.parent, options.precision)
    return source, inputs, model


def _check_ends(network: Network, given: tuple[Binding, ...], model: onnx.ModelProto) -> None:
    """The parser renames an input that is also an output, which the runtime could then not bind."""
    expected = [binding.name for binding in given], [value.name for value in model.graph.output]
    found = (
        [wire.name for wire in network.inputs if wire.name != SEED.name],
        [wire.name for wire in network.outputs],
    )
    if found != expected:
        raise InputError(
            f"The file's inputs and outputs are {expected}, but TensorRT's parser made {found} of them. "
            "Give each output a name of its own, with an Identity node."
        )
