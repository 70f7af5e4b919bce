"""Converts each function of `steps.py` by itself, after checking that together they are the model."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...backend.support import Support
from ...capture import (
    AbstractValue,
    Adapter,
    Reader,
    WithCalls,
    as_input,
    on_cpu,
    private_copy,
    read_inputs,
    restoring,
    running,
)
from ...core.aliases import Raw
from ...core.errors import CaptureError, ConversionError, InputError, VerificationError
from ...core.options import QUANTIZED, Options
from ...core.program import Constants, Metadata, Method, Program
from ...core.report import Report
from ...core.spec import Generation, Input
from ...core.text import dtype_name, memory
from ...ir.calling import structure
from ...ir.graph import HALF_DTYPES
from ...runtime.torch.generation import cache as caches
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.decoding import CacheLayout, Decoding
from .. import pipeline
from . import steps
from .real_calls import filled, record_calls

_Shapes = dict[str, Input]
_CHECKED_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class _Part:
    module: nn.Module
    inputs: _Shapes
    #: The inputs that belong to the cache, and stay in place from one token to the next.
    steady: Collection[str] = ()
    calls: Sequence[Tensors] = ()

    @property
    def input_shape(self) -> WithCalls:
        return WithCalls(self.inputs, [{name: call[name] for name in self.inputs} for call in self.calls])


def convert(model: Raw, sizes: Generation, options: Options) -> Program:
    """A program whose methods are the decoder's step, and for an encoder two more."""
    started = time.perf_counter()
    layout, parts = _divide(model, sizes, options)
    programs = {
        name: pipeline.convert(part.module, part.input_shape, _for(name, options))
        for name, part in parts.items()
    }
    programs = {"decoder": programs["decoder"], **programs}
    methods = {name: _with_steady(program.main, parts[name].steady) for name, program in programs.items()}
    reports = [Report.from_dict(program.metadata.report) for program in programs.values()]
    cached = (
        sum(heads * width for heads, width in layout.widths.values()) * getattr(torch, layout.dtype).itemsize
    )
    report = dataclasses.replace(
        reports[0],
        model=type(model).__name__,
        inputs=(
            f"up to {sizes.max_batch} sequences of {sizes.max_tokens} tokens",
            f"cache: {layout.dtype}, {memory(cached * sizes.max_tokens)} for each sequence",
        ),
        outputs=reports[0].outputs[:1],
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
    parts = _divide(model, sizes, options)[1]
    found = [
        pipeline.check(part.module, part.input_shape, _for(name, options)) for name, part in parts.items()
    ]
    return next((support for support in found if not support.ok), found[-1])


def _for(part: str, options: Options) -> Options:
    """The keys for cross-attention are two products, which no budget needs to split."""
    if options.gpu_budget is not None:
        raise InputError("gpu_budget= does not go with Generation. Use memory_budget= and weight_budget=.")
    return dataclasses.replace(options, memory_budget=None) if part == "source" else options


def _divide(model: Raw, sizes: Generation, options: Options) -> tuple[CacheLayout, dict[str, _Part]]:
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"Generation takes a model of Transformers that has generate(), not a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    if options.precision in QUANTIZED or options.calibration is not None or options.io_dtype:
        raise InputError("Generation takes no calibration and no io_dtype. To quantize, use weight_only=.")
    model = private_copy(model, announce=True)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(options.precision, model.dtype)
    source = _source(model, sizes) if model.config.is_encoder_decoder else None
    with torch.no_grad(), on_cpu(), running(model) as (called, _), restoring(called):
        layout, found = _probe(called, sizes, source, dtype)
        parts = _parts(called, layout, source, found)
        _check_last_position(parts["decoder"], layout)
        if options.verify:
            _check_against(called, layout, parts, source)
        functions = {name: part.module for name, part in parts.items()}
        with _as_capture_error(model):
            calls = record_calls(
                called, layout, functions, sizes.examples, source and _example(model, source, 1)
            )
    parts = _parts(model, layout, source, found)
    return layout, {
        name: _on_real_values(part, calls[name], calls["tokens"], layout) for name, part in parts.items()
    }


def _on_real_values(part: _Part, calls: list[Tensors], tokens: list[Tensors], layout: CacheLayout) -> _Part:
    """The real calls are checked as they are. The examples for other sizes are made of their values."""
    inputs, last = {name: copy.copy(spec) for name, spec in part.inputs.items()}, calls[-1]
    for name, spec in inputs.items():
        if name in layout.widths:
            spec.example = filled(last[name], int(last["start"]))
        elif name == "input_ids":
            spec.example = torch.cat([call["input_ids"] for call in (calls[0], *tokens)], 1)[:, : spec.max[1]]
        elif name == "position_ids":
            spec.example = torch.arange(layout.max_tokens).roll(1)[None]  # the last, and then in order
        elif name not in ("mask", "start", "source_mask"):
            spec.example = last[name]
    return dataclasses.replace(part, inputs=inputs, calls=calls)


@contextlib.contextmanager
def _as_capture_error(model: Raw) -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        raise CaptureError(
            f"{type(model).__name__} does not run with a cache of a fixed length: "
            f"{type(error).__name__}: {error}"
        ) from error


def _source(model: Raw, sizes: Generation) -> Input:
    """The encoder's input, for one sequence."""
    config, name = getattr(model.config, "encoder", model.config), model.main_input_name
    if sizes.source is not None:
        if (given := as_input(sizes.source)) is None:
            raise InputError(f"source= is the shape of the encoder's input, not {sizes.source!r}.")
        return given
    if name == "input_ids":
        ids = _tokens(model, 1, sizes.max_tokens)
        return Input(min=(1, 1), opt=(1, max(sizes.max_tokens // 2, 1)), max=ids.shape, example=ids)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return Input((1, config.num_mel_bins, 2 * config.max_source_positions))
    if name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        return Input((1, getattr(config, "num_channels", 3), side, side))
    raise InputError(
        f"The encoder takes {name}, whose shape is not in the config. Give Generation(source=shape)."
    )


def _tokens(model: Raw, batch: int, count: int) -> torch.Tensor:
    words = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(words, (batch, count), generator=torch.Generator().manual_seed(0))


def _example(model: Raw, source: Input, batch: int) -> torch.Tensor:
    """At its smallest size, or for text at a few tokens."""
    if source.example is not None and source.example.is_floating_point():
        return source.example[:1].expand(batch, *source.example.shape[1:]).to("cpu", model.dtype)
    if model.main_input_name == "input_ids":
        return _tokens(model, batch, min(max(source.min[1], _CHECKED_TOKENS), source.max[1]))
    noise = torch.randn(batch, *source.min[1:], generator=torch.Generator().manual_seed(0))
    return noise.to(model.dtype)


def _probe(
    model: Raw, sizes: Generation, source: Input | None, dtype: torch.dtype
) -> tuple[CacheLayout, Tensors]:
    """From a call with the model's own cache: the layout, and an encoder's output, keys and values."""
    hidden, masking = None, "takes"
    try:
        if source:
            hidden = steps.encoder(model, example := _example(model, source, 1))["hidden"]
            masking = "takes" if model.main_input_name == "input_ids" else _use_of_mask(model, example)
        given = {"decoder_input_ids" if source else "input_ids": _tokens(model, 1, 2), "use_cache": True}
        output = model(**given, **{"encoder_outputs": (hidden,)} if source else {}, return_dict=True)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"The model fails in PyTorch itself on two tokens: {error}") from None
    cache = output.get("cache", output.get("past_key_values"))
    layers = [layer for part in caches.parts(cache) for layer in getattr(part, "layers", [None])]
    if odd := [layer for layer in layers if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer)]:
        raise CaptureError(
            f"Generation needs a cache of keys and values, and {type(model).__name__} has a "
            f"{type(odd[0] or cache).__name__}. Convert its forward, with the cache as an argument."
        )
    own = {name: tensor for name, tensor in caches.own_tensors(cache).items() if tensor is not None}
    widths = {name: [t.shape[1], t.shape[3]] for name, t in own.items()}
    sliding = [bool(layer.is_sliding) for layer in caches.own(cache).layers][: len(widths) // 2]
    positions, name = steps.takes_positions(model), model.main_input_name if source else None
    packs = positions and not source and _packs(model)
    layout = CacheLayout(
        sizes.max_batch, sizes.max_tokens, dtype_name(dtype), widths, sliding, positions, name, masking, packs
    )
    crossed = {name: tensor for name, tensor in caches.source_tensors(cache).items() if tensor is not None}
    return layout, crossed | ({} if hidden is None else {"hidden": hidden})


def _packs(model: Raw) -> bool:
    """Whether a token whose position starts again is blind to the one before it."""
    ids, positions = torch.tensor([[0, 2], [1, 2]]), torch.zeros(2, 2, dtype=torch.int64)
    first, second = model(input_ids=ids, position_ids=positions, use_cache=False, return_dict=True).logits[
        :, 1
    ]
    return torch.allclose(first, second, atol=1e-5)


def _use_of_mask(model: Raw, example: torch.Tensor) -> str:
    """Whether an encoder of something else than text reads its mask."""
    reader = Reader()
    try:
        hidden = steps.encoder(model, example, AbstractValue("attention_mask", reader))["hidden"]
    except Exception:
        return "needs"
    return (
        "ignores" if isinstance(hidden, torch.Tensor) and not reader.asked and not reader.reads else "needs"
    )


def _parts(model: Raw, layout: CacheLayout, source: Input | None, found: Tensors) -> dict[str, _Part]:
    length, dtype = layout.max_tokens, getattr(torch, layout.dtype)

    def rows(*sizes: int | tuple[int, int, int], axis: str = "", **given: Raw) -> Input:
        """A tuple is the least, usual and greatest size of `axis`."""
        ends = [
            (1, layout.max_batch, layout.max_batch),
            *((n,) * 3 if isinstance(n, int) else n for n in sizes),
        ]
        names = {0: "batch"} | {i + 1: axis for i, n in enumerate(sizes) if axis and not isinstance(n, int)}
        low, usual, high = zip(*ends)
        return Input(min=low, opt=usual, max=high, axes=names, **given)

    new = (1, 1, length)
    # The examples reach the last position, which a model with a shorter table of positions refuses.
    decoder = {
        "input_ids": rows(new, axis="tokens", example=_tokens(model, layout.max_batch, length)),
        "mask": rows(length, example=torch.arange(length)[None] != length // 3 + 1),
        "start": Input(example=torch.tensor(length - 1)),
        **{name: rows(heads, length, width, dtype=dtype) for name, (heads, width) in layout.widths.items()},
    }
    if layout.takes_positions:
        decoder["position_ids"] = rows(new, axis="tokens", example=torch.arange(length).flip(0)[None])
    parts, crossed = {}, {}
    if source:
        text = layout.source_mask == "takes"
        sizes = [
            low if low == high else (low, usual, high)
            for low, usual, high in zip(source.min, source.opt, source.max)
        ]
        if not text and any(isinstance(size, tuple) for size in sizes[1:]):
            raise InputError(f"source= must be one shape, as the encoder takes {layout.source}.")
        span = sizes[1] if text else found["hidden"].shape[1]
        example = None if source.example is None else source.example[:1]
        given = {
            "source": rows(
                *sizes[1:], axis="source", example=example, dtype=torch.int64 if text else model.dtype
            )
        }
        encoded = {"hidden": rows(span, found["hidden"].shape[2], axis="source", dtype=found["hidden"].dtype)}
        if text:
            mask = torch.arange(source.max[1])[None].ne(2).long()
            given["source_mask"] = encoded["source_mask"] = rows(span, axis="source", example=mask)
        parts["encoder"] = _Part(Adapter(model, steps.encoder), given)
        parts["source"] = _Part(Adapter(model, _with(steps.source, layout)), encoded)
        crossed = {name: tensor for name, tensor in found.items() if name != "hidden"}
        decoder |= encoded
        decoder |= {
            n: rows(t.shape[1], span, t.shape[3], axis="source", dtype=dtype) for n, t in crossed.items()
        }
    return parts | {
        "decoder": _Part(Adapter(model, _with(steps.decoder, layout)), decoder, ("mask", *crossed))
    }


def _with(step: Callable[..., Tensors], layout: CacheLayout) -> Callable[..., Tensors]:
    return lambda model, **tensors: step(model, layout, **tensors)


def _check_last_position(decoder: _Part, layout: CacheLayout) -> None:
    """An engine would read past the end of a table of positions without a word."""
    inputs = read_inputs(decoder.module, decoder.inputs)
    try:
        decoder.module(**inputs.examples(inputs.sizes("min")))
    except (IndexError, RuntimeError) as error:
        raise InputError(
            f"The model fails in PyTorch itself at the last of max_tokens={layout.max_tokens} positions "
            f"({error}). It may have fewer."
        ) from None


def _check_against(model: Raw, layout: CacheLayout, parts: Mapping[str, _Part], source: Input | None) -> None:
    """A prompt with padding and then single tokens must give the logits that the whole sequence gives."""

    def run(part: _Part, tensors: Tensors) -> Tensors:
        return tensors | part.module(**tensors)

    count, batch = min(layout.max_tokens, _CHECKED_TOKENS), min(layout.max_batch, 2)
    given = {"input_ids": _tokens(model, batch, count), "attention_mask": torch.ones(batch, count).long()}
    given["attention_mask"][-1, : 0 if source else count // 4] = 0
    if layout.takes_positions:
        given["position_ids"] = (given["attention_mask"].cumsum(1) - 1).clamp(min=0)
    eager = {name: functools.partial(run, part) for name, part in parts.items()}
    decoding = Decoding(layout, eager, torch.device("cpu"), layout.max_tokens)
    prefix, encoded, cache, got = "decoder_" if source else "", {}, None, []
    ends = range((count + 1) // 2, count + 1)
    with _as_capture_error(model):
        if source:
            encoded["encoder_outputs"] = decoding.encode(
                **{f"{layout.source}": _example(model, source, batch)}
            )
        for start, end in zip([0, *ends], ends):
            new = {prefix + name: t[:, 0 if "mask" in name else start : end] for name, t in given.items()}
            logits, cache = decoding.forward(1, cache=cache, **new, **encoded).to_tuple()
            got.append(logits.float())
    hidden = encoded["encoder_outputs"][0] if source else None
    want = steps.call(model, None, given, hidden)[:, ends[0] - 1 :].float()
    half = [dtype for dtype in (model.dtype, getattr(torch, layout.dtype)) if dtype in HALF_DTYPES]
    limit = max((16 * torch.finfo(dtype).eps for dtype in half), default=1e-3)
    if not (distance := float((torch.cat(got, 1) - want).norm() / want.norm())) <= limit:
        raise VerificationError(
            f"With a cache of a fixed length, {type(model).__name__} gives other logits than without one "
            f"(relative error {distance:.2g}, limit {limit:.2g}), in PyTorch too. "
            "It cannot be converted for generation."
        )
