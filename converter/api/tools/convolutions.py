"""Split one convolution into several that each have a name: by output channel, input channel or rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import fx, nn

from ...core.errors import InputError
from ...ir import meta
from ...ir.graph import arguments, attribute, emit, is_constant, largest, origin, val
from ...ir.meta import Origin
from ...tiling.codegen.apply import split
from ...tiling.schedule import Schedule, Stage

aten = torch.ops.aten

#: By axis, where a part starts and stops.
_Box = dict[int, tuple[int, int]]


def convolutions(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is aten.convolution.default]


def name_of(node: fx.Node) -> str:
    """The module that is the convolution. For a call of `F.conv2d` on a parameter, the parameter."""
    weight, module = node.args[1], origin(node).module
    owner, _, leaf = weight.target.rpartition(".") if is_constant(weight) else (None, "", "")
    return str(weight.target) if owner == module and leaf != "weight" else module or "conv"


def most_parts(node: fx.Node, by: str) -> int:
    return largest(val(node.args[0] if by == "in_channels" else node).shape[2 if by == "rows" else 1])


def _shares(size: int, parts: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(size * i // parts for i in range(parts + 1))


def _rename(node: fx.Node, name: str) -> None:
    place = origin(node)
    meta.ORIGIN.set(node, Origin(name, place.file, place.line))


class ChannelSplitter:
    """Rewrites a graph in place. Calls that shared a weight go on sharing its parts."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.stored: dict[tuple[str, str], str] = {}

    def split(self, node: fx.Node, names: list[str], by: str) -> None:
        given, add = arguments(node), functools.partial(emit, self.graph, node)
        x, groups, summed = given["input"], given["groups"], by == "in_channels"
        if not isinstance(val(x).shape[1], int) or not isinstance(val(node).shape[1], int):
            raise InputError(f"{name_of(node)} has a number of channels that varies, so it cannot be split.")
        ins, outs = val(x).shape[1] // groups, val(node).shape[1] // groups
        each = ins if summed else outs
        #: For each run of groups, the convolutions whose sum is its result.
        results: list[list[fx.Node]] = []
        with self.graph.inserting_before(node):
            for name, (lo, hi) in zip(names, _shares(each * groups, len(names))):
                runs = list(_runs(lo, hi, each))
                for letter, (first, count, start, stop) in zip("abc", runs):
                    own = name + letter * (len(runs) > 1)
                    i, o = ((start, stop), (0, outs)) if summed else ((0, ins), (start, stop))
                    rows, columns, width = (i, o, ins) if given["transposed"] else (o, i, outs)
                    weight = {0: _channels(first, count, width, rows), 1: columns}
                    bias = {0: _channels(first, count, outs, o)}
                    part = given | {
                        "input": _sliced(add, x, {1: _channels(first, count, ins, i)}),
                        "weight": self._part(add, given["weight"], f"{own}.weight", weight),
                        "bias": None if i[0] else self._part(add, given["bias"], f"{own}.bias", bias),
                        "groups": count,
                    }
                    made = add(aten.convolution.default, *part.values())
                    _rename(made, own)
                    results += [] if i[0] else [[]]
                    results[-1].append(made)
            sums = [functools.reduce(functools.partial(add, aten.add.Tensor), terms) for terms in results]
            node.replace_all_uses_with(add(aten.cat.default, sums, 1) if sums[1:] else sums[0])

    def _part(
        self, add: Callable[..., fx.Node], whole: fx.Node | None, path: str, box: _Box
    ) -> fx.Node | None:
        """A part of a stored tensor is stored too, as a parameter of its own."""
        if whole is None or not is_constant(whole):
            return whole and _sliced(add, whole, box)
        tensor = attribute(whole)
        index = tuple(slice(*box[axis]) for axis in sorted(box))
        key = whole.target, str(index)
        if key not in self.stored:
            owner, (*folders, leaf) = self.graph.owning_module, path.split(".")
            for folder in folders:
                if not hasattr(owner, folder):
                    owner.add_module(folder, nn.Module())
                owner = getattr(owner, folder)
            while hasattr(owner, leaf):  # one module called several convolutions
                leaf += "_"
            owner.register_parameter(leaf, nn.Parameter(tensor.detach()[index].clone(), tensor.requires_grad))
            self.stored[key] = ".".join([*folders, leaf])
        node = self.graph.get_attr(self.stored[key])
        meta.VAL.set(node, val(whole)[index])
        return node


def _runs(lo: int, hi: int, each: int) -> Iterator[tuple[int, int, int, int]]:
    """Channels `lo` to `hi` as whole groups and ends of groups: the first, how many, what of each."""
    while lo < hi:
        group, start = divmod(lo, each)
        count = max((hi - lo) // each, 1) if start == 0 else 1
        stop = min(hi - group * each, each)
        yield group, count, start, stop
        lo = (group + count - 1) * each + stop


def _channels(first: int, count: int, each: int, within: tuple[int, int]) -> tuple[int, int]:
    return first * each + within[0], (first + count - 1) * each + within[1]


def _sliced(add: Callable[..., fx.Node], x: fx.Node, box: _Box) -> fx.Node:
    for axis, (lo, hi) in box.items():
        if hi - lo != val(x).shape[axis]:
            x = add(aten.slice.Tensor, x, axis, lo, hi)
    return x


def split_rows(module: fx.GraphModule, names: dict[fx.Node, list[str]]) -> fx.GraphModule:
    """A new graph in which each of these convolutions is computed in strips, which share its weights."""
    for node, parts in names.items():
        meta.STRIPS.set(node, iter(parts))
    counts = {node.name: len(parts) for node, parts in names.items()}
    layout, stages = Schedule(module, prepare=False), []
    for place, node in enumerate(layout.steps):
        if meta.STRIPS.on(node):
            dimension = next((d for d, axis in layout.axes[node].items() if axis == 2), None)
            if dimension is None:
                raise InputError(
                    f"{name_of(node)} cannot be split by rows at these shapes. Split by channel."
                )
            stages.append(Stage(place, place + 1, ((dimension, counts[node.name]),)))
    made = split(layout, stages, for_builder=False)
    for node in made.graph.nodes:
        strips = meta.STRIPS.pop(node)
        if strips and node.target is aten.convolution.default:
            _rename(node, next(strips))
    return made
