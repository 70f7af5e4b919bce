"""For each node that reads or gives a ragged tensor, the nodes that do the same on padded ones."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence

import sympy
import torch
from torch import Tensor, fx

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ...core.options import Options
from ...ir import meta
from ...ir.analysis.axis_independence import keeps_apart
from ...ir.compat import private
from ...ir.extensions import PADDED_FORMS
from ...ir.graph import SYMBOLIC, at_most, attribute, called, emit_constant, faking, is_constant, origin, val
from ...ir.traits import Access, Family, in_family, is_matrix, traits
from ...ir.transforms.subgraph import trace_function
from ..fold import foldable
from . import ops  # noqa: F401
from .call import FORMS, PaddedCall
from .finding import ITEMS, is_number, is_source, rows_read, symbols
from .lengths import Lengths, expression
from .padded import Count, Padded, Unpaddable, as_tensor, fit, most, require
from .recorder import Recorder

aten = torch.ops.aten

#: TensorRT counts a tensor's elements in 32 bits. Where PyTorch may take over, it does so long before that.
_MAX_ELEMENTS, _MAX_BYTES_WITH_FALLBACK = 2**31 - 1, 2**30


class Padder:
    """Adds the padded nodes beside the old ones, which it leaves as they are."""

    def __init__(self, graph: fx.Graph, options: Options) -> None:
        self.recorder = Recorder(graph)
        self.lengths = Lengths(self.recorder, options.max_length, self._check_always)
        self._fallback = options.fallback is not None
        #: What each rewritten node has become.
        self.values: dict[fx.Node, Raw] = {}
        #: The conditions, their errors, and the nodes that they were added for.
        self.checks: list[tuple[fx.Node, str, fx.Node]] = []
        #: For the count of an expert's tokens, the share of its rows that are padding on average.
        self.spare: dict[fx.Node, float] = {}
        #: Within a side of a branch, whether it is the one taken.
        self._taken: Tensor | None = None
        #: The same for a branch in Python, which capture has joined.
        self._condition: sympy.Basic | None = None
        self._constants: dict[fx.Node, Raw] = {}
        self._open: list[object] = []

    def rewrite(self, node: fx.Node) -> None:
        self._condition = meta.TAKEN.get(node)
        with self.recorder.before(node):
            try:
                self._rewrite(node)
            except (RuntimeError, ValueError, IndexError, Unsupported) as error:
                raise Unpaddable from error  # the padded shapes do not suit the operator

    def read(self, node: fx.Node) -> Raw:
        # A dense result is read through its old node, which stays if its own group cannot be padded.
        is_old = (
            node.graph is self.recorder.graph and isinstance(val(node), Tensor) and not symbols(val(node))
        )
        if node in self.values and not is_old:
            return self.values[node]
        if is_number(node):
            return self.lengths.value(val(node))
        return private.tree_map_only(Tensor, Padded.dense, self.recorder.value(node))

    def check(self, holds: Tensor, message: str) -> None:
        if self._condition is not None and (taken := self.lengths.truth(self._condition)) is not None:
            holds = holds | ~taken
        self._check_always(holds if self._taken is None else holds | ~self._taken, message)

    def _check_always(self, holds: Tensor, message: str) -> None:
        self.checks.append((self.recorder.node(holds), message, self.recorder.like))

    def constant(self, node: fx.Node) -> Raw:
        """What a node gives on every call, or None if that depends on the inputs."""
        waiting = [node]
        while waiting:
            top = waiting[-1]
            if top in self._constants:
                waiting.pop()
            elif is_constant(top):
                self._constants[top] = attribute(top)
            elif not foldable(top.target) or any(
                self._constants.get(n, 0) is None for n in top.all_input_nodes
            ):
                self._constants[top] = None
            elif unknown := [n for n in top.all_input_nodes if n not in self._constants]:
                waiting.append(unknown[0])
            elif any(leaf.numel() > 2**24 for leaf in _tensors(val(top)) if isinstance(leaf.numel(), int)):
                self._constants[top] = None
            else:
                args, kwargs = fx.map_arg((top.args, top.kwargs), self._constants.__getitem__)
                with self.recorder.paused(), torch.no_grad():
                    self._constants[top] = top.target(*args, **kwargs)
        return self._constants[node]

    def _rewrite(self, node: fx.Node) -> None:
        if is_number(node):
            self._number(node)
        elif node.target is operator.getitem:
            self.values[node] = self._settle(self.read(node.args[0])[node.args[1]], val(node), node)
        else:
            self.values[node] = result = self._settle(self._call(node), val(node), node)
            for axis in result.ragged() if is_matrix(node) and isinstance(result, Padded) else ():
                if (count := self.recorder.node(result.lengths[axis])) in self.spare:
                    meta.SPARE.set(self.recorder.node(result.data), self.spare[count])

    def _number(self, node: fx.Node) -> None:
        """Rewrite a node that gives a number.

        Only numbers that are read from data need anything. Others are computed from their expressions when
        used.
        """
        number, unknown = val(node), not self.lengths.knows(val(node))
        if node.target is aten.sym_size.int:
            self.values[node] = length = self.read(node.args[0]).lengths[node.args[1]]
            if unknown:
                self.lengths.define(
                    expression(number), length, self.read(node.args[0]).data.shape[node.args[1]]
                )
        elif node.target in ITEMS and unknown:
            (symbol,) = expression(number).free_symbols
            if symbol.is_integer and (known := self.constant(node)) is not None:
                self.lengths.define(symbol, int(known))
            else:
                data = self.read(node.args[0]).data
                self.lengths.read_from(symbol, self.recorder.node(fit(data, [1] * data.ndim)))

    def _call(self, node: fx.Node) -> Raw:
        if node.target is torch.ops.higher_order.cond:
            return self._branches(node)
        require(isinstance(node.target, private.OpOverload))
        call = PaddedCall(node, self)
        if is_source(node) and (known := self.constant(node)) is not None:
            return private.tree_map_only(Tensor, lambda t: Padded.dense(self._stored(t)), known)
        if node.target in PADDED_FORMS:
            return self._registered(call)
        ragged = any(operand.ragged() for operand in call.operands)
        numbers = any(map(torch.is_tensor, private.tree_leaves(call.given)))
        if not (ragged or numbers or is_source(node) or node.target is aten.slice.Tensor):
            return private.tree_map_only(Tensor, Padded.dense, call.run())
        if (form := FORMS.get(call.name)) and (result := form(call)) is not None:
            return result
        if not is_source(node) and (not ragged or self._rows_stay_apart(call)):
            return self._row_by_row(call)
        return self._decomposed(node)

    def _stored(self, tensor: Tensor) -> Tensor:
        return self.recorder.value(self.recorder.node(tensor))

    def _rows_stay_apart(self, call: PaddedCall) -> bool:
        sources = [(n, x) for n in call.node.all_input_nodes if isinstance(x := self.read(n), Padded)]
        with self.recorder.paused():
            return all(keeps_apart(call.node, node, axis) for node, x in sources for axis in x.ragged())

    def _row_by_row(self, call: PaddedCall) -> Raw:
        if traits(call.node).access is Access.POINTWISE and all(map(self.lengths.knows, call.result.shape)):
            call.given = private.tree_map_only(Padded, call.aligned, call.given)
            divisor = call.given.get("other")
            if in_family(call.node, Family.DIVIDES) and not call.result.is_floating_point():
                if isinstance(divisor, Padded):
                    return call.run(other=divisor.filled(1))
                if isinstance(divisor, Tensor):  # a length, which is zero only where nothing is divided
                    return call.run(other=torch.where(divisor == 0, 1, divisor).item())
        return call.run()

    def _registered(self, call: PaddedCall) -> Padded:
        """Rewrite a node by the `padded_form` that a package has registered for its operator."""
        ragged = [x for x in call.operands if x.ragged()]
        require(all(x.ragged() == [0] for x in ragged))
        count = ragged[0].lengths[0] if ragged else None
        for other in ragged[1:]:
            self.check_equal(other.lengths[0], count)

        def plain(x: Padded) -> Tensor:
            return fit(x.data, [ragged[0].data.shape[0], *x.data.shape[1:]]) if x.ragged() else x.data

        function = functools.partial(PADDED_FORMS[call.node.target].function, limit=rows_read(call.node))
        args = private.tree_map_only(Padded, plain, list(call.given.values()))
        data, count = self.recorder.traced(lambda count, *args: function(*args, count=count), count, *args)
        return Padded.dense(data) if count is None else Padded(data, (count, *data.shape[1:]))

    def _decomposed(self, node: fx.Node) -> Raw:
        """Rewrite a node through PyTorch's definition of its operator in terms of others."""
        op, env = node.target, self.recorder.mode.shape_env
        parts = op.decompose if private.is_composite(op) else private.decomposition_table.get(op)
        require(parts is not None and op not in self._open)
        sources = node.all_input_nodes

        def traced(*fakes: Raw) -> Raw:
            args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(sources, fakes)).__getitem__)
            require((result := parts(*args, **kwargs)) is not NotImplemented)
            return private.tree_leaves(result)

        asserts = env.num_deferred_runtime_asserts
        with self.recorder.paused():
            graph = trace_function(traced, _fresh(val(sources), self.recorder), self.recorder.mode, False)
        require(env.num_deferred_runtime_asserts == asserts)  # nothing would check them
        self._open.append(op)
        try:
            results = self._inline(graph, sources)
        finally:
            self._open.pop()
        return results[0] if isinstance(val(node), Tensor) else results

    def _inline(self, graph: fx.Graph, operands: Sequence[Raw]) -> list[Raw]:
        for inner, outer in zip(graph.find_nodes(op="placeholder"), operands):
            self.values[inner] = given = self.read(outer) if isinstance(outer, fx.Node) else outer
            if isinstance(given, Padded):
                self.values[inner] = self._settle(given, val(inner), inner)
            elif not self.lengths.knows(val(inner)):
                self.lengths.define(expression(val(inner)), given)
        for node in graph.nodes:
            if is_constant(node):
                with self.recorder.paused():
                    stored = emit_constant(self.recorder.graph, node.target, attribute(node))
                self.values[node] = self.read(stored)
            elif node.op == "call_function":
                with self._as_part_of(node):
                    self._rewrite(node)
        return [self.read(node) for node in private.tree_leaves(graph.output_node().args[0])]

    @contextlib.contextmanager
    def _as_part_of(self, node: fx.Node) -> Iterator[None]:
        before = self.recorder.like
        self.recorder.like = node if origin(node).file else before
        try:
            yield
        finally:
            self.recorder.like = before

    def _branches(self, node: fx.Node) -> list[Padded]:
        """Rewrite `torch.cond` by computing both arms, as TensorRT's conditional needs one shape
        from both.
        """
        predicate, *sides, operands = node.args
        flag = self.read(predicate) if isinstance(predicate, fx.Node) else predicate
        flag = flag.data if isinstance(flag, Padded) else flag
        flag = (
            flag.reshape(()).bool() if torch.is_tensor(flag) else torch.scalar_tensor(flag, dtype=torch.bool)
        )
        outer, results = self._taken, []
        try:
            for side, taken in zip(sides, (flag, ~flag)):
                self._taken = taken if outer is None else taken & outer
                results.append(self._inline(attribute(side).graph, operands))
        finally:
            self._taken = outer

        def either(a: Count, b: Count) -> Count:
            fixed = not torch.is_tensor(a) and not torch.is_tensor(b) and expression(a) == expression(b)
            return a if a is b or fixed else torch.where(flag, as_tensor(a), as_tensor(b))

        def joined(a: Padded, b: Padded) -> Padded:
            shape = list(map(most, a.data.shape, b.data.shape))
            data = torch.where(flag, fit(a.data, shape), fit(b.data, shape))
            return Padded(data, tuple(map(either, a.lengths, b.lengths)))

        return list(map(joined, *results))

    def _settle(self, result: Raw, traced: Raw, node: fx.Node) -> Raw:
        """Give a result the lengths that the trace found for it, and pad it to their capacities."""
        if isinstance(traced, (list, tuple)):
            require(len(result) == len(traced))
            if not all(isinstance(part, Padded) for part in result) and not self._knows(traced):
                result = self._with_lengths(result, node)
            return [self._settle(*pair, node) for pair in zip(result, traced)]
        if not isinstance(traced, Tensor):
            return result
        if not isinstance(result, Padded) and not self._knows(traced):
            result = self._with_lengths(result, node)
        data, own = (result.data, result.lengths) if isinstance(result, Padded) else (result, ())
        require(data.ndim == traced.ndim and not symbols(data))
        lengths = []
        for axis, size in enumerate(traced.shape):
            if not self.lengths.knows(size):
                self.lengths.define(expression(size), own[axis], data.shape[axis])
            elif own and (is_source(node) or _is_replaced(size, node)):
                self.check_equal(own[axis], self.lengths.value(size))
            lengths.append(self.lengths.value(size))
        shape = [self.lengths.capacity(size) for size in traced.shape]
        settled = Padded(fit(data, shape), tuple(lengths), isinstance(result, Padded) and result.distinct)
        elements = at_most(settled.data.numel())
        if settled.ragged() and (
            elements > _MAX_ELEMENTS
            or (self._fallback and elements * data.itemsize > _MAX_BYTES_WITH_FALLBACK)
        ):
            raise Unpaddable(f"has a bound that needs {elements:,} elements. Lower it with torch._check")
        return settled

    def _knows(self, traced: Raw) -> bool:
        return all(self.lengths.knows(size) for tensor in _tensors(traced) for size in tensor.shape)

    def _with_lengths(self, result: Raw, node: fx.Node) -> Raw:
        """For a node whose operands have had other symbols since a write in place."""
        with self.recorder.paused(), faking(self.recorder.mode):
            again = node.target(*val(node.args), **val(node.kwargs))

        def padded(data: Tensor, traced: Tensor) -> Padded:
            return Padded(data, tuple(map(self.lengths.value, traced.shape)))

        return padded(result, again) if isinstance(again, Tensor) else list(map(padded, result, again))

    def check_equal(self, found: Count, assumed: Count) -> None:
        if found is not assumed and (torch.is_tensor(found) or torch.is_tensor(assumed)):
            self.check(
                as_tensor(found) == as_tensor(assumed),
                "On these inputs a length differs from another that the model needs it to equal. "
                f"It arises {origin(self.recorder.like)}",
            )


def _tensors(value: Raw) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_replaced(size: Raw, node: fx.Node) -> bool:
    """Whether `node` is the source of a length that PyTorch later found to equal another, and renamed."""
    if not isinstance(size, SYMBOLIC) or called(node) == "getitem":
        return False
    own = private.original_expression(size)
    return own.is_Symbol and own != size.node.expr and own not in symbols(val(node.all_input_nodes))


def _fresh(values: Sequence[Raw], recorder: Recorder) -> list[Raw]:
    with faking(recorder.mode):
        return [torch.empty(x.shape, dtype=x.dtype) if isinstance(x, Tensor) else x for x in values]
