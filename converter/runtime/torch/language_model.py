"""A model that is converted for generation."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ...core.aliases import Raw
from ...ir.calling import structure
from .loaded_program import Tensors
from .module import TRTModule

if TYPE_CHECKING:
    from .generation.decoding import Decoding

#: Methods of Transformers' models that read no weights.
_OF_THE_HOST = (
    "detect_language",
    "compute_transition_scores",
    "_supports_logits_to_keep",
    "base_model_prefix",
)


class LanguageModel(TRTModule):
    """Its main method is one step of the decoder. An encoder adds two more: itself, and its keys."""

    def _connect(self) -> None:
        self.__dict__.pop("_host", None)
        self.__dict__["forward"] = self._forward

    def generate(self, *args: Raw, **kwargs: Raw) -> Raw:
        """Transformers' own `generate`, with its arguments and its result."""
        result = self.host().generate(*args, **kwargs)
        self._loaded.raise_late()
        return result

    def __getattr__(self, name: str) -> Raw:
        """Also the methods that build on `generate` and `forward`, such as Whisper's `detect_language`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in _OF_THE_HOST:
                raise
        return getattr(self.host(), name)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self._loaded.method.results[0].dtype)

    def can_generate(self) -> bool:
        return True

    def _forward(self, input_ids: Raw = None, **given: Raw) -> Raw:
        first = {} if input_ids is None else {self.main_input_name: input_ids}
        if self.config.is_encoder_decoder and (labels := given.get("labels")) is not None:
            start, pad = self.config.decoder_start_token_id, self.config.pad_token_id
            shifted = torch.nn.functional.pad(labels.masked_fill(labels == -100, pad), (1, -1), value=start)
            given = {"decoder_input_ids": shifted} | {k: v for k, v in given.items() if v is not None}
        return self.decoding().forward(**first, **given)

    def simulate(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        return self.simulated()(*args, **kwargs)

    def host(self) -> Raw:
        """A model of the original class, with no weights, whose `forward` is ours."""
        self._host.generation_config = self.generation_config
        return self._host

    @functools.cached_property
    def _host(self) -> Raw:
        from .generation.shell_model import make_host

        kind = structure.build(self._loaded.program.metadata.generation["class"], {})
        longest = self._loaded.program.metadata.generation["layout"]["max_tokens"]
        # The token that `generate` appends to the last call is part of the sequence too.
        return make_host(kind, self.config, lambda: self.decoding(1), lambda: self.device, longest)

    def decoding(self, reserved: int = 0) -> Decoding:
        """Its steps, for a cache that leaves so many of `max_tokens` free."""
        from .generation.decoding import Decoding
        from .generation.layout import CacheLayout

        if self._layers:
            self._layers.update(self._loaded)
        layout = CacheLayout(**self._loaded.program.metadata.generation["layout"])
        methods = {name: functools.partial(self._run, name) for name in self._loaded.program.methods}
        counting = self.host() if layout.position_axes else None
        return Decoding(layout, methods, self.device, layout.max_tokens - reserved, counting)

    def _run(self, name: str, tensors: Tensors) -> Tensors:
        method = self._loaded.program.methods[name]
        tensors = {port.name: tensors[port.name].to(getattr(torch, port.dtype)) for port in method.inputs}
        # A single token is the model's own, and the host waits for the next one anyway.
        waits = "input_ids" not in tensors or tensors["input_ids"].shape[1] > 1
        outputs = (
            self._loaded.simulate(tensors, name)
            if self._simulated
            else self._loaded.run(tensors, name, waits)
        )
        written = {output: target for target, output in method.writes.items()}
        return {written.get(name, name): tensor for name, tensor in outputs.items()}

    def extra_repr(self) -> str:
        layout = self._loaded.program.metadata.generation["layout"]
        return f"max_batch={layout['max_batch']}, max_tokens={layout['max_tokens']}"
