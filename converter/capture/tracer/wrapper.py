"""The module that is traced: the user's model, watched, with tensors in and tensors out."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import constrain_range

from ...core.aliases import Json
from ...core.text import unique
from ...ir import meta
from ...ir.calling import structure
from ...ir.compat import patches, private
from ...ir.graph import SYMBOLIC
from ...ir.guards import Guards
from ...ir.meta import Origin
from ..branches.explorer import PathExplorer
from ..effects.abstract_value import AbstractValue, Site
from ..effects.call_invariance import Calls
from ..effects.side_effects import Effects, call, undoing
from ..inputs.spec import Inputs
from ..loops import scans  # noqa: F401 (it registers its substitutes)
from ..loops.plans import Loops
from ..loops.rolling import rolling
from ..normalize.runtime_asserts import Places, assumed_at
from .function_mode import Retrace, TracingMode
from .python_reads import Questions
from .transforms import traced_below
from .weight_values import WeightValues, weights


@dataclass(frozen=True)
class Aids:
    """What a trace is given because one without it fell short."""

    #: Builtins are patched in these.
    files: frozenset[str] = frozenset()
    #: Whether Python may read values. Those that follow from the weights are known; on others it forks.
    values: bool = False
    #: Whether a number that Python needs is followed through each of its values, if they are few.
    counting: bool = False
    #: Where the text of a size is used, so that it must have the real digits.
    texts: frozenset[Site] = frozenset()
    #: The lines at which `is_contiguous` is to be false, to see whether that changes anything.
    not_contiguous: frozenset[Origin] = frozenset()
    loops: Loops = dataclasses.field(default_factory=Loops)


@dataclass
class _Findings:
    inputs: Inputs
    guards: Guards
    #: The real weights, if Python may read them.
    weights: dict[str, torch.Tensor] | None
    questions: Questions
    #: By the name of an input, the lines that ask whether it is contiguous.
    asks_layout: dict[str, list[Origin]] = dataclasses.field(default_factory=dict)
    inputs_by_node: dict[Any, str] = dataclasses.field(default_factory=dict)
    weights_read: set[str] = dataclasses.field(default_factory=set)
    assumed: Places = dataclasses.field(default_factory=dict)
    outputs: list[str] = dataclasses.field(default_factory=list)
    effects: Effects = dataclasses.field(default_factory=Effects)
    #: If the model is `Calls`, the calls and the claims of its proof.
    calls: tuple[list[Any], list[Any]] = ([], [])

    def texts_used(self) -> set[Site]:
        return {site for site, reader in self.questions.texts.items() if reader.reads or reader.asked}


class Wrapper(nn.Module):
    """The model with tensors in and tensors out, so that the tracer meets none of the user's classes."""

    def __init__(self, model: nn.Module, inputs: Inputs, aids: Aids) -> None:
        super().__init__()
        self.model, self.aids = model, aids
        self.found = _Findings(
            inputs,
            Guards(inputs.axes, inputs.profiles),
            weights(model) if aids.values else None,
            Questions(aids.texts, aids.not_contiguous),
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, real = self.found.inputs, self.found.weights
        self._declare_axes(tensors)
        paths = PathExplorer(tensors, self.found.guards, self.aids.values, self.aids.counting)
        if not getattr(paths.tape.tracer, "module_stack", None):  # this module's own call must be on it
            raise private.UnknownTorch("does not tell make_fx which module is running")
        if isinstance(self.model, Calls):
            paths.by_example = self.model.by_example
        paths.loop_for_number, paths.loop_for_branch = self.aids.loops.needs_number, self.aids.loops.branches
        constants = None if real is None else WeightValues(self.model, real, self.found.weights_read)
        mode = TracingMode(paths, constants, self.found.questions)
        model: Any = self.model
        if isinstance(model, fx.GraphModule) and any(meta.ORIGIN.on(node) for node in model.graph.nodes):
            model = Retrace(model, mode).call
        names = {paths.tape.node_of(tensor): name for name, tensor in zip(inputs.tensors, tensors)}

        def run() -> tuple[Any, str]:
            assigns: list[Json] = []
            mode.reads.start_run()
            with (
                undoing(self.model, self.found.effects, dynamic=bool(inputs.axes)),
                mode.reads.watcher.installed(),
                patches.noting_refusals(mode.refusals),
                patches.seeing_text(mode.reads.text_of) if paths.dynamic else contextlib.nullcontext(),
                patches.comparing_floats(mode.reads.compare),
                patches.transforms_run_by(functools.partial(traced_below, mode)),
                rolling(paths, self.aids.loops, inputs.max_length),
                mode.device.installed(),
                mode,
            ):
                # The model gets views, whose shapes it may change in place.
                views = dict(zip(inputs.tensors, map(torch.ops.aten.alias.default, tensors)))
                result = call(model, self.model, inputs, views, assigns)
            mode.check_nothing_caught()
            return result, json.dumps(assigns)  # as text, which all paths must agree on

        result, assigned = paths.explore(run, in_vain=lambda: self.found.texts_used() - self.aids.texts)
        assigns = json.loads(assigned)
        if isinstance(self.model, Calls):
            self.found.calls = self.model.proof.calls, self.model.proof.claims
        for node in paths.layouts.inputs.keys() & names:
            inputs.calling.require_contiguous(
                names[node], paths.layouts.inputs[node], node in paths.layouts.at_start
            )
        self.found.inputs_by_node = names
        asked = self.found.questions.layouts
        self.found.asks_layout = {
            names[n]: asked[n] for n in (asked.keys() & names) - paths.layouts.inputs.keys()
        }
        outputs: dict[str, torch.Tensor] = {}

        def name_leaf(value: Any, path: structure.Path) -> str | None:
            if isinstance(value, AbstractValue):
                int(value)  # which is an error
            if isinstance(value, SYMBOLIC):
                dtype = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(value), torch.float32)
                value = torch.scalar_tensor(value, dtype=dtype)
            if not isinstance(value, torch.Tensor):
                return None
            if assigns and path[0]:
                if known := next((name for name, tensor in outputs.items() if tensor is value), None):
                    return known
                path = (*assigns[int(path[1])]["path"], assigns[int(path[1])]["key"], *path[2:], "assigned")
            elif assigns:
                path = path[1:]
            parts = path if path and isinstance(path[0], str) else ("output", *path)
            name = unique("_".join(map(str, parts)), {*outputs, *inputs.tensors, *inputs.axes})
            outputs[name] = value
            return name

        inputs.calling.result = structure.describe(result, name_leaf) | (
            {"assigns": assigns} if assigns else {}
        )
        self.found.outputs, self.found.assumed = list(outputs), assumed_at(tensors)
        return tuple(outputs.values())

    def _declare_axes(self, tensors: tuple[torch.Tensor, ...]) -> None:
        first: dict[str, torch.SymInt] = {}
        for tensor, spec in zip(tensors, self.found.inputs.tensors.values()):
            for axis, name in spec.axes.items():
                size, extent = tensor.shape[axis], self.found.inputs.axes[name]
                self.found.guards.bind(name, size)
                constrain_range(size, min=extent.min, max=extent.max)
                if extent.step > 1:
                    torch._check(size % extent.step == 0)
                torch._check(size == first.setdefault(name, size))
