"""Recorded calls that have one structure, and so can share an engine: their ranges, and a sample of them."""

from __future__ import annotations

import collections
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.spec import Input, is_size
from ...core.text import dtype_name, unique
from ...ir.calling import structure
from ...ir.calling.convention import LITERALS, positional_names
from ...ir.calling.structure import Tree

#: The tensors and Python numbers of a call, by name.
Leaves = dict[str, Raw]
#: An input's name, and one of its axes. A number has the one axis 0, whose size is its value.
_Axis = tuple[str, int]
#: A larger integer, such as a seed, is not taken for a size.
_LARGEST_SIZE = 2**16


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (is_size(value) and not hasattr(value, "name"))  # as an IntEnum has


@dataclass(frozen=True)
class Arguments:
    """One call, taken apart."""

    trees: dict[str, Tree]
    positional: int
    leaves: Leaves
    #: All that an engine fixes about the call, in words, for each place within an argument.
    layout: dict[str, str]
    #: The parameters that were left at a default which is a number.
    omitted: frozenset[str]

    @classmethod
    def of(cls, signature: inspect.Signature, args: tuple[Raw, ...], kwargs: Mapping[str, Raw]) -> Arguments:
        given, leaves = {**dict(zip(positional_names(signature, len(args)), args)), **kwargs}, Leaves()
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        omitted = {name: value for name, value in defaults.items() if _is_number(value) and name not in given}

        def name_leaf(value: Raw, path: structure.Path) -> str | None:
            if not isinstance(value, torch.Tensor) and not _is_number(value):
                return None
            leaves[name := unique("_".join(map(str, path)), leaves)] = value
            return name

        trees = {
            name: structure.describe(value, name_leaf, (name,)) for name, value in (given | omitted).items()
        }
        layout: dict[str, str] = {}
        for name, tree in trees.items():
            default = defaults.get(name, inspect.Parameter.empty)
            if not (isinstance(default, LITERALS) and tree == {"kind": "value", "value": default}):
                layout.update(_entries(name, tree, leaves))
        return cls(trees, len(args), leaves, layout, frozenset(omitted))


@dataclass(frozen=True)
class _RecordedCall:
    number: int
    leaves: Leaves

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(leaf.shape for leaf in self.leaves.values() if isinstance(leaf, torch.Tensor))

    @property
    def elements(self) -> int:
        return sum(shape.numel() for shape in self.shapes)


class CallKind:
    """Iterating over it gives, for each call that it kept, the tensors and the numbers that vary."""

    def __init__(self, first: Arguments, max_calls: int) -> None:
        #: Without its tensors, which may be on a GPU.
        self.first = Arguments(
            first.trees, first.positional, dict.fromkeys(first.leaves), first.layout, first.omitted
        )
        self.count, self._max_calls, self._random = 0, max_calls, random.Random(0)
        self._ranges: dict[_Axis, tuple[Raw, Raw]] = {}
        #: The same number for axes that were equal in every call.
        self._ties: dict[_Axis, int] = {}
        #: For each tensor the dtypes that it had, and for each number its Python types.
        self.types: dict[str, set[Raw]] = collections.defaultdict(set)
        self._declared: set[str] = set()
        #: Integers that turned out to be no sizes, and so take any value.
        self.unbounded: set[str] = set()
        self._kept: list[_RecordedCall] = []
        self._smallest = self._largest = _RecordedCall(0, {})

    def add(self, call: Arguments, number: int) -> None:
        self.count += 1
        leaves = Leaves()  # under the first call's names, and in its order
        for name, tree in self.first.trees.items():
            theirs = dict(_leaves_by_path(name, call.trees.get(name, {"kind": "value"})))
            leaves |= {own: call.leaves[theirs[path]] for path, own in _leaves_by_path(name, tree)}
        groups: dict[tuple[int, int], int] = {}
        for name, leaf in leaves.items():
            is_tensor = isinstance(leaf, torch.Tensor)
            self.types[name].add(leaf.dtype if is_tensor else int if is_size(leaf) else float)
            for index, size in enumerate(leaf.shape if is_tensor else [leaf]):
                low, high = self._ranges.get(axis := (name, index), (size, size))
                self._ranges[axis] = min(low, size), max(high, size)
                self._ties[axis] = groups.setdefault((self._ties.get(axis, 0), size), len(groups))

        @functools.cache
        def copied() -> _RecordedCall:
            with torch.inference_mode(False):
                own = {n: x.detach().to("cpu", copy=True) for n, x in leaves.items() if torch.is_tensor(x)}
            return _RecordedCall(number, leaves | own)

        if len(self._kept) < self._max_calls:
            self._kept.append(copied())
        elif (place := self._random.randrange(self.count)) < self._max_calls:
            self._kept[place] = copied()
        elements = _RecordedCall(0, leaves).elements
        if self.count == 1 or elements < self._smallest.elements:
            self._smallest = copied()
        if self.count == 1 or elements > self._largest.elements:
            self._largest = copied()

    def widen(self, name: str, axis: int | None, least: int | None, most: int | None, tied: bool) -> None:
        if is_number := _is_number(leaf := self._largest.leaves[name]):
            self._declared.add(name)
            if least is None and most is None:
                self.unbounded |= {name} if self._is_fixed(name) else set()
                return
        elif axis is None or not is_size(axis) or not -leaf.ndim <= axis < leaf.ndim:
            raise InputError(f"{name!r} has {leaf.ndim} axes, so {axis!r} is not one of them.")
        own = name, 0 if is_number else (axis or 0) % leaf.ndim
        low, high = self._ranges[own]
        wider = low if least is None else least, high if most is None else most
        if not all(map(is_size, wider)) or not 0 <= wider[0] <= low <= high <= wider[1]:
            what = repr(name) if is_number else f"Axis {axis} of {name!r}"
            raise InputError(f"{what} is {low}..{high}, and {wider[0]!r}..{wider[1]!r} does not cover that.")

        def follows(other: _Axis) -> bool:
            both_tensors = not is_number and not _is_number(self._largest.leaves[other[0]])
            return self._ties[other] == self._ties[own] and (
                low < high or (both_tensors and other[1] == own[1])
            )

        followers = [other for other in self._ties if other == own or (tied and follows(other))]
        self._ties |= dict.fromkeys(followers, max(self._ties.values()) + 1)
        self._ranges |= dict.fromkeys(followers, wider)

    def _is_fixed(self, name: str) -> bool:
        """Whether it is a number that was the same in every call."""
        return (
            _is_number(self._largest.leaves[name])
            and len(set(map(repr, map(float, self._ranges[name, 0])))) == 1
        )

    def _is_input(self, name: str) -> bool:
        return name in self._declared or not self._is_fixed(name)

    def _promoted(self, name: str, leaf: Raw) -> Raw:
        if not isinstance(leaf, torch.Tensor):
            return float(leaf) if float in self.types[name] else int(leaf)
        return leaf.to(functools.reduce(torch.promote_types, self.types[name]))

    def _calls(self) -> list[_RecordedCall]:
        calls = {call.number: call for call in (*self._kept, self._smallest, self._largest)}
        return [calls[number] for number in sorted(calls)]

    def __iter__(self) -> Iterator[Leaves]:
        return (
            {n: self._promoted(n, x) for n, x in c.leaves.items() if self._is_input(n)} for c in self._calls()
        )

    def __len__(self) -> int:
        return len(self._calls())

    def _usual(self) -> _RecordedCall:
        """The engine is tuned for the most frequent shapes, and of several the largest."""
        counts = collections.Counter(call.shapes for call in self._kept)
        return max(self._kept, key=lambda call: (counts[call.shapes], call.elements))

    def _specs(self) -> dict[str, Input]:
        labels: dict[int, str] = {}
        specs = {}
        for name, leaf in self._usual().leaves.items():
            example, rank = self._promoted(name, leaf), 1 if _is_number(leaf) else leaf.ndim
            ranges = [self._ranges[name, index] for index in range(rank)]
            may_be_size = type(example) is int and name not in self.unbounded and ranges[0][0] >= 0
            if _is_number(leaf) and not (may_be_size and ranges[0][1] <= _LARGEST_SIZE):
                ranges = []
            axes = {
                index: labels.setdefault(self._ties[name, index], f"{name}_{index}")
                for index, (low, high) in enumerate(ranges)
                if low < high
            }
            low, high = zip(*ranges) if axes else (None, None)
            if not _is_number(leaf):
                specs[name] = Input(min=low, max=high, example=example, axes=axes, name=name)
            elif self._is_input(name):
                specs[name] = Input(
                    value=example, varies=True, min=low and low[0], max=high and high[0], name=name
                )
                specs[name].axes = axes
        return specs

    def arguments(self) -> tuple[tuple[Raw, ...], dict[str, Raw], Callable[[Raw], Input | None]]:
        """The arguments of the usual call with an `Input` for each that varies, and what recognises those."""
        leaves, first = self._usual().leaves | (specs := self._specs()), self.first
        trees = {
            name: tree for name, tree in first.trees.items() if name not in first.omitted or name in specs
        }
        given = [(name, structure.build(tree, leaves)) for name, tree in trees.items()]
        args = tuple(value for _, value in given[: first.positional])
        return (
            args,
            dict(given[first.positional :]),
            lambda value: value if isinstance(value, Input) else None,
        )

    def rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for name, spec in self._specs().items():
            sizes = [
                f"{spec.axes[index]}={low}..{high}" if index in spec.axes else str(low)
                for index, (low, high) in enumerate(zip(spec.min, spec.max))
            ]
            if spec.varies:
                rows.append((name, type(spec.value).__name__, "".join(sizes) or "any value"))
            else:
                rows.append((name, dtype_name(spec.example.dtype), f"({', '.join(sizes)})"))
        return rows


def _leaves_by_path(path: str, tree: Tree) -> Iterator[tuple[str, str]]:
    if tree["kind"] == "tensor":
        yield path, tree["name"]
    for key, item in tree.get("items", ()):
        yield from _leaves_by_path(f"{path}[{key!r}]", item)


def _entries(path: str, tree: Tree, leaves: Leaves) -> Iterator[tuple[str, str]]:
    if tree["kind"] == "tensor" and _is_number(leaves[tree["name"]]):
        yield path, "a number"
    elif tree["kind"] == "tensor":
        tensor = leaves[tree["name"]]
        yield path, f"a {'bool ' * (tensor.dtype is torch.bool)}tensor of rank {tensor.ndim}"
    elif "items" in tree:
        yield path, f"a {str(tree.get('class', tree['kind'])).rpartition(':')[2]}"
        for key, item in tree["items"]:
            yield from _entries(f"{path}[{key!r}]", item, leaves)
    else:
        kind = tree["kind"]
        yield path, f"a {kind}" if kind in ("device", "generator") else repr(structure.build(tree, {}))


def differences(first: Arguments, later: Arguments) -> str:
    a, b, absent = first.layout, later.layout, "absent or at its default"
    lines = [
        f"  {path} is {a.get(path, absent)} in one, and {b.get(path, absent)} in another"
        for path in {**a, **b}
        if a.get(path) != b.get(path)
    ]
    return "\n".join([*lines[:5], *[f"  and {len(lines) - 5} more"] * bool(lines[5:])])
