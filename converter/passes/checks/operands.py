"""Checks the operands on which PyTorch raises, and for which TensorRT would make something up."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from ...capture import Capture
from ...core.options import Options
from ...ir import meta
from ...ir.analysis.intervals import Intervals
from ...ir.analysis.values import ancestors
from ...ir.graph import SYMBOLIC, arguments, called, op_name, origin, val
from ...ir.traits import Family, has_many_scores, in_family
from ...ir.transforms.loop_bodies import loops_in
from .assumptions import Assumptions, emit_plain

aten = torch.ops.aten

_WRITING = "scatter scatter_add scatter_reduce index_add index_copy index_reduce index_fill index_put put"
_ALONG_DIM = f"index_select gather take_along_dim {_WRITING}".split()
_FROM_THE_END = ("index", "index_put", "index_fill", "take", "put", "take_along_dim")
#: Each raises where its variant gives an `info` that is not zero.
_WITH_INFO = {
    **dict.fromkeys(("linalg_inv", "inverse"), aten.linalg_inv_ex.default),
    **dict.fromkeys(("linalg_cholesky", "cholesky"), aten.linalg_cholesky_ex.default),
    "linalg_solve": aten.linalg_solve_ex.default,
    "linalg_lu_factor": aten.linalg_lu_factor_ex.default,
}


@dataclass(frozen=True)
class _Index:
    positions: fx.Node
    #: A number, or the tensor and the axis that have the length. Without an axis it is all of the tensor.
    length: int | tuple[fx.Node, int | None]
    #: A value that stands for no position.
    ignored: int | None = None


def check_operands(captured: Capture, options: Options) -> Capture:
    _check_graph(checks := Assumptions(captured))
    return checks.result()


def _check_graph(checks: Assumptions) -> None:
    graph, intervals, seen = checks.module.graph, Intervals(), set[object]()
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        with graph.inserting_before(node):
            for index in _indices(node):
                _check_index(checks, intervals, node, index, seen)
            _check_divisor(checks, intervals, node)
            _check_matrix(checks, node)
    for loop in loops_in(graph):
        with checks.within(loop) as inner:
            _check_graph(inner)


def _indices(node: fx.Node) -> Iterator[_Index]:
    name = called(node).removeprefix("_")
    if name in ("index", "index_put"):
        axis = 0
        for index in node.args[1]:
            is_mask = index is not None and val(index).dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield _Index(index, (node.args[0], axis))
            axis += val(index).ndim if is_mask else 1
    elif name in ("embedding", "embedding_bag"):
        yield _Index(node.args[1], (node.args[0], 0))
    elif name in ("take", "put"):
        yield _Index(node.args[1], (node.args[0], None))
    elif name.startswith("max_unpool") and all(isinstance(size, int) for size in node.args[2]):
        yield _Index(node.args[1], math.prod(node.args[2]))
    elif name in _ALONG_DIM:
        given = arguments(node)
        dim = given["dim"] if val(node.args[0]).ndim else None
        yield _Index(given.get("index", given.get("indices")), (node.args[0], dim))
    elif name == "one_hot" and isinstance(classes := arguments(node)["num_classes"], int) and classes > 0:
        yield _Index(node.args[0], classes)
    elif name.startswith(("nll_loss", "cross_entropy")) and not val(node.args[1]).is_floating_point():
        axis = min(val(node.args[0]).ndim - 1, 1)
        yield _Index(node.args[1], (node.args[0], axis), arguments(node)["ignore_index"])


def _check_index(checks: Assumptions, of: Intervals, node: fx.Node, index: _Index, seen: set[object]) -> None:
    positions, call = index.positions, functools.partial(emit_plain, node)
    if isinstance(index.length, int):
        size = length = index.length
    else:
        source, axis = index.length
        size = length = val(source).numel() if axis is None else val(source).shape[axis]
    from_the_end = called(node) in _FROM_THE_END
    if of(positions).within(-size if from_the_end else 0, size - 1) or _is_a_table_of_sizes(positions):
        return
    if isinstance(size, SYMBOLIC):
        length = (
            call(aten.sym_numel.default, source) if axis is None else call(aten.sym_size.int, source, axis)
        )
    lowest = (-length if isinstance(length, int) else call(operator.neg, length)) if from_the_end else 0
    wide = (
        positions
        if val(positions).dtype is torch.int64
        else call(aten._to_copy.default, positions, dtype=torch.int64)
    )
    outside = call(
        aten.logical_or.default, call(aten.lt.Scalar, wide, lowest), call(aten.ge.Scalar, wide, length)
    )
    if index.ignored is not None:
        outside = call(aten.logical_and.default, outside, call(aten.ne.Scalar, wide, index.ignored))
    if (key := (positions, str(size), from_the_end, meta.TAKEN.get(node))) not in seen:
        seen.add(key)
        among = f" for a length of {size}" if isinstance(size, int) else ""
        checks.add(outside, f"An index of {op_name(node)} is out of range{among}, {origin(node)}", node)
    if called(node) in _WRITING.split():  # or the engine might write outside its tensor
        safe = call(aten.masked_fill.Scalar, positions, outside, 0)
        place = 1 if called(node) in ("index_put", "put") else 2
        node.update_arg(place, fx.map_arg(node.args[place], lambda n: safe if n is positions else n))


def _is_a_table_of_sizes(positions: fx.Node) -> bool:
    """Such as T5's buckets for each pair of tokens, which a check would force into memory.

    They are the same on every call of one shape, and verification runs PyTorch at both ends of the range.
    """
    shape = val(positions).shape
    if len(shape) < 2 or not has_many_scores(*shape[-2:]):
        return False
    sources = ancestors([positions], lambda node: isinstance(val(node), SYMBOLIC))
    return not any(node.op == "placeholder" for node in sources)


def _check_divisor(checks: Assumptions, of: Intervals, node: fx.Node) -> None:
    if not in_family(node, Family.DIVIDES) or val(node).is_floating_point() or val(node).is_complex():
        return
    divisor = node.args[1]
    if (
        isinstance(divisor, fx.Node)
        and isinstance(val(divisor), torch.Tensor)
        and not of(divisor).excludes_zero()
    ):
        zero = emit_plain(node, aten.eq.Scalar, divisor, 0)
        checks.add(zero, f"An integer is divided by zero in {op_name(node)}, {origin(node)}", node)
        node.update_arg(1, emit_plain(node, aten.masked_fill.Scalar, divisor, zero, 1))


def _check_matrix(checks: Assumptions, node: fx.Node) -> None:
    call = functools.partial(emit_plain, node)
    if called(node) in _WITH_INFO:
        options = {name: value for name, value in arguments(node).items() if isinstance(value, bool)}
        operands = [arg for arg in node.args if isinstance(arg, fx.Node)]
        variant = call(_WITH_INFO[called(node)], *operands, **options)
        node.replace_all_uses_with(
            call(operator.getitem, variant, 0) if torch.is_tensor(val(node)) else variant
        )
    elif node.target in _WITH_INFO.values() and node.kwargs.get("check_errors"):
        variant = call(node.target, *node.args, **{**node.kwargs, "check_errors": False})
        node.replace_all_uses_with(variant)
    else:
        return
    info = call(operator.getitem, variant, len(val(variant)) - 1)
    problem = "not positive definite" if "cholesky" in called(node) else "singular"
    checks.add(
        call(aten.ne.Scalar, info, 0), f"A matrix of {op_name(node)} is {problem}, {origin(node)}", node
    )
