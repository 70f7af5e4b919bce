"""Reading JSON from disk, with errors that name the field at fault."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Container
from typing import TypeVar

from ...core.aliases import Json
from ...core.errors import FormatError

_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}
_T = TypeVar("_T")


class Field:
    """A value that knows its path, for errors to name. It is JSON data, or what was made of that."""

    def __init__(self, value: Json, path: str, origin: str) -> None:
        self.value, self.path, self.origin = value, path, origin

    def damaged(self, problem: str) -> FormatError:
        return FormatError(
            f"{self.origin} is damaged: {self.path.lstrip('.')} {problem}. "
            "Restore it, or save the model again."
        )

    def of(self, kind: type) -> Json:
        if type(self.value) is not kind:
            raise self.damaged(f"should be {_KINDS[kind]}, not {json.dumps(self.value)[:60]}")
        return self.value

    def __getitem__(self, key: str) -> Field:
        if dataclasses.is_dataclass(self.value):
            return Field(getattr(self.value, key), f"{self.path}.{key}", self.origin)
        field = Field(self.of(dict).get(key), f"{self.path}.{key}", self.origin)
        if key not in self.value:
            raise field.damaged("is missing")
        return field

    def each(self, read: Callable[[Field], _T]) -> tuple[_T, ...]:
        items = enumerate(self.value if type(self.value) is tuple else self.of(list))
        return tuple(read(Field(item, f"{self.path}[{index}]", self.origin)) for index, item in items)

    def items(self) -> tuple[Field, ...]:
        return self.each(lambda item: item)

    def text(self) -> str:
        return self.of(str)

    def count(self) -> int:
        if self.of(int) < 0:
            raise self.damaged(f"should not be negative, but is {self.value}")
        return self.value

    def among(self, choices: Container[str], what: str) -> str:
        if self.text() not in choices:
            raise self.damaged(f"is {self.value!r}, which is not {what}")
        return self.value
