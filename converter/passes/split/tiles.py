"""Rewrite stages of a graph as tiles. Each tile gets exactly the inputs it needs, so no seam shows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from ...graph import arguments, attribute, emit_constant, fake_mode, faking, finish, is_constant, val
from .cuts import Cut, cut_along
from .layout import Layout, Stage
from .links import RESHAPES, SUMMED, kind
from .spans import Call, Interval
from .symbols import Symbols

aten = torch.ops.aten

#: An interval for each axis that is cut.
Box = dict[int, Interval]


@dataclass
class _Part:
    """A node that holds `box` of a step's result."""

    node: fx.Node
    box: Box


def split(layout: Layout, stages: Sequence[Stage], gather: bool = True) -> fx.GraphModule:
    """The graph with these stages in tiles. `gather` suits TensorRT, where slices would read better."""
    writer, starts = _Writer(layout, gather), {stage.start: stage for stage in stages}
    done = 0
    for place, node in enumerate(layout.steps):
        if place in starts:
            writer.stage(starts[place])
            done = starts[place].stop
        elif place >= done:
            writer.copy(node)
    return writer.finish()


class _Writer:
    def __init__(self, layout: Layout, gather: bool) -> None:
        self.layout, self.gathers, self.graph = layout, gather, fx.Graph()
        self.whole: dict[fx.Node, fx.Node] = {}
        self.output = self.graph.output(())
        self.graph.inserting_before(self.output)  # for good: the insertion point is never put back
        for node in layout.module.graph.nodes:
            if node not in layout.place and node.op != "output":
                self.copy(node)
        self.module = fx.GraphModule(layout.module, self.graph)
        self.mode, self.symbols = fake_mode(self.graph), Symbols(self.graph)
        self.values: dict[Any, torch.Tensor] = {}
        self.constants: dict[Any, fx.Node] = {}
        self.parts: dict[fx.Node, _Part] = {}
        self.crops: dict[Any, fx.Node] = {}

    def copy(self, node: fx.Node) -> None:
        self.whole[node] = self.graph.node_copy(node, self.whole.__getitem__)

    def finish(self) -> fx.GraphModule:
        self.output.args = fx.map_arg(self.layout.module.graph.output_node().args, self.whole.__getitem__)
        return finish(self.module)

    def stage(self, stage: Stage) -> None:
        layout, results = self.layout, self.layout.results(stage.start, stage.stop)
        # The finest cut comes first, as tiles are cut from its strips.
        cuts = [cut_along(layout, stage, *cut) for cut in sorted(stage.cuts, key=lambda cut: -cut[1])]
        tiles: dict[fx.Node, list[fx.Node]] = {node: [] for node in results}
        for index in itertools.product(*(range(cut.count) for cut in cuts)):
            self.parts, self.crops = {}, {}
            for node in layout.steps[stage.start : stage.stop]:
                self.compute(node, cuts, index)
                if node in tiles:
                    shares = {
                        layout.axes[node][cut.dimension]: cut.share(node, i) for cut, i in zip(cuts, index)
                    }
                    shares.pop(SUMMED, None)
                    tiles[node].append(self.fetch(node, shares))
        for node, parts in tiles.items():
            # Joined in the model's own dtype, an output is written straight to the caller's memory.
            final = all(user.op == "output" for user in node.users)
            for cut in reversed(cuts):
                axis = layout.axes[node][cut.dimension]
                rows = [parts[i : i + cut.count] for i in range(0, len(parts), cut.count)]
                parts = [self.join(node, row, axis, final) for row in rows]
            (self.whole[node],) = parts
            parts[0].meta["val"] = val(node)

    def join(self, node: fx.Node, parts: list[fx.Node], axis: int, final: bool) -> fx.Node:
        if axis == SUMMED:
            total = parts[0]
            for part in parts[1:]:  # each sum follows its term, which can then be freed
                with self.graph.inserting_after(part):
                    total = self.add(node, val(part).shape, aten.add.Tensor, total, part)
            return total
        shape = _resized(val(parts[0]).shape, axis, val(node).shape[axis])
        joined = self.add(node, shape, aten.cat.default, parts, axis)
        if final:
            joined.meta.pop("compute", None)
        return joined

    def compute(self, node: fx.Node, cuts: list[Cut], index: tuple[int, ...]) -> None:
        given = arguments(node)
        call = Call({name: list(v) if isinstance(v, (list, tuple)) else v for name, v in given.items()})
        wanted: dict[fx.Node, Box] = {}
        hulls: dict[fx.Node, Box] = {}
        box: Box = {}
        for cut, i in zip(cuts, index):
            axis = self.layout.axes[node][cut.dimension]
            box[axis] = cut.adapt(call, node, i)
            for source, at in self.layout.links[node][axis].sources.items():
                wanted.setdefault(source, {})[at] = cut.wanted(node, source, at, i)
                if source not in self.parts and (source, at) in self.layout.dimension:
                    hulls.setdefault(source, {})[at] = cut.hull(source, at, i)
        if box.pop(SUMMED, (0, 0))[0]:
            call.given["bias"] = None
        shape = [box[a][1] - box[a][0] if a in box else size for a, size in enumerate(val(node).shape)]
        call.given = dict(fx.map_arg(call.given, lambda x: self.fetch(x, wanted.get(x, {}), hulls.get(x))))
        self.parts[node] = _Part(self.call(node, call, shape), box)

    def call(self, node: fx.Node, call: Call, shape: list[Any]) -> fx.Node:
        given, name = call.given, kind(node)
        if name in RESHAPES:
            return self.add(node, shape, aten.reshape.default, given["self"], list(map(self.symbols, shape)))
        if name in ("pad", "constant_pad_nd") and not any(given["pad"]):
            return given["self"]
        if call.zeros:
            given["input"] = self.pad(node, given["input"], call.zeros)
        if name == "convolution" and given["groups"] > 1 and shape[1] != val(node).shape[1]:
            given["groups"] = shape[1]
        for axis, taps in call.taps.items():
            given["input"] = self.resample(node, given["input"], axis, *taps)
        if len(call.taps) == len(shape) - 2 > 0:
            return given["input"]
        if "scale_factors" in given and given["output_size"] is not None:
            given["output_size"] = list(map(self.symbols, shape[2:]))
        keywords = {
            spec.name: given.pop(spec.name) for spec in node.target._schema.arguments if spec.kwarg_only
        }
        keywords = {name: value for name, value in keywords.items() if name in node.kwargs}
        return self.add(node, shape, node.target, *given.values(), **keywords)

    def pad(self, like: fx.Node, x: fx.Node, zeros: dict[int, tuple[int, int]]) -> fx.Node:
        shape = [size + sum(zeros.get(axis, ())) for axis, size in enumerate(val(x).shape)]
        amounts = [n for axis in reversed(range(min(zeros), len(shape))) for n in zeros.get(axis, (0, 0))]
        return self.add(like, shape, aten.constant_pad_nd.default, x, amounts)

    def resample(self, like: fx.Node, x: fx.Node, axis: int, positions: Any, weights: Any) -> fx.Node:
        terms = [self.gather(like, x, axis, row) for row in positions]
        if len(terms) == 1:
            return terms[0]
        shape, total = val(terms[0]).shape, None
        for term, row in zip(terms, weights):
            factor = torch.tensor(row, dtype=val(x).dtype).reshape(-1, *[1] * (len(shape) - axis - 1))
            term = self.add(like, shape, aten.mul.Tensor, term, self.constant("resize_weights", factor))
            total = term if total is None else self.add(like, shape, aten.add.Tensor, total, term)
        return total

    def fetch(self, source: fx.Node, box: Box, hull: Box | None = None) -> fx.Node:
        """A node with just `box` of `source`, from this tile's part of it or else from the whole.

        The builder copies every slice of the whole at once, so a tile takes only one: the `hull`.
        """
        part = self.parts.get(source) or _Part(self.whole[source], {})
        if hull:
            part = _Part(self.fetch(source, hull), hull)
        node = part.node
        if box and is_constant(source):
            return self.cut_constant(source, box)
        for axis, (lo, hi) in box.items():
            start, stop = part.box.get(axis, (0, val(source).shape[axis]))
            key = node, axis, _keys([lo, hi])
            if key[2] != _keys([start, stop]):
                if key not in self.crops:
                    self.crops[key] = self.crop(source, node, axis, (start, stop), (lo, hi))
                node = self.crops[key]
        return node

    def crop(self, source: fx.Node, node: fx.Node, axis: int, have: Interval, want: Interval) -> fx.Node:
        (start, stop), (lo, hi) = have, want
        like = source if source.op == "placeholder" else node
        if isinstance(lo, int) and isinstance(hi, int) and isinstance(stop, int):
            if lo < start or hi > stop:
                return self.gather(like, node, axis, np.arange(lo, hi) % self.layout.period(source, axis))
            # The builder makes all slices of an input before anything else, but a gather when it is needed.
            if source.op == "placeholder" and self.gathers:
                return self.gather(like, node, axis, np.arange(lo - start, hi - start))
        shape = _resized(val(node).shape, axis, hi - lo)
        bounds = self.symbols(lo - start), self.symbols(hi - start)
        return self.add(like, shape, aten.slice.Tensor, node, axis, *bounds)

    def gather(self, like: fx.Node, x: fx.Node, axis: int, positions: np.ndarray) -> fx.Node:
        index = self.constant("tile_positions", torch.tensor(positions, dtype=torch.int32))
        return self.add(
            like, _resized(val(x).shape, axis, len(positions)), aten.index_select.default, x, axis, index
        )

    def cut_constant(self, source: fx.Node, box: Box) -> fx.Node:
        key = source, *box.items()
        if key not in self.constants:
            tensor = attribute(source).detach()
            for axis, (lo, hi) in box.items():
                tensor = tensor.index_select(axis, torch.arange(lo, hi) % tensor.shape[axis])
            self.constants[key] = made = emit_constant(self.graph, f"{source.target}_part", tensor)
            made.meta = {**source.meta, **made.meta}
        return self.constants[key]

    def constant(self, name: str, tensor: torch.Tensor) -> fx.Node:
        key = name, tensor.shape, tensor.dtype, tuple(tensor.flatten().tolist())
        if key not in self.constants:
            self.constants[key] = emit_constant(self.graph, name, tensor)
        return self.constants[key]

    def add(self, like: fx.Node, shape: Sequence[Any], op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """As `graph.emit`, but told the shape: working it out for thousands of nodes takes too long."""
        key = _keys(shape), val(like).dtype
        if key not in self.values:
            with faking(self.mode):
                self.values[key] = torch.empty(shape, dtype=val(like).dtype)
        node = self.graph.call_function(op, args, kwargs)
        node.meta = {**like.meta, "val": self.values[key]}
        return node


def _keys(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes in a form that can be compared without recording a guard."""
    return tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)


def _resized(shape: Sequence[Any], axis: int, size: Any) -> list[Any]:
    return [*shape[:axis], size, *shape[axis + 1 :]]
