"""Merges the frame states of two arms: finds the tensors and numbers that differ, and makes each pair one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from ...core.aliases import Raw
from ...core.errors import Unsupported
from ...ir.analysis.layout_dependence import Layouts, Sharing, contiguity
from ...ir.graph import SYMBOLIC, val
from ...ir.meta import Origin
from ...ir.symbolic.shape_env import ShapeOracle, expression_of, from_data
from ...ir.transforms.checkpoint import Tape
from ..effects.frame_state import FrameState
from .if_conversion import IfConversion, Tracing
from .terms import Arm, Terms


@dataclass
class Path:
    """One arm of a fork, as it was traced."""

    arm: Arm
    state: FrameState
    nodes: list[fx.Node]
    #: For each leaf of the arrival, its node if it is a traced tensor.
    ends: list[fx.Node | None]
    assumed: list[sympy.Basic]


class _Lenient(ShapeOracle):
    """Answers questions while an arm is read into terms, and records no guards.

    What its operators require is found again when they are added to the merged graph.
    """

    def require(self, condition: sympy.Basic, fails: bool) -> None:
        self.assumed.append(condition)


def differences(first: FrameState, second: FrameState, at_end: bool) -> list[int]:
    """The indices of the leaves that differ between two frame states.

    Plain Python numbers may differ only at the end of the model, where they become tensors. Earlier, the code
    that follows could treat them in ways that no graph can.
    """
    if first.form != second.form:
        raise Unsupported("its sides return different things")
    found = []
    for index, (a, b) in enumerate(zip(first.leaves, second.leaves)):
        if a is b:
            continue
        if not isinstance(a, torch.Tensor):
            if _is_integer(a) == _is_integer(b) and (
                expression_of(a) == expression_of(b) or repr(a) == repr(b)
            ):
                continue
            sizes = _is_integer(a) and _is_integer(b) and torch.SymInt in (type(a), type(b))
            if not sizes and not at_end:
                raise Unsupported("its sides return different numbers")
        found.append(index)
    return found


def _is_integer(number: object) -> bool:
    return isinstance(number, (int, torch.SymInt))


def merge(
    tracing: Tracing,
    tape: Tape,
    layouts: Layouts,
    paths: tuple[Path, Path],
    changed: Sequence[int],
    place: Origin,
) -> dict[int, Raw]:
    """The joined value of each leaf that has `changed`."""
    first, second = (path.state.leaves for path in paths)
    same: dict[tuple[int, int], int] = {}
    unique = [i for i in changed if same.setdefault((id(first[i]), id(second[i])), i) == i]
    tensors = [index for index in unique if isinstance(first[index], torch.Tensor)]
    numbers = [index for index in unique if index not in tensors]
    terms, ends = Terms(tape), []
    for path in paths:
        ends.append([path.ends[i] or tape.tracer.create_arg(path.state.leaves[i]) for i in tensors])
        lenient = _Lenient(tape.fake_mode.shape_env)
        lenient.assumed = list(path.assumed)
        with lenient.answering():
            terms.read(path.arm, path.nodes, ends[-1])
    pairs = list(zip(paths[0].arm.results, paths[1].arm.results))
    pairs += [(expression_of(first[index]), expression_of(second[index])) for index in numbers]
    made = IfConversion(tracing, terms, (paths[0].arm, paths[1].arm), place).results(pairs)
    for path, nodes in zip(paths, ends):
        _note_sharing(tracing, layouts, path, dict(zip(made, nodes)))
    for index, leaf in enumerate(second):
        if isinstance(leaf, SYMBOLIC) and leaf is not first[index] and index not in changed:
            tape.renew(leaf)
    joined = dict(zip(tensors + numbers, made))
    return {index: joined[same[id(first[index]), id(second[index])]] for index in changed}


def _note_sharing(
    tracing: Tracing, layouts: Layouts, path: Path, results: dict[torch.Tensor, fx.Node]
) -> None:
    """Record which memory an arm's results shared with other tensors, and whether they were contiguous.

    Merged results are fresh and contiguous. A later write in place must be checked against what was so in the
    arm.
    """
    sharing, region = Sharing(path.nodes, (), layouts.links), tracing.region().given(path.arm.condition)
    for tensor, node in results.items():
        owners = sharing.reach(sharing.owner(node))
        older = [val(owner) for owner in owners if owner not in sharing.position and val(owner) is not None]
        others = [
            other for other in results if other is not tensor and sharing.owner(results[other]) in owners
        ]
        layouts.links += [(tensor, other) for other in older + others]
        if isinstance(value := val(node), torch.Tensor):
            contiguous = contiguity(value)
            layouts.changed |= not from_data(contiguous) and not region.decide(contiguous)
