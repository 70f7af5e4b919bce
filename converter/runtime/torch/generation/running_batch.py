"""Many users' generations in one batch, which each joins and leaves at any token.

The decoder writes all rows' next tokens into the same slot. So the rows are aligned at their ends, as in a
batch that is padded on the left. With texts of 2 and 4 tokens so far, the cache is

    . . a a _ _
    b b b b _ _

and the mask hides the dots. A row's prompt is computed alone. Whenever the rows change, the cache is put
together anew, shifted so that the longest row begins at the first slot.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ....core.aliases import Raw
from ....core.errors import InputError
from . import cache as caches
from .decoding import Decoding


class Completion:
    """One request. Its tokens are chosen by Transformers' logits processors, with a generator of its own."""

    def __init__(
        self, host: Raw, prompt: Sequence[int], longest: int, seed: int | None, **settings: Raw
    ) -> None:
        """`settings` are arguments of `generate`."""
        room, wanted = longest - len(prompt), settings.pop("max_new_tokens", None)
        if not prompt or room < 1 or not 0 < (room if wanted is None else wanted) <= room:
            raise InputError(
                f"The prompt has {len(prompt)} "
                f"tokens{f', and {wanted} more are asked for' * (wanted is not None)}. There must be at "
                f"least one of each, and no more than {longest} together."
            )
        self.tokens, self.prompt_length, self._end = list(prompt), len(prompt), len(prompt) + (wanted or room)
        try:
            config = host._prepare_generation_config(None, **settings, num_beams=1)[0]
            config.max_length = self._end
            if config.min_new_tokens:
                config.min_length = len(prompt) + config.min_new_tokens
            host._prepare_special_tokens(config, True, device="cpu")
            self._process = host._get_logits_processor(config, len(prompt), logits_processor=[], device="cpu")
        except ValueError as error:
            raise InputError(str(error)) from None
        stops = config.eos_token_id
        self._stops = set(stops if isinstance(stops, list) else [stops])
        self._generator = torch.Generator() if config.do_sample else None
        if self._generator:
            self._generator.manual_seed(self._generator.seed() if seed is None else seed)
        #: Why it has ended: "stop", "length" or "error".
        self.finished = ""

    def choose(self, logits: torch.Tensor) -> None:
        scores = self._process(torch.tensor([self.tokens]), logits[None].clone())[0]
        if not (chances := scores.softmax(0)).isfinite().all():
            self.finished = "error"
            return
        token = int(
            torch.multinomial(chances, 1, generator=self._generator) if self._generator else scores.argmax()
        )
        self.tokens.append(token)
        self.finished = "stop" if token in self._stops else "length" * (len(self.tokens) >= self._end)


class RunningBatch:
    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        #: The cache holds all but the last of each row's tokens.
        self.rows: list[Completion] = []
        self._cache: Raw = None

    def join(self, row: Completion) -> None:
        """It gets its first token. If that fails, the batch is as it was."""
        cache = self._decoding.new_cache(1, {})
        row.choose(self._advance(cache, torch.tensor([row.tokens]), None, None)[0])
        if not row.finished:
            self._regroup([*self.rows, row], [*self._places(), (cache, 0)])

    def step(self) -> None:
        """One run of the decoder gives each row a token."""
        if not self.rows:
            return
        held, length = torch.tensor([[len(row.tokens) - 1] for row in self.rows]), _length(self._cache)
        ids, mask = (
            torch.tensor([row.tokens[-1:] for row in self.rows]),
            torch.arange(length + 1) >= length - held,
        )
        for row, logits in zip(self.rows, self._advance(self._cache, ids, mask, held)):
            row.choose(logits)
        self.leave([row for row in self.rows if row.finished])

    def leave(self, leaving: Sequence[Completion]) -> None:
        staying = [(row, place) for row, place in zip(self.rows, self._places()) if row not in leaving]
        if len(staying) < len(self.rows):
            self._regroup([row for row, _ in staying], [place for _, place in staying])

    def _advance(self, cache: Raw, ids: torch.Tensor, mask: Raw, positions: Raw) -> torch.Tensor:
        steps = self._decoding.for_each_position({"input_ids": ids})
        return self._decoding.advance(cache, steps, mask, positions)[:, -1].float().cpu()

    def _places(self) -> list[tuple[Raw, int]]:
        return [(self._cache, index) for index in range(len(self.rows))]

    def _regroup(self, rows: list[Completion], places: list[tuple[Raw, int]]) -> None:
        """Each row is now at an index in some cache."""
        layout, length = self._decoding.layout, max((len(row.tokens) - 1 for row in rows), default=0)
        made = self._decoding.new_cache(len(rows), {}) if rows else None
        for place, (row, (cache, index)) in enumerate(zip(rows, places)):
            count, end, old = len(row.tokens) - 1, _length(cache), caches.own_tensors(cache)
            for name, new in caches.own_tensors(made).items():
                if name in layout.widths:
                    new[place, :, length - count : length] = old[name][index, :, end - count : end]
                else:
                    new[place] = old[name][index]
        if rows:
            caches.refill(made, caches.own_tensors(made), length)
        self.rows, self._cache = rows, made


def _length(cache: Raw) -> int:
    return caches.own(cache).layers[0].length
