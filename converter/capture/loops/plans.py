"""Which loops are rolled, and what the traces so far have shown of each."""

from __future__ import annotations

import linecache
from collections.abc import Hashable
from dataclasses import dataclass, field

import sympy
import torch

from ...core.aliases import Raw
from ...core.errors import CaptureError
from ...ir.meta import Origin
from .rewriting import Site, sites_counted_at, sites_ended_at

#: A tensor's dtype and sizes, which are the same in each trace.
Blank = tuple[torch.dtype, tuple[sympy.Basic, ...]]


class Replan(Exception):
    """Something has been learned about a loop, so the trace must start again."""


class NotRolled(CaptureError):
    """Its text completes "The loop cannot be one in the engine, as ..."."""


@dataclass
class Plan:
    #: How many trips are traced before the loop.
    peeled: int = 0
    #: By their index in the loop's state, the tensors and numbers that the body replaces, and those it
    #: writes to.
    carried: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    #: The integers among those to which each trip adds the same.
    strides: dict[int, int] = field(default_factory=dict)
    #: For each variable that only the body sets: a number, or the `Blank` of a tensor, to start from.
    blanks: dict[str, Raw] = field(default_factory=dict)
    #: For each list, what one trip appends, and the lists to which some trips append nothing.
    lists: dict[str, list[Blank]] = field(default_factory=dict)
    skipping: set[str] = field(default_factory=set)
    #: For each way through the body that goes on to another trip, what it assumes of this trip's number.
    going_on: set[sympy.Basic] = field(default_factory=set)


@dataclass
class Loops:
    """It lasts from one trace of a model to the next."""

    enabled: bool = True
    sites: set[Site] = field(default_factory=set)
    #: Those that a tensor's value may end, which are rolled even if their length is fixed.
    ending: set[Site] = field(default_factory=set)
    #: Why these cannot be rolled.
    refused: dict[Site, str] = field(default_factory=dict)
    plans: dict[Hashable, Plan] = field(default_factory=dict)
    #: The loops that this trace has begun to roll.
    rolled: list[Site] = field(default_factory=list)

    #: TorchScript's loops that can end early and are being run trip by trip. They have no source to read.
    scripts: list[Site] = field(default_factory=list)

    #: Whether a line that may belong to a loop has had no source to read.
    lacks_source: bool = False

    def needs_number(self, place: Origin, from_values: bool) -> bool:
        """Python needs a size, or a tensor's value, as a number. True if a loop may make that needless."""
        self.lacks_source |= not linecache.getlines(place.file)
        return self.enabled and self._add(
            self.sites, sites_counted_at(place.file, place.line, later=from_values)
        )

    def branches(self, place: Origin) -> bool:
        """Python branches on a tensor's value. True if that may end a loop which is not rolled yet."""
        found = ({*self.scripts[-1:]} or sites_ended_at(place.file, place.line)) if self.enabled else set()
        self.lacks_source |= not found and not linecache.getlines(place.file)
        self._add(self.sites, found)
        return self._add(self.ending, found)

    def _add(self, known: set[Site], found: set[Site]) -> bool:
        known |= (new := found - known - self.refused.keys())
        return bool(new)

    def refuse(self, site: Site, why: str) -> None:
        self.refused[site] = why
        self.sites.discard(site)

    def reasons(self) -> str:
        """To follow an error."""
        unread = "\nA loop becomes one in the engine only if its source can be read. Put the model in a file."
        return unread * self.lacks_source + "".join(
            f"\nThe loop {Origin('', site.file, site.line)}\ncannot be a loop in the engine, as {why}."
            for site, why in list(self.refused.items())[:2]
        )
