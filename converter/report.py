"""What a conversion did and found. It is saved with the model, and needs no torch."""

from __future__ import annotations

import dataclasses
import typing
from dataclasses import dataclass
from typing import Any

from .errors import FormatError
from .text import memory, plural, table


@dataclass(frozen=True)
class Verification:
    #: "engine" or "simulator".
    ran_on: str
    reference: str
    #: The largest error, relative to an element's size plus the output's typical size, and its limit.
    error: float
    limit: float
    shapes: int
    #: Where the check is weak, or near-ties fell the other way.
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        subject = "the engine on the GPU" if self.ran_on == "engine" else "the network in the CPU simulator"
        return "\n".join(
            [
                f"{subject} matches {self.reference}",
                f"error {self.error:.1e}, limit {self.limit:.1e}, at {plural(self.shapes, 'shape')}",
                *(f"note: {note}" for note in self.notes),
            ]
        )


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    #: Such as "tensorrt-rtx 1.7.1 for sm86".
    builder: str
    #: Such as "x: float32 (batch=1..8, 3, 224, 224)".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: int
    #: As the builder reports them. With several engines, the sums.
    activation_bytes: int
    weight_bytes: int
    seconds: float
    #: Conditions on sizes that every call must meet.
    guards: tuple[str, ...] = ()
    #: None if it was turned off.
    verification: Verification | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: Any) -> Report:
        try:
            return _restore(cls, data)
        except (TypeError, AttributeError) as error:
            raise FormatError(f"The saved report is damaged ({error}). Convert the model again.") from None

    def rows(self) -> list[tuple[str, object]]:
        return [
            ("inputs", "\n".join(self.inputs)),
            ("outputs", "\n".join(self.outputs)),
            ("only where", "\n".join(self.guards)),
            ("layers", f"{self.layers:,}"),
            ("weights", memory(self.weight_bytes)),
            ("activations", memory(self.activation_bytes)),
            ("verified", self.verification or "no (verify=False)"),
            ("took", f"{self.seconds:.1f} s"),
        ]

    def __str__(self) -> str:
        rows = [
            ("" if i else label, line)
            for label, text in self.rows()
            for i, line in enumerate(str(text).splitlines())
        ]
        return "\n  ".join([f"{self.model} in {self.precision}, built by {self.builder}", *table(rows)])


def _restore(kind: Any, data: Any) -> Any:
    """Undo `dataclasses.asdict` and JSON, following the type annotations."""
    inner = [argument for argument in typing.get_args(kind) if argument is not type(None)]
    if data is None:
        return None
    if dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind)
        return kind(**{name: _restore(fields[name], data[name]) for name in data.keys() & fields})  # type: ignore[operator]
    if typing.get_origin(kind) is tuple:
        return tuple(_restore(inner[0], item) for item in data)
    return _restore(inner[0], data) if len(inner) == 1 else data
