"""Runs the parts of a generation in PyTorch, for the tensors that they are really called with.

Made-up tokens and caches lie far from all that a trained model has seen. Its attention then saturates, ranges
for fp16 come out wrong, and verification refuses engines that are right.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F

from ...core.aliases import Raw
from ...core.errors import InputError
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.decoding import Decoding
from ...runtime.torch.generation.layout import CacheLayout

#: How many tokens are generated after each prompt.
_TOKENS = 16
_CALLS = 4


def record_calls(
    model: Raw,
    layout: CacheLayout,
    parts: Mapping[str, Callable[..., Tensors]],
    examples: Sequence[Mapping[str, Raw]],
    source: torch.Tensor | None,
) -> dict[str, list[Tensors]]:
    """For each part, its calls on one sequence. Of the decoder's, those for the prompt and the last token.

    `source` is the encoder's input where no example gives one.
    """
    calls: dict[str, list[Tensors]] = collections.defaultdict(list)
    keeps = True

    def run(name: str, tensors: Tensors) -> Tensors:
        if keeps:
            calls[name].append({key: tensor.clone() for key, tensor in tensors.items()})
        return tensors | parts[name](**tensors)

    eager = {name: functools.partial(run, name) for name in parts}
    decoding = Decoding(layout, eager, torch.device("cpu"), layout.max_tokens, model)
    generator, prefix = torch.Generator().manual_seed(0), "decoder_" if layout.source else ""
    for example in examples or [{}]:
        given, keeps = _first_row(example), True
        embedded = "inputs_embeds" in given and not layout.source
        if examples and (needed := layout.source or "input_ids") not in given and not embedded:
            raise InputError(
                f"Each of examples= needs {needed}, and one has only {', '.join(given) or 'nothing'}."
            )
        fixed = {}
        if layout.source:
            signal: Raw = given.get(layout.source, source)
            signal = signal.to(model.dtype) if signal.is_floating_point() else signal[:, : layout.max_tokens]
            fixed["encoder_outputs"] = decoding.encode(**{layout.source: signal})
        ids = given.get(f"{prefix}input_ids", torch.tensor([[_first_token(model)]]))[:, : layout.max_tokens]
        prompt: dict[str, Raw] = {f"{prefix}input_ids": ids}
        if embedded:
            prompt = {"inputs_embeds": given["inputs_embeds"][:, : layout.max_tokens]}
        cache, mask, steps = (
            None,
            None,
            min(_TOKENS, layout.max_tokens - next(iter(prompt.values())).shape[1]),
        )
        if any(names[0] in example for _, names in layout.towers.values()):  # whose rows cannot be parted
            prompt = as_tensors(example, model.dtype)
            steps, mask = (
                min(_TOKENS, layout.max_tokens - prompt["input_ids"].shape[1]),
                prompt.get("attention_mask"),
            )
        for step in range(steps + 1):
            keeps = step in (0, steps)
            logits, cache = decoding.forward(1, cache=cache, **prompt, **fixed).to_tuple()
            ids = torch.multinomial(logits[:, -1].float().nan_to_num().softmax(-1), 1, generator=generator)
            calls["tokens"].append({"input_ids": ids[:1]})
            mask = None if mask is None else F.pad(mask, (0, 1), value=1)
            prompt = {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}
    few = slice(
        None, None, -max(len(calls["decoder"]) // _CALLS, 1)
    )  # A recurrent model's prompt takes many.
    return calls | {"decoder": calls["decoder"][few][::-1]} if layout.recurs else calls


def as_tensors(example: Mapping[str, Raw], dtype: torch.dtype) -> Tensors:
    given = {name: torch.as_tensor(value).cpu() for name, value in example.items()}
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in given.items()}


def _first_row(example: Mapping[str, Raw]) -> Tensors:
    """Without its padding. A tokenizer gives lists unless it is asked for tensors."""
    tensors = {name: torch.atleast_2d(torch.as_tensor(value))[:1].cpu() for name, value in example.items()}
    if "attention_mask" in tensors and "input_ids" in tensors:
        tensors["input_ids"] = tensors["input_ids"][:, tensors["attention_mask"][0].bool()]
    return tensors


def _first_token(model: Raw) -> int:
    names = ("decoder_start_token_id", "bos_token_id", "eos_token_id")
    found = (getattr(model.generation_config, name, None) for name in names)
    words = model.config.get_text_config(decoder=True).vocab_size
    return next((token for token in found if isinstance(token, int) and 0 <= token < words), 0)


def filled(cache: torch.Tensor, length: int) -> torch.Tensor:
    """A cache whose first `length` slots are real, with those in all the others too.

    The first slot is not repeated, as many models park their attention there.
    """
    slots = torch.arange(cache.shape[2])
    return cache.index_select(2, torch.where(slots == 0, 0, (slots - 1) % max(length - 1, 1) + (length > 1)))
