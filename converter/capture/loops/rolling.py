"""Traces a loop's body once for all its trips, between two markers. `__init__.py` has the terms."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol, TypeVar

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, constrain_range

from ...core.aliases import Raw
from ...ir.analysis.alias import storage
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Size, arguments, called, same_shape, val, written_arguments
from ...ir.meta import Origin
from ...ir.symbolic.shape_env import expression_of, from_data
from ...ir.transforms.checkpoint import Tape
from ..effects.frame_state import FrameState
from ..effects.snapshot import Heap
from . import sequences
from .extraction import END, START
from .plans import Blank, Loops, NotRolled, Plan, Replan
from .rewriting import Site, Variables
from .sequences import Appended, Collected, Trips

#: Takes an item and the variables, and gives the code by which it ends and the variables again.
Body = Callable[..., tuple[int, Mapping[str, Raw]]]
_UNBOUND = object()
_MOST_PEELED = 2
#: A loop of no more trips than this is traced trip by trip.
_FEW_TRIPS = 4
_NO_LIMIT = 2**31 - 1
_TRIP = sympy.Symbol("trip", integer=True, nonnegative=True)


_T = TypeVar("_T")


class Paths(Protocol):
    """What a loop asks of the `PathExplorer`, which describes it."""

    tape: Tape
    env: ShapeEnv
    values: bool
    place: Origin | None
    assumed: list[sympy.Basic]

    @property
    def replaying(self) -> bool: ...
    def scope(self, run: Callable[[], _T], within: sympy.Basic) -> _T: ...
    def abandon(self, why: Exception) -> NoReturn: ...


@dataclass(frozen=True)
class _Trace:
    paths: Paths
    loops: Loops
    max_length: int | None


_TRACE: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar("trace", default=None)


@contextlib.contextmanager
def rolling(paths: Paths, loops: Loops, max_length: int | None) -> Iterator[None]:
    token = _TRACE.set(_Trace(paths, loops, max_length))
    try:
        yield
    finally:
        _TRACE.reset(token)


class Tools:
    """What rewritten code calls. In another thread than the trace's, it runs each loop as it was written."""

    @staticmethod
    def call(function: Raw, /, *args: Raw, **kwargs: Raw) -> Raw:
        return sequences.call(function, *args, **kwargs) if _TRACE.get() else function(*args, **kwargs)

    @staticmethod
    def items(value: Raw) -> Raw:
        return sequences.as_items(value) if _TRACE.get() else value

    @staticmethod
    def is_unbound(value: object) -> bool:
        return value is _UNBOUND

    @staticmethod
    def rolls(site: tuple[str, int, int], items: Raw, ends: bool = False) -> bool:
        """`ends` says that it is known to end by a tensor's value, or is to be rolled at any length."""
        trace = _TRACE.get()
        if trace is None or not trace.loops.enabled or site in trace.loops.refused or trace.paths.place:
            return False
        if items is None or not isinstance(items, Trips):
            return items is None
        return not isinstance(items.length, int) or (
            (ends or site in trace.loops.ending) and items.length > _FEW_TRIPS
        )

    @classmethod
    def rolls_script(cls, site: Site, items: Trips | None) -> bool:
        """A `while` of TorchScript is rolled only once it has been seen to branch on a value."""
        trace = _TRACE.get()
        return (
            trace is not None and (items is not None or site in trace.loops.ending) and cls.rolls(site, items)
        )

    @staticmethod
    @contextlib.contextmanager
    def running_script(site: Site) -> Iterator[None]:
        running = trace.loops.scripts if (trace := _TRACE.get()) else []
        running.append(site)
        try:
            yield
        finally:
            running.pop()

    @staticmethod
    def roll(
        site: Raw, items: Trips | None, body: Body, values: Mapping[str, Raw], names: Raw
    ) -> tuple[Raw, Raw]:
        """The code by which the loop has ended, and the variables after it."""
        trace = _TRACE.get()
        assert trace is not None
        trace.loops.rolled.append(site := Site(*site))
        if not trace.paths.values:
            trace.paths.abandon(Replan())
        try:
            return _Loop(trace, site, items, body, Variables(*names)).run(values)
        except NotRolled as error:
            trace.loops.refuse(site, str(error))
            trace.paths.abandon(Replan())

    @classmethod
    def comprehension(cls, site: Raw, items: Raw, element: Callable[[Raw], Raw]) -> Raw:
        if not cls.rolls(site, items):
            return [element(item) for item in items]

        def body(item: Raw, results: Raw) -> tuple[int, dict[str, Raw]]:
            results.append(element(item))
            return 0, {"results": results}

        return cls.roll(site, items, body, {"results": []}, (["results"], (), (), ["results"], False))[1][
            "results"
        ]


def _as_tensor(value: Raw) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.scalar_tensor(
        value, dtype=torch.int64 if isinstance(value, (int, torch.SymInt)) else torch.float32
    )


def _blank(value: Raw) -> Blank:
    if not isinstance(value, torch.Tensor):
        raise NotRolled(f"it keeps a {type(value).__name__} from each trip, and not a tensor")
    with private.DisableTorchFunction():
        found = value.dtype, tuple(map(expression_of, value.shape))
    if any(map(from_data, found[1])):
        raise NotRolled("a tensor that it keeps has another shape on each trip")
    return found


def _alike(a: Raw, b: Raw) -> bool:
    """Whether one can be carried in the place of the other."""
    if not isinstance(a, torch.Tensor):
        return isinstance(a, (int, torch.SymInt)) == isinstance(b, (int, torch.SymInt))
    with private.DisableTorchFunction():
        return a.dtype == b.dtype and same_shape(a.shape, b.shape)


def _version(leaf: Raw) -> int:
    with private.DisableTorchFunction():
        return private.version(leaf) if isinstance(leaf, private.FakeTensor) else 0


class _Loop:
    """One run of one loop. The explorer may replay it, so it makes the same calls of PyTorch each time."""

    def __init__(self, trace: _Trace, site: Site, items: Trips | None, body: Body, names: Variables) -> None:
        self.paths, self.loops, self.max_length = trace.paths, trace.loops, trace.max_length
        self.site, self.items, self.body, self.names = site, items, body, names

    def run(self, values: Mapping[str, Raw]) -> tuple[Raw, dict[str, Raw]]:
        names = self.names
        variables = {
            name: values[name] for name in names.named if name in values and name not in names.scratch
        }
        with private.DisableTorchFunction():
            leaves = [getattr(leaf, "shape", type(leaf)) for leaf in FrameState(variables).leaves]
            shapes = [[*map(expression_of, leaf)] if isinstance(leaf, tuple) else leaf for leaf in leaves]
        self.key = self.site, tuple(variables), re.sub(r"u\d+", "u", str(shapes))
        self.plan, code = self.loops.plans.setdefault(self.key, Plan()), _as_tensor(0)
        for index in range(self.plan.peeled):
            if (self.items and not index < self.items.length) or (index and names.exits and code != 0):
                return code if names.exits else 0, variables
            code, variables = self.paths.scope(functools.partial(self._peel, index, variables), sympy.true)
        return self._roll(code, variables)

    def _call(self, index: Size, variables: Mapping[str, Raw]) -> tuple[int, dict[str, Raw]]:
        """One trip. Variables that only the body reads are left out of the result."""
        given = [variables.get(name, _UNBOUND) for name in self.names.own]
        code, after = self.body(self.items and self.items.at(index), *given)
        kept = (name for name in self.names.named if name in variables or name in self.names.lasting)
        return code, {
            name: after.get(name, variables.get(name)) for name in kept if name in after or name in variables
        }

    def _peel(self, index: int, variables: Mapping[str, Raw]) -> tuple[torch.Tensor, dict[str, Raw]]:
        code, after = self._call(index, variables)
        return _as_tensor(code), after

    def _replan(self) -> NoReturn:
        self.paths.abandon(Replan())

    def _peel_another(self, why: str) -> NoReturn:
        if self.plan.peeled == _MOST_PEELED:
            raise NotRolled(why)
        self.loops.plans[self.key] = Plan(self.plan.peeled + 1)
        self._replan()

    def _zeros(self, blank: Blank) -> torch.Tensor:
        sizes = [int(size) if size.is_number else self.paths.tape.number(size) for size in blank[1]]
        return torch.zeros(sizes, dtype=blank[0])

    def _roll(self, code: torch.Tensor, variables: dict[str, Raw]) -> tuple[Raw, dict[str, Raw]]:
        plan, length = self.plan, self.items and torch.sym_max(self.items.length - self.plan.peeled, 0)
        variables |= {n: self._zeros(b) if isinstance(b, tuple) else b for n, b in plan.blanks.items()}
        lists = {name: variables.pop(name) for name in plan.lists}
        self.variables = dict(sorted(variables.items()))
        state, carried, written = FrameState(self.variables), sorted(plan.carried), sorted(plan.written)
        lasts = {
            name: items[-1]
            for name, items in lists.items()
            if items and _blank(items[-1]) == plan.lists[name][-1]
        }
        initial = [*(state.leaves[index] for index in (*written, *carried)), *lasts.values()]
        mark = None if self.paths.replaying else self.paths.tape.mark()
        trip, _, *entering = given = START([_as_tensor(0), code, *map(_as_tensor, initial)])
        with torch.no_grad():
            for index, contents in zip(written, entering):  # in place, so that its views see that too
                state.leaves[index].copy_(contents)
        number, most = trip.item(), _upper_bound(length)
        constrain_range(number, min=0, max=None if most is None else max(most - 1, 1))
        self._set(state, entering[len(written) :], number)
        entering_lasts = dict(zip(lasts, entering[len(written) + len(carried) :]))

        def one_trip() -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
            growing = {
                name: Appended(self._length(name, len(items), number), entering_lasts.get(name))
                for name, items in lists.items()
            }
            return self._trip(number, growing, [*lasts])

        within = sympy.true if length is None else sympy.Lt(expression_of(number), expression_of(length))
        next_code, following, rows = self.paths.scope(one_trip, within)
        if mark is not None:
            self._check_writes(self.paths.tape.since(mark), [state.leaves[index] for index in written])
        following = [trip + 1, next_code, *(state.leaves[index].clone() for index in written), *following]
        bound = self._bound(length, bool(rows))
        limit = _NO_LIMIT if bound is None and length is None else length if bound is None else bound
        limit = limit if length is None or bound is None else torch.sym_min(length, bound)
        room = 1 if not rows else torch.sym_max(length, 1) if bound is None else bound
        trips, code, *ends = END(given, following, rows, _as_tensor(limit), room)
        if bound is not None and not (most is not None and most <= bound):
            whole = code != 0 if length is None else (code != 0) | (trips == length)
            private.assert_async(
                whole,
                f"The loop makes more than {self.max_length or bound} trips. Convert with a larger "
                f"max_length=.",
            )
        with torch.no_grad():
            for index, contents in zip(written, ends):
                state.leaves[index].copy_(contents)
        self._set(state, ends[len(written) :], None)
        if rows:
            count = length if bound is None and not self.names.exits else self._count(trips, room)
            self._collect(lists, [stack.narrow(0, 0, count) for stack in ends[len(initial) :]])
        return code if self.names.exits else 0, self.variables

    def _set(self, state: FrameState, tensors: Sequence[torch.Tensor], trip: Size | None) -> None:
        """Put these in the places of what is carried. Within the loop, a counter follows from the `trip`."""
        values = {}
        for index, tensor in zip(sorted(self.plan.carried), tensors):
            if trip is not None and index in self.plan.strides:
                values[index] = state.leaves[index] + trip * self.plan.strides[index]
            else:
                values[index] = (
                    tensor.clone() if isinstance(state.leaves[index], torch.Tensor) else tensor.item()
                )
        state.patched(values)

    def _length(self, name: str, before: int, trip: Size) -> Size | None:
        return None if f"{name} always" in self.plan.skipping else before + trip * len(self.plan.lists[name])

    def _trip(
        self, number: Size, growing: Mapping[str, Appended], lasts: Sequence[str]
    ) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
        """The code, the next values of what is carried, and the lists' rows. It runs once for each arm."""
        variables, plan = self.variables, self.plan
        before, everything = FrameState(variables), Heap((self.body, variables))
        versions, lengths = (
            list(map(_version, before.leaves)),
            {n: len(v) for n, v in variables.items() if type(v) is list},
        )
        code, after = self._call(number + plan.peeled, {**variables, **growing})
        if any(after.pop(name) is not items for name, items in growing.items()):
            raise NotRolled("it replaces a list that it appends to")
        self._learn_variables(after, lengths)
        after = dict(sorted(after.items()))
        now = FrameState(after)
        if now.form != before.form:
            self._peel_another("its variables hold other kinds of things after each trip")
        self._learn_leaves(before.leaves, now.leaves, versions, goes_on=not code)
        before.patched({index: before.leaves[index] for index in plan.carried})
        if changes := everything.changes():
            raise NotRolled(f"each trip changes {changes[0].name!r}")
        if not code:
            own = [c for c in self.paths.assumed if from_data(c) == {expression_of(number)}]
            plan.going_on.add(sympy.And(*own).xreplace({expression_of(number): _TRIP}))
        following = [_as_tensor(now.leaves[index]).clone() for index in sorted(plan.carried)]
        rows = [
            row for name, items in growing.items() for row in self._rows(name, items.new, goes_on=not code)
        ]
        return _as_tensor(code), [*following, *(growing[name][-1].clone() for name in lasts)], rows

    def _learn_variables(self, after: Mapping[str, Raw], lengths: Mapping[str, int]) -> None:
        """Those that the body has set for the first time, and the lists that it has appended to."""
        new = {name: after[name] for name in after.keys() - self.variables.keys()}
        grown = {
            n: after[n][count:]
            for n, count in lengths.items()
            if after[n] is self.variables[n] and after[n][count:]
        }
        if not all(isinstance(value, (torch.Tensor, int, float, *SYMBOLIC)) for value in new.values()):
            self._peel_another(f"it sets {min(new)!r} to something else than a tensor or a number")
        held = Heap(self.variables, outside=False).references([after[name] for name in grown])
        if len(held) > len(grown) or not grown.keys() <= set(self.names.own):
            raise NotRolled("it appends to a list that is not only in a variable of its function")
        if new or grown:
            numbers = {
                name: 0 if isinstance(value, (int, torch.SymInt)) else 0.0 for name, value in new.items()
            }
            blanks = {
                name: _blank(value) if torch.is_tensor(value) else numbers[name]
                for name, value in new.items()
            }
            lists = {name: list(map(_blank, items)) for name, items in grown.items()}
            self.loops.plans[self.key] = Plan(
                self.plan.peeled, blanks=self.plan.blanks | blanks, lists=self.plan.lists | lists
            )
            self._replan()

    def _learn_leaves(self, before: list[Raw], after: list[Raw], versions: list[int], goes_on: bool) -> None:
        plan, known = self.plan, repr(self.plan)
        for index, (old, new) in enumerate(zip(before, after)):
            step = (
                None
                if isinstance(old, torch.Tensor)
                else sympy.expand(expression_of(new) - expression_of(old))
            )
            if not _alike(old, new):
                self._peel_another(
                    "a tensor or a number that it carries has another shape or type after each trip"
                )
            if index not in plan.carried and old is not new and step != 0 and step is not sympy.nan:
                plan.carried.add(index)
                plan.strides |= {index: int(step)} if step is not None and step.is_Integer else {}
            elif goes_on and index in plan.strides and step != plan.strides[index]:
                del plan.strides[index]
            if _version(old) != versions[index] and (old is new or index not in plan.carried):
                plan.written |= set() if index in plan.carried else {index}
        if repr(plan) != known:
            self._replan()

    def _rows(self, name: str, new: list[Raw], goes_on: bool) -> list[torch.Tensor]:
        """What a trip appends, as one tensor, and whether it has, if some trips do not."""
        plan, blanks = self.plan, self.plan.lists[name]
        if new and (list(map(_blank, new)) != blanks or len(set(blanks)) > 1):
            self._peel_another("it appends other tensors to a list on each trip")
        if not new and not (kinds := {name, *[f"{name} always"] * goes_on}) <= plan.skipping:
            plan.skipping |= kinds
            self._replan()
        rows = [torch.stack(new or list(map(self._zeros, blanks)))]
        return rows + [torch.full((), bool(new))] * (name in plan.skipping)

    def _check_writes(self, nodes: Sequence[Raw], allowed: Sequence[torch.Tensor]) -> None:
        inside = set(nodes)
        with private.DisableTorchFunction():
            older = {storage(val(n)) for node in nodes for n in node.all_input_nodes if n not in inside}
            older -= {None, *map(storage, allowed)}
            for node in (node for node in nodes if called(node) != "detach_"):
                targets = private.tree_leaves(
                    [val(arguments(node)[name]) for name in written_arguments(node.target)]
                )
                if any(storage(target) in older for target in targets):
                    raise NotRolled("it writes to a tensor that none of its variables holds")

    def _bound(self, length: Size | None, collects: bool) -> int | None:
        """The most trips that the engine makes. None if that is the loop's length, or none is needed."""
        if length is not None and not from_data(expression_of(length)):
            return None
        given = self.max_length and max(self.max_length + self.names.tested - self.plan.peeled, 1)
        found = _upper_bound(length) or self._last_trip() or given
        if found is None and collects:
            raise NotRolled(
                "nothing bounds the list that it fills. Give max_length=, the most trips that it makes"
            )
        return found

    def _last_trip(self) -> int | None:
        """As `if len(frames) == 100: break` has one: a trip after which no way through the body goes on."""
        ranges = self.paths.env.var_to_range
        going_on = sympy.Or(*self.plan.going_on)
        going_on = going_on.xreplace({s: ranges[s].upper for s in going_on.free_symbols - {_TRIP}})
        sides = [atom.lhs - atom.rhs for atom in going_on.atoms(sympy.Rel)]
        lines = [side.as_poly(_TRIP).all_coeffs() for side in sides if side.is_polynomial(_TRIP)]
        ends = sorted(int(-line[1] // line[0]) + more for line in lines if len(line) == 2 for more in (0, 1))
        return next(
            (
                end + 1
                for end in ends
                if end >= 0 and going_on.xreplace({_TRIP: sympy.Integer(end)}) is sympy.false
            ),
            None,
        )

    @staticmethod
    def _count(trips: torch.Tensor, room: Size) -> Size:
        count = trips.item()
        torch._check(count >= 0)
        torch._check(count <= room)
        return count

    def _collect(self, lists: Mapping[str, list[Raw]], stacks: list[torch.Tensor]) -> None:
        for name, earlier in lists.items():
            rows = stacks.pop(0)
            rows = (rows[stacks.pop(0)] if name in self.plan.skipping else rows).flatten(0, 1)
            self.variables[name] = earlier + Collected(rows) if earlier else Collected(rows)


def _upper_bound(length: Size | None) -> int | None:
    if not isinstance(length, torch.SymInt):
        return length
    most = length.node.shape_env.bound_sympy(length.node.expr).upper
    return int(most) if most.is_Integer and most < _NO_LIMIT else None
