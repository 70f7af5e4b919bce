"""Proves that what a call leaves behind in Python changes no later result.

The proof is an induction over calls. The model is called several times within one trace, and each later call
must compute the same graph as the first. A value that keeps changing, such as a counter, would make that go
on forever. So it is *widened*: replaced by an abstract value that stands for anything it could become.

    self.calls += 1            # after two calls, `self.calls` is abstract
    if self.calls % 100 == 0:  # a condition on it is tried both ways
        log.info("running")

Both ways give the same graph here, so the counter is harmless. The proof is complete once a call changes
nothing that has not been widened already.
"""

from __future__ import annotations

import collections
import copy
import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx, nn

from ...core.aliases import Raw
from ...core.errors import ConversionError
from ...core.sizes import Range
from ...ir.calling import structure
from ...ir.calling.argument_writes import Containers
from ...ir.calling.convention import Calling
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, same_shape
from ...ir.guards import Guards, Sizes
from ..inputs.spec import Inputs
from . import containers, side_effects
from .abstract_text import settle_texts
from .abstract_value import AbstractValue, Reader, Site
from .containers import ABSENT
from .snapshot import Change, Entry, Heap
from .value_numbering import ValueNumbering, given

#: A normalized graph of a model, and the symbols in it.
Tracer = Callable[[nn.Module, Inputs], tuple[fx.GraphModule, Guards]]
_MAX_CALLS = 24
_Tensors = dict[str, torch.Tensor]


@dataclass
class _TracedCall:
    point: int
    #: The result without its tensors, and where those are among the outputs of the graph.
    layout: str
    outputs: range


@dataclass
class Proof:
    """The calls that were traced. `problem` says why they prove nothing."""

    problem: ConversionError | None = None
    #: The entries that every call changes, unlike those that are filled once.
    recurring: list[str] = field(default_factory=list)
    calls: list[_TracedCall] = field(default_factory=list)
    #: Pairs of calls that must be the same.
    claims: list[tuple[int, int]] = field(default_factory=list)


def prove(
    model: nn.Module, inputs: Inputs, changed: list[str], points: Sequence[Sizes], trace: Tracer
) -> Proof:
    """Prove that the entries named in `changed` affect no later call.

    `points` are the input sizes to call the model at: first those at which it made the changes, then any
    others at which it may read them.
    """
    proof = Proof()
    return _check(_LaterCalls(model, inputs, points, proof), changed, trace)


def prove_warm(
    model: nn.Module, inputs: Inputs, changed: list[str], points: Sequence[Sizes], trace: Tracer
) -> Proof:
    """The proof for a cache, keyed by size, that was filled before conversion.

    Its stored values are compared with those that the model would compute.
    """
    calls = _LaterCalls(model, inputs, points, Proof())
    calls.at_points_only = True
    return _check(calls, changed, trace)


def prove_unread(model: nn.Module, inputs: Inputs, trace: Tracer) -> bool:
    """Whether it makes no difference if the arguments already have the keys that the model adds."""
    return not _check(_AddedKeys(model, inputs, [inputs.sizes("opt")], Proof()), [], trace).problem


def prove_zeros(model: nn.Module, inputs: Inputs, absent: list[str], trace: Tracer) -> Proof:
    """Prove that state which starts as None gives the first call the same result as zeros would."""
    calls = _FromZeros(model, inputs, [inputs.sizes("opt")], Proof())
    calls.absent = tuple(leaf for name in absent for leaf in structure.leaves(inputs.state[name] or {}))
    return _check(calls, absent, trace)


def _check(calls: Calls, changed: list[str], trace: Tracer) -> Proof:
    proof = calls.proof
    try:
        module, guards = trace(calls, calls.all_inputs())
    except ConversionError as error:
        named = isinstance(error, side_effects.NotFollowed)
        proof.problem = error if named else side_effects.NotFollowed([*proof.recurring, *changed])
        return proof
    places = {symbol: axis.split("_", 2)[1:] for symbol, axis in guards.names.items()}
    numbering = ValueNumbering(module.graph, {symbol: axis for symbol, (_, axis) in places.items()})
    if calls.at_points_only:
        numbering.fold()
    outputs, numbers = module.graph.output_node().args[0], []
    for index, call in enumerate(proof.calls):
        own = {symbol for symbol, (point, _) in places.items() if int(point) == call.point}
        own |= {other for symbol in own for other in guards.env.replace(symbol).free_symbols}
        numbers.append((call.layout, numbering.of([outputs[i] for i in call.outputs], index, own)))
    assert proof.claims
    if any(numbers[first] != numbers[later] or numbers[later][1] is None for first, later in proof.claims):
        proof.problem = side_effects.NotFollowed([*proof.recurring, *changed])
    return proof


class Calls(nn.Module):
    """Several calls of the model as one module, so that one trace shows them all.

    It takes a set of inputs for each point, and returns the tensors of every call.
    """

    at_points_only = False

    def __init__(self, model: nn.Module, inputs: Inputs, points: Sequence[Sizes], proof: Proof) -> None:
        super().__init__()
        self.model, self.inputs, self.points, self.proof = model, inputs, points, proof

    def all_inputs(self) -> Inputs:
        tensors, axes = {}, {}
        for point, sizes in enumerate(self.points):
            for axis, extent in self.inputs.axes.items():
                axes[f"at_{point}_{axis}"] = Range(extent.min, sizes[axis], extent.max, extent.step)
            for name, shape in self.inputs.shapes(sizes).items():
                tensors[f"at_{point}_{name}"] = spec = copy.copy(self.inputs.tensors[name])
                spec.opt, spec.axes = shape, {i: f"at_{point}_{axis}" for i, axis in spec.axes.items()}
        arguments = {name: {"kind": "tensor", "name": name} for name in tensors}
        calling, own = Calling(list(tensors), len(tensors), arguments, {}), self.inputs
        return Inputs(calling, tensors, axes, max_length=own.max_length, rolls_loops=own.rolls_loops)

    def by_example(self, axes: Iterable[str]) -> bool:
        """Whether a branch on these axes takes only the example's arm.

        That is so if it compares the sizes of different calls, as the points are chosen to show each way in
        which those compare.
        """
        return len({axis.split("_")[1] for axis in axes}) > (not self.at_points_only)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        self.proof.calls, self.proof.claims = [], []
        remaining, outputs = iter(tensors), list[torch.Tensor]()
        sets = [{name: next(remaining) for name in self.inputs.tensors} for _ in self.points]

        def run(point: int, edit: Callable[[_Tensors], object] = id, model: Raw = self.model) -> int:
            call = len(self.proof.calls)
            own = {name: given(tensor, call) for name, tensor in sets[point].items()}
            outputs.extend(own.values())  # so that the graph shows where each call starts
            start, _ = len(outputs), edit(own)
            result = side_effects.call(model, self.model, self.inputs, own, None)

            def collect(value: object, path: structure.Path) -> str | None:
                if isinstance(value, AbstractValue):
                    int(value)
                if isinstance(value, SYMBOLIC):
                    value = torch.scalar_tensor(value)
                if not isinstance(value, torch.Tensor):
                    return None
                outputs.append(value.clone())
                return ""

            layout = repr(structure.describe((result, dict(sorted(own.items()))), collect))
            self.proof.calls.append(_TracedCall(point, layout, range(start, len(outputs))))
            return call

        self.calls(run)
        return outputs

    def calls(self, run: Callable[..., int]) -> None:
        raise NotImplementedError


class _LaterCalls(Calls):
    def calls(self, run: Callable[..., int]) -> None:
        start, first = Heap(self.model), dict[int, int]()
        order = sorted(range(len(self.points)), key=lambda point: sum(self.points[point].values()))
        for point in reversed(order):
            start.restore()
            first[point] = run(point)
        widening = _Widening(self.proof)
        widening.after(start, repeated=False, first=True)
        visits = [order[0], *(point for point in order[1:] for _ in range(1 + (point == 0)))]
        visits = [*visits[order[0] != 0 :], *order[:1] * (len(order) > 1)]
        todo = collections.deque((point, frozenset[Site]()) for point in visits)
        tried, last = set(todo), order[0]
        while todo:
            if len(self.proof.claims) == _MAX_CALLS:
                raise side_effects.NotFollowed(self.proof.recurring)
            (point, holding), heap = todo.popleft(), Heap(self.model)
            widening.reader.holding, widening.reader.asked = holding, set()
            self.proof.claims.append((first[point], run(point)))
            settle_texts()
            if widening.reader.reads:
                raise widening.reader.reads[0]
            if widening.after(heap, repeated=point == last):
                todo.extendleft([(point, holding), (last, holding)][: 1 + (point != last)])
            more = {(point, holding | {site}) for site in widening.reader.asked} - tried
            todo.extend(sorted(more, key=str))
            tried, last = tried | more, point


class _FromZeros(Calls):
    absent: tuple[str, ...] = ()

    def calls(self, run: Callable[..., int]) -> None:
        def zeros(tensors: _Tensors) -> None:
            tensors.update({n: torch.zeros(tensors[n].shape, dtype=tensors[n].dtype) for n in self.absent})

        def none(tensors: _Tensors) -> None:
            for name in self.absent:
                del tensors[name]

        start = Heap(self.model)
        first = run(0, none)
        start.restore()
        self.proof.claims.append((first, run(0, zeros)))


class _AddedKeys(Calls):
    def calls(self, run: Callable[..., int]) -> None:
        reader, calling = Reader(), self.inputs.calling

        def with_keys(*args: Raw, **kwargs: Raw) -> Raw:
            containers = Containers(calling.arguments, calling.by_name(args, kwargs))
            records = [{**record, "how": "set"} for _, record in side_effects.added_keys(calling)]
            containers.assign(records, [AbstractValue("", reader)] * len(records))
            return self.model(*args, **kwargs)

        start = Heap(self.model)
        first = run(0)
        start.restore()
        self.proof.claims.append((first, run(0, model=with_keys)))
        if reader.reads or reader.asked:
            raise side_effects.NotFollowed([])


class _Widening:
    """Replaces the values that calls keep changing by abstract values, which stand for all they
    could become.
    """

    def __init__(self, proof: Proof) -> None:
        self.reader = Reader()
        self._proof = proof
        #: Flags stay as they are, since `is` cannot be watched. These are the settings that were seen.
        self._settings: set[frozenset[tuple[str, str]]] = {frozenset()}

    def after(self, heap: Heap, repeated: bool, first: bool = False) -> bool:
        """Widen after one call, and say whether that call changed anything new.

        A call at other sizes than the one before may fill a cache again, which stays as it is.
        """
        changes = [
            change
            for change in heap.changes()
            if not isinstance(change.holder, containers.Memo)
            if repeated
            or change.name in self._proof.recurring
            or isinstance(change.holder, containers.Generator)
            or (not first and type(change.after) in (int, float))
        ]
        names = [self._widen(change, heap) for change in changes]
        setting = frozenset((c.name, repr(c.after)) for c in changes if _is_flag(c.after))
        new = [name for name in dict.fromkeys(names) if name and name not in self._proof.recurring]
        self._proof.recurring += new + [c.holder.name for c, name in zip(changes, names) if name is None]
        unseen = setting not in self._settings
        self._settings.add(setting)
        return bool(new) or unseen or None in names

    def _widen(self, change: Change, heap: Heap) -> str | None:
        """The name of what was widened, or None if nothing could be."""
        holder, before, after = change.holder, change.before, change.after
        resized = (
            isinstance(holder, (containers.Sequence, containers.Set)) or type(holder) is containers.Items
        )
        if isinstance(holder, containers.Whole) or (resized and (before is ABSENT or after is ABSENT)):
            entries: Sequence[Entry] = heap.references([holder.target])
            for entry in entries:
                entry.set(AbstractValue(entry.name, self.reader, entry.before))
            return entries[0].name if entries else None
        if type(after) is AbstractValue:
            return change.name if type(before) is not AbstractValue else ""
        if _alike(before, after):
            change.set(private.tree_map_only(torch.Tensor, lambda tensor: given(tensor, -1), after))
        elif not _is_flag(after):
            change.set(AbstractValue(change.name, self.reader))
        return change.name


def _is_flag(value: object) -> bool:
    return value is None or value is ABSENT or isinstance(value, (bool, enum.Enum))


def _alike(before: object, after: object) -> bool:
    """Whether both are tensors of one shape, or tuples of such."""
    if type(before) is type(after) is tuple:
        return len(before) == len(after) and all(map(_alike, before, after))
    return (
        isinstance(before, torch.Tensor)
        and isinstance(after, torch.Tensor)
        and same_shape(before.shape, after.shape)
    )
