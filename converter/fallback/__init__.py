"""From a graph to a program's steps: one engine, or with `fallback=` engines and PyTorch pieces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..building import Piece
from ..building.budget import build_engines
from ..capture.guards import Guards
from ..errors import warn
from ..lowering import Failure
from ..module import torch_piece
from ..program import Engine, TorchPiece
from ..report import Fallback
from ..sizes import Range
from ..spec import Options
from ..support import Support
from ..text import plural
from .partition import Plan, partition


@dataclass(frozen=True)
class Built:
    steps: tuple[Engine | TorchPiece, ...]
    #: The user's dynamic axes, and the sizes from data that engines take.
    axes: dict[str, Range]
    #: Fields of the report.
    facts: dict[str, Any]


def build_steps(whole: Piece, model: nn.Module, options: Options, guards: Guards) -> Built:
    plan = None if options.fallback is None else partition(whole, model, options, guards)
    if plan is None:
        fitted = build_engines(whole, [whole], options, guards)
        return Built(tuple(fitted.engines), guards.axes, fitted.facts)
    # The PyTorch pieces go first: they are quick, and can fail.
    steps: dict[int, Engine | TorchPiece] = {}
    fallbacks = []
    for index, cut in enumerate(plan.cuts):
        if not cut.stage.in_engine:
            steps[index] = torch_piece.encode(cut.piece.graph, cut.piece.inputs, cut.piece.outputs)
            kept = [Failure(node, plan.reasons[node]) for node in cut.stage.nodes if plan.reasons[node]]
            fallbacks.append(Fallback(index, Support.of(kept).unsupported))
    pieces = {index: cut.piece for index, cut in enumerate(plan.cuts) if cut.stage.in_engine}
    between = max(cut.reserved for cut in plan.cuts)
    fitted = build_engines(whole, list(pieces.values()), options, plan.guards, between)
    steps.update(zip(pieces, fitted.engines))
    facts = {**fitted.facts, "fallbacks": tuple(fallbacks)}
    _announce(plan)
    return Built(tuple(steps[index] for index in sorted(steps)), plan.guards.axes, facts)


def _announce(plan: Plan) -> None:
    """What the user named needs no warning, unless it leaves no engine."""
    engines = sum(cut.stage.in_engine for cut in plan.cuts)
    failed = Support.of(Failure(node, "") for node in plan.reasons if node in plan.failed).unsupported
    names = list(dict.fromkeys(op.op for op in failed))
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
    if not engines:
        message = "The whole model stays in PyTorch: no part of it is worth an engine."
    elif failed:
        message = f"{listed} will run in PyTorch, beside {plural(engines, 'engine')}."
    else:
        return
    warn(f"{message} The report lists each PyTorch piece.")
