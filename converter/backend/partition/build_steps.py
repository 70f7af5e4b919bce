"""From a partitioned graph to a program's steps: engines and PyTorch pieces."""

from __future__ import annotations

import dataclasses
import os

from ...core.errors import warn
from ...core.options import Options
from ...core.program import Engine, TorchPiece
from ...core.report import Fallback
from ...core.text import plural
from ...runtime.torch import fallback
from ..budget.activations import build_within_budget
from ..building.engine import Built, Piece, build_engine
from ..lowering import Failure
from ..support import Support
from .partitioner import Partition


def build_steps(whole: Piece, parts: Partition, options: Options) -> Built:
    # The PyTorch pieces go first: they are quick, and can fail.
    steps: dict[int, Engine | TorchPiece] = {}
    pieces: dict[int, Piece] = {}
    for index, subgraph in enumerate(parts.subgraphs):
        piece = subgraph.piece
        if subgraph.segment.in_engine:
            pieces[index] = piece
        else:
            steps[index] = fallback.encode(piece.graph, piece.inputs, piece.outputs)
    if options.memory_budget is None:
        built = Built(
            tuple(build_engine(p, options, parts.guards) for p in pieces.values()), parts.guards.axes
        )
    else:
        between = max(subgraph.reserved for subgraph in parts.subgraphs)
        built = build_within_budget(whole, list(pieces.values()), options, parts.guards, between)
    steps.update(zip(pieces, built.steps))
    _announce(parts)
    return dataclasses.replace(
        built, steps=tuple(steps[index] for index in sorted(steps)), fallbacks=left_in_pytorch(parts)
    )


def left_in_pytorch(parts: Partition) -> tuple[Fallback, ...]:
    found = []
    for index, segment in enumerate(subgraph.segment for subgraph in parts.subgraphs):
        if not segment.in_engine:
            kept = [Failure(node, parts.reasons[node]) for node in segment.nodes if parts.reasons[node]]
            # The report is saved and shared, so it must not hold this machine's folders.
            ops = [
                dataclasses.replace(op, file=os.path.basename(op.file)) for op in Support.of(kept).unsupported
            ]
            found.append(Fallback(index, tuple(ops)))
    return tuple(found)


def _announce(parts: Partition) -> None:
    """What the user named needs no warning, unless it leaves no engine."""
    engines = sum(subgraph.segment.in_engine for subgraph in parts.subgraphs)
    failed = Support.of(Failure(node, "") for node in parts.reasons if node in parts.failed).unsupported
    names = list(dict.fromkeys(op.op for op in failed))
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
    if not engines:
        message = "The whole model stays in PyTorch: no part of it is worth an engine."
    elif failed:
        message = f"{listed} will run in PyTorch, beside {plural(engines, 'engine')}."
    else:
        return
    warn(f"{message} The report lists each PyTorch piece.")
