"""The functions that users call. Each reads `input_shape` the same way (see docs/inputs.md)."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType

from torch import nn

from ..backend import plugins
from ..backend.support import Support
from ..capture import Profiles, as_module, as_python, private_copy, read_inputs
from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.options import Options
from ..core.program import Program
from ..core.report import Report, Verification
from ..core.spec import Generation, Input
from ..ir.graph import without_autocast
from ..passes.precision.images import Images
from ..runtime.engine.pool import MAX_CONTEXTS
from ..runtime.serialization import store
from ..runtime.serialization.engine_cache import Cache
from ..runtime.torch.forward import initial_state
from ..runtime.torch.language_model import LanguageModel
from ..runtime.torch.module import TRTMethod, TRTModule
from ..runtime.torch.opening import read_program, stand_in, with_functions
from ..verification.comparison import Comparison
from . import call_kinds, exported, pipeline
from .options import parse_options
from .standing_in import in_place_of

_MODEL = ("model", "input_shape", "profiles")


@without_autocast()
def to_trt(
    model: nn.Module | str | os.PathLike[str],
    input_shape: Raw = None,
    *,
    precision: str = "auto",
    calibration: Iterable[Raw] | Images | str | os.PathLike[str] | None = None,
    weight_only: str | None = None,
    module_precision: Mapping[str, str] | None = None,
    io_dtype: Raw = None,
    max_error: float | None = None,
    metric: Callable[[Raw, Raw], float] | None = None,
    tune: bool = False,
    tf32: bool = False,
    fp32_accumulation: bool = False,
    truncate_double: bool = False,
    max_length: int | None = None,
    outputs: Sequence[str] | None = None,
    profiles: Sequence[Raw] | None = None,
    memory_budget: int | str | None = None,
    weight_budget: int | str | None = None,
    gpu_budget: int | str | None = None,
    target: str | Sequence[str] | None = None,
    backend: str = "auto",
    builder: Mapping[str, Raw] | None = None,
    portable: bool | str = False,
    fallback: bool | Sequence[Raw] = False,
    swappable: Sequence[str] | None = None,
    verify: bool = True,
    cache: str | os.PathLike[str] | Cache | None = None,
) -> TRTModule:
    """Convert `model` to a TensorRT engine, and check it against PyTorch. The model is left as it is.

    Args:
        model: a module, a method of one, an `ExportedProgram` or its .pt2 file, or an ONNX file
        (docs/onnx.md). input_shape: a shape, a tensor or an `Input`; or a list (positional) or dict
        (keyword) of these. It may also be what `record` gives, or a `Generation`. An ONNX file needs it
        for dynamic axes. precision: "fp32", "fp16", "bf16", "int8" or "fp8". "auto" is that of the model's
        weights, which is fp32 unless they were cast. What would overflow stays in fp32 (docs/precision.md).
        calibration: real inputs, as an iterable, `images(...)`, or the path of images, .npy files or an
            .npz. int8 and fp8 need them, and fp16 takes its ranges from them instead of from the example.
        weight_only: "int8", "int4", "fp8" or "fp4", to quantize only the weights of linear layers.
        module_precision: a float precision for some modules, such as {"head": "fp32", "*.norm": "fp32"}.
        io_dtype: the dtype of all float inputs and outputs. By default they keep the model's.
        max_error: raise if the outputs are further than this from the original model's.
        metric: how far that is, as a function of the converted model's result and the original's.
        tune: leave unquantized the fewest modules that meet `max_error`. `report.pins` lists them.
        tf32: let fp32 matrix products round their operands to TF32.
        fp32_accumulation: add up fp16 products in fp32, where TensorRT could otherwise choose fp16.
        truncate_double: accept fp32 for sums, differences and comparisons that the model makes in float64.
        profiles: in place of `input_shape`, a list of them. One engine is tuned for each, and a call takes
            the first that it fits.
        outputs: the names of the results to keep, as the report lists them. The rest is not computed.
        max_length: the bound of lengths that follow from values and have no other, as in
            `torch.arange(n.item())`. A call that exceeds it raises (docs/inputs.md).
        memory_budget: a cap on the activation memory of one call, such as "256MiB" or a number of bytes.
            Layers are split into tiles to meet it (docs/memory.md).
        weight_budget: keep only this much of the weights on the GPU, and stream the rest from the host.
        gpu_budget: a cap on all that the model puts on the GPU. If whole tensors do not fit, they stay in
            host memory, and the result takes and returns CPU tensors (docs/memory.md).
        target: the GPUs to build for, such as "sm86". By default this GPU; with none, SM 80 and later.
        backend: "tensorrt", "rtx", or "auto" for standard TensorRT where it is installed and usable.
        builder: TensorRT's own settings, such as {"optimization_level": 5} (docs/api.md).
        portable: let any TensorRT from 10.3, or from a version such as "10.15", build the saved model with
            no torch. `save` then also writes a few of the inputs that it was verified on (docs/portable.md).
        fallback: True leaves in PyTorch what does not convert. A list of module paths, module classes and
            operators leaves those there as well (docs/fallback.md).
        swappable: patterns such as "*.lora_*", for weights that `load_weights` can change with no build.
        verify: compare with PyTorch before returning, and raise on a mismatch.
        cache: a folder that keeps built engines, so that the same network is built once (docs/files.md).
    """
    options = parse_options({name: given for name, given in locals().items() if name not in _MODEL})
    model, input_shape = _model_and_shapes(model, input_shape, profiles)
    route = _generation() if isinstance(input_shape, Generation) else _route(model)
    model = route.unwrapped(model) if isinstance(input_shape, Generation) else model
    return in_place_of(model, call_kinds.convert(route.convert, model, input_shape, options))


@without_autocast()
def check(model: nn.Module | str | os.PathLike[str], input_shape: Raw = None, **options: Raw) -> Support:
    """Everything that `to_trt` with these options would refuse, found without building."""
    model, input_shape = _model_and_shapes(model, input_shape, options.pop("profiles", None))
    route = _generation() if isinstance(input_shape, Generation) else _route(model)
    found = [route.check(model, *kind) for kind in call_kinds.each_kind(input_shape, parse_options(options))]
    return next((support for support in found if not support.ok), found[0])


@without_autocast()
def compare(model: nn.Module, input_shape: Raw = None, **options: Raw) -> Comparison:
    """Each module's error under these options of `to_trt`, and where it first grows. Nothing is built."""
    model, input_shape = _model_and_shapes(model, input_shape, options.pop("profiles", None))
    if _route(model) is not pipeline:
        raise InputError("compare takes a PyTorch model and its input_shape, not an ONNX file.")
    route = _generation() if isinstance(input_shape, Generation) else pipeline
    return route.compare(model, input_shape, parse_options(options))


@without_autocast()
def verify(m: TRTModule, model: nn.Module | str | os.PathLike[str], input_shape: Raw = None) -> Verification:
    """Check a converted model against `model` on these inputs. A mismatch raises `VerificationError`."""
    m = m.module if isinstance(m, TRTMethod) else m
    model, input_shape = _model_and_shapes(model, input_shape, None)
    if isinstance(m, LanguageModel):
        return _generation().verify(m._loaded.program, model, input_shape, m.report)
    if not isinstance(m, TRTModule):
        raise InputError(f"verify takes the result of to_trt or load first, not a {type(m).__name__}.")
    if _route(model) is not pipeline:
        return _route(model).verify(m._loaded.program, model, input_shape, m.report.precision)
    model, whole = as_python(model), m._present_program()
    checks = [
        _verify(whole, model, kind, m.report) for kind, _ in call_kinds.each_kind(input_shape, Options())
    ]
    return max(checks, key=lambda each: each.error)


def _verify(whole: Program, model: nn.Module, input_shape: Raw, report: Report) -> Verification:
    """With the first method that takes a call of this structure."""
    given, refusals = read_inputs(model, input_shape), []
    for name, method in whole.methods.items():
        try:
            inputs = given.named_as(method.calling)
        except InputError as error:
            refusals.append(error)
            continue
        program, inputs.state = dataclasses.replace(whole, methods={name: method}), dict(method.remembered)
        inputs.tensors |= {key: Input(example=t, dtype=t.dtype) for key, t in initial_state(program).items()}
        return pipeline.verify(program, private_copy(model), inputs, report)
    raise refusals[0]


def _model_and_shapes(model: Raw, input_shape: Raw, profiles: Raw) -> tuple[Raw, Raw]:
    if exported.is_exported(model):
        model, own = exported.as_module(model)
        input_shape = own if input_shape is None and profiles is None else input_shape
    return as_module(model), _shapes(model, input_shape, profiles)


def _shapes(model: Raw, input_shape: Raw, profiles: Raw) -> Raw:
    if profiles is None:
        return input_shape
    if input_shape is not None or not isinstance(profiles, (list, tuple)) or not profiles:
        raise InputError(
            "profiles= takes a list with one input_shape for each profile, in place of input_shape."
        )
    if isinstance(model, (str, os.PathLike)):
        raise InputError("profiles= is for PyTorch models. An ONNX file takes one input_shape.")
    return Profiles(profiles)


def _route(model: Raw) -> ModuleType:
    """The module that converts this kind of model. ONNX is an optional dependency."""
    if not isinstance(model, (str, os.PathLike)):
        return pipeline
    from . import from_onnx

    return from_onnx


def _generation() -> ModuleType:
    try:
        from . import generation
    except ModuleNotFoundError:
        raise InputError("Generation needs Transformers 5 or later: pip install transformers") from None
    return generation


def load(
    folder: str | os.PathLike[str],
    *,
    cuda_graphs: bool | None = None,
    max_contexts: int = MAX_CONTEXTS,
    functions: Sequence[Raw] = (),
) -> TRTModule:
    """Open a folder written by `save`. See docs/runtime.md for the options."""
    with store.opened(folder) as saved:
        program = with_functions(read_program(saved), functions)
    plugins.register(program.engines)
    store.check_version(program, folder)
    return stand_in(program, cuda_graphs=cuda_graphs, max_contexts=max_contexts)
