"""What a model remembers between calls: tensors become state, and all else is proven to change no result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

import torch
from torch import fx, nn

from ...core.errors import CaptureError, InputError
from ...core.ports import Role
from ...core.spec import Input
from ...core.text import identifier, unique
from ...ir.analysis.alias import storage
from ...ir.analysis.values import ancestors
from ...ir.calling import structure
from ...ir.compat import private
from ...ir.graph import arguments, attribute, prune, val, written_arguments
from ...ir.guards import Guards, Sizes
from ...ir.signature import Signature
from ..inputs.spec import Inputs
from . import call_invariance, side_effects
from .containers import ABSENT
from .side_effects import Effects
from .snapshot import Change, Heap, same


class Traced(Protocol):
    #: Before its writes in place are removed.
    module: fx.GraphModule
    effects: Effects


_T = TypeVar("_T", bound=Traced)


def for_every_call(
    model: nn.Module,
    inputs: Inputs,
    trace: Callable[[Inputs], _T],
    again: Callable[[_T, nn.Module, Inputs], tuple[fx.GraphModule, Guards]],
) -> tuple[_T, Inputs]:
    """Trace `model` so that the graph is right for all its calls, and not only for the first.

    Each time that a trace reveals state, the state is added to the inputs and the model is traced again.
    Returns the last trace and its inputs.
    """
    absent: list[str] = []
    while True:
        traced = trace(inputs)
        retrace = functools.partial(again, traced)
        changes, found = traced.effects.changes, _written_in_place(model, traced.module)
        rebound = {change.name: change for change in changes if _could_be_state(change)}
        if all(change.name in rebound and not _is_absent(change.before) for change in changes):
            found |= {name: change.after for name, change in rebound.items()}
        elif not found:
            names, points = [change.name for change in changes], _points(inputs, traced.effects.varying)
            proof = call_invariance.prove(model, inputs, names, points, retrace)
            if proof.problem and traced.effects.sized and not proof.recurring:
                proof = call_invariance.prove_warm(model, inputs, names, points, retrace)
            if proof.problem:
                found = {name: rebound[name].after for name in proof.recurring if name in rebound}
                absent += [name for name in found if _is_absent(rebound[name].before)]
                if not found:
                    raise proof.problem
        if found.keys() <= inputs.state.keys():
            break
        inputs = _with_state(model, inputs, found)
    if absent and (problem := call_invariance.prove_zeros(model, inputs, absent, retrace).problem):
        raise problem
    if (added := side_effects.added_keys(inputs.calling)) and call_invariance.prove_unread(
        model, inputs, retrace
    ):
        for tree, record in added:
            tree.setdefault("unread", []).append(record["key"])
    return traced, inputs


def _points(inputs: Inputs, varying: bool) -> list[Sizes]:
    """The sizes at which to call the model in a proof.

    If what it leaves may depend on the sizes, a call at other sizes is tried as well.
    """
    usual = inputs.sizes("opt")
    other = next((end for end in map(inputs.sizes, ("max", "min")) if end != usual), None)
    return [usual, other] if varying and other else [usual]


def _is_absent(value: object) -> bool:
    return value is None or value is ABSENT


def _layout(value: object) -> str | None:
    """The structure, dtypes and shapes of a value, as text. None unless it consists of tensors of fixed
    shape.
    """

    def name_leaf(item: object, path: structure.Path) -> str | None:
        if not isinstance(item, torch.Tensor):
            return None
        return f"{item.dtype} {item.shape}" if all(isinstance(size, int) for size in item.shape) else "?"

    try:
        tree = structure.describe(value, name_leaf)
    except InputError:
        return None
    leaves = list(structure.leaves(tree))
    return repr(tree) if leaves and "?" not in leaves else None


def _could_be_state(change: Change) -> bool:
    layout = _layout(change.after) if change.holder.owned and change.after is not ABSENT else None
    if layout and _is_absent(change.before):
        return change.before is None
    return layout is not None and layout == _layout(change.before)


def _written_in_place(model: nn.Module, module: fx.GraphModule) -> dict[str, object]:
    """The entries of the model whose tensors the graph writes to, with their values."""
    targets = {
        storage(target)
        for node in module.graph.nodes
        for name in written_arguments(node.target)
        for target in private.tree_leaves(val(arguments(node)[name]))
    } - {None}
    constants = module.graph.find_nodes(op="get_attr")
    written = {storage(attribute(node)) for node in constants if storage(val(node)) in targets}
    found: dict[str, object] = {}
    first: dict[int | None, tuple[str, torch.Tensor]] = {}
    for entry in Heap(model, outside=False).entries() if written else ():
        for tensor in _tensors(entry.before):
            if storage(tensor) in written:
                found[entry.name] = entry.before
                name, other = first.setdefault(storage(tensor), (entry.name, tensor))
                if not same(tensor, other):
                    raise CaptureError(
                        f"The model writes to {name!r} or {entry.name!r}, which are views of one tensor. "
                        "An engine keeps them apart. Take the view in forward."
                    )
    return found


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for item in value if isinstance(value, tuple) else ():
        yield from _tensors(item)


def _with_state(model: nn.Module, inputs: Inputs, found: Mapping[str, object]) -> Inputs:
    """`inputs` with a further input for each tensor of state.

    `found` has, for each attribute by name, a value with the structure and shapes that it keeps.
    """
    tensors, state, heap = dict(inputs.tensors), dict(inputs.state), Heap(model, outside=False)
    #: A tensor that is written in place is one state, under however many names.
    shared: dict[int, str] = {}
    for name, layout in found.items():
        if (entry := heap.find(name)) is None:
            raise side_effects.NotFollowed([name])

        def name_leaf(value: object, path: structure.Path) -> str | None:
            if not isinstance(value, torch.Tensor):
                return None
            if (in_place := layout is entry.before) and id(value) in shared:  # noqa: B023
                return shared[id(value)]
            leaf = unique(identifier("_".join(map(str, path))).rstrip("_"), {*tensors, *inputs.axes})
            if entry.before is None:
                tensors[leaf] = Input(example=torch.zeros(value.shape, dtype=value.dtype))
            else:
                tensors[leaf] = Input(example=value.detach().to("cpu", copy=True))
            tensors[leaf].dtype = value.dtype
            return shared.setdefault(id(value), leaf) if in_place else leaf

        start = layout if entry.before is None else entry.before
        state[name] = structure.describe(start, name_leaf, ("state", name))
    return dataclasses.replace(inputs, tensors=tensors, state=state)


def without_unread(graph: fx.Graph, signature: Signature, inputs: Inputs) -> tuple[Signature, Inputs]:
    """Remove from `graph` the state that reaches no result, such as the last activation of a layer."""
    placeholders = dict(zip(signature.input_names, graph.find_nodes(op="placeholder")))
    ends = dict(zip(signature.outputs, graph.output_node().args[0]))
    unread = {name: set(structure.leaves(tree)) for name, tree in inputs.state.items() if tree}
    while True:
        dropped = set().union(*unread.values())
        kept = {
            port: end
            for port, end in ends.items()
            if port.role is not Role.WRITE or port.target not in dropped
        }
        needed = set(ancestors(kept.values()))
        read = {name for name, leaves in unread.items() if any(placeholders[n] in needed for n in leaves)}
        if not read:
            break
        unread = {name: leaves for name, leaves in unread.items() if name not in read}
    graph.output_node().args = (tuple(kept.values()),)
    prune(graph)
    for name in dropped:
        graph.erase_node(placeholders[name])
    tensors = {name: spec for name, spec in inputs.tensors.items() if name not in dropped}
    return (
        Signature(tuple(port for port in signature.inputs if port.name not in dropped), tuple(kept)),
        dataclasses.replace(inputs, tensors=tensors, state=inputs.state | dict.fromkeys(unread)),
    )


def initial_bytes(inputs: Inputs) -> dict[str, bytes]:
    specs = {name: inputs.tensors[name] for name in inputs.state_names}
    return {
        name: spec.example.to(spec.dtype).reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        for name, spec in specs.items()
    }
