"""Answers PyTorch's questions about dynamic sizes, so that it assumes only what it must.

Left alone, PyTorch answers from the example's sizes and holds to that answer ever after. Most of its
questions are about memory layout, such as whether a size is 1. So an operator that asks is run with each
answer. Where all give the same, nothing is assumed. Where an answer makes it fail, the other is required.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...core.aliases import Raw
from ..compat import private
from .range_solver import Region, symbols_in

_T = TypeVar("_T")

#: The most ways through one operator that are tried.
_MAX_TRIALS = 32
#: What PyTorch has been told beyond the ranges, and how many guards and assertions it had then.
_FACTS: weakref.WeakKeyDictionary[ShapeEnv, tuple[object, list[sympy.Basic]]] = weakref.WeakKeyDictionary()
_ACTIVE: contextvars.ContextVar[ShapeOracle | None] = contextvars.ContextVar("oracle", default=None)


def from_data(expression: sympy.Basic) -> set[sympy.Symbol]:
    """The symbols in it that depend on the values in a tensor."""
    kinds = (private.SymT.UNBACKED_INT, private.SymT.UNBACKED_FLOAT)
    return {symbol for symbol in symbols_in(expression) if private.symbol_is_type(symbol, kinds)}


def expression_of(number: Raw) -> sympy.Basic:
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)


@dataclass(frozen=True)
class _Described(Generic[_T]):
    value: _T
    describe: Callable[[_T], list[object]]


def outline(value: Raw) -> list[object]:
    """All of a result that later code could tell apart, except for its layout."""
    if isinstance(value, _Described):
        return value.describe(value.value)
    leaves, layout = private.tree_flatten(value)
    found: list[object] = [layout]
    for leaf in leaves:
        found += [leaf.dtype, leaf.ndim, *leaf.shape] if isinstance(leaf, torch.Tensor) else [leaf]
    return found


def holds_for_all_sizes(condition: bool | torch.SymBool) -> bool:
    if not isinstance(condition, torch.SymBool):
        return condition
    known = ShapeOracle.of(condition.node.shape_env)._prove(condition.node.expr)
    return known is not None and bool(known)


def _on_sizes(condition: object) -> bool:
    """Whether it is a condition on dynamic sizes alone."""
    relation = isinstance(condition, (sympy.Rel, sympy.And, sympy.Or, sympy.Not))
    return relation and bool(symbols_in(condition)) and not from_data(condition)


def for_all_sizes(
    env: ShapeEnv | None, run: Callable[[], _T], describe: Callable[[_T], list[object]] = outline
) -> _T:
    """The result of some operators on fake tensors, with a guard only where its outline needs one."""
    if env is None or not env.var_to_range:
        return run()
    with (oracle := ShapeOracle.of(env)).answering():
        return oracle.operate(lambda: _Described(run(), describe)).value


@dataclass
class Trial(Generic[_T]):
    """One run of an operator."""

    #: What its answers say of the sizes. Questions that these leave open get the example's answer.
    conditions: list[sympy.Basic]
    #: What it asserted, and which sizes it took to have one value.
    asserted: list[sympy.Basic] = field(default_factory=list)
    fixed: list[sympy.Basic] = field(default_factory=list)
    outline: list[object] = field(default_factory=list)
    result: _T | None = None
    error: Exception | None = None
    #: Takes back what it recorded, or puts it in again.
    keep: Callable[[bool], None] = lambda kept: None


class ShapeOracle:
    def __init__(self, env: ShapeEnv) -> None:
        self.env = env
        #: What is taken to hold for now. PyTorch is not told of it, as it cannot be made to forget.
        self.assumed: list[sympy.Basic] = []
        self.trial: Trial[Raw] | None = None
        self._passive = False

    @classmethod
    def of(cls, env: ShapeEnv) -> ShapeOracle:
        active = _ACTIVE.get()
        return active if active is not None and active.env is env else cls(env)

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        ours: list[Callable[..., Raw]] = [self._evaluate, self._assert, self._prove]
        hooks = {name: functools.partial(hook) for name, hook in zip(private.QUESTIONS, ours)}
        for name, hook in hooks.items():  # PyTorch empties their caches through attributes
            vars(hook).update(vars(private.member(type(self.env), name)))
        before = {name: vars(self.env)[name] for name in hooks if name in vars(self.env)}
        vars(self.env).update(hooks)
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)
            for name in hooks:
                del vars(self.env)[name]
            vars(self.env).update(before)

    @contextlib.contextmanager
    def passive(self) -> Iterator[None]:
        """Leave the answers to PyTorch."""
        before, self._passive = self._passive, True
        try:
            yield
        finally:
            self._passive = before

    def region(self) -> Region:
        """The sizes that are still possible."""
        return self.region_where(tuple(self.assumed))

    def region_where(self, assumed: tuple[sympy.Basic, ...]) -> Region:
        env, whole = self.env, Region.within(self.env.var_to_range)
        state, known = _FACTS.get(env, (None, []))
        if state != (state := (len(env.guards), env.num_deferred_runtime_asserts)):
            asserts = (check for checks in env.deferred_runtime_asserts.values() for check in checks)
            facts = dict.fromkeys(env.replace(fact.expr) for fact in (*env.guards, *asserts))
            _FACTS[env] = state, (known := [condition for condition in facts if not whole.decide(condition)])
        return whole.given(*known, *(env.replace(c) for c in assumed if c is not sympy.true))

    def forget(self, count: int) -> None:
        """PyTorch remembers the shapes that operators gave. Keep the first `count`, and drop later ones."""
        while len(self.env.fake_tensor_cache) > count:
            self.env.fake_tensor_cache.popitem()

    def teach(self, condition: sympy.Basic) -> None:
        """Tell PyTorch that a condition holds. It records a guard, or an assertion if that needs values."""
        with self.passive():
            condition = self.env.replace(condition)
            if from_data(condition):
                self.env.guard_or_defer_runtime_assert(condition, "")
            elif self.env.replace(condition).free_symbols:
                self.env.evaluate_expr(condition, True)

    def require(self, condition: sympy.Basic, fails: bool) -> None:
        """The graph is right only where `condition` holds. Elsewhere the model `fails`, or is another."""
        self.teach(condition)

    def branch(self, condition: sympy.Basic, example: bool) -> bool:
        """The answer to a question that is not an operator's."""
        self.require(condition if example else sympy.Not(condition), fails=False)
        return example

    def counts(self, values: int) -> bool:
        """Whether a number that Python needs, and that has this many values, is followed through each."""
        return False

    def differs(self, condition: sympy.Basic) -> None:
        """An operator does something else where `condition` does not hold. Decide which it is to be."""
        self.require(condition, fails=False)

    def record(self, trial: Trial[_T], run: Callable[[], _T]) -> None:
        trial.result = run()
        if trial.conditions:
            trial.outline = outline(trial.result)

    def operate(self, run: Callable[[], _T], repeatable: bool = True) -> _T:
        """The result of one operator, for all sizes at which it has one."""
        if self.trial is not None:
            return run()
        while True:
            trials = self._try_all(run) if repeatable else [self._try(run, [])]
            main = next((trial for trial in trials if trial.error is None), trials[0])
            if main.error is not None:
                main.keep(not main.conditions)
                raise main.error
            others = [t for t in trials if t is not main and t.error is None and not self._same(t, main)]
            if others:
                self.differs(next(a for a, b in zip(main.conditions, others[0].conditions) if a != b))
                continue
            main.keep(True)
            self._conclude(main, trials, repeatable and len(trials) < _MAX_TRIALS)
            return main.result  # type: ignore[return-value]

    def _conclude(self, main: Trial[_T], trials: list[Trial[_T]], complete: bool) -> None:
        failing = [sympy.Not(sympy.And(*trial.conditions)) for trial in trials if trial.error is not None]
        for condition in main.conditions:  # the plainest forms first, as PyTorch can use those
            if not complete or (failing and self.region().given(*failing).decide(condition)):
                self.require(condition, fails=complete)
        for condition in failing:
            if not self.region().decide(condition):
                self.require(condition, fails=True)
        for condition in dict.fromkeys(c for trial in trials if trial.error is None for c in trial.fixed):
            self.require(condition, fails=False)
        for condition in main.asserted:
            self.require(condition, fails=True)

    def _try_all(self, run: Callable[[], _T]) -> list[Trial[_T]]:
        trials, scripts = list[Trial[_T]](), [list[sympy.Basic]()]
        while scripts and len(trials) < _MAX_TRIALS:
            given = len(script := scripts.pop())
            trials.append(self._try(run, script))
            scripts += [[*script[:i], sympy.Not(script[i])] for i in range(given, len(script))]
        return trials

    def _try(self, run: Callable[[], _T], script: list[sympy.Basic]) -> Trial[_T]:
        self.trial = trial = Trial[_T](script)
        count, remembered = len(self.assumed), len(self.env.fake_tensor_cache)
        self.assumed += script
        try:
            self.record(trial, run)
        except Exception as error:
            trial.error = error
        finally:
            self.trial = None
            del self.assumed[count:]
        if trial.conditions:
            self.forget(remembered)
            trial.keep(False)
        return trial

    def _same(self, trial: Trial[_T], main: Trial[_T]) -> bool:
        """Whether the main trial's calls and shapes also serve where the other's answers hold."""
        region = self.region().given(*trial.conditions)

        def same(a: Raw, b: Raw) -> bool:
            if not any(isinstance(x, (torch.SymInt, torch.SymFloat, torch.SymBool)) for x in (a, b)):
                return a is b or (type(a) is type(b) and isinstance(a, Hashable) and a == b)
            if not all(isinstance(x, (int, float)) or hasattr(x, "node") for x in (a, b)):
                return False
            a, b = expression_of(a), expression_of(b)
            fresh = all(e.is_Symbol and from_data(e) for e in (a, b))  # each run makes its own
            return fresh or a == b or not region.refutes(sympy.Eq(a, b, evaluate=False))

        if len(trial.outline) != len(main.outline) or not all(map(same, trial.outline, main.outline)):
            return False
        for a, b in zip(trial.outline, main.outline):
            if isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt):
                a, b = expression_of(a), expression_of(b)
                if not from_data(a + b) and not region.equal(a, b):  # too many sizes for a proof
                    trial.fixed.append(sympy.Not(sympy.And(*trial.conditions)) | sympy.Eq(a, b))
        return True

    def _prove(self, expression: sympy.Basic, *args: Raw, **options: Raw) -> sympy.Basic | None:
        """PyTorch keeps what it has proven, so nothing that is only assumed may go into it."""
        if not args and not any(options.values()) and _on_sizes(expression):
            region = self.region_where(())
            if (known := region.decide(expression)) is not None:
                return sympy.sympify(known)
            if region.table(expression).complete:
                return None
        return private.evaluate_statically(self.env, expression, *args, **options)

    def _evaluate(
        self,
        expression: sympy.Basic,
        hint: Raw = None,
        fx_node: Raw = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **options: Raw,
    ) -> sympy.Basic:
        plain = functools.partial(type(self.env).evaluate_expr, self.env, expression)
        if self._passive or fallback_value is not None or not getattr(expression, "free_symbols", None):
            return plain(hint, fx_node, size_oblivious, fallback_value, **options)
        answer = self.answer(expression, hint)
        if answer is None:
            with self.passive():
                return plain(hint, fx_node, size_oblivious, **options)
        return answer

    def answer(self, expression: sympy.Basic, hint: Raw) -> sympy.Basic | None:
        """The value of a condition or a number, or None to leave that to PyTorch."""
        region, trial = self.region(), self.trial
        if isinstance(expression, sympy.Expr):
            return self._number(expression, hint, region)
        known = region.decide(expression)
        if known is None and not region.table(expression).complete:
            known = private.evaluate_statically(self.env, expression)
        if known is not None:
            return sympy.sympify(bool(known))
        if from_data(expression) and not self.follows_values():
            return None
        example = hint is None or bool(hint)
        if trial is None:
            return sympy.sympify(self.branch(expression, example))
        trial.conditions.append(expression if example else sympy.Not(expression))
        self.assumed.append(trial.conditions[-1])
        return sympy.sympify(example)

    def follows_values(self) -> bool:
        """Whether a question about the values in a tensor is answered too."""
        return False

    def _number(self, number: sympy.Expr, hint: Raw, region: Region) -> sympy.Basic | None:
        table = region.table(number)
        values = table.columns[0]
        if (only := table.only_value()) is not None:
            return sympy.sympify(only)
        if (from_data(number) or hint is None) and not self.follows_values():
            return None
        found = np.unique(values).tolist()
        example = hint if hint is not None and (hint in found or not self.assumed or not found) else None
        if table.complete and self.counts(len(found)):
            found.sort(key=lambda n: n == example)
            return sympy.sympify(next(n for n in found if self.answer(sympy.Eq(number, n), False)))
        if hint is None:
            return None
        example = sympy.sympify(found[0] if example is None else example)
        if self.trial is None:
            self.require(sympy.Eq(number, example), fails=False)
            return example
        self.trial.fixed.append(sympy.Not(sympy.And(*self.trial.conditions)) | sympy.Eq(number, example))
        self.assumed.append(sympy.Eq(number, example))
        return example

    def _assert(self, condition: sympy.Basic, *args: Raw, **options: Raw) -> bool:
        if self._passive or not self.assumed or not getattr(condition, "free_symbols", None):
            return type(self.env).guard_or_defer_runtime_assert(self.env, condition, *args, **options)
        if not from_data(condition):
            return bool(self.env.evaluate_expr(condition, True))
        if (known := self.region().decide(condition)) is not None:
            return known
        if self.trial is None:
            self.require(condition, fails=True)
        else:
            self.trial.asserted.append(condition)
            self.assumed.append(condition)
        return True
