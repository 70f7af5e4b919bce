"""Keeps apart the axes that a reshape merges, as those of an image in its tokens, so that each can be cut.

The operators that follow are called on the unmerged tensor, until one needs the merged axis whole.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass

import torch
from torch import fx

from ...core.spec import MAX_RANK
from ...ir.analysis.axis_independence import permutation
from ...ir.compat import private
from ...ir.graph import Size, arguments, called, emit, fake_mode, largest, prune, val
from ...ir.traits import Access, traits
from ..analysis.dependencies import REDUCTIONS, dependencies
from ..analysis.halos import Span
from ..analysis.size_nodes import Symbols, quotient, same
from ..graph_builder import GraphBuilder, keys

aten = torch.ops.aten

#: For each axis of a tensor, the sizes of the axes that stand for it.
Factors = list[list[Size]]

#: Beyond this rank the smallest factors are merged after all, as a loop over tiles adds axes of its own.
_USUAL_RANK = 6
_BY_DIM = (Access.ALONG_DIM, Access.SLICE, Access.CONCAT)
_BROADCASTING = (Access.POINTWISE, Access.MATMUL, Access.ATTENTION)


@dataclass
class _Unmerged:
    node: fx.Node
    factors: Factors


def unmerge(graph: fx.Graph, symbols: Symbols, least: float) -> None:
    """Rewrite in place, from each reshape of a tensor with at least these elements."""
    rewriter = _Unflattener(graph, symbols)
    for node in list(graph.nodes):
        if (
            node.op != "call_function"
            or not isinstance(val(node), torch.Tensor)
            or not symbols.knows_all(node)
        ):
            continue
        with graph.inserting_before(node):
            made = None
            if traits(node).access is Access.RESHAPE:
                made = rewriter.reshape(node) if largest(val(node).numel()) >= max(least, 2) else None
            elif not rewriter.unmerged.keys().isdisjoint(node.all_input_nodes):
                made = rewriter.call(node)
            if made is not None:
                merged = rewriter.builder.reshape(made.node, val(node).shape)
                node.replace_all_uses_with(merged)
                rewriter.unmerged[merged] = made
    prune(graph)


class _Unflattener:
    def __init__(self, graph: fx.Graph, symbols: Symbols) -> None:
        self.builder = GraphBuilder(graph, fake_mode(graph))
        self.builder.symbols = symbols
        self.unmerged: dict[fx.Node, _Unmerged] = {}

    def of(self, node: fx.Node) -> _Unmerged:
        return self.unmerged.get(node) or _Unmerged(node, [[size] for size in val(node).shape])

    def viewed(self, node: fx.Node, factors: Factors) -> fx.Node:
        source, shape = self.of(node).node, _flat(factors)
        return source if keys(shape) == keys(val(source).shape) else self.builder.reshape(source, shape)

    def reshape(self, node: fx.Node) -> _Unmerged | None:
        source = node.args[0]
        factors = _factors(_flat(self.of(source).factors), val(node).shape)
        while factors and len(_flat(factors)) > _USUAL_RANK:
            several = sorted((own for own in factors if own[1:]), key=lambda own: largest(math.prod(own)))
            if len(several) <= (len(_flat(factors)) <= MAX_RANK):
                break
            several[0][:] = [math.prod(several[0])]
        if factors and len(_flat(factors)) > len(factors):
            return _Unmerged(self.viewed(source, factors), factors)
        node.replace_input_with(source, self.of(source).node)
        return None

    def call(self, node: fx.Node) -> _Unmerged | None:
        access, rank = traits(node).access, val(node).ndim
        if access is Access.PERMUTE:
            source = self.of(node.args[0])
            order, places = permutation(node.target, rank, node.args[1:]), _places(source.factors)
            made = emit(
                node.graph, node, aten.permute.default, source.node, _flat([places[a] for a in order])
            )
            return _Unmerged(made, [source.factors[axis] for axis in order])
        if called(node) in REDUCTIONS and arguments(node).get("dim"):
            return self.reduction(node)
        if access not in (*_BY_DIM, *_BROADCASTING, Access.ALONG_LAST):
            return None

        tensors = [x for x in node.all_input_nodes if isinstance(val(x), torch.Tensor)]
        result = [[size] for size in val(node).shape]
        wanted = {x: [[size] for size in val(x).shape] for x in tensors}
        for axis, dependency in dependencies(node).items():
            whole = type(dependency.span) is not Span or (access in _BROADCASTING[1:] and axis >= rank - 2)
            found = [self.of(x).factors[at] for x, at in dependency.sources.items()]
            if axis < 0 or whole or len(factors := max(found, key=len, default=[])) < 2:
                continue
            result[axis] = factors
            for x in tensors:
                if x in dependency.sources:
                    wanted[x][dependency.sources[x]] = factors
                elif access in _BROADCASTING and val(x).ndim >= rank - axis:
                    wanted[x][axis - rank] = [1] * len(factors)
        if len(_flat(result)) == rank or any(
            len(_flat(own)) > MAX_RANK for own in (result, *wanted.values())
        ):
            return None
        given = arguments(node)
        for name in {"dim", "dims"} & given.keys() if access in _BY_DIM else ():
            places = _places(wanted[tensors[0]])
            given[name] = fx.node.map_aggregate(given[name], lambda dim, places=places: places[dim][0])
        given = dict(fx.map_arg(given, lambda x: self.viewed(x, wanted[x]) if x in wanted else x))
        return _Unmerged(_emit(node, given), result)

    def reduction(self, node: fx.Node) -> _Unmerged:
        given, source = arguments(node), self.of(node.args[0])
        dims, places = [dim % len(source.factors) for dim in given["dim"]], _places(source.factors)
        made = _emit(node, given | {"self": source.node, "dim": _flat([places[dim] for dim in dims])})
        factors = [
            [1] * len(own) if axis in dims else own
            for axis, own in enumerate(source.factors)
            if given["keepdim"] or axis not in dims
        ]
        return _Unmerged(made, factors)


def _emit(node: fx.Node, given: dict[str, fx.node.Argument]) -> fx.Node:
    named = {
        spec.name: given.pop(spec.name) for spec in private.schema(node.target).arguments if spec.kwarg_only
    }
    return emit(
        node.graph, node, node.target, *given.values(), **{n: named[n] for n in named.keys() & node.kwargs}
    )


def _flat(factors: Factors) -> list[Size]:
    return [size for own in factors for size in own]


def _places(factors: Factors) -> Factors:
    """For each original axis, the positions of the axes that now stand for it."""
    count = itertools.count()
    return [[next(count) for _ in own] for own in factors]


def _factors(before: list[Size], after: list[Size]) -> Factors | None:
    """Write each size of the shape `after` as a product of factors of the sizes in `before`, if that can be
    done.
    """
    #: At each end of an axis of either shape, the elements ahead; and the axis between two such ends.
    ends: dict[int, Size] = {1: 1}
    sizes: dict[tuple[int, int], Size] = {}
    for shape in (after, before):
        totals = [1, *itertools.accumulate(shape, operator.mul)]
        if not all(same(ends.setdefault(largest(total), total), total) for total in totals):
            return None
        sizes |= zip(itertools.pairwise(map(largest, totals)), shape)
    for lo, hi in itertools.pairwise(sorted(ends)):
        if (lo, hi) not in sizes:
            if not (size := quotient(ends[hi], ends[lo])).is_Integer:
                return None
            sizes[lo, hi] = int(size)
    totals = [1, *itertools.accumulate(map(largest, after), operator.mul)]
    return [
        [sizes[pair] for pair in itertools.pairwise(end for end in sorted(ends) if lo <= end <= hi)] or [1]
        for lo, hi in itertools.pairwise(totals)
    ]
