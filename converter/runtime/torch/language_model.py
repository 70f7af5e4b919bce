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


class LanguageModel(TRTModule):
    """Its main method is one step of the decoder. An encoder adds two more: itself, and its keys."""

    def _connect(self) -> None:
        self.__dict__.pop("_host", None)
        self.forward = self._forward

    def generate(self, *args: Raw, **kwargs: Raw) -> Raw:
        """Transformers' own `generate`, with its arguments and its result."""
        self._host.generation_config = self.generation_config
        return self._host.generate(*args, **kwargs)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self._loaded.method.results[0].dtype)

    def can_generate(self) -> bool:
        return True

    def _forward(self, input_ids: Raw = None, **given: Raw) -> Raw:
        first = {} if input_ids is None else {self.main_input_name: input_ids}
        return self._decoding(0).forward(**first, **given)

    def simulate(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        return self.simulated()(*args, **kwargs)

    @functools.cached_property
    def _host(self) -> Raw:
        from .generation.shell_model import make_host

        kind = structure.build(self._loaded.program.metadata.generation["class"], {})
        # The token that `generate` appends to the last call is part of the sequence too.
        return make_host(kind, self.config, lambda: self._decoding(1), lambda: self.device)

    def _decoding(self, reserved: int) -> Decoding:
        from .generation.decoding import CacheLayout, Decoding

        layout = CacheLayout(**self._loaded.program.metadata.generation["layout"])
        methods = {name: functools.partial(self._run, name) for name in self._loaded.program.methods}
        return Decoding(layout, methods, self.device, layout.max_tokens - reserved)

    def _run(self, name: str, tensors: Tensors) -> Tensors:
        method = self._loaded.program.methods[name]
        tensors = {port.name: tensors[port.name].to(getattr(torch, port.dtype)) for port in method.inputs}
        outputs = (self._loaded.simulate if self._simulated else self._loaded.run)(tensors, name)
        return outputs | {written: outputs[output] for written, output in method.writes.items()}

    def extra_repr(self) -> str:
        layout = self._loaded.program.metadata.generation["layout"]
        return f"max_batch={layout['max_batch']}, max_tokens={layout['max_tokens']}"
