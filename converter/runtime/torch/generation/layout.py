"""What the parts of a model for generation take."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CacheLayout:
    """It is saved as JSON data. The defaults are those of earlier releases."""

    max_batch: int
    max_tokens: int
    dtype: str
    #: For each of the decoder's cache tensors, its heads and their width.
    widths: dict[str, list[int]]
    sliding: list[bool]
    takes_positions: bool
    #: For an encoder: the name of its input, and whether it "takes" a mask, "ignores" it or "needs" it.
    source: str | None = None
    source_mask: str = "takes"
    #: Whether, with no cache and no mask, positions that start again begin a sequence of their own.
    packs: bool = True
    #: The part of the cache that attention reads grows by so many slots at a time. With 0, it reads all.
    growth: int = 0
    #: The most positions whose logits one run gives. With 0, it gives the last, and takes no input for that.
    most_logits: int = 0
    #: For each state of a fixed size, its dtype and its shape for one sequence.
    states: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    #: The width of the embeddings that may take the place of some tokens', or 0.
    embeds: int = 0
    #: For each method that computes such embeddings: the token that they replace, and its arguments.
    towers: dict[str, tuple[int, list[str]]] = field(default_factory=dict)

    def slots_for(self, tokens: int) -> int:
        return (
            min(-(-tokens // self.growth) * self.growth, self.max_tokens) if self.growth else self.max_tokens
        )
