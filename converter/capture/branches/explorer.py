"""Follows both arms of each branch on a size or a value, within one trace.

At a branch the trace forks. One arm runs to the end of the module's call that it is in, and is taken back.
The model then starts again, with each earlier call answered from a log, and takes the other arm. If both
leave Python in the same state but for tensors and sizes, they are joined there, and the trace goes on as
one. If not, they run on to the end of the next call outward. So branches in different modules add up, and
only those within one module multiply.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

import sympy
import torch
from torch import fx, nn

from ...core.aliases import Raw
from ...core.errors import CaptureError, ConversionError, Unsupported
from ...ir.analysis.layout_dependence import Layouts
from ...ir.compat import patches, private
from ...ir.guards import TOO_MANY, Guards
from ...ir.meta import Origin
from ...ir.symbolic.range_solver import Region
from ...ir.symbolic.shape_env import ShapeOracle, Trial, from_data
from ...ir.transforms.checkpoint import Mark, Slots, Tape, calls_in
from ..diagnostics.explain import DataDependent, depends_on_data, summary
from ..effects.frame_state import FrameState
from ..loops.plans import NotRolled, Replan
from ..make_fx.fake_trace import innermost_module
from ..make_fx.source_location import is_deliberate, line_of, tracing_from
from .if_conversion import Narrower
from .merge_states import Path, differences, merge
from .terms import Arm, Requirement

_T = TypeVar("_T")

#: The most paths through the own code of one module's call.
MAX_PATHS = 64
#: A number that Python needs is followed through at most this many values.
MAX_VALUES = 16
_MAX_RUNS = 32 * MAX_PATHS


class _Restart(BaseException):
    """Unwinds the model, which must not catch it."""


@dataclass
class _LoggedCall:
    """One of the model's calls of PyTorch, or the end of a module's call, with the result that it had the
    first time.

    The model restarts for each arm. Up to the fork it gets these results again, and adds no nodes.
    """

    what: object
    #: What was assumed in the Python before it.
    assumed: tuple[sympy.Basic, ...]
    result: Raw = None
    error: Exception | None = None
    #: At the end of a module: the joined leaves, and whether any lie outside its result.
    patches: list[tuple[dict[int, Raw], bool]] = field(default_factory=list)


@dataclass
class _Position:
    """How far the trace had come at some point, so that it can be rewound to there."""

    mark: Mark
    steps: int
    slots: int
    assumed: int
    remembered: int


@dataclass(eq=False)
class _Fork:
    """A branch whose arms have not been merged yet."""

    #: What holds on the arm that is being traced, and on the arm to keep if only one can be.
    condition: sympy.Basic
    preferred: sympy.Basic
    place: Origin
    #: The model's answer on this arm.
    answer: bool
    start: _Position
    #: The number of the module's call at whose end the arms are to meet; 0 for the end of the model.
    scope: int
    requirements: list[Requirement] = field(default_factory=list)
    #: The arm that has been traced. Its nodes stay in the graph until the other has arrived.
    first: Path | None = None
    #: The paths in its scope, if it is the first fork there.
    paths: int = 1


class PathExplorer(ShapeOracle):
    """Answers the model's questions about sizes and values, and restarts it until it has taken every arm."""

    def __init__(self, inputs: Sequence[torch.Tensor], guards: Guards, values: bool, counting: bool) -> None:
        self.tape = Tape(inputs)
        super().__init__(self.tape.fake_mode.shape_env)
        self.guards, self.values, self.counting = guards, values, counting
        if guards.axes:  # with symbolic shapes, an entry costs more than it saves
            self.tape.fake_mode.cache_enabled = False
        #: Whether anything can be asked at all.
        self.dynamic = bool(guards.axes) or values
        self.layouts = Layouts()
        #: Whether a branch on these axes is to take just the example's arm.
        self.by_example: Callable[[Iterable[str]], bool] = lambda axes: False
        #: Whether a loop that is rolled would spare Python this number, or this branch on a value.
        self.loop_for_number: Callable[[Origin, bool], bool] = lambda place, from_values: False
        self.loop_for_branch: Callable[[Origin], bool] = lambda place: False
        #: The line of the running call. It is None in the model's own Python.
        self.place: Origin | None = None
        self._steps: list[_LoggedCall] = []
        self._forks: list[_Fork] = []
        self._slots: Slots = []
        #: Conditions that decide between a view and a copy. The whole model forks on each.
        self._splits: list[tuple[sympy.Basic, Origin]] = []
        self._apart: set[tuple[Origin, int]] = set()
        self._raising: dict[Origin, bool] = {}
        #: Whether arms are joined only at the end of the model.
        self._late = False
        self._plain_flags = self._merging = False
        #: Why the arms of these branches cannot be joined at all.
        self._hopeless: dict[tuple[Origin, sympy.Basic], str] = {}
        self._checked: bool | None = None
        self._operands: Sequence[Raw] = ()
        self._trials: list[tuple[Trial[Raw], list[fx.Node]]] = []
        self._stop: BaseException | None = None
        #: Each module that is running, with its arguments.
        self._running: list[tuple[nn.Module, Raw, Raw]] = []
        self._cursor, self._calls, self._scopes = 0, 0, [0]
        self._start = self._position()

    def explore(self, run: Callable[[], _T], in_vain: Callable[[], object]) -> _T:
        """Call `run`, which calls the model, once for each arm, and return its result with all arms
        merged.
        """
        with (
            self.answering(),
            self._seeing_modules(),
            tracing_from(sys._getframe()),
            contextlib.ExitStack() as self._patches,
        ):
            for _ in range(_MAX_RUNS):
                self._cursor, self._calls, self._scopes, self._stop = 0, 0, [0], None
                try:
                    try:
                        self._split()
                        result = run()
                    except Exception as error:
                        self._resume_stop()
                        self._failed(error)
                    self._resume_stop()
                    result = self._leave(0, result)
                    self._check_layouts(self.tape.since(self._start.mark), FrameState(result))
                    return result
                except _Restart:
                    if not isinstance(self._stop, _Restart) and self._stop is not None:
                        raise self._stop from None
                    if in_vain():  # so the caller will start again, and needs no more of these paths
                        break
        place = self._forks[0].place if self._forks else ""
        raise CaptureError(f"The model has too many paths to follow, from a branch {place}")

    @property
    def replaying(self) -> bool:
        return self._cursor < len(self._steps)

    def call(self, function: object, run: Callable[[], _T], operands: Sequence[Raw], place: Origin) -> _T:
        """Run one of the model's calls of PyTorch and log it, or answer it from the log after a restart."""
        self._resume_stop()
        if not self.dynamic:
            return run()
        if self.replaying:
            step = self._next(function)
        else:
            step, self.place = _LoggedCall(function, tuple(self.assumed)), place
            try:
                step.result = self._operate(run, operands, not _reshapes_in_place(function))
            except private.UnknownTorch as error:
                self._end(error)
            except Exception as error:
                step.error = error
            finally:
                self.place = None
            self._log(step)
        if step.error is not None:
            raise step.error
        return list(step.result) if type(step.result) is list else step.result  # type: ignore[return-value]

    def attempt(self, run: Callable[[], _T], operands: Sequence[Raw], checked: bool) -> _T:
        """Add one operator of a merged graph. Raises `Narrower` if it cannot take all the sizes that reach
        it.
        """
        self._checked = checked
        self.assumed.append(sympy.true)  # so that nothing is asserted behind our back
        count = len(self.assumed)
        try:
            return self._operate(run, operands, True)
        except (Narrower, ConversionError):
            raise
        except Exception as error:
            raise Narrower(summary(error)) from None
        finally:
            self._checked = None
            del self.assumed[count - 1]

    def scope(self, run: Callable[[], _T], within: sympy.Basic) -> _T:
        """Run the body of a loop, where `within` holds. All its arms must be merged at its end."""
        first = self._cursor
        if not self.replaying and within not in self.assumed:
            self.assumed.append(within)
        result = self._call_module(lambda *_: run(), None, None, (), {})
        if self.replaying:
            return result
        if any(fork.start.steps >= first for fork in self._forks):
            raise NotRolled("the sides of a branch in it leave different things behind")
        self.assumed[:] = [condition for condition in self.assumed if condition != within]
        return result

    def abandon(self, why: Exception) -> NoReturn:
        """End the trace with this error, which the model cannot catch."""
        self._end(why)

    def _number(self, number: sympy.Expr, hint: Raw, region: Region) -> sympy.Basic | None:
        table = region.table(number)
        is_known = table.complete and len(set(table.columns[0].tolist())) < 2
        if not is_known and not self._merging and self.loop_for_number(self._here(), bool(from_data(number))):
            self._end(Replan())
        return super()._number(number, hint, region)

    def region(self) -> Region:
        if self.replaying:
            return self.region_where(self._steps[self._cursor].assumed)
        return super().region()

    def follows_values(self) -> bool:
        return self.values

    def teach(self, condition: sympy.Basic) -> None:
        if not self.replaying:
            super().teach(condition)

    def note(self, requirement: Requirement) -> None:
        """Record a condition that the graph relies on. Within an arm, it need hold only where that arm is
        taken.
        """
        if self.region().decide(requirement.condition) or self.replaying:
            return
        if self._forks:
            self._forks[-1].requirements.append(requirement)
            self.assumed.append(requirement.condition)
        else:
            with self.guards.caused_by(requirement.place, requirement.reason):
                self.teach(requirement.condition)

    def require(self, condition: sympy.Basic, fails: bool) -> None:
        if self._checked is not None and from_data(condition):
            if not self._checked:
                return
        elif self._checked is not None and self.region().refutes(condition):
            raise Narrower("an operator on one side cannot take the sizes of the other")
        if not fails:
            self.guards.fixing.append(self._here())
        self.note(
            Requirement(condition, self._here(), "" if fails else "it needs the size as a plain number")
        )

    def differs(self, condition: sympy.Basic) -> None:
        self._sweep(None)
        if self._checked is not None:
            raise Narrower("an operator gives different results on its sides")
        self.branch(condition, True)

    def counts(self, values: int) -> bool:
        self.guards.countable |= values <= MAX_VALUES
        return self.counting and values <= MAX_VALUES and self._checked is None

    def branch(self, condition: sympy.Basic, example: bool) -> bool:
        """Answer an `if` whose condition may go either way, and open a fork so that the other
        answer follows.
        """
        self._resume_stop()
        if self._merging:  # joining itself never branches, so this is about layout
            return example
        place = dataclasses.replace(self._here(), module=self._module())
        if self.replaying:
            self._end(_unrepeatable(place))
        if from_data(condition) and self.loop_for_branch(place):
            self._end(Replan())
        if from_data(condition):
            # Only a guess at which arm raises, to save a run. Both are traced in any case.
            example = "assert" in place.code or "_check" in place.code
        preferred = condition if example else sympy.Not(condition)
        if self.by_example(self.guards.names[s] for s in condition.free_symbols & self.guards.names.keys()):
            return super().branch(condition, example)
        if reason := self._hopeless.get((place, preferred)):
            self.note(Requirement(preferred, place, reason))
            return example
        # A arm that only raises is best tried first, as the other then need be traced only once.
        answer = self._raising.get(place, not example)
        scope = 0 if self._late else self._scopes[-1]
        fork = _Fork(
            condition if answer else sympy.Not(condition), preferred, place, answer, self._position(), scope
        )
        self._forks.append(fork)
        self.assumed.append(fork.condition)
        self._count(fork)
        return answer

    def record(self, trial: Trial[_T], run: Callable[[], _T]) -> None:
        mark, before = self.tape.mark(), self.tape.slots(self._operands)
        pending = len(self.env.pending_fresh_unbacked_symbols)
        try:
            super().record(trial, run)
        finally:
            self._slots += before
            if trial.conditions:
                del self.env.pending_fresh_unbacked_symbols[pending:]
                nodes, end = self.tape.since(mark), self.tape.mark()
                after = self.tape.slots(self._operands)
                trial.keep = lambda kept: self._keep(trial, *((end, after) if kept else (mark, before)), kept)
                trial.outline += calls_in(nodes)
                self._trials.append((trial, nodes))
                self.tape.forget_symbols(nodes)

    def _keep(self, trial: Trial[Raw], mark: Mark, slots: Slots, kept: bool) -> None:
        self.tape.restore(mark, slots)
        if kept:
            self._sweep(trial)

    def _sweep(self, kept: Trial[Raw] | None) -> None:
        """Erase the nodes of an operator's trial runs, except those of the one that is kept."""
        self.tape.erase([node for trial, nodes in self._trials if trial is not kept for node in nodes])
        self._trials.clear()

    def _operate(self, run: Callable[[], _T], operands: Sequence[Raw], repeatable: bool) -> _T:
        self._operands = operands
        try:
            return self.operate(run, repeatable)
        finally:
            self._sweep(None)

    def _here(self) -> Origin:
        return self.place or line_of(sys._getframe())

    def _module(self) -> str:
        """The path of the module that is running."""
        return innermost_module(self.tape.tracer.module_stack)

    def _position(self) -> _Position:
        counts = len(self._steps), len(self._slots), len(self.assumed), len(self.env.fake_tensor_cache)
        return _Position(self.tape.mark(), *counts)

    def _log(self, step: _LoggedCall) -> None:
        self._steps.append(step)
        self._cursor += 1

    def _next(self, what: object) -> _LoggedCall:
        if (step := self._steps[self._cursor]).what != what:
            self._end(_unrepeatable(self._here()))
        self._cursor += 1
        return step

    def _end(self, why: BaseException) -> NoReturn:
        """Abandon this run of the model. It starts again if `why` is a `_Restart`, and else `why`
        is raised.
        """
        self._stop = why
        raise _Restart

    def _resume_stop(self) -> None:
        """Go on unwinding an abandoned run, in case the model has caught the exception."""
        if self._stop is not None:
            raise _Restart

    def _undo(self, start: _Position) -> list[fx.Node]:
        """Put the tracer back in the state that it had at `start`.

        Returns the nodes that were added since then. They are still in the graph, for the caller to erase or
        keep.
        """
        self.tape.restore(start.mark, self._slots[start.slots :])
        del self._slots[start.slots :], self.assumed[start.assumed :]
        self.forget(start.remembered)
        return self.tape.since(start.mark)

    def _rewind(self, start: _Position, keep: Sequence[fx.Node] = ()) -> None:
        kept = set(keep)
        self.tape.erase([node for node in self._undo(start) if node not in kept])
        del self._steps[start.steps :]
        self._cursor = len(self._steps)

    @contextlib.contextmanager
    def _seeing_modules(self) -> Iterator[None]:
        tracer = self.tape.tracer
        if self.dynamic:
            tracer.call_module = functools.partial(self._call_module, tracer.call_module)
        try:
            yield
        finally:
            vars(tracer).pop("call_module", None)

    def _call_module(self, plain: Raw, module: Raw, forward: Raw, args: Raw, kwargs: Raw) -> Raw:
        if torch.compiler.is_dynamo_compiling() or self.place is not None:
            return plain(module, forward, args, kwargs)
        self._calls += 1
        self._scopes.append(self._calls)
        self._running.append((module, args, kwargs))
        depth = len(stack := self.tape.tracer.module_stack)
        try:
            try:
                result = plain(module, forward, args, kwargs)
            finally:
                scope = self._scopes.pop()
                while len(stack) > depth:  # the tracer does not expect to go on after an error
                    stack.popitem()
            self._resume_stop()
            return self._leave(scope, result)
        finally:
            self._running.pop()

    def _leave(self, scope: int, result: Raw) -> Raw:
        """Called at the end of a module's call. Merges the forks that were opened in it, and returns its
        result.

        If their arms cannot be merged here, they are left open until the end of the calling module.
        """
        if self.replaying:
            for leaves, surroundings in self._next(scope).patches:
                result = FrameState(result, self._running if surroundings else None).patched(leaves)
            return result
        step = _LoggedCall(scope, tuple(self.assumed))
        while self._forks and (fork := self._forks[-1]).scope >= scope:
            if fork.scope > scope:  # an error took it past its scope
                self._widen(fork, scope)
            try:
                if scope and (fork.place, len(self._scopes)) in self._apart:
                    raise Unsupported("")
                self.place, self._merging = fork.place, True
                with private.DisableTorchFunction():
                    result = self._arrive(fork, FrameState(result, self._running if scope else None), step)
            except Unsupported as error:
                if not scope:
                    self._keep_one(fork, str(error))
                self._apart.add((fork.place, len(self._scopes)))
                self._widen(fork, self._scopes[-1])
            finally:
                self.place, self._merging = None, False
        self._log(step)
        return result

    def _widen(self, fork: _Fork, scope: int) -> None:
        """Postpone a fork's merge to the end of the enclosing call `scope`.

        The arm that was traced first stopped at the earlier end, so it is discarded and will be traced again.
        The arm that is running now takes its place as the first.
        """
        if fork.first is not None:
            self.tape.erase(fork.first.nodes)
        fork.scope, fork.first = scope, None
        self._count(fork)

    def _count(self, fork: _Fork) -> None:
        """Count one more path in the fork's scope, and give up on the fork if there are too many."""
        oldest = next(other for other in self._forks if other.scope == fork.scope)
        oldest.paths += 1
        if oldest.paths > MAX_PATHS:
            self._keep_one(fork, TOO_MANY.format(MAX_PATHS))

    def _keep_one(self, fork: _Fork, reason: str) -> NoReturn:
        """Give up on merging a fork. A branch on a size keeps the example's arm; one on a value is
        an error.
        """
        if from_data(fork.condition):
            self._end(depends_on_data(fork.place, reason))
        self._hopeless[fork.place, fork.preferred] = reason
        self._settle(fork, fork.preferred, reason)

    def _settle(self, fork: _Fork, condition: sympy.Basic, reason: str) -> NoReturn:
        """Run again with one arm of a fork, and refuse the calls that would take the other."""
        self._rewind(fork.start)
        del self._forks[self._forks.index(fork) :]
        self.note(Requirement(condition, fork.place, reason))
        self._end(_Restart())

    def _failed(self, error: Exception) -> NoReturn:
        """Handle an exception from the model. If only one arm raises it, the other arm becomes a
        requirement.
        """
        if isinstance(error, TypeError) and "SymBool" in str(error) and not self._plain_flags:
            self._plain_flags = True
            self._patches.enter_context(patches.plain_flags())
            self._end(_Restart())
        if not self._forks or isinstance(error, ConversionError) or DataDependent.is_cause(error):
            raise error
        fork, deliberate = self._forks[-1], is_deliberate(error)
        if not deliberate and from_data(fork.condition):
            raise error
        self._raising[fork.place] = fork.answer
        reason = "" if deliberate else f"the other side cannot be traced ({summary(error)})"
        self._settle(fork, sympy.Not(fork.condition), reason)

    def _arrive(self, fork: _Fork, state: FrameState, step: _LoggedCall) -> Raw:
        """An arm has reached the end of its scope.

        After the first arm, the model is restarted for the second. After the second, the two are merged, and
        the merged result is returned.
        """
        older = set(fork.first.nodes if fork.first else ())
        nodes = [node for node in self.tape.since(fork.start.mark) if node not in older]
        ends = self._check_layouts(nodes, state)
        path = Path(Arm(fork.condition, fork.requirements), state, nodes, ends, list(self.assumed))
        if fork.first is None:
            self._rewind(fork.start, keep=nodes)
            self.tape.forget_symbols(nodes)
            fork.first, fork.requirements = path, []
            fork.condition, fork.answer = sympy.Not(fork.condition), not fork.answer
            self.assumed.append(fork.condition)
            self._end(_Restart())
        changed = differences(fork.first.state, state, at_end=not fork.scope)
        slots, end = self._slots[fork.start.slots :], self.tape.mark()
        current, both = self.tape.slots(tensor for tensor, _ in slots), self._undo(fork.start)
        self.tape.forget_symbols(nodes)
        self._forks.pop()
        try:
            leaves = merge(self, self.tape, self.layouts, (fork.first, path), changed, fork.place)
        except Unsupported:
            self.tape.erase(self.tape.since(end))
            self.tape.restore(end, current)
            self._forks.append(fork)
            self._slots += slots
            self.assumed[:] = path.assumed
            raise
        self.tape.erase(both)
        step.patches.append((leaves, any(index >= state.own for index in leaves)))
        return state.patched(leaves)

    def _check_layouts(self, nodes: list[fx.Node], state: FrameState) -> list[fx.Node | None]:
        """Check the writes in place among `nodes`, and return the node of each tensor in `state`.

        Whether a write reaches another tensor can depend on whether a `reshape` gave a view or a copy, which
        can differ between arms or sizes. Tracing then starts over, with arms merged later or with a fork on
        that condition.
        """
        ends = [self.tape.node_of(x) if isinstance(x, torch.Tensor) else None for x in state.leaves]
        harmed, undecided = self.layouts.settle(nodes, list(filter(None, ends)), self.region)
        for condition, place in undecided:
            if from_data(condition) or len(self._splits) >= MAX_VALUES:
                self._end(
                    CaptureError(f"A write in place may or may not reach the tensor {place}\nClone it.")
                )
        if undecided or (harmed and not self._late):
            self._late |= harmed
            self._splits += undecided[:1]
            self._rewind(self._start)
            self._forks.clear()
            self.layouts = Layouts()
            self._end(_Restart())
        return ends

    def _split(self) -> None:
        """Fork, before the model starts, on each condition that decides between a view and a copy."""
        for condition, place in self._splits:
            self.place = place
            self.answer(condition, False)
        self.place = None


def _reshapes_in_place(function: object) -> bool:
    """Such a call changes its fake argument, so it cannot be tried twice."""
    name = getattr(function, "__name__", "").partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, o).tags for o in packet.overloads()
    )


def _unrepeatable(place: Origin) -> CaptureError:
    return CaptureError(
        f"The model branches, so it is traced again, and it did something else that time {place}"
    )
