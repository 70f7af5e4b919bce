"""Moves what lies between a loop's two markers into a `while_loop`.

The body is all that depends on what is carried, and all random draws. The rest stays outside, and runs once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch import fx

from ...core.aliases import Raw
from ...ir import meta
from ...ir.analysis.values import ancestors
from ...ir.graph import (
    SYMBOLIC,
    arguments,
    attribute,
    called,
    emit,
    emit_shape,
    new_module,
    op_name,
    origin,
    prune,
    val,
)
from ...ir.ops.loop import APPEND
from ...ir.symbolic.shape_env import expression_of, from_data
from ...ir.traits import is_random
from ...ir.transforms.loop_bodies import attach
from .plans import NotRolled

aten = torch.ops.aten

_library = torch.library.Library("trt_converter_capture", "FRAGMENT")
# The first two tensors are the trip's number, and the code by which the loop has ended, or 0.
_library.define("loop_start(Tensor[] initial) -> Tensor[]")
# Gives the last values of what is `carried`, and then for each of `rows` a stack with `room` for so many
# trips.
_library.define(
    "loop_end(Tensor[] carried, Tensor[] following, Tensor[] rows, Tensor limit, SymInt room) -> Tensor[]"
)
START, END = (
    torch.ops.trt_converter_capture.loop_start.default,
    torch.ops.trt_converter_capture.loop_end.default,
)


def _like(tensors: Sequence[torch.Tensor], *leading: Raw) -> list[torch.Tensor]:
    """Not by `new_empty`, whose result PyTorch takes to be a constant if the tensor is one."""
    return [torch.empty((*leading, *x.shape), dtype=x.dtype, device=x.device) for x in tensors]


torch.library.register_fake(START, _like, lib=_library)
torch.library.register_fake(
    END, lambda carried, _, rows, limit, room: _like(carried) + _like(rows, room), lib=_library
)


def is_trip(node: fx.Node) -> bool:
    """Whether it is the number of a loop's trip, whose range needs no check."""
    return node.target is operator.getitem and node.args[0].target is START and node.args[1] == 0


def extract_loops(graph: fx.Graph) -> bool:
    """In a functional graph, from the innermost out. Returns whether there were any."""
    if not graph.find_nodes(op="call_function", target=START):
        return False
    prune(graph)
    for end in graph.find_nodes(op="call_function", target=END):
        _extract(graph, end)
        prune(graph)
    if left := graph.find_nodes(op="call_function", target=START):
        raise NotRolled(f"a value from within it is used after it, {origin(left[0])}")
    return True


def _extract(graph: fx.Graph, end: fx.Node) -> None:
    carried, following, rows, limit, room = end.args
    start = carried[0].args[0]
    if start.target is not START or any(node.args[0] is not start for node in carried):
        raise NotRolled("it is in a branch whose other side has a loop too")
    inside: set[fx.Node] = {start}
    for node in graph.nodes:
        reads = node is not end and node.op != "output" and not inside.isdisjoint(node.all_input_nodes)
        inside |= {node} if reads or (start < node < end and is_random(node)) else set()
    # What the model asserts within the loop has become an output. It must hold on every trip.
    checks = [node for node in graph.output_node().args[0] if node in inside]
    if any(val(node).dtype is not torch.bool or val(node).ndim for node in checks):
        raise NotRolled("a value from within it is used after it")
    for node in ancestors(checks, inside.__contains__) + ancestors(checks) if checks else ():
        if node > end and node not in inside:  # such as a constant that only the check reads
            end.prepend(node)
    steps = [
        node for node in ancestors([*following, *rows, *checks], lambda n: n not in inside) if node in inside
    ]
    with graph.inserting_before(end):
        add = functools.partial(emit, graph, end)
        stacks = [add(aten.zeros.default, [room, *_sizes(end, row)], dtype=val(row).dtype) for row in rows]
        holds = [add(aten.ones.default, [], dtype=torch.bool) for _ in checks]
        initial = [*start.args[0], *stacks, *holds]
        read = [*(n for node in steps for n in node.all_input_nodes if node is not start), *following, *rows]
        operands = [
            limit,
            *(n for n in dict.fromkeys(read) if n not in inside and n is not limit and not _is_graph(n)),
        ]
        test, body = _test(end, initial, operands), _body(end, steps, initial, operands, checks)
        parts = [attach(graph, name, part) for name, part in (("loop_test", test), ("loop_body", body))]
        loop = graph.call_function(
            torch.ops.higher_order.while_loop, (*parts, tuple(initial), tuple(operands))
        )
        meta.inherit(loop, end, (*val(end), *val(holds)))
        results = [add(operator.getitem, loop, index) for index in range(len(initial))]
    for user in list(end.users):
        user.replace_all_uses_with(results[user.args[1]])
    for check, result in zip(checks, results[len(initial) - len(checks) :]):
        graph.output_node().replace_input_with(check, result)


def _is_graph(node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute(node), fx.GraphModule)


def _sizes(end: fx.Node, row: fx.Node) -> list[Raw]:
    """The shape of a row, read from outside the loop."""
    graph, found = end.graph, []
    for size in val(row).shape:
        if isinstance(size, torch.SymInt):
            size = _size_node(graph, end, size)
        found.append(size)
    return found


def _size_node(graph: fx.Graph, end: fx.Node, size: torch.SymInt) -> fx.Node:
    start = end.args[0][0].args[0]
    inside = {start}
    for node in graph.nodes:
        if node is end:
            break
        if not inside.isdisjoint(node.all_input_nodes):
            inside.add(node)
        elif isinstance(val(node), torch.SymInt) and expression_of(val(node)) == expression_of(size):
            return node
        elif isinstance(val(node), torch.Tensor) and expression_of(size) in (
            sizes := [*map(expression_of, val(node).shape)]
        ):
            return emit_shape(graph, node)[sizes.index(expression_of(size))]
    raise NotRolled(f"the size {size} of what it appends is known only within it")


def _with_inputs(values: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    graph = fx.Graph()
    inputs = [graph.placeholder(f"input_{index}") for index in range(len(values))]
    for made, node in zip(inputs, values):
        meta.VAL.set(made, val(node))
    return graph, inputs


def _test(end: fx.Node, initial: list[fx.Node], operands: list[fx.Node]) -> fx.GraphModule:
    """A loop that only counts reads no value of the GPU's, so the host need not wait for any."""
    graph, inputs = _with_inputs([*initial, *operands])
    going = emit(graph, end, aten.lt.Tensor, inputs[0], inputs[len(initial)])
    codes = ancestors([initial[1], end.args[1][1]])
    if any(
        node.op == "placeholder" or (called(node) == "scalar_tensor" and node.args[0] != 0) for node in codes
    ):
        going = emit(
            graph, end, aten.logical_and.default, going, emit(graph, end, aten.eq.Scalar, inputs[1], 0)
        )
    graph.output(going)
    return new_module({}, graph)


def _body(
    end: fx.Node, steps: list[fx.Node], initial: list[fx.Node], operands: list[fx.Node], checks: list[fx.Node]
) -> fx.GraphModule:
    (carried, following, rows, *_), (graph, inputs) = end.args, _with_inputs([*initial, *operands])
    start, members = carried[0].args[0], dict[str, fx.GraphModule]()
    copies = dict(zip(operands, inputs[len(initial) :])) | {
        user: inputs[user.args[1]] for user in start.users
    }

    def read(node: fx.Node) -> fx.Node:
        if node not in copies:  # the graph of an inner loop
            members[node.target], copies[node] = attribute(node), graph.node_copy(node)
        return copies[node]

    for node in (node for node in steps if node not in copies and node is not start):
        shapes = [size for x in _tensors(val(node)) for size in x.shape]
        if any(from_data(expression_of(size)) for size in shapes) or any(
            x.is_complex() or x.dtype is torch.float64 for x in _tensors(val(node))
        ):
            raise NotRolled(
                f"{op_name(node)} gives float64 or complex numbers, or another shape on each trip, "
                f"{origin(node)}"
            )
        copies[node] = _by_tensor_index(graph, node, read) or graph.node_copy(node, read)
    add, extra = functools.partial(emit, graph, end), iter(inputs[len(carried) :])
    results = [add(aten.clone.default, read(node)) for node in following]
    results += [add(APPEND, next(extra), inputs[0], read(row)) for row in rows]
    graph.output((*results, *(add(aten.logical_and.default, next(extra), read(check)) for check in checks)))
    return new_module(members, graph)


def _tensors(value: Raw) -> list[torch.Tensor]:
    return [
        x for x in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(x, torch.Tensor)
    ]


def _by_tensor_index(graph: fx.Graph, node: fx.Node, read: Raw) -> fx.Node | None:
    """`x[t]` and `x[t : t + 2]` as a gather or a scatter: a slice cannot move with a trip's number."""
    name = called(node)
    if name not in ("select", "slice", "narrow", "select_scatter", "slice_scatter"):
        return None
    given = arguments(node)
    first = given.get("index", given.get("start"))
    if not isinstance(val(first), SYMBOLIC) or not from_data(expression_of(val(first))):
        return None
    add, x, dim = (
        functools.partial(emit, graph, node),
        read(node.args[0]),
        given["dim"] % val(node.args[0]).ndim,
    )
    part = node.args[1] if "scatter" in name else node
    count = 1 if name.startswith("select") else val(part).shape[dim]
    if not isinstance(count, int):
        raise NotRolled(f"the length of a slice that moves must be fixed, {origin(node)}")
    place = add(aten.scalar_tensor.default, read(first), dtype=torch.int64)
    wrapped = add(aten.add.Tensor, place, emit_shape(graph, x)[dim])
    place = add(aten.where.self, add(aten.lt.Scalar, place, 0), wrapped, place)
    step = given.get("step", 1)
    places = add(aten.add.Tensor, add(aten.arange.start_step, 0, count * step, step), place)
    if "scatter" in name:
        source = add(aten.unsqueeze.default, read(part), dim) if name == "select_scatter" else read(part)
        return add(
            aten.index_copy.default, x, dim, places, add(aten._to_copy.default, source, dtype=val(x).dtype)
        )
    picked = add(aten.index_select.default, x, dim, places)
    return add(aten.select.int, picked, dim, 0) if name == "select" else picked
