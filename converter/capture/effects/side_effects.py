"""One call of a model with what it does besides returning: to its state, its arguments, and other objects."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from ...core.aliases import Json, Raw
from ...core.errors import CaptureError, InputError
from ...ir.analysis.alias import storage
from ...ir.calling import structure
from ...ir.calling.argument_writes import Containers
from ...ir.calling.convention import Calling
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, same_shape
from ..inputs.spec import Inputs
from . import containers
from .abstract_value import AbstractValue, Read, Reader
from .snapshot import Change, Entry, Heap, memoized, same

Tensors = dict[str, torch.Tensor]


def call(
    function: Callable[..., Raw], model: nn.Module, inputs: Inputs, tensors: Tensors, found: list[Json] | None
) -> Raw:
    """Call `function`, which runs `model`, with the model's state taken from `tensors` and written back
    there.

    What the model assigns into its arguments is returned beside its result. A trace discovers those
    assignments and appends them to `found`. Other calls pass None, and read the places that the trace found.
    """
    calling = inputs.calling

    def run(*args: Raw, **kwargs: Raw) -> Raw:
        given = Containers(calling.arguments, calling.by_name(args, kwargs))
        result = function(*args, **kwargs)
        if found is not None:
            found.extend(given.assigned(same))
        records = calling.assigns if found is None else found
        return (result, given.values(records)) if records else result

    with _with_state(model, inputs, tensors) if inputs.state else contextlib.nullcontext():
        return calling.call(run, tensors)


@contextlib.contextmanager
def _with_state(model: nn.Module, inputs: Inputs, tensors: Tensors) -> Iterator[None]:
    heap = Heap(model, outside=False)
    entries = {name: entry for name in inputs.state if (entry := heap.find(name))}
    given = {name: tensors[name].clone() for name in inputs.state_names if name in tensors}
    for name, entry in entries.items():
        if (tree := inputs.state[name]) is None:
            entry.set(private.tree_map_only(torch.Tensor, torch.clone, entry.before))
        elif given.keys() >= set(structure.leaves(tree)):
            entry.set(structure.build(tree, given))
    try:
        yield
        new: dict[str, torch.Tensor] = {}
        for name, entry in entries.items():
            if (tree := inputs.state[name]) is not None:
                _collect(name, tree, entry.get(), tensors, new)
    finally:
        for entry in entries.values():
            entry.set(entry.before)
    written = {name for name, t in given.items() if not t.is_inference() and private.version(t)}
    owners: dict[int | None, str] = {}
    for name, tensor in new.items():
        if (other := owners.setdefault(storage(tensor), name)) != name and written & {name, other}:
            raise CaptureError(
                f"The model writes to its state in place, and leaves {other!r} and {name!r} sharing "
                "memory. An engine keeps them apart. Clone one of them."
            )
    for name, tensor in new.items():
        if name in tensors:
            tensors[name].copy_(tensor)
        else:
            tensors[name] = tensor


def _collect(name: str, tree: Json, value: object, old: Tensors, new: dict[str, torch.Tensor]) -> None:
    found: dict[str, torch.Tensor] = {}
    try:
        structure.match(tree, value, found, (name,))
    except InputError:
        raise NotFollowed([name]) from None
    for leaf, tensor in found.items():
        if not isinstance(tensor, torch.Tensor) or (
            leaf in old and not same_shape(tensor.shape, old[leaf].shape)
        ):
            raise NotFollowed([name])
        if new.setdefault(leaf, tensor) is not tensor:
            raise NotFollowed([name])


class NotFollowed(CaptureError):
    def __init__(self, names: list[str], place: object = "") -> None:
        listed = ", ".join(map(repr, list(dict.fromkeys(names))[:5]))
        super().__init__(
            f"The model keeps state between calls in {listed}, and its result may depend on it"
            f"{f' {place}' if place else '.'}\n"
            "An engine keeps no state but tensors in the model's attributes, each of one shape and dtype. "
            "Keep it in a buffer, or pass it in as an input and return the new one."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return CaptureError, self.args


def added_keys(calling: Calling) -> list[tuple[Json, Json]]:
    """The assignments that give a dict or an object among the arguments a new key, each after its tree."""
    found = []
    for record in calling.assigns:
        tree = calling.arguments[record["path"][0]]
        for key in record["path"][1:]:
            tree = dict(tree["items"])[key]
        if tree["kind"] != "list" and record["key"] not in dict(tree["items"]):
            found.append((tree, record))
    return found


@dataclass
class Effects:
    """What a trace did to Python's objects. All of it has been undone."""

    changes: list[Change] = field(default_factory=list)
    #: Whether the changes hold dynamic sizes.
    sized: bool = False
    #: Whether they may differ from size to size: they hold a tensor, or the paths through the model differ.
    varying: bool = False
    #: How many paths have reached the end of the model.
    paths: int = 0
    #: The changes to objects that are not the model's, unless one of them holds something fake.
    lasting: list[Change] = field(default_factory=list)


@contextlib.contextmanager
def undoing(model: nn.Module, effects: Effects, dynamic: bool) -> Iterator[Heap]:
    """Within a trace. Note in `effects` what the block changes, and leave nothing of it behind."""
    heap, reader = Heap(model), Reader()
    swapped: dict[Entry, object]
    swapped = {entry: AbstractValue(entry.name, reader) for entry in heap.references(heap.iterators)}
    if dynamic:
        caches = [holder.target for holder in heap.holders if isinstance(holder, containers.Memo)]
        swapped |= {e: _past_cache(e.before) for e in heap.references(caches) if e.before in caches}
    try:
        for entry, substitute in swapped.items():
            entry.set(substitute)
        yield heap
    finally:
        for entry, substitute in swapped.items():
            if entry.get() is substitute:
                entry.set(entry.before)
        changes = heap.changes()
        left = [Heap(_left_by(change), outside=not change.holder.owned) for change in changes]
        heap.restore()
        for change, found in zip(changes, left):
            if isinstance(change.holder, containers.Memo) and found.fakes:
                change.holder.target.cache_clear()
    if reader.reads or reader.asked:
        raise reader.reads[0] if reader.reads else Read(next(iter(swapped)).name)
    for change, found in zip(changes, left):
        if not isinstance(change.holder, containers.Memo) or found.fakes or _can_change(found):
            effects.changes.append(change)
            effects.sized |= any(map(_has_dynamic_size, found.fakes))
            effects.varying |= bool(found.fakes)
    effects.paths += 1
    effects.varying |= effects.paths > 1
    if not any(found.fakes for change, found in zip(changes, left) if not change.holder.owned):
        effects.lasting = [change for change in changes if not change.holder.owned]


def _left_by(change: Change) -> object:
    if isinstance(change.holder, containers.Memo):
        return tuple(memoized(change.holder.target))
    return change.key, change.after


def _can_change(found: Heap) -> bool:
    return any(holder.owned for holder in found.holders)


def _has_dynamic_size(value: object) -> bool:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(size, SYMBOLIC) for size in sizes)


def _past_cache(cached: Raw) -> Callable[..., Raw]:
    """A function that bypasses its `lru_cache` for dynamic sizes, which have no hash and cannot be
    looked up.
    """

    @functools.wraps(cached)
    def function(*args: Raw, **kwargs: Raw) -> Raw:
        sized = any(isinstance(leaf, SYMBOLIC) for leaf in _flat((*args, *kwargs.values())))
        return (cached.__wrapped__ if sized else cached)(*args, **kwargs)

    vars(function).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)
    return function


def _flat(value: object) -> list[object]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, tuple) else [value]
