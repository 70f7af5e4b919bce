"""A stage as one graph that computes any of its tiles, told only which one.

All tiles have one shape. Their halos reach beyond the ends of an axis, where they hold values of no meaning,
and each operator that would read those is first given its own padding there. So the size of the image is
only a number, which a loop, a dynamic axis and tiles from the host all need.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ...ir.graph import SYMBOLIC, Size, arguments, called, largest, prune, val
from ...ir.traits import Access, traits
from ..analysis import halos, sizes_in_bytes
from ..graph_builder import GraphBuilder, keys
from ..prepare import reductions
from ..schedule import Schedule, Stage
from . import boundaries
from .tile_call import call_of, copy_call, emit_call

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class TileWindow:
    """Along one axis of a tensor, tile `i` is from `i * stride + lo` to `(i + 1) * stride + hi`."""

    #: Which of the stage's cuts it follows.
    cut: int
    stride: Size
    lo: int
    hi: int

    @functools.cached_property
    def length(self) -> Size:
        return self.stride + (self.hi - self.lo)

    @property
    def key(self) -> Hashable:
        return self.cut, *keys([self.stride]), self.lo, self.hi


Windows = dict[int, TileWindow]


@dataclass(frozen=True)
class IndexOperand:
    """An operand: the tile's place along a cut, as a tensor."""

    cut: int


@dataclass(frozen=True)
class SizeOperand:
    """An operand: a size, as a tensor or as it is."""

    size: Size
    as_tensor: bool


@dataclass(frozen=True)
class TensorOperand:
    """An operand or a result: these windows of a node, in `dtype`. A reduction's have negative axes."""

    node: fx.Node
    windows: Windows
    dtype: torch.dtype | None

    @property
    def is_partial(self) -> bool:
        return min(self.windows, default=0) < 0


Operand = IndexOperand | SizeOperand | TensorOperand


def tile_lengths(schedule: Schedule, stage: Stage, follow: bool = False) -> list[Size]:
    """For each cut, the units in a tile. With `follow`, they grow with a dynamic size."""
    totals = (total_units(schedule, stage, dimension) for dimension, _ in stage.cuts)
    return [((n if follow else largest(n)) + count - 1) // count for n, (_, count) in zip(totals, stage.cuts)]


def total_units(schedule: Schedule, stage: Stage, dimension: int) -> Size:
    units = schedule.units(stage.start, stage.stop, dimension)
    results = schedule.results(stage.start, stage.stop)
    totals = [(schedule.size(n, schedule.axes[n][dimension]) + units[n] - 1) // units[n] for n in results]
    return functools.reduce(torch.sym_max, dict(zip(keys(totals), totals)).values())


class Body:
    def __init__(self, schedule: Schedule, stage: Stage, lengths: list[Size], outside: bool = False) -> None:
        """With `outside`, the graph's outputs come in their own dtype, however they are computed."""
        self.schedule, self.graph = schedule, fx.Graph()
        self.builder = schedule.builder(self.graph)
        self.builder.symbols = functools.partial(self._number, as_tensor=False)
        self._dimensions = [dimension for dimension, _ in stage.cuts]
        self._margins = [schedule.margins(stage.start, stage.stop, d) for d in self._dimensions]
        self._strides = [
            {node: length * unit for node, unit in schedule.units(stage.start, stage.stop, dimension).items()}
            for dimension, length in zip(self._dimensions, lengths)
        ]
        self._outside = outside
        #: What each placeholder stands for, and the nodes of the layout that the constants are copies of.
        self.operands: dict[fx.Node, Operand] = {}
        self.constants: dict[fx.Node, fx.Node] = {}
        self._made: dict[Hashable, fx.Node] = {}
        self._parts: dict[fx.Node, tuple[fx.Node, Windows]] = {}

        for node in schedule.steps[stage.start : stage.stop]:
            self._compute(node)
        self.results: list[TensorOperand] = []
        outputs = []
        for node in schedule.results(stage.start, stage.stop):
            shares = {
                schedule.axes[node][d]: self._window(cut, node, 0, 0)
                for cut, d in enumerate(self._dimensions)
            }
            dtype = self._dtype(node)
            self.results.append(part := TensorOperand(node, shares, dtype))
            # A reduction's part has no halo, and may have other axes than its result.
            share = self._fetch(node, {} if part.is_partial else shares)
            outputs.append(self.builder.cast(node, share, dtype, dtype))
        self.graph.output(tuple(outputs))
        prune(self.graph)
        for node in [node for node in self.operands if not node.users]:
            self.graph.erase_node(node)
            del self.operands[node]

    def inline(
        self, graph: fx.Graph, supply: Callable[[Operand], fx.Node], shared: Mapping[fx.Node, fx.Node] = {}
    ) -> tuple[fx.Node, ...]:
        """Copy it to a graph's insertion point. `shared` has the nodes there for the layout's constants."""
        copies = {node: shared[source] for node, source in self.constants.items() if source in shared}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:  # just before its first reader, so that it is not held for longer
                copies[node] = supply(self.operands[node])
            return copies[node]

        for node in self.graph.nodes:
            if node.op not in ("placeholder", "output") and node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
        return tuple(map(copy_of, self.graph.output_node().args[0]))

    def _dtype(self, node: fx.Node) -> torch.dtype:
        """The dtype in which a tensor enters or leaves the body."""
        if self.schedule.reduces(node):
            return torch.float32
        return (
            val(node).dtype
            if self._outside and self.schedule.is_output(node)
            else sizes_in_bytes.stored_dtype(node)
        )

    def _once(self, key: Hashable, make: Callable[[], fx.Node]) -> fx.Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _operand(self, operand: Operand, value: object) -> fx.Node:
        node = self.builder.placeholder(value)
        self.operands[node] = operand
        return node

    def _number(self, size: Size, as_tensor: bool = True) -> fx.Node | int:
        if not as_tensor and not isinstance(size, SYMBOLIC):
            return size
        value = self.builder.fake([], torch.int32) if as_tensor else size
        return self._once(
            (as_tensor, *keys([size])), lambda: self._operand(SizeOperand(size, as_tensor), value)
        )

    def _window(self, cut: int, node: fx.Node, lo: int, hi: int) -> TileWindow:
        return TileWindow(cut, self._strides[cut][node], int(lo), int(hi))

    def _positions(self, like: fx.Node, window: TileWindow) -> fx.Node:
        def make() -> fx.Node:
            scalar = self.builder.fake([], torch.int32)
            index = self._once(window.cut, lambda: self._operand(IndexOperand(window.cut), scalar))
            return window_positions(self.builder, like, window, index)

        return self._once(("positions", window.key), make)

    def _fetch(self, source: fx.Node, windows: Windows) -> fx.Node:
        schedule = self.schedule
        if source in self._parts:
            node, have = self._parts[source]
        elif source in schedule.fixed:
            node = self._constant(source)
            for axis, window in windows.items():
                at = self.builder.apply(
                    source, boundaries.wrapped, self._positions(source, window), schedule.period(source, axis)
                )
                node = self.builder.gather(node, node, axis, at)
            return node
        elif isinstance(val(source), SYMBOLIC) and schedule.symbols.knows(val(source)):
            return self.builder.symbols(val(source))
        else:
            have = {
                axis: self._window(w.cut, source, *self._margins[w.cut][source])
                if source in self._strides[w.cut]
                else w
                for axis, w in windows.items()
            }
            node = self._once(
                (source, *((a, w.key) for a, w in have.items())), lambda: self._input(source, have)
            )
        for axis, want in windows.items():
            crop = functools.partial(self.builder.narrow, node, axis, want.lo - have[axis].lo, want.length)
            node = self._once((node, axis, want.key), crop)
        return node

    def _constant(self, source: fx.Node) -> fx.Node:
        node = self._once(source, lambda: self.graph.node_copy(source, self._constant))
        self.constants[node] = source
        return node

    def _input(self, source: fx.Node, windows: Windows) -> fx.Node:
        if not isinstance(value := val(source), torch.Tensor):
            return self._operand(TensorOperand(source, {}, None), value)
        dtype = self._dtype(source)
        node = self._operand(
            TensorOperand(source, windows, dtype), self.builder.fake(tile_shape(source, windows), dtype)
        )
        return self.builder.cast(source, node, value.dtype, dtype)

    def _compute(self, node: fx.Node) -> None:
        schedule = self.schedule
        if not self._dimensions:
            self._parts[node] = copy_call(self.builder, node, lambda x: self._fetch(x, {})), {}
            return
        wanted: dict[fx.Node, Windows] = {}
        needed: Windows = {}
        for cut, dimension in enumerate(self._dimensions):
            dependency = schedule.dependency(node, dimension)
            needed[schedule.axes[node][dimension]] = own = self._window(cut, node, *self._margins[cut][node])
            for source, at in dependency.sources.items():
                lo, hi = dependency.span.reach(own.lo, own.hi)
                stride = own.stride // dependency.span.ratio.numerator * dependency.span.ratio.denominator
                stride = self._strides[cut].get(source, stride)
                wanted.setdefault(source, {})[at] = TileWindow(cut, stride, int(lo), int(hi))
        call = call_of(node)
        given = fx.map_arg(call.given, lambda x: self._fetch(x, wanted.get(x, {})))
        call.given = {name: list(v) if isinstance(v, list) else v for name, v in given.items()}
        if min(needed) < 0:
            self._parts[node] = self._reduce(node, call, needed), needed
            return
        factors: list[fx.Node] = []
        have = (
            {
                axis: self._adapt(node, call, axis, window, wanted.get(node.args[0], {}), factors)
                for axis, window in needed.items()
            }
            if traits(node).access not in (Access.CONCAT, Access.STACK)
            else needed
        )
        made = emit_call(self.builder, node, call, tile_shape(node, have))
        for factor in factors:
            made = self._weighted(node, made, factor)
        self._parts[node] = made, have

    def _inside(self, source: fx.Node, axis: int, window: TileWindow) -> fx.Node:
        shape = val(source).shape
        at, size, behind = self._positions(source, window), self._number(shape[axis]), len(shape) - axis - 1
        return self._once(
            (at, size, axis, behind),
            lambda: self.builder.apply(source, boundaries.inside, at, size, axis, behind),
        )

    def _reduce(self, node: fx.Node, call: halos.TileCall, needed: Windows) -> fx.Node:
        masks = [
            self._inside(*next(iter(self.schedule.dependencies[node][axis].sources.items())), window)
            for axis, window in needed.items()
            if axis < 0
        ]
        inside = functools.reduce(lambda a, b: self.builder.apply(node, torch.logical_and, a, b), masks)
        sizes = [self.builder.apply(node, _as_float, self._number(n)) for n in reductions.reduced_sizes(node)]
        terms = (
            functools.reduce(lambda a, b: self.builder.apply(node, torch.mul, a, b), sizes) if sizes else 1
        )
        operands = [x for x in call.given.values() if isinstance(x, fx.Node)]
        return reductions.partial_result(self.builder, node, operands, inside, terms)

    def _adapt(
        self,
        node: fx.Node,
        call: halos.TileCall,
        axis: int,
        own: TileWindow,
        read: Windows,
        factors: list[fx.Node],
    ) -> TileWindow:
        """Fit the call along one axis, and return what it computes from what it has `read`."""
        span, builder, given = self.schedule.dependencies[node][axis].span, self.builder, call.given
        if isinstance(span, halos.CausalQueries):
            call.queries = self._positions(node, own)
        if type(span) in (halos.Span, halos.CausalQueries):
            return own
        ((source, at),) = self.schedule.dependencies[node][axis].sources.items()
        name, have, behind = next(iter(given)), read[at], val(node).ndim - axis - 1

        def size() -> fx.Node:
            return self._number(val(source).shape[at])

        def fill(value: float) -> None:
            x, mask = given[name], self._inside(source, at, have)
            filler = functools.partial(builder.add, x, val(x).shape, aten.where.ScalarOther, mask, x, value)
            given[name] = self._once((x, mask, value), filler)

        def picked(wanted: fx.Node) -> fx.Node:
            places = builder.apply(node, boundaries.within, wanted, self._positions(node, have))
            return builder.gather(given[name], given[name], at, places)

        computed = own.lo, own.hi
        match span:
            case halos.Convolution():
                given["padding"][axis - 2] = 0
                if span.padding:
                    fill(0)
            case halos.SlidingWindow():
                computed = span.gives(have.lo, have.hi)
                if span.padding or span.ceil_mode:
                    fill(_lowest(val(node).dtype) if "max" in called(node) else 0)
                    counted = span.padding if given.get("count_include_pad") else 0
                    if (
                        "avg" in called(node)
                        and not given.get("divisor_override")
                        and (span.ceil_mode or not counted)
                    ):
                        where = self._positions(node, TileWindow(own.cut, own.stride, *computed))
                        settings = span.kernel, span.stride, span.padding, counted, behind
                        factors.append(
                            builder.apply(node, boundaries.pool_correction, where, size(), *settings)
                        )
            case halos.Spread():
                computed = span.gives(have.lo, have.hi)
                if (span.kernel, span.padding, span.excess) != (span.stride, 0, 0):
                    if traits(node).access is Access.RESIZE:
                        given[name] = picked(
                            builder.apply(node, boundaries.clamped, self._positions(node, have), size())
                        )
                    else:
                        fill(0)
            case halos.Padding():
                given["pad"][span.index : span.index + 2] = 0, 0
                if span.mode == "constant":
                    fill(given["value"] or 0)
                if span.slack or span.mode in ("reflect", "replicate"):
                    before = self._number(val(arguments(node)["pad"][span.index]))
                    where = self._positions(node, own)
                    given[name] = picked(
                        builder.apply(node, boundaries.padding_source, where, before, size(), span.mode)
                    )
            case halos.Crop():
                span.adapt(call, own.lo, own.hi)
                if span.starts[0] != span.starts[1]:
                    where, given["step"] = self._positions(node, own), 1
                    given[name] = picked(
                        builder.apply(
                            node, boundaries.crop_source, where, self._number(span.start), span.step
                        )
                    )
            case halos.Resampling():
                given[name] = self._resampled(node, span, own, size(), picked)
                call.resampled.add(axis)
            case _:
                computed = span.adapt(call, own.lo, own.hi)
        return TileWindow(own.cut, own.stride, int(computed[0]), int(computed[1]))

    def _resampled(
        self,
        node: fx.Node,
        span: halos.Resampling,
        own: TileWindow,
        old: fx.Node,
        picked: Callable[[fx.Node], fx.Node],
    ) -> fx.Node:
        apply, factors = functools.partial(self.builder.apply, node), span.given["scale_factors"]
        how = "linear" if span.count > 1 else "nearest-exact" if "exact" in called(node) else "nearest"
        centres = apply(
            boundaries.resize_centres,
            *(self._positions(node, own), old, self._number(val(node).shape[span.axis])),
            *(factors and factors[span.axis - 2], "corners" if span.given.get("align_corners") else how),
        )
        if span.count == 1:
            return picked(apply(boundaries.resize_source, centres, old, 0))
        terms = [
            self._weighted(
                node,
                picked(apply(boundaries.resize_source, centres, old, offset)),
                apply(boundaries.resize_weights, centres, offset, span.count == 4, span.rank - span.axis - 1),
            )
            for offset in range(1 - span.count // 2, 1 + span.count // 2)
        ]
        return functools.reduce(
            lambda a, b: self.builder.add(node, val(a).shape, aten.add.Tensor, a, b), terms
        )

    def _weighted(self, like: fx.Node, x: fx.Node, weights: fx.Node) -> fx.Node:
        weights = self.builder.cast(like, weights, val(x).dtype, torch.float32)
        return self.builder.add(like, val(x).shape, aten.mul.Tensor, x, weights)


def tile_shape(node: fx.Node, windows: Windows) -> list[Size]:
    return [windows[axis].length if axis in windows else size for axis, size in enumerate(val(node).shape)]


def window_positions(builder: GraphBuilder, like: fx.Node, window: TileWindow, index: fx.Node) -> fx.Node:
    """Where the elements of tile `index` are in the whole."""
    stride = window.stride if isinstance(window.stride, int) else builder.number(like, window.stride)
    return builder.apply(like, _moved, builder.range(like, window.length), index, stride, window.lo)


def _moved(steps: torch.Tensor, index: torch.Tensor, stride: torch.Tensor | int, lo: int) -> torch.Tensor:
    return steps + (index * stride + lo)


def _as_float(size: torch.Tensor) -> torch.Tensor:
    return size.float()


def _lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
