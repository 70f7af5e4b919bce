"""Python's mutable objects behind one interface: entries by key, which can be read and put back."""

from __future__ import annotations

import contextlib
import operator
import pickle
import random
import types
from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

#: The value of an entry that is not there.
ABSENT = object()
Entries = dict[Hashable, object]


def unchanged(before: Entries, now: Entries) -> bool:
    """Whether they hold the very same objects. Most do, and this finds it without a loop in Python."""
    return len(before) == len(now) and all(
        map(operator.is_, (*before, *before.values()), (*now, *now.values()))
    )


@dataclass(eq=False)
class ContainerAdapter:
    #: As the user would write it.
    name: str
    target: Any
    #: Whether it is reached through the model's attributes, and not only through its code.
    owned: bool

    def read(self) -> Entries:
        raise NotImplementedError

    def put(self, key: Hashable, value: object) -> None:
        raise NotImplementedError

    def name_of(self, key: Hashable) -> str:
        return self.name

    def restore(self, before: Entries) -> None:
        if unchanged(before, now := self.read()):
            return
        for key in [*(key for key in reversed(now) if key not in before), *before]:
            if now.get(key, ABSENT) is not (value := before.get(key, ABSENT)):
                self.put(key, value)


class Items(ContainerAdapter):
    def read(self) -> Entries:
        return dict(dict.items(self.target))

    def put(self, key: Hashable, value: object) -> None:
        if value is ABSENT:
            del self.target[key]
        else:
            self.target[key] = value

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}[{key!r}]" if isinstance(key, (str, int)) else f"{self.name}[...]"


class Members(Items):
    """The attributes of an object."""

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}.{key}" if self.name else f"{key}"


@dataclass(eq=False)
class Globals(Members):
    #: Only these are the model's business. The program may change the others meanwhile.
    named: Container[str]

    def read(self) -> Entries:
        code = (types.ModuleType, type)  # lazy imports leave these behind
        return {k: v for k, v in self.members() if k in self.named and not issubclass(type(v), code)}

    def members(self) -> list[tuple[str, object]]:
        return list(self.target.items())


class Class(Globals):
    def members(self) -> list[tuple[str, object]]:
        return [(key, value) for key, value in vars(self.target).items() if not key.startswith("__")]

    def put(self, key: Hashable, value: object) -> None:
        delattr(self.target, f"{key}") if value is ABSENT else setattr(self.target, f"{key}", value)


class SlotMembers(Members):
    def read(self) -> Entries:
        found: Entries = {}
        for kind in type(self.target).__mro__:
            for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found[key] = slot.__get__(self.target)
        return found

    def put(self, key: Hashable, value: object) -> None:
        if value is ABSENT:
            object.__delattr__(self.target, f"{key}")
        else:
            object.__setattr__(self.target, f"{key}", value)


class Sequence(Items):
    def read(self) -> Entries:
        return dict(enumerate(self.target))

    def put(self, key: Any, value: object) -> None:
        if value is not ABSENT and key >= len(self.target):
            self.target.append(value)
        else:
            super().put(key, value)


class Set(ContainerAdapter):
    def read(self) -> Entries:
        return {item: item for item in self.target}

    def put(self, key: Hashable, value: object) -> None:
        self.target.discard(key) if value is ABSENT else self.target.add(key)


class Cell(ContainerAdapter):
    """A variable of a closure."""

    def read(self) -> Entries:
        try:
            return {None: self.target.cell_contents}
        except ValueError:  # it was never assigned
            return {}

    def put(self, key: Hashable, value: object) -> None:
        if value is ABSENT:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value


class Whole(ContainerAdapter):
    """For an object whose contents cannot be listed one by one. It has one entry, which sums them all up."""

    def restore(self, before: Entries) -> None:
        if self.read() != before:
            self.put(None, before[None])


class Array(Whole):
    def read(self) -> Entries:
        return {None: self.target.tobytes()}

    def put(self, key: Hashable, value: Any) -> None:
        self.target[...] = np.frombuffer(value, self.target.dtype).reshape(self.target.shape)


class Generator(Whole):
    """A generator of random numbers. Only the model's own are rewound, as other code may draw from
    the rest.
    """

    def read(self) -> Entries:
        if isinstance(self.target, random.SystemRandom):
            return {None: self.target.randbytes(16)}
        if isinstance(self.target, np.random.Generator):
            return {None: pickle.dumps(self.target.bit_generator.state)}
        return {None: pickle.dumps(self.target.__getstate__())}

    def put(self, key: Hashable, value: Any) -> None:
        if self.owned and isinstance(self.target, np.random.Generator):
            self.target.bit_generator.state = pickle.loads(value)
        elif self.owned and not isinstance(self.target, random.SystemRandom):
            self.target.__setstate__(pickle.loads(value))


class Memo(Whole):
    """A `functools.lru_cache`. It cannot be restored, only emptied, which is done if it holds fake
    tensors.
    """

    def read(self) -> Entries:
        return {None: self.target.cache_info().misses}

    def put(self, key: Hashable, value: object) -> None:
        pass
