"""What a trace tells of recorded calls: whether their dtypes may differ, and which numbers are sizes."""

from __future__ import annotations

import torch

from ..core.errors import InputError
from ..core.text import dtype_name
from ..ir.compat import private
from ..ir.graph import val
from ..ir.symbolic.shape_env import expression_of
from .inputs.call_kind import CallKind
from .inputs.spec import Inputs
from .result import Capture


def require_promotion(calls: CallKind, inputs: Inputs) -> None:
    for name, tree in inputs.calling.tensor_trees().items():
        if len(dtypes := calls.types[name]) > 1 and "number" not in tree and "promotes" not in tree:
            raise InputError(
                f"The recorded calls give {name!r} as {' and as '.join(sorted(map(dtype_name, dtypes)))}, "
                "and the model may compute otherwise for each. Cast it before the call, or convert each kind "
                "by itself."
            )


def no_sizes(captured: Capture) -> set[str]:
    """The recorded integers that were traced as sizes, although no shape depends on them."""
    inputs, graph = captured.inputs, captured.graph.graph
    found = set()
    for name, node in zip(inputs.tensors, graph.find_nodes(op="placeholder")):
        if inputs.calling.tensor_trees().get(name, {}).get("number") == "size":
            own = expression_of(val(node).shape[0]).free_symbols
            shaped = (val(other) for other in graph.nodes if other is not node and other.op != "output")
            sizes = (size for x in private.tree_leaves([*shaped]) if torch.is_tensor(x) for size in x.shape)
            found |= (
                {name} if all(own.isdisjoint(expression_of(size).free_symbols) for size in sizes) else set()
            )
    return found
