"""The error of each module in a converted model, and where it begins. It needs no torch."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.text import plural, table


@dataclass(frozen=True)
class Row:
    """One call of a module, or a stretch of its own code between calls of its children."""

    module: str
    #: Its first wrong operator, or else its last, with the file and line that call it, and that line's text.
    operator: str
    place: str
    code: str
    #: "fp32", "fp16", "bf16" or "quantized".
    precision: str
    #: The distance of its result from the original model's.
    error: float
    #: The largest distance of one of its operators from PyTorch's, given the same inputs.
    own_error: float


@dataclass(frozen=True)
class Comparison:
    #: In execution order.
    rows: tuple[Row, ...]
    #: The index of the row where the error first grows, if it does.
    index: int | None = None
    #: Whether that row is wrong in itself, rather than rounded.
    wrong: bool = False
    cause: str = ""
    #: The row to change in order to mend it, and the precision to give it. None leaves it in PyTorch.
    remedy: tuple[Row, str | None] | None = None

    @property
    def mend(self) -> str:
        """That change as an option of `to_trt`."""
        if self.remedy is None:
            return ""
        row, precision = self.remedy
        if precision is None:
            return f"fallback=[{row.module!r}]" if row.module else f"fallback=[torch.ops.{row.operator}]"
        return (
            f"module_precision={{{row.module!r}: {precision!r}}}"
            if row.module
            else f"precision={precision!r}"
        )

    @property
    def first(self) -> Row | None:
        """The row where the error first grows."""
        return None if self.index is None else self.rows[self.index]

    def __str__(self) -> str:
        return self.excerpt(len(self.rows)) + f"\nThe first thing to try is {self.mend}." * bool(self.mend)

    def excerpt(self, around: int) -> str:
        """The table, cut to this many rows on each side of the marked one, and what follows from it."""
        if not self.rows:
            return "There are no layers to compare."
        middle = len(self.rows) - 1 if self.index is None else self.index
        start, stop = max(middle - around, 0), min(middle + around + 1, len(self.rows))
        cells = [
            (
                ">" if i == self.index else " ",
                *(row.module or "(model)", row.operator.removeprefix("aten."), row.precision),
                *(f"{row.error:.1e}", f"{row.own_error:.1e}", row.place),
            )
            for i, row in enumerate(self.rows[start:stop], start)
        ]
        head, *lines = table([(" ", "module", "operator", "precision", "error", "its own", "source"), *cells])
        before, after = ([f"   ({plural(n, 'more row')})"] * (n > 0) for n in (start, len(self.rows) - stop))
        return "\n".join([head, *before, *lines, *after, self._conclusion()])

    def _conclusion(self) -> str:
        if (row := self.first) is None:
            return "In the simulator, every layer matches PyTorch to within its rounding."
        lines = [f"The error first grows in {row.module or 'the model itself'}: {row.operator} {self.cause}."]
        lines += [f"  {row.place}: {row.code}"] if row.place else []
        return "\n".join(lines)
