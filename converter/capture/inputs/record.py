"""`record`: a module's real calls, as an `input_shape` and as calibration data."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import random
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.spec import Input, is_size
from ...core.text import dtype_name, plural, table, unique
from ...ir.calling import structure
from ...ir.calling.convention import LITERALS, positional_names
from ...ir.calling.structure import Tree

Tensors = dict[str, torch.Tensor]
#: An input's name, and one of its axes.
_Axis = tuple[str, int]


@contextlib.contextmanager
def record(module: nn.Module | Callable[..., Raw], max_calls: int = 64) -> Iterator[Recording]:
    """Watch the calls of a module, or of one of its methods, while the block runs.

    The result is an `input_shape` that covers them all, and also serves as `calibration=`. It keeps copies of
    at most `max_calls` of them on the CPU, picked evenly, and of the smallest and the largest.
    """
    owner, name = (module.__self__, module.__name__) if inspect.ismethod(module) else (module, "forward")
    if not isinstance(owner, nn.Module):
        raise InputError(f"record takes a torch.nn.Module or a method of one, not a {type(module).__name__}.")
    if not is_size(max_calls) or max_calls < 1:
        raise InputError(f"max_calls must be a whole number from 1 up, not {max_calls!r}.")
    method, inside = getattr(owner, name), threading.local()
    calls = Recording(f"{type(owner).__name__}.{name}", inspect.signature(method), max_calls)

    @functools.wraps(method)
    def watched(_: nn.Module, /, *args: Raw, **kwargs: Raw) -> Raw:
        if getattr(inside, "call", False):  # It calls itself.
            return method(*args, **kwargs)
        calls.add(args, kwargs)
        inside.call = True
        try:
            return method(*args, **kwargs)
        finally:
            inside.call = False

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, calls, "finished", True)
        if name == "forward" and vars(owner)["_forward_pre_hooks"]:
            # The module's hooks are converted with it, so they must see the same arguments again.
            hook = owner.register_forward_pre_hook(
                lambda _, args, kwargs: calls.add(args, kwargs), prepend=True, with_kwargs=True
            )
            stack.callback(hook.remove)
        else:  # Pipelines also call `forward` itself, which no hook sees.
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            watched.__signature__ = inspect.signature(method).replace(  # type: ignore[attr-defined]
                parameters=[_SELF, *inspect.signature(method).parameters.values()]
            )
            setattr(owner, name, types.MethodType(watched, owner))
        yield calls


_SELF = inspect.Parameter("_owner", inspect.Parameter.POSITIONAL_ONLY)


@dataclass(frozen=True)
class _RecordedCall:
    number: int
    tensors: Tensors

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors.values())


class Recording:
    """What `record` gives. Iterating over it gives the tensors of each call that it kept, by name."""

    def __init__(self, title: str, signature: inspect.Signature, max_calls: int) -> None:
        self._title, self._signature, self._max_calls = title, signature, max_calls
        self.finished = False
        #: How many calls there were.
        self.count = 0
        self._lock, self._random = threading.Lock(), random.Random(0)
        self._problem = ""
        #: Of the first call: its arguments, how many were positional, and what every other must share.
        self._trees: dict[str, Tree] = {}
        self._positional = 0
        self._layout: dict[str, str] = {}
        self._ranges: dict[_Axis, tuple[int, int]] = {}
        #: The same number for axes that were equal in every call.
        self._ties: dict[_Axis, int] = {}
        self._kept: list[_RecordedCall] = []
        self._smallest = self._largest = _RecordedCall(0, {})

    def add(self, args: tuple[Raw, ...], kwargs: Mapping[str, Raw]) -> None:
        """A call that does not fit is an error only for a conversion, so the pipeline runs to its end."""
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return  # The call itself is about to raise this.
        with self._lock:
            self.count += 1
            if not self._problem:
                try:
                    self._note(self._read(args, kwargs))
                except InputError as error:
                    self._problem = str(error)

    def _read(self, args: tuple[Raw, ...], kwargs: Mapping[str, Raw]) -> Tensors:
        given = {**dict(zip(positional_names(self._signature, len(args)), args)), **kwargs}
        tensors: Tensors = {}

        def name_leaf(value: Raw, path: structure.Path) -> str | None:
            if not isinstance(value, torch.Tensor):
                return None
            tensors[name := unique("_".join(map(str, path)), tensors)] = value
            return name

        trees = {name: structure.describe(value, name_leaf, (name,)) for name, value in given.items()}
        layout: dict[str, str] = {}
        for name, tree in trees.items():
            default = getattr(self._signature.parameters.get(name), "default", inspect.Parameter.empty)
            if not (isinstance(default, LITERALS) and tree == {"kind": "value", "value": default}):
                layout.update(_entries(name, tree, tensors))
        if self.count == 1:
            self._trees, self._positional, self._layout = trees, len(args), layout
        elif layout != self._layout:
            raise InputError(_differences(self._layout, layout, self.count))
        found: Tensors = {}
        for name, tree in self._trees.items():
            if name in given:
                structure.match(tree, given[name], found, (name,))
        return found

    def _note(self, tensors: Tensors) -> None:
        groups: dict[tuple[int, int], int] = {}
        for name, tensor in tensors.items():
            for index, size in enumerate(tensor.shape):
                low, high = self._ranges.get(axis := (name, index), (size, size))
                self._ranges[axis] = min(low, size), max(high, size)
                self._ties[axis] = groups.setdefault((self._ties.get(axis, 0), size), len(groups))

        @functools.cache
        def copied() -> _RecordedCall:
            with torch.inference_mode(False):
                return _RecordedCall(
                    self.count, {name: t.detach().to("cpu", copy=True) for name, t in tensors.items()}
                )

        if len(self._kept) < self._max_calls:
            self._kept.append(copied())
        elif (place := self._random.randrange(self.count)) < self._max_calls:
            self._kept[place] = copied()
        elements = _RecordedCall(0, tensors).elements
        if self.count == 1 or elements < self._smallest.elements:
            self._smallest = copied()
        if self.count == 1 or elements > self._largest.elements:
            self._largest = copied()

    def _require_usable(self) -> None:
        if not self.finished:
            raise InputError("The calls are still being recorded. Use them after the `with` block.")
        if self._problem:
            raise InputError(f"The recorded calls of {self._title} cannot share an engine. {self._problem}")
        if not self.count:
            raise InputError(
                f"{self._title} was never called while it was recorded. If the pipeline calls another "
                "method, record that, as in record(vae.decode)."
            )

    def widen(
        self, name: str, axis: int, *, min: int | None = None, max: int | None = None, tied: bool = True
    ) -> Recording:
        """Let an axis of the input `name` reach further, and return these calls.

        The axes that varied with it follow. If it never varied, the same axis of other inputs follows where
        it has the same size. With `tied=False` none does, and the axis becomes independent.
        """
        self._require_usable()
        if name not in (tensors := self._largest.tensors):
            raise InputError(f"There is no recorded input {name!r}. The inputs are: {', '.join(tensors)}.")
        if not is_size(axis) or not -(rank := tensors[name].ndim) <= axis < rank:
            raise InputError(f"{name!r} has {tensors[name].ndim} axes, so {axis!r} is not one of them.")
        own = name, axis % rank
        low, high = self._ranges[own]
        wider = low if min is None else min, high if max is None else max
        if not all(map(is_size, wider)) or not 0 <= wider[0] <= low <= high <= wider[1]:
            raise InputError(
                f"Axis {axis} of {name!r} is {low}..{high}, "
                f"and {wider[0]!r}..{wider[1]!r} does not cover that."
            )
        followers = [
            other
            for other, tie in self._ties.items()
            if other == own or (tied and tie == self._ties[own] and (low < high or other[1] == own[1]))
        ]
        self._ties |= dict.fromkeys(followers, sorted(self._ties.values())[-1] + 1)
        self._ranges |= dict.fromkeys(followers, wider)
        return self

    def __iter__(self) -> Iterator[Tensors]:
        self._require_usable()
        calls = {call.number: call for call in (*self._kept, self._smallest, self._largest)}
        return iter([dict(calls[number].tensors) for number in sorted(calls)])

    def __len__(self) -> int:
        return len({call.number for call in (*self._kept, self._smallest, self._largest)} - {0})

    def _specs(self) -> dict[str, Input]:
        """The engine is tuned for the most frequent shapes, and of several the largest."""
        counts = collections.Counter(call.shapes for call in self._kept)
        usual = max(self._kept, key=lambda call: (counts[call.shapes], call.elements))
        labels: dict[int, str] = {}
        specs = {}
        for name, example in usual.tensors.items():
            ranges = [self._ranges[name, index] for index in range(example.ndim)]
            axes = {
                index: labels.setdefault(self._ties[name, index], f"{name}_{index}")
                for index, (low, high) in enumerate(ranges)
                if low < high
            }
            low, high = zip(*ranges) if axes else (None, None)
            specs[name] = Input(min=low, max=high, example=example, axes=axes, name=name)
        return specs

    def arguments(self) -> tuple[tuple[Raw, ...], dict[str, Raw], Callable[[Raw], Input | None]]:
        """The arguments of the usual call, and what gives the `Input` for each tensor among them."""
        self._require_usable()
        specs = self._specs()
        examples = {name: spec.example for name, spec in specs.items()}
        given = [(name, structure.build(tree, examples)) for name, tree in self._trees.items()]
        by_identity = {id(spec.example): spec for spec in specs.values()}
        args = tuple(value for _, value in given[: self._positional])
        return args, dict(given[self._positional :]), lambda value: by_identity.get(id(value))

    def __repr__(self) -> str:
        head = f"{plural(self.count, 'call')} of {self._title}"
        if self._problem or not self.count:
            return f"{head}. {self._problem}".strip()
        rows = []
        for name, spec in self._specs().items():
            sizes = [
                f"{spec.axes[index]}={low}..{high}" if index in spec.axes else str(low)
                for index, (low, high) in enumerate(zip(spec.min, spec.max))
            ]
            rows.append((name, dtype_name(spec.example.dtype), f"({', '.join(sizes)})"))
        return "\n  ".join([head, *table(rows)])


def _entries(path: str, tree: Tree, tensors: Tensors) -> Iterator[tuple[str, str]]:
    """All that an engine fixes about an argument, in words, for each place within it."""
    if tree["kind"] == "tensor":
        tensor = tensors[tree["name"]]
        yield path, f"a {dtype_name(tensor.dtype)} tensor of rank {tensor.ndim}"
    elif "items" in tree:
        yield path, f"a {str(tree.get('class', tree['kind'])).rpartition(':')[2]}"
        for key, item in tree["items"]:
            yield from _entries(f"{path}[{key!r}]", item, tensors)
    else:
        kind = tree["kind"]
        yield path, f"a {kind}" if kind in ("device", "generator") else repr(structure.build(tree, {}))


def _differences(first: Mapping[str, str], later: Mapping[str, str], number: int) -> str:
    absent = "absent or at its default"
    lines = [
        f"  {path} is {first.get(path, absent)} in call 1, and {later.get(path, absent)} in call {number}"
        for path in {**first, **later}
        if first.get(path) != later.get(path)
    ]
    more = [f"  and {len(lines) - 5} more"] if lines[5:] else []
    cure = (
        "Only the sizes and values of tensors may differ. Pass a number that changes as a tensor, or record "
        "and convert each kind of call by itself."
    )
    return "\n".join(["They differ:", *lines[:5], *more, cure])
