"""If-conversion: adds to the running trace one graph that does the work of both arms of a branch.

    y = a + 1 if c else a * 2    becomes    y = where(c, a + 1, a * 2)

What the arms have in common is computed once. The rest of both is computed whatever the condition, so each
arm must be safe on the inputs that were meant for the other: an operator that cannot take the other arm's
sizes is given the least that it can take, and an index or a divisor is replaced by a harmless one. Nodes that
only one arm needs are marked with its condition, so that lowering can skip the costly ones.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import sympy
import torch

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import Operator, bind_schema, origin
from ...ir.meta import Origin
from ...ir.symbolic.arithmetic import operation_of
from ...ir.symbolic.integer_forms import choice, in_integers
from ...ir.symbolic.range_solver import Region
from ...ir.symbolic.shape_env import expression_of, from_data
from ...ir.traits import Access, Family, operator_traits
from ...ir.transforms.checkpoint import Tape, numbers_in
from ..overrides.pad import constant_pad
from .equivalence import Equivalence, Steps, finished, is_integer, paired
from .terms import Arm, Requirement, Term, Terms, symbol_of

aten = torch.ops.aten

_CHECKED = {
    *(Access.POINTWISE, Access.FILL, Access.BROADCAST, Access.RESHAPE, Access.PERMUTE, Access.CONCAT),
    *(Access.STACK, Access.MATMUL, Access.ATTENTION, Access.ALONG_LAST, Access.PER_CHANNEL, Access.RESIZE),
}
#: The arguments whose integers must lie within an axis.
_INDICES = ("index", "indices", "target", "start")


class Narrower(Unsupported):
    """An operator does not hold for all the sizes that reach it."""


class Tracing(Protocol):
    def region(self) -> Region: ...

    def note(self, requirement: Requirement) -> None: ...

    def attempt(self, run: Callable[[], Raw], operands: Sequence[Raw], checked: bool) -> Raw:
        """One operator, or `Narrower`. What it asserts of values is dropped unless it is `checked`."""


class IfConversion:
    def __init__(self, tracing: Tracing, terms: Terms, arms: tuple[Arm, Arm], place: Origin) -> None:
        self.tracing, self.terms, self.arms, self.place = tracing, terms, arms, place
        self.tape: Tape = terms.tape
        self.condition = arms[0].condition
        terms.share_older(arms)
        self.on_values = bool(from_data(self.condition))
        self._made: dict[tuple[Term, Term | bool], Raw] = {}
        #: The arms' symbols for numbers from data, as they are in the joined graph.
        self._symbols: dict[sympy.Symbol, sympy.Basic] = {}
        #: Those that meet their arm's requirements on the other arm too.
        self._safe: set[sympy.Symbol] = set()
        self._rows: dict[tuple[sympy.Basic, ...], torch.Tensor] = {}
        self._require(lambda condition: not from_data(condition))
        self._partners = self._layers_in_common()
        self._equivalences = [Equivalence(terms, arm, self._region(arm)) for arm in arms]

    def results(self, pairs: Sequence[tuple[Raw, Raw]]) -> list[Raw]:
        """Merge each pair of terms or integers into one value, and then apply the arms' writes and
        assertions.
        """
        first, second = self.arms
        found = [finished(self._either(a, b)) for a, b in pairs]
        targets = list(first.writes | second.writes)
        new = [finished(self._joined(first.writes.get(t, t), second.writes.get(t, t))) for t in targets]
        for arm in self.arms:
            for assertion in arm.assertions:
                self._assert(arm, assertion)
        self._require(lambda condition: bool(from_data(condition)))
        # Later writes to a result must reach nothing else, and the writes here must not reach a result.
        found, new = self._copies(found), self._copies(new)
        for target, contents in zip(targets, new):
            self._call(aten.copy_.default, finished(self._plain(target)), contents)
        return self._copies(found) if targets else found

    def _layers_in_common(self) -> dict[Term, tuple[Term, Term]]:
        """Pair up the costly calls that both arms make at the same line.

        Each pair becomes one call, whose arguments are selected by the condition.
        """
        first, second = ([t for t in self.terms.costly if list(t.values) == [arm]] for arm in self.arms)
        pairs, start = {}, 0
        for a in first:
            for index, b in enumerate(second[start:], start):
                if origin(a.node) == origin(b.node) and self._aligned(a, b):
                    pairs[a] = pairs[b] = (a, b)
                    start = index + 1
                    break
        return pairs

    def _copies(self, values: Sequence[Raw]) -> list[Raw]:
        copy = functools.partial(self._call, aten.clone.default, memory_format=torch.contiguous_format)
        return [copy(value) if isinstance(value, torch.Tensor) else value for value in values]

    def _region(self, arm: Arm) -> Region:
        return self.tracing.region().given(arm.condition)

    def _require(self, now: Callable[[sympy.Basic], bool]) -> None:
        """Pass the arms' requirements on to the trace, for those that `now` picks.

        A requirement of one arm becomes "that arm is not taken, or it holds". One that both arms have stays
        as it is.
        """
        needs = [
            {finished(self._renamed(r.condition)): r for r in arm.requirements if now(r.condition)}
            for arm in self.arms
        ]
        for arm, own, other in zip(self.arms, needs, needs[::-1]):
            for condition, requirement in own.items():
                symbols = requirement.condition.free_symbols
                safe = len(symbols) == 1 and symbols <= self._safe
                always = condition in other or safe or (self.on_values and not from_data(condition))
                condition = condition if always else sympy.Not(arm.condition) | condition
                self.tracing.note(Requirement(condition, requirement.place, requirement.reason))

    def _assert(self, arm: Arm, assertion: Term) -> None:
        holds = self._call(aten.all.default, finished(self._plain(assertion.args[0])))
        if len(assertion.values) == 1:
            holds = self._call(aten.logical_or.default, holds, self._flag(sympy.Not(arm.condition)))
        with self._as(assertion):
            self._call(assertion.target, holds, *assertion.args[1:])

    def _either(self, a: Raw, b: Raw) -> Steps[Raw]:
        """The merged value of a pair of terms, or of a pair of numbers."""
        if isinstance(a, Term):
            return (yield self._joined(a, b))
        a, b = map(sympy.sympify, (a, b))
        if not (a.is_integer and b.is_integer):
            arms = []
            for number in (a, b):
                dtype = torch.float32 if isinstance(number, sympy.Expr) else torch.bool
                arms.append(
                    self._call(aten.scalar_tensor.default, (yield self._argument(number)), dtype=dtype)
                )
            return self._select(*arms)
        symbols = [sorted(e.free_symbols & self.terms.sources.keys(), key=_age) for e in (a, b)]
        for pair in zip(*symbols) if len(symbols[0]) == len(symbols[1]) else ():
            first, second = (self.terms.sources[symbol] for symbol in pair)
            if not self._symbols.keys() & set(pair) and self._aligned(first, second):
                yield self._joined(first, second)
        a, b = (yield self._renamed(a)), (yield self._renamed(b))
        with self._as(None):
            return self.tape.number(choice(self.tracing.region(), self.condition, a, b))

    def _renamed(self, expression: sympy.Basic) -> Steps[sympy.Basic]:
        """An arm's expression in the merged graph's symbols. The calls that define those are added first."""
        expression = expression.xreplace(self.terms.renamed)
        for symbol in sorted(expression.free_symbols & self.terms.sources.keys(), key=_age):
            if symbol not in self._symbols:
                yield self._plain(self.terms.sources[symbol])
        return expression.xreplace(self._symbols).replace(self._divides_by_zero, _by_at_least_one)

    def _divides_by_zero(self, part: sympy.Basic) -> bool:
        """Whether a division of sizes has a divisor that can be 0, as in `100 // n if n > 0 else 1`."""
        if operation_of(part).name not in ("floordiv", "mod") or from_data(divisor := part.args[1]):
            return False
        region = self.tracing.region()
        return not divisor.is_number and region.refutes(divisor > 0) and bool(region.decide(divisor >= 0))

    def _joined(self, a: Term, b: Term) -> Steps[Raw]:
        if a is b:
            return (yield self._plain(a))
        if (a, b) not in self._made:
            self._made[a, b] = made = yield self._join(a, b)
            for arm, term in zip(self.arms, (a, b)):
                self._learn(term, made, arm)
        return self._made[a, b]

    def _join(self, a: Term, b: Term) -> Steps[Raw]:
        """Merge two different terms in the cheapest way that works.

        That is: one of them alone, if it is equivalent to the other; else one call on merged arguments; else
        both, and a select.
        """
        for equivalence, own, other in zip(self._equivalences, (a, b), (b, a)):
            if (yield equivalence.serves(own, other)):
                with contextlib.suppress(Narrower):
                    return (yield self._plain(other, checked=True))
        if a.target != b.target and (_is_idle_cast(a) or _is_idle_cast(b)):  # which would hide common work
            return (yield self._joined(*(term.args[0] if _is_idle_cast(term) else term for term in (a, b))))
        if self._aligned(a, b):
            with contextlib.suppress(Unsupported):
                leaves = []
                for first, second in paired(a, b) or ():
                    differs = first is not second and (isinstance(first, Term) or is_integer(first))
                    leaves.append((yield self._either(first, second) if differs else self._argument(first)))
                return self._redo(b, leaves, True, a)
        if self._partners.get(a) == (a, b):
            del self._partners[a], self._partners[b]
        return self._select((yield self._plain(a)), (yield self._plain(b)), (a, b))

    def _aligned(self, a: Term, b: Term) -> bool:
        """Whether two terms are the same call but for arguments that a select could choose between."""
        if (pairs := paired(a, b)) is None:
            return False
        for x, y in pairs:
            if isinstance(x, Term) and isinstance(y, Term):
                if x is not y and not self._choosable(x, y):
                    return False
            elif is_integer(x) and is_integer(y):
                if x != y and type(x) is type(y) is int and a.target is not aten.reshape.default:
                    return False
            elif type(x) is not type(y) or isinstance(x, Term) or repr(x) != repr(y):
                return False
        return True

    def _choosable(self, a: Term, b: Term) -> bool:
        x, y = a.values[self.arms[0]], b.values[self.arms[1]]
        if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
            return self._aligned(a, b)
        if x.dtype != y.dtype or x.ndim != y.ndim or any(map(self._is_weight, (a, b))):
            return False
        sizes = [tuple(map(expression_of, pair)) for pair in zip(x.shape, y.shape)]
        return not self.on_values or all(m == n or from_data(m + n) for m, n in sizes)

    def _is_weight(self, term: Term) -> bool:
        """Whether a term is a stored weight. Those are never selected between, as layers need them as
        constants.
        """
        inputs = map(self.tape.node_of, self.tape.inputs)
        return term.target is None and term.node.op != "call_function" and term.node not in inputs

    def _argument(self, leaf: Raw) -> Steps[Raw]:
        if isinstance(leaf, sympy.Basic):
            return self.tape.number((yield self._renamed(leaf)))
        return (yield self._plain(leaf)) if isinstance(leaf, Term) else leaf

    def _plain(self, term: Term, checked: bool = False) -> Steps[Raw]:
        """Add a term to the graph as its own arm computes it.

        With `checked`, it must be valid for all inputs. Without, its value is garbage where its arm is not
        taken.
        """
        checked = checked or len(term.values) > 1 or term.target is None or (term, True) in self._made
        if not checked and (pair := self._partners.get(term)):
            return (yield self._joined(*pair))
        if (term, checked) not in self._made:
            older = term.target is None
            made = self.tape.value_of(term.node) if older else (yield self._compute(term, checked))
            self._made[term, checked] = made
            for arm in term.values:
                self._learn(term, made, arm)
        return self._made[term, checked]

    def _compute(self, term: Term, checked: bool) -> Steps[Raw]:
        leaves = []
        for leaf in term.leaves():
            leaves.append(
                (yield self._plain(leaf, checked) if isinstance(leaf, Term) else self._argument(leaf))
            )
        if checked:
            return self._redo(term, leaves, checked=True)
        (arm,) = term.values
        leaves = self._harmless(term, arm, leaves)
        if self.on_values or _says_when_it_fails(term):
            with contextlib.suppress(*(() if self.on_values else (Narrower,))):
                made = self._redo(term, leaves, checked=False)
                if self.on_values or not self._may_vanish(made, arm):
                    return made
        sizes = self._stand_ins(arm)
        for index, leaf in enumerate(term.leaves()):
            if isinstance(leaf, sympy.Basic):
                leaves[index] = self.tape.number((yield self._renamed(leaf)).xreplace(sizes))
            elif isinstance(leaves[index], torch.Tensor):
                shape = []
                for size in leaf.values[arm].shape:
                    shape.append((yield self._renamed(expression_of(size))).xreplace(sizes))
                leaves[index] = self._fitted(leaves[index], shape)
        return self._redo(term, leaves, checked=False)

    def _may_vanish(self, made: Raw, arm: Arm) -> bool:
        """Whether a size of `made` can fall to 0 or less, but only where `arm` is not taken. Few layers
        accept that.
        """
        sizes = [size.node.expr for size in numbers_in(made) if isinstance(size, torch.SymInt)]
        region = self.tracing.region()
        return any(
            not from_data(size) and region.refutes(size >= 1) and not self._region(arm).refutes(size >= 1)
            for size in sizes
        )

    def _stand_ins(self, arm: Arm) -> dict[sympy.Symbol, sympy.Expr]:
        """For each axis in the condition, a size at which `arm` can always run.

        It is the axis's own size where the arm is taken, and elsewhere the smallest size at which it would
        be.
        """
        region = self.tracing.region()
        least = self._region(arm).point(*arm.condition.free_symbols)
        if not least:
            raise Unsupported("one side cannot run at the sizes of the other")
        return {s: choice(region, arm.condition, s, sympy.Integer(size)) for s, size in least.items()}

    def _harmless(self, term: Term, arm: Arm, leaves: list[Raw]) -> list[Raw]:
        """Replace a call's index, divisor or length by a valid one where its arm is not taken.

        The branch may be there precisely to avoid the invalid one, as in `x[i] if i < n else 0`.
        """
        if not isinstance(term.target, private.OpOverload):
            return leaves
        given = bind_schema(term.target, term.args, term.kwargs)
        good = {leaf: 0 for name in _INDICES for leaf in private.tree_leaves(given.get(name))}
        if Family.DIVIDES in operator_traits(term.target).family and isinstance(given.get("other"), Term):
            good[given["other"]] = 1
        if (symbol := symbol_of(term.values[arm])) is not None:
            needs = [r.condition for r in arm.requirements if r.condition.free_symbols == {symbol}]
            if needs and (point := self.tracing.region().given(*needs).point(symbol)):
                good[term.args[0]] = point[symbol]
                self._safe.add(symbol)
        for index, leaf in enumerate(term.leaves()):
            whole = getattr(leaves[index], "dtype", None) in (torch.int64, torch.int32)
            if isinstance(leaf, Term) and leaf in good and whole:
                flag = self._flag(arm.condition)
                leaves[index] = self._call(aten.where.ScalarOther, flag, leaves[index], good[leaf])
        return leaves

    def _learn(self, term: Term, made: Raw, arm: Arm) -> None:
        """Map the symbols for data that `term` had in its arm to those that it has in the merged graph."""
        leaves = zip(private.tree_leaves(term.values[arm]), private.tree_leaves(made))
        for old, new in leaves if numbers_in(term.values[arm]) else ():
            for before, now in zip(old.shape, new.shape) if isinstance(old, torch.Tensor) else [(old, new)]:
                if self.terms.sources.get(symbol := symbol_of(before)) is term:
                    self._symbols.setdefault(symbol, expression_of(now))

    def _redo(self, term: Term, leaves: list[Raw], checked: bool, partner: Term | None = None) -> Raw:
        """Add a term's call to the graph, on the arguments `leaves`. With `partner`, it stands for that term
        too.
        """
        args, kwargs = private.tree_unflatten(leaves, private.tree_flatten((term.args, term.kwargs))[1])
        if term.target is aten.reshape.default:  # or its shape would be worked out from its strides
            args = (*self._copies(args[:1]), *args[1:])
        within = {**(partner.taken if partner else {}), **term.taken}
        if checked and len(within) == 1:  # it serves on both arms
            within = dict.fromkeys(self.arms, *within.values())
        taken = sympy.Or(*(arm.condition & condition for arm, condition in within.items()))
        taken = (
            sympy.true if checked and set(within.values()) == {sympy.true} else finished(self._renamed(taken))
        )
        assert term.target is not None
        with self._as(term, taken):
            return self.tracing.attempt(functools.partial(term.target, *args, **kwargs), leaves, checked)

    def _call(self, op: Operator, *args: Raw, **kwargs: Raw) -> Raw:
        with self._as(None):
            return self.tracing.attempt(lambda: op(*args, **kwargs), private.tree_leaves(args), True)

    @contextlib.contextmanager
    def _as(self, term: Term | None, taken: sympy.Basic = sympy.true) -> Iterator[None]:
        """Give the nodes that are added in this block the user's line of `term`, or else that of
        the branch.
        """
        mark = self.tape.mark()
        try:
            yield
        finally:
            for node in self.tape.since(mark):
                if term is not None:
                    node.meta |= {key: term.node.meta[key] for key in _KEPT if key in term.node.meta}
                if taken is not sympy.true:
                    meta.TAKEN.set(node, taken)
                meta.ORIGIN.set(node, self.place if term is None else origin(term.node))

    def _flag(self, condition: sympy.Basic) -> torch.Tensor:
        exact = condition if self.on_values else in_integers(condition, self.tracing.region())
        return self._call(aten.scalar_tensor.default, self.tape.number(exact), dtype=torch.bool)

    def _select(self, a: Raw, b: Raw, terms: Sequence[Term] = ()) -> torch.Tensor:
        """`terms` are what `a` and `b` were made from. Their sizes are plainer, having no stand-ins."""
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            raise Unsupported("its sides give different numbers of tensors")
        if a.dtype != b.dtype or a.ndim != b.ndim:
            raise Unsupported(
                f"its sides give tensors of different {'ranks' if a.ndim != b.ndim else 'dtypes'}"
            )
        sizes = [tuple(map(expression_of, pair)) for pair in zip(a.shape, b.shape)]
        if self.on_values:
            uneven = [axis for axis, pair in enumerate(sizes) if not self.tracing.region().equal(*pair)]
            if uneven:
                return self._select_rows(a, b, uneven)
        elif terms:
            own = zip(*(map(expression_of, term.values[arm].shape) for term, arm in zip(terms, self.arms)))
            sizes = [made if from_data(sum(pair)) else pair for made, pair in zip(sizes, own)]
        shape = [choice(self.tracing.region(), self.condition, *pair) for pair in sizes]
        flag = self._flag(self.condition)
        return self._call(aten.where.self, flag, self._fitted(a, shape), self._fitted(b, shape))

    def _select_rows(self, a: torch.Tensor, b: torch.Tensor, axes: list[int]) -> torch.Tensor:
        """Select between tensors of different lengths, for a branch on a value.

        Both are concatenated, and the rows of the taken arm are picked out. The result's length then depends
        on data.
        """
        for arm, own, other in zip(self.arms, (a, b), (b, a)):
            region, shape = self._region(arm), list(map(expression_of, own.shape))
            empty = any(region.equal(size, 0) for size in shape)
            if empty and all(map(region.equal, shape, map(expression_of, other.shape))):
                return other
        if len(axes) > 1:
            raise Unsupported("its sides give tensors that differ in the size of several axes")
        a, b = (self._not_negative(x, axes[0]) for x in (a, b))
        lengths = a.shape[axes[0]], b.shape[axes[0]]
        if (key := tuple(map(expression_of, lengths))) not in self._rows:
            flags = (self._flag(arm.condition) for arm in self.arms)
            taken = [self._call(aten.expand.default, flag, [n]) for flag, n in zip(flags, lengths)]
            rows = self._call(aten.nonzero.default, self._call(aten.cat.default, taken))
            self._rows[key] = self._call(aten.select.int, rows, 1, 0)
        both = self._call(aten.cat.default, [a, b], axes[0])
        return self._call(aten.index_select.default, both, axes[0], self._rows[key])

    def _not_negative(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        """`x` with its length along `axis` held at 0 or more.

        Where its arm is not taken, the formula for a length, such as a convolution's, can fall below zero.
        """
        shape = list(map(expression_of, x.shape))
        if not self.tracing.region().decide(shape[axis] >= 0):
            shape[axis] = private.Max(shape[axis], 0)
        return self._fitted(x, shape)

    def _fitted(self, x: torch.Tensor, shape: Sequence[sympy.Expr]) -> torch.Tensor:
        """`x` cut or padded to `shape`. Where its arm is taken it has that shape already, so no value is
        lost.
        """
        gaps = [wanted - expression_of(size) for size, wanted in zip(x.shape, shape)]
        if not any(gap != 0 for gap in gaps):
            return x
        with self._as(None):
            amounts = [amount for gap in reversed(gaps) for amount in (0, self.tape.number(gap))]
        return self._call(constant_pad, x, amounts)


_KEPT = (
    "nn_module_stack",
    meta.DTYPE_ASKED.name,
    meta.NAMED_CAST.name,
    meta.CAST_BACK.name,
    meta.WIDENED.name,
    meta.RECORDED.name,
)


def _is_idle_cast(term: Term) -> bool:
    """As `x.to(y.dtype)` mostly is. One to a dtype that the model names tells what must stay in fp32."""
    if term.target is not aten.to.dtype or meta.NAMED_CAST.on(term.node):
        return False
    return all(term.args[0].values[arm].dtype == value.dtype for arm, value in term.values.items())


def _by_at_least_one(division: sympy.Basic) -> sympy.Basic:
    return division.func(division.args[0], private.Max(division.args[1], 1))


def _says_when_it_fails(term: Term) -> bool:
    """Whether tracing this operator reports the sizes that it cannot take.

    Indexing does not: an index past the end passes on fake tensors.
    """
    name = getattr(getattr(term.target, "overloadpacket", term.target), "__name__", "")
    known = ("getitem", "slice", "constant_pad_nd", "roll", "arange", "scalar_tensor", "sum", "mean")
    return name in known or "upsample" in name or operator_traits(term.target).access in _CHECKED


def _age(symbol: sympy.Symbol) -> tuple[int, str]:
    return len(symbol.name), symbol.name
