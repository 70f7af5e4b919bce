"""Finds where a model asks for fp32 itself: from `x.float()` up to the cast back.

With fp32 weights neither cast does anything, so both are dropped. In half precision they prevent an overflow.
Any such cast can end a stretch, and any can start one unless it was seen to take its dtype from a tensor.
"""

from __future__ import annotations

import bisect
import dis
import functools
import types
from collections.abc import Collection

import torch
from torch import fx

from ...ir import meta
from ...ir.graph import called, floats, origin, val
from ...ir.traits import Family, in_family

#: In place of a module: the stretch may end in any.
_ANYWHERE = None
#: The instructions from a call's last argument on. The constant is the names of its keywords.
_CALLING = ("CALL", "PRECALL", "KW_NAMES", "LOAD_CONST", "EXTENDED_ARG")


class DtypeReads:
    """Follows what `x.dtype` gives, which is the very object `torch.float32`, to the call that takes it."""

    def __init__(self) -> None:
        #: Instructions that have read a tensor's dtype, and the variables that it went into.
        self._sources: set[tuple[types.CodeType, int | str]] = set()

    def note(self, frame: types.FrameType) -> None:
        steps, at = _instructions(frame.f_code), _position(frame)
        self._sources.add((frame.f_code, at))
        if (store := steps[at + 1]).opname.startswith("STORE_FAST"):
            self._sources.add((frame.f_code, _variables(store)[0]))

    def passed_by(self, frame: types.FrameType) -> bool:
        """Whether the last argument of the call that `frame` is making is such a dtype."""
        steps, at = _instructions(frame.f_code), _position(frame)
        while at and steps[at].opname.startswith(_CALLING):
            at -= 1
        source = _variables(steps[at])[-1] if "LOAD_FAST" in steps[at].opname else at
        return (frame.f_code, source) in self._sources


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _position(frame: types.FrameType) -> int:
    return bisect.bisect(_instructions(frame.f_code), frame.f_lasti, key=lambda step: step.offset) - 1


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def mark_widened(graph: fx.Graph, back: Collection[fx.Node]) -> None:
    """Mark the nodes between two casts. After a cast that can be one back, only in that cast's module."""
    casts = {node for node in graph.nodes if called(node) in ("to", "type_as") and _stays_fp32(node)}
    #: For each node in a stretch, the modules in which that may end.
    opened: dict[fx.Node, set[str | None]] = {}
    for node in graph.nodes if casts else ():
        sources = (x for x in node.all_input_nodes if not (x in casts and _reads_the_original(node, x)))
        before = set().union(*(opened.get(source, ()) for source in sources))
        if node in casts:
            if node not in back and len(node.all_input_nodes) == 1:  # or it is `type_as(x)` or `to(x)`
                module = origin(node).module
                opened[node] = {module if before & {_ANYWHERE, module} else _ANYWHERE}
        # Half-precision weights could not take an fp32 input, so no such stretch holds a layer.
        elif before and not in_family(node, Family.LEARNED) and floats(val(node)):
            opened[node] = before

    closed: dict[fx.Node, set[str | None]] = {}
    for node in reversed(graph.nodes):
        if node in casts:
            closed[node] = {_ANYWHERE, origin(node).module}
        elif node in opened:
            closed[node] = set().union(*(closed.get(user, ()) for user in node.users))
            if opened[node] & closed[node]:
                meta.WIDENED.set(node, True)


def _reads_the_original(user: fx.Node, cast: fx.Node) -> bool:
    """A cast that does nothing returns the very tensor, so its caller's later uses follow it in the graph.

    In `x + attend(norm(x))`, the `x.float()` inside `norm` is for the norm, and not for the sum.
    """

    def inside(node: fx.Node) -> bool:
        return f"{origin(node).module}.".startswith(f"{origin(cast).module}.".lstrip("."))

    return not inside(user) and any(map(inside, cast.users))


def _stays_fp32(cast: fx.Node) -> bool:
    return val(cast).dtype is val(cast.args[0]).dtype is torch.float32
