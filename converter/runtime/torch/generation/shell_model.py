"""A model of the user's class without weights, whose `generate` calls the engines."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch
import transformers

from ....core.aliases import Raw
from ....core.errors import FormatError
from .cache import KEYWORDS, keyword
from .decoding import Decoding


def make_host(
    kind: Raw, config: Raw, decoding: Callable[[], Decoding], device: Callable[[], torch.device], longest: int
) -> Raw:
    """No sequence becomes longer than `longest`."""
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise FormatError("The class of this model is not loaded. Import the module that defines it first.")
    with torch.device("meta"):
        host = kind(config).eval()
    members = {"device": property(lambda self: device()), "__module__": kind.__module__}
    host.__class__ = type(kind.__name__, (kind,), members)
    name, lengths = keyword(host.forward), host._prepare_generated_length

    def forward(**given: Raw) -> Raw:
        output = decoding().forward(**given)
        if name not in output and (held := [output[each] for each in KEYWORDS if each in output]):
            output[name] = held[0]
        return output

    def within_the_cache(*args: Raw, **given: Raw) -> Raw:
        """With embeddings for a prompt, `max_length` does not count it."""
        settings, embeds = lengths(*args, **given), given.get("model_input_name") == "inputs_embeds"
        apart = given["inputs_tensor"].shape[1] - given["input_ids_length"] if embeds else 0
        if given.get("input_ids_length", 0) + apart < longest:  # or the call itself says that it is too long
            settings.max_length = min(settings.max_length, longest - apart)
        return settings

    host.forward, host._prepare_generated_length = (
        _like(host.forward, forward, "logits_to_keep"),
        within_the_cache,
    )
    if config.is_encoder_decoder:
        encoder = host.get_encoder()
        encoder.forward = _like(encoder.forward, lambda **given: decoding().encode(**given))
    for tower in ("image", "video"):  # which `generate` may call by itself, before it makes beams
        if own := getattr(host.base_model, method := f"get_{tower}_features", None):
            ours = functools.partial(lambda tower, **given: decoding().encode_items(tower, **given), tower)
            setattr(host.base_model, method, _like(own, ours))
    return host


def _like(original: Callable[..., Raw], function: Callable[..., Raw], *more: str) -> Callable[..., Raw]:
    """`generate` reads from a signature what to pass."""
    parameters = inspect.signature(original).parameters
    named = [p for p in parameters.values() if p.kind is not p.VAR_KEYWORD]
    named += [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=0) for n in more if n not in parameters
    ]

    @functools.wraps(original)
    def call(*args: Raw, **kwargs: Raw) -> Raw:
        return function(**dict(zip(parameters, args)), **kwargs)

    rest = [p for p in parameters.values() if p.kind is p.VAR_KEYWORD]
    vars(call)["__signature__"] = inspect.Signature([*named, *rest])
    return call
