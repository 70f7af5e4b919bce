"""Dataclasses as JSON data and back, by their annotations.

A field may hold numbers, strings, enums, bytes, tuples, dicts with string keys, dataclasses and unions of
those. Bytes go into a file, whose name takes their place. A field is left out where it has its default, so
one that is added with a default needs no new format. Fields that take no part in comparisons are not saved.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable

from ...core.aliases import Json, Raw
from ...core.program import Engine, Step, TorchPiece
from .json_field import Field

#: For each class of step: the "kind" in its record, and the suffix of the file with its bytes.
_STEPS = {Engine: ("engine", "plan"), TorchPiece: ("torch", "safetensors")}


def write(value: Raw, add_file: Callable[[str, bytes], str], suffix: str = "bin") -> Json:
    """`add_file` takes a suffix and some bytes, and gives the name of their file."""
    if dataclasses.is_dataclass(value):
        kind, suffix = _STEPS.get(type(value), ("", suffix))
        members = {f.name: getattr(value, f.name) for f in _saved(type(value))}
        changed = {f.name: members[f.name] for f in _saved(type(value)) if members[f.name] != _default(f)}
        value = {"kind": kind, **changed} if kind else changed
    if isinstance(value, dict):
        return {key: write(item, add_file, suffix) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [write(item, add_file, suffix) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return add_file(suffix, value) if isinstance(value, bytes) else value


def read(field: Field, hint: Raw, read_file: Callable[[Field], bytes]) -> Raw:
    """The value of the type `hint` that was written as `field`. Any other raises `FormatError`."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Json:
        return field.value
    if hint is bytes:
        return read_file(field)
    if hint == Step:
        classes = {kind: step for step, (kind, _) in _STEPS.items()}
        return read(field, classes[field["kind"].among(classes, "a kind of step")], read_file)
    if origin is dict:
        return {key: read(field[key], parts[1], read_file) for key in field.of(dict)}
    if origin is tuple and parts[-1] is ...:
        return field.each(lambda item: read(item, parts[0], read_file))
    if origin is tuple:
        if len(field.of(list)) != len(parts):
            raise field.damaged(f"should have {len(parts)} items")
        return tuple(read(item, part, read_file) for item, part in zip(field.items(), parts))
    if origin in (types.UnionType, typing.Union):
        return field.value if type(field.value) in parts else read(field, parts[0], read_file)
    if issubclass(hint, enum.Enum):
        return hint(field.among({member.value for member in hint}, f"a {hint.__name__.lower()}"))
    if hasattr(hint, "__dataclass_fields__"):
        given = [
            f.name for f in _saved(hint) if f.name in field.of(dict) or _default(f) is dataclasses.MISSING
        ]
        return hint(**{name: read(field[name], _hints(hint)[name], read_file) for name in given})
    return float(field.value) if hint is float and type(field.value) is int else field.of(hint)


@functools.cache
def _hints(kind: Raw) -> dict[str, Raw]:
    return typing.get_type_hints(kind, localns={"Network": object})


def _saved(kind: Raw) -> list[dataclasses.Field[object]]:
    return [field for field in dataclasses.fields(kind) if field.compare]


def _default(field: dataclasses.Field[object]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
