"""Converts each function of `steps.py` by itself, after checking that together they are the model."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Collection

import torch
import transformers

from ...backend.support import Support
from ...capture import (
    mark_altered,
    on_cpu,
    private_copy,
    read_inputs,
    restoring,
    running,
)
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.options import QUANTIZED, Options
from ...core.program import Constants, Metadata, Method, Program
from ...core.report import GpuMemory, Report, Verification
from ...core.spec import Generation
from ...core.text import memory, plural
from ...ir.calling import structure
from ...runtime.torch.generation.layout import CacheLayout
from ...verification.comparison import Comparison
from .. import pipeline
from .agreement import as_capture_error, check_against, check_last_position, check_prompts, check_windows
from .calibration import decoder_calls, with_whole_text
from .parts import ModelPart, on_real_values, parts_of
from .probing import freeze_rotary, probe, source_example, source_input
from .real_calls import record_calls


def unwrapped(model: Raw) -> Raw:
    """A `PeftModel` has put its adapters into the layers of the model that it wraps."""
    if not hasattr(model, "get_base_model") or not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning or getattr(
        model.active_peft_config, "alora_invocation_tokens", None
    ):
        raise InputError("Generation takes adapters that change layers, such as LoRA, and not the prompt.")
    return model.get_base_model()


def convert(model: Raw, sizes: Generation, options: Options) -> Program:
    """A program whose methods are the decoder's step, and for an encoder two more."""
    started = time.perf_counter()
    layout, parts = _divide(model, sizes, options)
    programs: dict[str, Program] = {}
    for name, part in parts.items():  # The decoder is last, and gets what the others leave of a budget.
        own = _for(name, part, options, sum(map(_gpu_bytes, programs.values())))
        programs[name] = pipeline.convert(part.module, part.input_shape, own)
    programs = {"decoder": programs["decoder"], **programs}
    methods = {name: _with_steady(program.main, parts[name].steady) for name, program in programs.items()}
    reports = [Report.from_dict(program.metadata.report) for program in programs.values()]
    cached = (
        sum(heads * width for heads, width in layout.widths.values()) * getattr(torch, layout.dtype).itemsize
    )
    states = sum(math.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape in layout.states.values())
    report = dataclasses.replace(
        reports[0],
        model=type(model).__name__,
        inputs=(
            f"text: up to {plural(sizes.max_batch, 'sequence')} of {sizes.max_tokens} tokens",
            f"cache: {layout.dtype}, {memory(cached * sizes.max_tokens + states)} for each sequence",
            *(f"{name}: {', '.join(arguments)}" for name, (_, arguments) in layout.towers.items()),
        ),
        outputs=reports[0].outputs[:1],
        gpu=_with_others(reports[0].gpu, options, sum(map(_gpu_bytes, [*programs.values()][1:]))),
        seconds=time.perf_counter() - started,
        saved_calls=sum(part.saved_calls for part in reports),
        **Program(methods).builder_figures(),
    )
    generation = {
        "class": structure.describe(type(model), lambda *_: None),
        "layout": dataclasses.asdict(layout),
    }
    weights = {name: data for name, each in programs.items() for data in each.constants.weights.values()}
    swappable = {name for method in methods.values() for name in method.swappable}
    built_in = {
        n: digest for n, digest in programs["decoder"].metadata.built_in.items() if n not in swappable
    }
    metadata = Metadata(report.to_dict(), built_in=built_in, generation=generation, portable=options.portable)
    answers = {name: data for name, each in programs.items() for data in each.constants.answers.values()}
    return Program(methods, Constants(weights=weights, answers=answers), metadata)


def _with_steady(method: Method, names: Collection[str]) -> Method:
    ports = tuple(dataclasses.replace(port, steady=port.name in names) for port in method.ports)
    return dataclasses.replace(method, ports=ports)


def check(model: Raw, sizes: Generation, options: Options) -> Support:
    parts = _divide(unwrapped(model), sizes, options)[1]
    found = [
        pipeline.check(part.module, part.input_shape, _for(name, part, options))
        for name, part in parts.items()
    ]
    return next((support for support in found if not support.ok), found[-1])


def compare(model: Raw, sizes: Generation, options: Options) -> Comparison:
    """Of the decoder's step."""
    decoder = _divide(unwrapped(model), sizes, options)[1]["decoder"]
    return pipeline.compare(decoder.module, decoder.input_shape, _for("decoder", decoder, options))


def verify(program: Program, model: Raw, given: Raw, report: Report) -> Verification:
    """Each method is checked as it was after conversion. The result is the decoder's."""
    if given is not None and not isinstance(given, Generation):
        raise InputError(
            "To verify a model for generation, give no input_shape, or Generation(examples=...)."
        )
    saved = CacheLayout(**program.metadata.generation["layout"])
    sizes = dataclasses.replace(given or Generation(), max_batch=saved.max_batch, max_tokens=saved.max_tokens)
    precision = {"float16": "fp16", "bfloat16": "bf16"}.get(saved.dtype, "auto")
    layout, parts = _divide(unwrapped(model), sizes, Options(precision=precision))
    if report.quantized:
        parts["decoder"] = with_whole_text(layout, parts["decoder"])
    checked = []
    for name, method in program.methods.items():
        if name not in parts or parts[name].inputs.keys() != {port.name for port in method.arguments}:
            raise InputError(
                f"The {name} was converted with other inputs than this model and these examples give. Pass a "
                "Generation with the examples of the conversion. An earlier release's model must be "
                "converted again."
            )
        part, alone = parts[name], dataclasses.replace(program, methods={name: method})
        inputs = read_inputs(part.module, part.input_shape).named_as(method.calling)
        checked.append(pipeline.verify(alone, private_copy(part.module), inputs, report))
    return checked[0]


def _for(name: str, part: ModelPart, options: Options, taken: int = 0) -> Options:
    """`taken` is what the parts before it have of `gpu_budget`."""
    options = dataclasses.replace(options, calibration=part.calibration, may_offload=False)
    if options.gpu_budget is not None:
        options = dataclasses.replace(options, gpu_budget=max(options.gpu_budget - taken, 1))
    # The keys for cross-attention are two products, which no budget needs to split.
    return dataclasses.replace(options, memory_budget=None) if name == "source" else options


def _gpu_bytes(program: Program) -> int:
    used = Report.from_dict(program.metadata.report).gpu
    return used.weights + used.activations + used.tensors if used else 0


def _with_others(used: GpuMemory | None, options: Options, others: int) -> GpuMemory | None:
    """An encoder's or a tower's memory is mostly its weights, and counts among those."""
    return used and dataclasses.replace(used, budget=options.gpu_budget or 0, weights=used.weights + others)


def _divide(model: Raw, sizes: Generation, options: Options) -> tuple[CacheLayout, dict[str, ModelPart]]:
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"Generation takes a model of Transformers that has generate(), not a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    calibrates = options.weight_only == "int4"
    if (
        options.precision in QUANTIZED
        or (options.calibration is not None and not calibrates)
        or options.io_dtype
    ):
        raise InputError(
            "Generation takes no io_dtype, and calibration only for weight_only='int4'. To quantize, use "
            "weight_only=."
        )
    model = private_copy(model, announce=True)
    if positions_end := freeze_rotary(model, sizes.max_tokens):
        mark_altered(model)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(options.precision, model.dtype)
    source = source_input(model, sizes) if model.config.is_encoder_decoder else None
    with torch.no_grad(), on_cpu(), running(model) as (called, _), restoring(called):
        layout, found, windows = probe(called, sizes, source, dtype)
        layout = dataclasses.replace(
            layout, positions_end=positions_end, capped=options.gpu_budget is not None
        )
        parts = parts_of(called, layout, source, found)
        with as_capture_error(model):
            check_last_position(parts["decoder"], layout)
            check_windows(parts["decoder"], layout, windows)
        if options.verify:
            check_against(called, layout, parts, source)
        check_prompts(called, layout, parts, sizes.examples)
        functions = {name: part.module for name, part in parts.items()}
        with as_capture_error(model):
            calls = record_calls(
                called, layout, functions, sizes.examples, source and source_example(model, source, 1)
            )
            texts = (
                decoder_calls(called, layout, parts["decoder"], options.calibration) if calibrates else None
            )
    parts = parts_of(model, layout, source, found)
    parts = {name: on_real_values(part, calls[name], calls["tokens"], layout) for name, part in parts.items()}
    if options.weight_only:
        parts["decoder"] = dataclasses.replace(with_whole_text(layout, parts["decoder"]), calibration=texts)
    return layout, parts
