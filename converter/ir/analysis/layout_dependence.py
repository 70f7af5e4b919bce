"""Finds the writes in place whose effect depends on memory layout, which a trace sees only one case of.

`contiguous` and `reshape` give a view where they can and else a copy, so one size or one input's strides
can decide whether a later write reaches their argument.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import sympy
import torch
from torch import fx

from .. import meta
from ..compat import private
from ..graph import arguments, called, origin, val, written_arguments
from ..meta import Origin
from ..symbolic.range_solver import Region
from ..symbolic.shape_env import expression_of
from ..traits import is_matrix
from .alias import DROPOUTS, STRIDED, changes_only_metadata, storage, viewed

#: Two tensors that are apart in the graph, though on some path they share memory.
Link = tuple[torch.Tensor, torch.Tensor]

_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


class Layouts:
    """What a trace has found that depends on layout."""

    def __init__(self) -> None:
        #: The inputs whose strides the result depends on, and the line that makes it so.
        self.inputs: dict[fx.Node, Origin] = {}
        #: Those of them that must also lie at the start of their memory.
        self.at_start: set[fx.Node] = set()
        self.links: list[Link] = []
        #: Whether a joined result is laid out otherwise than on one of its sides.
        self.changed = False

    def depend_on(self, node: fx.Node, place: Origin, offset: bool) -> None:
        for source in laid_out_by(node):
            self.inputs.setdefault(source, place)
            if offset:
                self.at_start.add(source)

    def settle(
        self, nodes: Sequence[fx.Node], results: Collection[fx.Node], region: Callable[[], Region]
    ) -> tuple[bool, list[tuple[sympy.Basic, Origin]]]:
        """Note on each node where it matters whether it is a view.

        Gives whether joining has changed what these nodes do, and the conditions that `region` leaves open.
        """
        addressed = strided(nodes)
        if not addressed and not any(map(written_by, nodes)):
            return False, []
        sharing = Sharing(nodes, results, self.links)
        doubtful = [node for node, source in sharing.edges if sharing.matters(node, source)]
        undecided = []
        for node in addressed + doubtful:
            self.depend_on(node.args[0], origin(node), arguments(node).get("storage_offset") is not None)
        for node in doubtful:
            condition = view_condition(node)
            if (known := region().decide(condition)) is None:
                undecided.append((condition, origin(node)))
            else:
                meta.VIEW.set(node, known)
        harmed = any(sharing.matters(*link) for link in sharing.linked)
        return harmed or (self.changed and bool(addressed + doubtful)), undecided


class Sharing:
    """The tensors of some nodes, grouped by the node that owns their memory for certain."""

    def __init__(self, nodes: Sequence[fx.Node], results: Collection[fx.Node], links: Sequence[Link]) -> None:
        self.position = {node: index for index, node in enumerate(nodes)}
        self._owners: dict[fx.Node, fx.Node] = {}
        #: A node, and an older owner whose memory it may share.
        self.edges: list[tuple[fx.Node, fx.Node]] = []
        self.writes: dict[fx.Node, list[int]] = collections.defaultdict(list)
        self.last_read: dict[fx.Node, float] = {}
        for index, node in enumerate(nodes):
            if not called(node).startswith("sym_"):
                self.last_read.update(dict.fromkeys(map(self.owner, node.all_input_nodes), index))
            for target in written_by(node):
                self.writes[self.owner(target)].append(index)
            self.owner(node)
        self.last_read.update(dict.fromkeys(map(self.owner, results), math.inf))
        by_storage = {storage(val(owner)): owner for owner in reversed(self._owners.values())}
        ends = ([by_storage.get(storage(tensor)) for tensor in link] for link in links)
        self.linked = [(a, b) for a, b in ends if a and b]
        self._neighbours: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
        for a, b in self.edges + self.linked:
            self._neighbours[a].append(b)
            self._neighbours[b].append(a)

    def owner(self, node: fx.Node) -> fx.Node:
        if node not in self._owners:
            source = node.args[0] if node.target in DROPOUTS else viewed(node)
            if called(node) in _VIEW_OR_COPY:
                self.edges.append((node, self.owner(node.args[0])))
                source = None
            self._owners[node] = node if source is None else self.owner(source)
        return self._owners[node]

    def reach(self, start: fx.Node, without: fx.Node | None = None) -> list[fx.Node]:
        """The owners whose memory may be that of `start`."""
        found = [start]
        for owner in found:
            found += [
                other for other in self._neighbours[owner] if other not in found and other is not without
            ]
        return found

    def matters(self, node: fx.Node, source: fx.Node) -> bool:
        """Whether one is read after the other was written, once both exist."""
        groups, born = (self.reach(node, source), self.reach(source, node)), self.position.get(node, -1)
        for written, read in (groups, groups[::-1]):
            first = min((i for owner in written for i in self.writes[owner] if i > born), default=math.inf)
            if any(first < (math.inf if self._outlives(o) else self.last_read.get(o, -1)) for o in read):
                return True
        return False

    def _outlives(self, owner: fx.Node) -> bool:
        return owner.op != "call_function" or owner not in self.position


def written_by(node: fx.Node) -> list[fx.Node]:
    names = () if changes_only_metadata(node) else written_arguments(node.target)
    return [target for name in names for target in private.tree_leaves(arguments(node)[name]) if target]


def view_condition(node: fx.Node) -> sympy.Basic:
    """Where `contiguous` or a reshaping gives a view of its argument."""
    x = val(node.args[0])
    if called(node) == "contiguous":
        return contiguity(
            x, arguments(node)["memory_format"] in (torch.channels_last, torch.channels_last_3d)
        )
    sizes, strides, new = (list(map(expression_of, part)) for part in (x.shape, x.stride(), val(node).shape))
    # Neighbours among the axes longer than 1 must follow on in memory, unless the new shape parts them too.
    pairs = (
        sympy.Or(
            *(sympy.Eq(sizes[axis], 1) for axis in (i, j)),
            *(sympy.Ne(size, 1) for size in sizes[i + 1 : j]),
            sympy.Eq(strides[i], strides[j] * sizes[j]),
            *(sympy.Eq(math.prod(sizes[j:]), math.prod(new[k:])) for k in range(len(new))),
        )
        for i, j in itertools.combinations(range(x.ndim), 2)
    )
    return sympy.And(*pairs) | sympy.Eq(math.prod(sizes), 0)


def contiguity(x: torch.Tensor, channels_last: bool = False) -> sympy.Basic:
    """Where a tensor is contiguous."""
    step, parts = sympy.Integer(1), []
    for axis in reversed([0, *range(2, x.ndim), 1] if channels_last else range(x.ndim)):
        size = expression_of(x.shape[axis])
        parts.append(sympy.Eq(size, 1) | sympy.Eq(expression_of(x.stride(axis)), step))
        step *= size
    return sympy.And(*parts) | (sympy.false if channels_last else sympy.Eq(step, 0))


def strided(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node.target in STRIDED]


def laid_out_by(node: fx.Node) -> Iterator[fx.Node]:
    """The inputs whose strides may decide those of `node`. Most operators pass them on."""
    found, seen = [node], {node}
    for current in found:
        if current.op == "placeholder":
            yield current
        elif not called(current).startswith(("contiguous", "new_")) and (
            not is_matrix(current) or "conv" in called(current)
        ):
            sources = [
                n for n in current.all_input_nodes if n not in seen and not called(n).startswith("sym_")
            ]
            found += sources
            seen.update(sources)
