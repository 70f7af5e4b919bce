"""A model of the user's class without weights, whose `generate` calls the engines."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch
import transformers

from ....core.aliases import Raw
from ....core.errors import FormatError
from .decoding import Decoding


def make_host(
    kind: Raw, config: Raw, decoding: Callable[[], Decoding], device: Callable[[], torch.device]
) -> Raw:
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise FormatError("The class of this model is not loaded. Import the module that defines it first.")
    with torch.device("meta"):
        host = kind(config).eval()
    members = {"device": property(lambda self: device()), "__module__": kind.__module__}
    host.__class__ = type(kind.__name__, (kind,), members)
    host.forward = _like(host.forward, lambda **given: decoding().forward(**given), "logits_to_keep")
    if config.is_encoder_decoder:
        encoder = host.get_encoder()
        encoder.forward = _like(encoder.forward, lambda **given: decoding().encode(**given))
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
