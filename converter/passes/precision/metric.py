"""The user's own measure of how far a result is from the original's."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...core.aliases import Json
from ...core.errors import InputError
from ...core.options import Metric
from ...ir.calling import structure


def by_metric(
    metric: Metric, tree: Json, got: Mapping[str, torch.Tensor], want: Mapping[str, torch.Tensor]
) -> float:
    """`metric` gets both results as the model returns them, which `tree` describes."""
    results = [structure.build(tree, tensors) for tensors in (got, want)]
    found = metric(*(result[0] if tree.get("assigns") else result for result in results))
    try:
        return float(found)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"metric= must return one number, and it gave a {type(found).__name__}.") from None
