"""Names, numbers and tables as people read them."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Sequence


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dtype_name(dtype: object) -> str:
    """A dtype as torch names it, without the `torch.`."""
    return str(dtype).removeprefix("torch.")


def memory(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def quantity(count: float) -> str:
    for unit, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f}"


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """One line for each row, with the columns aligned."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    return ["  ".join(str(cell).ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def identifier(text: str) -> str:
    text = re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)
    return f"{text}_" if keyword.iskeyword(text) else text


def unique(name: str, taken: Collection[str]) -> str:
    """`name`, or the first of `name_1`, `name_2`... that is free."""
    found, count = name, 0
    while found in taken:
        count += 1
        found = f"{name}_{count}"
    return found
