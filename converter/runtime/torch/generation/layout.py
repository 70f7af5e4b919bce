"""What the parts of a model for generation take."""

from __future__ import annotations

from dataclasses import dataclass, field

from ....core.aliases import Json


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

    #: The towers' arguments that are built into their engines, such as an image's grid, for one item.
    fixed: dict[str, list[Json]] = field(default_factory=dict)
    #: For each of their other arguments, the rows that one item has.
    rows: dict[str, int] = field(default_factory=dict)
    #: Whether `token_type_ids` mark the images, whose tokens see one another.
    marks_images: bool = False
    #: Along how many axes a token has a position, such as time, height and width. With 0 it has one.
    position_axes: int = 0
    #: If not 0, the position from which the model would change its rotary frequencies.
    positions_end: int = 0

    #: Under a budget for the GPU, no cache may have more than `max_batch` rows.
    capped: bool = False

    @property
    def recurs(self) -> bool:
        """Whether it takes one token at a time (see `states.py`)."""
        return any(name.startswith(("conv", "recurrent")) for name in self.states)

    def slots_for(self, tokens: int) -> int:
        return (
            min(-(-tokens // self.growth) * self.growth, self.max_tokens) if self.growth else self.max_tokens
        )
