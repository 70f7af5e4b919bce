"""Calls a model in PyTorch, to learn what its cache holds and what it takes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence

import torch
import transformers

from ...capture import (
    AbstractValue,
    Reader,
    as_input,
)
from ...core.aliases import Raw
from ...core.errors import CaptureError, InputError, warn
from ...core.spec import Generation, Input
from ...core.text import dtype_name
from ...runtime.torch.generation import cache as caches
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.layout import CacheLayout
from ...runtime.torch.generation.prompt import items_of
from ...runtime.torch.generation.slots import STREAMS
from . import steps

CHECKED_TOKENS = 8
#: The part of the cache that attention reads grows by so many slots at a time.
GROWTH = 256
#: One run gives the logits of up to so many tokens, and of fewer if they would be more than so many numbers.
_MOST_SCORED, _MOST_LOGITS = 256, 2**24
#: The layers whose whole contents are keys, values, and states of a fixed size.
_KNOWN = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DynamicCompressedLayer",
    "DynamicSlidingWindowCompressedLayer",
    "DummyLayer",
)
#: For each kind of tower, its main argument.
_TOWERS = {"image": "pixel_values", "audio": "input_features"}
#: Time, height and width.
_POSITION_AXES = 3
_TEXT = ("input_ids", "attention_mask")


def source_input(model: Raw, sizes: Generation) -> Input:
    """The encoder's input, for one sequence."""
    config, name = getattr(model.config, "encoder", model.config), model.main_input_name
    if sizes.source is not None:
        if (given := as_input(sizes.source)) is None:
            raise InputError(f"source= is the shape of the encoder's input, not {sizes.source!r}.")
        return given
    if name == "input_ids":
        ids = random_tokens(model, 1, sizes.max_tokens)
        return Input(min=(1, 1), opt=(1, max(sizes.max_tokens // 2, 1)), max=ids.shape, example=ids)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return Input((1, config.num_mel_bins, 2 * config.max_source_positions))
    if name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        return Input((1, getattr(config, "num_channels", 3), side, side))
    raise InputError(
        f"The encoder takes {name}, whose shape is not in the config. Give Generation(source=shape)."
    )


def random_tokens(model: Raw, batch: int, count: int) -> torch.Tensor:
    words = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(words, (batch, count), generator=torch.Generator().manual_seed(0))


def source_example(model: Raw, source: Input, batch: int) -> torch.Tensor:
    """At its smallest size, or for text at a few tokens."""
    if source.example is not None and source.example.is_floating_point():
        return source.example[:1].expand(batch, *source.example.shape[1:]).to("cpu", model.dtype)
    if model.main_input_name == "input_ids":
        return random_tokens(model, batch, min(max(source.min[1], CHECKED_TOKENS), source.max[1]))
    noise = torch.randn(batch, *source.min[1:], generator=torch.Generator().manual_seed(0))
    return noise.to(model.dtype)


def probe(
    model: Raw, sizes: Generation, source: Input | None, dtype: torch.dtype
) -> tuple[CacheLayout, Tensors, dict[int, int]]:
    """From a call with the model's own cache: the layout, the tensors of an encoder or of towers, and the
    window of each layer that slides.
    """
    hidden, masking = None, "takes"
    try:
        if source:
            hidden = steps.encoder(model, example := source_example(model, source, 1))["hidden"]
            masking = "takes" if model.main_input_name == "input_ids" else _use_of_mask(model, example)
        given = {
            "decoder_input_ids" if source else "input_ids": random_tokens(model, 1, 2),
            "use_cache": True,
        }
        output = model(**given, **{"encoder_outputs": (hidden,)} if source else {}, return_dict=True)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"The model fails in PyTorch itself on two tokens: {error}") from None
    cache = next((output[name] for name in caches.KEYWORDS if output.get(name) is not None), None)
    layers = [layer for part in caches.parts(cache) for layer in getattr(part, "layers", None) or [None]]
    if odd := [layer for layer in layers if type(layer).__name__ not in _KNOWN]:
        has = "no cache" if cache is None else f"a {type(cache if odd[0] is None else odd[0]).__name__}"
        raise CaptureError(
            f"Generation needs a cache of keys, values and recurrent states, and {type(model).__name__} has "
            f"{has}. Convert its forward, with any cache as an argument."
        )
    own = caches.own_tensors(cache)
    windows = {
        index: layer.sliding_window
        for index, layer in enumerate(caches.own(cache).layers)
        if getattr(layer, "is_sliding", False) and f"values_{index}" in own
    }
    widths = {
        name: [t.shape[1], t.shape[3]] for name, t in own.items() if name.startswith(("keys", "values"))
    }
    states = {name: (dtype_name(t.dtype), list(t.shape[1:])) for name, t in own.items() if name not in widths}
    if compresses := any(name.startswith(tuple(STREAMS)) for name in states):
        states |= _whole_streams(model, sizes.max_tokens)
    used = 1 + max(int(name.rpartition("_")[2]) for name in own)
    sliding = [bool(getattr(layer, "is_sliding", False)) for layer in caches.own(cache).layers]
    positions, towers = steps.takes_positions(model), {} if source else _towers(model, sizes.examples)
    fixed, rows = _item_sizes(towers)
    on_axes = bool(towers) and hasattr(model.base_model, "compute_3d_position_ids")
    embedded = towers or any("inputs_embeds" in example for example in sizes.examples)
    scored = min(_MOST_LOGITS // (sizes.max_batch * output.logits.shape[-1]), _MOST_SCORED, sizes.max_tokens)
    layout = CacheLayout(
        sizes.max_batch,
        sizes.max_tokens,
        dtype_name(dtype),
        widths,
        sliding if states else sliding[:used],
        positions,
        model.main_input_name if source else None,
        masking,
        packs=positions and not source and not on_axes and _packs(model),
        growth=GROWTH * (sizes.max_tokens > GROWTH and not compresses),
        most_logits=max(scored, 1),
        states=states,
        embeds=model.get_input_embeddings()(random_tokens(model, 1, 1)).shape[-1] if embedded else 0,
        towers={name: (_token_of(model, name), list(arguments)) for name, arguments in towers.items()},
        fixed=fixed,
        rows=rows,
        marks_images=bool(towers) and any("token_type_ids" in example for example in sizes.examples),
        position_axes=_POSITION_AXES * on_axes,
    )
    found = caches.source_tensors(cache) | ({} if hidden is None else {"hidden": hidden})
    for name, given in towers.items():
        first = next(run for runs in items_of(layout, list(given), given) for run in runs)
        found |= {f"{name}.{key}": tensor for key, tensor in first.items()}
    return dataclasses.replace(layout, most_logits=1) if layout.recurs else layout, found, windows


def _whole_streams(model: Raw, length: int) -> dict[str, tuple[str, list[int]]]:
    """The shapes that Transformers gives the summaries of sparse attention in a cache of this length."""
    static = transformers.StaticCache(config=model.config, max_cache_len=length)
    steps.call(model, static, {"input_ids": random_tokens(model, 1, 2)})
    streams = {name: t for name, t in caches.own_tensors(static).items() if name.startswith(tuple(STREAMS))}
    return {name: (dtype_name(t.dtype), list(t.shape[1:])) for name, t in streams.items()}


def _item_sizes(towers: Mapping[str, Tensors]) -> tuple[dict[str, list[Raw]], dict[str, int]]:
    """`CacheLayout.fixed` and `rows`. A few integers for each item are its size, which Python reads."""
    fixed, rows = dict[str, list[Raw]](), dict[str, int]()
    for given in towers.values():
        sizes = {n: x for n, x in given.items() if x.dtype is torch.int64 and x.ndim == 2 and x.shape[1] <= 3}
        count = len(next(iter((sizes or given).values())))
        fixed |= {name: tensor[0].tolist() for name, tensor in sizes.items()}
        rows |= {name: len(tensor) // count for name, tensor in given.items() if name not in sizes}
    return fixed, rows


def freeze_rotary(model: Raw, length: int) -> int:
    """Dynamic RoPE changes nothing up to some position, which this gives, or else 0. `model` is a copy."""
    ends = []
    for name, module in model.named_modules():
        if getattr(module, "rope_type", None) == "dynamic":
            if length > (end := module.original_max_seq_len):
                raise CaptureError(
                    f"{name} uses dynamic RoPE: from position {end} on, its frequencies depend on the "
                    f"longest text that it has seen in any call. Convert with max_tokens={end} or fewer."
                )
            module.rope_type, module.inv_freq = "default", module.original_inv_freq
            ends.append(end)
    return min(ends, default=0)


def _towers(model: Raw, examples: Sequence[Mapping[str, Raw]]) -> dict[str, Tensors]:
    """For images and for audio, if the examples have any: the arguments of one that has."""
    towers, takes = {}, inspect.signature(model.forward).parameters
    for name, main in _TOWERS.items():
        example = next((each for each in examples if main in each), None)
        if example is not None and (function := getattr(model, method := f"get_{name}_features", None)):
            function = getattr(model.base_model, method, function)  # whose signature names its arguments
            named = dict.fromkeys((main, *inspect.signature(function).parameters))
            own = [key for key in named if key in example and key not in _TEXT]
            towers[name] = {key: torch.as_tensor(example[key]).cpu() for key in own}
        elif main in takes:
            warn(
                f"{type(model).__name__} is converted without what reads {main}, and will refuse that. To "
                "keep it, give Generation(examples=) what the processor makes of a prompt that has it."
            )
    return towers


def _token_of(model: Raw, tower: str) -> int:
    if not isinstance(token := getattr(model.config, f"{tower}_token_id", None), int):
        raise CaptureError(f"{type(model).__name__} has no {tower}_token_id to say where its {tower} goes.")
    return token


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
