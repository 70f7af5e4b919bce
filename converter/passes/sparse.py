"""Products with sparse matrices, of which TensorRT has none."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from ..capture import Capture
from ..core.options import Options
from ..ir import meta
from ..ir.graph import (
    arguments,
    attribute,
    called,
    copy_module,
    emit_constant,
    fake_mode,
    finish,
    is_constant,
    origin,
    val,
)
from ..ir.transforms.subgraph import splice, trace_function

#: A fixed matrix of up to this many elements, or with this share of them set, is stored whole.
_MOST_DENSE, _DENSE_SHARE = 2**22, 0.05
_PRODUCTS = ("mm", "matmul", "mv", "_sparse_mm")
_SUMS = ("addmm", "_sparse_addmm")
_SAME_MATRIX = (
    "coalesce",
    "_coalesce",
    "detach",
    "alias",
    "clone",
    "to_sparse_csr",
    "_to_sparse_csr",
    "_to_copy",
)
_BUILT = ("sparse_coo_tensor", "_sparse_coo_tensor_with_dims_and_tensors", "_sparse_coo_tensor_unsafe")


def sparse_as_dense(captured: Capture, options: Options) -> Capture:
    """Whatever else reads a sparse tensor is left, for lowering to refuse."""
    if not any(map(_is_sparse, captured.graph.graph.nodes)):
        return captured
    module = copy_module(captured.graph)
    for node in list(module.graph.nodes):
        if called(node) in (*_PRODUCTS, *_SUMS) and not _is_sparse(node):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(_product(node) or node)
    return dataclasses.replace(captured, graph=finish(module))


def _is_sparse(node: fx.Node) -> bool:
    return getattr(val(node), "layout", torch.strided) is not torch.strided


def _stored(node: fx.Node) -> tuple[list[fx.Node], bool] | None:
    """The whole matrix, or its indices and values, and whether they are those of its transpose."""
    if val(node).ndim != 2:
        return None
    if is_constant(node):
        matrix = attribute(node).detach().to_sparse_coo().coalesce()
        small = matrix.numel() <= max(_MOST_DENSE, len(matrix.values()) / _DENSE_SHARE)
        parts = [matrix.to_dense()] if small or matrix.dense_dim() else [matrix.indices(), matrix.values()]
        return [emit_constant(node.graph, f"{node.name}_part", part) for part in parts], False
    if called(node) in _BUILT and val(node).dense_dim() == 0:
        return [arguments(node)[name] for name in ("indices", "values")], False
    turned = called(node) in ("t", "numpy_T", "mT") or (
        called(node) == "transpose" and (node.args[1] - node.args[2]) % 2
    )
    if (turned or called(node) in _SAME_MATRIX) and _is_sparse(source := node.args[0]):
        found = _stored(source)
        return found and (found[0], found[1] != bool(turned))
    return None


def _product(node: fx.Node) -> fx.Node | None:
    added = [node.args[0]] if called(node) in _SUMS else []
    a, b, *reduction = node.args[len(added) :]
    if _is_sparse(a) == _is_sparse(b) or any(map(_is_sparse, added)) or reduction not in ([], ["sum"]):
        return None
    sparse, dense = (a, b) if _is_sparse(a) else (b, a)
    if (found := _stored(sparse)) is None:
        return None
    parts, turned = found[0], found[1] != (sparse is b)
    # The dense operand's axis that is summed, and the length that it has afterwards.
    axis, length = max(val(dense).ndim - 1 - (sparse is a), 0), val(sparse).shape[sparse is b]

    def traced(x: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
        if len(parts) == 1:
            matrix = rest[0].to(x.dtype).T if turned else rest[0].to(x.dtype)
            y = matrix @ x if sparse is a else x @ matrix.T
        else:
            x, (indices, values) = x.movedim(axis, 0), rest[:2]
            terms = x.index_select(0, indices[int(not turned)]) * values.to(x.dtype).reshape(
                -1, *[1] * (x.ndim - 1)
            )
            y = x.new_zeros(length, *x.shape[1:]).index_add(0, indices[int(turned)], terms).movedim(0, axis)
        if added:
            y = y * node.kwargs.get("alpha", 1)
            y = y + rest[-1] * beta if (beta := node.kwargs.get("beta", 1)) else y
        return [y]

    inputs = [dense, *parts, *added]
    part = trace_function(traced, val(inputs), fake_mode(node.graph))
    for call in part.nodes:
        meta.reset(call, origin(node), val(call))
    return splice(node.graph, part, inputs)[0]
