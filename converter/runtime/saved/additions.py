"""What format 2 adds: the fields of a program that format 1 lacks, written and read by their annotations.

Such a field goes last in its class, and is written only where it differs from its default. It may hold
numbers, strings, bytes, tuples, dicts with string keys, dataclasses and `X | None`.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable

from ...core.aliases import Json, Raw
from ...core.program import Engine, Program, TorchPiece
from .fields import Field

#: The last field of each class that format 1 has.
_FORMAT_1_ENDS = {Program: "lengths", Engine: "network", TorchPiece: "weights"}
#: A reader of format 1 passes over these, and runs the model rightly without them.
_OPTIONAL = ("attributes",)

_Owner = Program | Engine | TorchPiece


def used(program: Program) -> list[str]:
    """The fields beyond format 1 that a program and its steps use."""
    return [name for owner in (program, *program.steps) for name in _set_on(owner) if name not in _OPTIONAL]


def write(owner: _Owner, add_file: Callable[[bytes], str]) -> dict[str, Json]:
    def plain(value: Raw) -> Json:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, (tuple, list)):
            return list(map(plain, value))
        return add_file(value) if isinstance(value, bytes) else value

    return plain(_set_on(owner))


def read(kind: type[_Owner], record: Field, read_file: Callable[[Field], bytes]) -> dict[str, Raw]:
    """The added fields in the record of a program or a step, as keywords for its class."""

    def typed(field: Field, hint: Raw) -> Raw:
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if hint is Json:
            return field.value
        if hint is bytes:
            return read_file(field)
        if origin is dict:
            return {key: typed(field[key], parts[1]) for key in field.of(dict)}
        if origin is tuple and parts[-1] is ...:
            return field.each(lambda item: typed(item, parts[0]))
        if origin is tuple:
            if len(field.of(list)) != len(parts):
                raise field.damaged(f"should have {len(parts)} items")
            return tuple(map(typed, field.each(lambda item: item), parts))
        if origin in (types.UnionType, typing.Union):
            return field.value if type(field.value) in parts else typed(field, parts[0])
        if dataclasses.is_dataclass(hint) and isinstance(hint, type):
            hints = _hints(hint)
            return hint(**{f.name: typed(field[f.name], hints[f.name]) for f in dataclasses.fields(hint)})
        return float(field.value) if hint is float and type(field.value) is int else field.of(hint)

    names = [field.name for field in _added(kind) if field.name in record.value]
    return {name: typed(record[name], _hints(kind)[name]) for name in names}


def _hints(kind: Raw) -> dict[str, Raw]:
    return typing.get_type_hints(kind, localns={"Network": object})


def _added(kind: type[_Owner]) -> list[dataclasses.Field[object]]:
    fields = list(dataclasses.fields(kind))
    later = fields[[field.name for field in fields].index(_FORMAT_1_ENDS[kind]) + 1 :]
    return [field for field in later if field.compare]


def _set_on(owner: _Owner) -> dict[str, object]:
    found = {}
    for field in _added(type(owner)):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(owner, field.name)) != default:
            found[field.name] = value
    return found
