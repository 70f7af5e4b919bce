"""Checks in PyTorch, before anything is traced, that the parts together are the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...capture import (
    read_inputs,
)
from ...core.aliases import Raw
from ...core.errors import CaptureError, ConversionError, InputError, VerificationError
from ...core.spec import Input
from ...ir.graph import HALF_DTYPES
from ...ir.ops.stored_weights import Stored
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.decoding import Decoding
from ...runtime.torch.generation.layout import CacheLayout
from . import steps
from .parts import ModelPart
from .probing import CHECKED_TOKENS, random_tokens, source_example
from .real_calls import as_tensors


@contextlib.contextmanager
def as_capture_error(model: Raw) -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        raise CaptureError(
            f"{type(model).__name__} does not run with a cache of a fixed length: "
            f"{type(error).__name__}: {error}"
        ) from error


def _last_call(decoder: ModelPart, layout: CacheLayout) -> Tensors:
    """One token, into the last slot of the cache."""
    inputs = read_inputs(decoder.module, decoder.inputs)
    sizes = inputs.sizes("min") | {axis: layout.max_tokens for axis in inputs.axes if axis == "slots"}
    return inputs.examples(sizes)


def check_last_position(decoder: ModelPart, layout: CacheLayout) -> None:
    """An engine would read past the end of a table of positions without a word."""
    given = _last_call(decoder, layout)
    try:
        decoder.module(**given)
    except (IndexError, RuntimeError) as error:
        raise InputError(
            f"The model fails in PyTorch itself at the last of max_tokens={layout.max_tokens} positions "
            f"({error}). It may have fewer."
        ) from None


def check_windows(decoder: ModelPart, layout: CacheLayout, windows: Mapping[int, int]) -> None:
    """Our cache keeps every token, so the model's mask must hide those that its own cache would drop."""
    if not (windows := {index: window for index, window in windows.items() if window < layout.max_tokens}):
        return
    given = _last_call(decoder, layout)
    changed = {name: tensor.clone() for name, tensor in given.items()}
    for index, window in windows.items():
        changed[f"values_{index}"][:, :, : layout.max_tokens - window] += 100
    before, after = (decoder.module(**call)["logits"].float() for call in (given, changed))
    if not torch.allclose(before, after, rtol=0, atol=1e-5 * float(before.abs().max()), equal_nan=True):
        raise CaptureError(
            f"The model's own cache drops all but the last {(window := min(windows.values()))} tokens, which "
            f"its mask does not do. Convert with max_tokens={window} or fewer."
        )


def check_against(
    model: Raw, layout: CacheLayout, parts: Mapping[str, ModelPart], source: Input | None
) -> None:
    """A prompt with padding and then single tokens must give the logits that the whole sequence gives."""
    count, batch = min(layout.max_tokens, CHECKED_TOKENS), min(layout.max_batch, 2)
    given = {
        "input_ids": random_tokens(model, batch, count),
        "attention_mask": torch.ones(batch, count).long(),
    }
    given["attention_mask"][-1, : 0 if source else count // 4] = 0
    if layout.takes_positions:
        given["position_ids"] = (given["attention_mask"].cumsum(1) - 1).clamp(min=0)
    decoding = _in_pytorch(model, layout, parts)
    prefix, encoded, cache, got = "decoder_" if source else "", {}, None, []
    ends = range((count + 1) // 2, count + 1)
    with as_capture_error(model):
        if source:
            encoded["encoder_outputs"] = decoding.encode(
                **{f"{layout.source}": source_example(model, source, batch)}
            )
        for start, end in zip([0, *ends], ends):
            new = {prefix + name: t[:, 0 if "mask" in name else start : end] for name, t in given.items()}
            logits, cache = decoding.forward(1, cache=cache, **new, **encoded).to_tuple()
            got.append(logits.float())
    hidden = encoded["encoder_outputs"][0] if source else None
    want = steps.call(model, None, given, hidden)[:, ends[0] - 1 :].float()
    _require_same(model, layout, torch.cat(got, 1), want, "With a cache of a fixed length", "without one")


def check_prompts(
    model: Raw, layout: CacheLayout, parts: Mapping[str, ModelPart], examples: Sequence[Mapping[str, Raw]]
) -> None:
    """We put features in the place of their tokens, and nothing else. Some models do more with them."""
    for example in examples if layout.embeds else ():
        given = as_tensors(example, model.dtype)
        with as_capture_error(model):
            want = model(**given, use_cache=False, return_dict=True).logits[:, -1:]
            got = _in_pytorch(model, layout, parts).forward(1, **given).logits
        _require_same(
            model, layout, got, want, "With features in the place of their tokens", "on your example"
        )


def _in_pytorch(model: Raw, layout: CacheLayout, parts: Mapping[str, ModelPart]) -> Decoding:
    def run(part: ModelPart, tensors: Tensors) -> Tensors:
        return tensors | part.module(**tensors)

    eager = {name: functools.partial(run, part) for name, part in parts.items()}
    return Decoding(layout, eager, torch.device("cpu"), layout.max_tokens, model)


def _require_same(
    model: Raw, layout: CacheLayout, got: torch.Tensor, want: torch.Tensor, ours: str, theirs: str
) -> None:
    half = [dtype for dtype in (model.dtype, getattr(torch, layout.dtype)) if dtype in HALF_DTYPES]
    limit = max((16 * torch.finfo(dtype).eps for dtype in half), default=1e-3)
    if any(isinstance(module, Stored) and module.activations for module in model.modules()):
        limit = max(limit, 4 / 127)  # A value near the middle of two steps may round either way.
    if not (distance := float((got.float() - want.float()).norm() / want.float().norm())) <= limit:
        raise VerificationError(
            f"{ours}, {type(model).__name__} gives other logits than {theirs} (relative error "
            f"{distance:.2g}, limit {limit:.2g}), in PyTorch too. It cannot be converted for generation."
        )
