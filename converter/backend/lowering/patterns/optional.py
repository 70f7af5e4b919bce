"""The forms that only make an engine faster. If TensorRT fails on one, conversion tries again without."""

from __future__ import annotations

import math

from torch import fx

from ....core.options import Options
from ....ir.graph import arguments, statically_known, val
from ....ir.traits import Access, has_many_scores, traits
from .conditionals import skippable


def optional_forms(graph: fx.Graph, options: Options) -> list[str]:
    """Those that this graph may be lowered to, by name."""
    forms = {
        "TensorRT's attention layer": options.attention_layer and any(map(_may_take_layer, graph.nodes)),
        "conditionals for its branches": bool(skippable(graph, options)),
    }
    return [name for name, used in forms.items() if used]


def _may_take_layer(node: fx.Node) -> bool:
    if traits(node).access is not Access.ATTENTION:
        return False
    single = statically_known(math.prod(val(node.args[1]).shape[:-2]) == 1)
    return (arguments(node)["is_causal"] or single) and has_many_scores(
        *(val(x).shape[-2] for x in node.args[:2])
    )
