"""What a model assigns into the dicts, lists and objects among its arguments.

Such a model's result is a pair: what it returns, and the values it assigns. The pair's tree has "assigns",
one record for each of those: the "path" of a container, a "key", and "how": "set", "number" or "remove".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from ...core.aliases import Json, Raw
from ..graph import SYMBOLIC
from . import structure
from .structure import Path, Tree


class Containers:
    """The containers in the arguments of one call, as they were before it."""

    def __init__(self, trees: Mapping[str, Tree], given: Mapping[str, Raw]) -> None:
        self._found = {
            path: (container, dict(structure.entries(container)))
            for name, tree in trees.items()
            for path, container in _containers(tree, given.get(name), (name,))
        }

    def assigned(self, same: Callable[[object, object], bool]) -> list[Json]:
        """The records for what has changed since."""
        records = []
        for path, (container, before) in self._found.items():
            now = structure.entries(container)
            changed = {key: "remove" for key in reversed(before) if key not in now}
            for key, value in now.items():
                if key not in before or not same(before[key], value):
                    changed[key] = "number" if isinstance(value, SYMBOLIC) else "set"
            records += [{"path": list(path), "key": key, "how": how} for key, how in changed.items()]
        return records

    def values(self, records: Sequence[Json]) -> list[Raw]:
        return [structure.entries(self._found[tuple(r["path"])][0]).get(r["key"]) for r in records]

    def assign(self, records: Sequence[Json], values: Sequence[Raw]) -> None:
        for record, value in zip(records, values):
            container, key, how = self._found[tuple(record["path"])][0], record["key"], record["how"]
            value = value.item() if how == "number" else value
            if not isinstance(container, (list, MutableMapping)):
                vars(container).pop(key) if how == "remove" else object.__setattr__(container, key, value)
            elif how == "remove":
                del container[key]
            elif isinstance(container, list) and key == len(container):
                container.append(value)
            else:
                container[key] = value


def _containers(tree: Tree, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if "items" in tree:
        if not isinstance(value, tuple):
            yield path, value
        items = structure.entries(value)
        for key, item in tree["items"]:
            yield from _containers(item, items[key], (*path, key))
