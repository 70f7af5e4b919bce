"""From a module to a graph of plain ATen operators and real weights, in one trace on the CPU."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from ..core.aliases import Raw
from ..core.errors import CaptureError, ConversionError, InputError
from ..core.ports import Port, Role
from ..core.text import unique
from ..ir.compat import patches, private
from ..ir.graph import attribute, called, is_constant, val, without_autocast
from ..ir.guards import Guards
from ..ir.signature import Signature, check_ports
from .diagnostics.allocation_check import fit_to_memory
from .effects.lift_state import for_every_call, without_unread
from .effects.side_effects import Effects
from .inputs.call_kind import CallKind
from .inputs.examples import give_examples
from .inputs.handed_on import handed_on
from .inputs.parse import read_inputs
from .inputs.record import Recording
from .inputs.spec import Inputs
from .loops.plans import NotRolled
from .model.clone import private_copy
from .model.torchscript import as_python
from .normalize.pipeline import normalize
from .normalize.runtime_asserts import add_checks
from .recorded_calls import no_sizes, require_promotion
from .result import Capture
from .retrace import saying_why_not_rolled, trace_with, trace_with_aids
from .tracer.leaf_modules import with_stand_ins
from .tracer.promotion import promotes
from .tracer.wrapper import Wrapper
from .warm_caches import without_caches

#: The paths of the modules that the user wants kept in Python. None if no part may be.
Named = Callable[[nn.Module], list[str] | None]

_MOST_KEPT = 64
#: After so much CPU time, an error does without advice that has not been proven yet.
_ADVICE_SECONDS = 15


@without_autocast()
@patches.interruptible()
def capture(
    model: nn.Module,
    input_shape: Any,
    named: Named | None = None,
    cold: bool = False,
    max_length: int | None = None,
) -> Capture:
    """Trace `model`, which is left as it is. If that fails, `named` allows parts to stay in Python.

    With `cold`, what the model has cached is computed from its weights again, as they may be swapped.
    """
    model = as_python(model)
    calls = input_shape.only_kind() if isinstance(input_shape, Recording) else input_shape
    captured = _capture_or_keep(model, calls, named, cold, max_length)
    if isinstance(calls, CallKind):
        require_promotion(calls, captured.inputs)
        if free := no_sizes(captured):
            calls.unbounded |= free
            try:
                return _capture_or_keep(model, calls, named, cold, max_length)
            except CaptureError:  # Python needs each of its values, which only a range can give.
                calls.unbounded -= free
    return captured


def _capture_or_keep(
    model: nn.Module,
    input_shape: Any,
    named: Named | None,
    cold: bool,
    max_length: int | None,
) -> Capture:
    inputs = read_inputs(model if (inner := private.compiled_module(model)) is None else inner, input_shape)
    inputs.max_length = max_length
    original, model = model, private_copy(model, announce=True)
    model = without_caches(model, inputs) if cold else model
    try:
        return _capture(model, model, inputs)
    except CaptureError as error:
        if named is None:
            raise
        paths = named(original)
        captured = _capture_around(
            model, inputs, paths or [], error, _ADVICE_SECONDS if paths is None else math.inf
        )
        if captured is not None and paths is not None:
            return captured
        if captured is not None:  # The advice has been tried.
            kept = ", ".join(dict.fromkeys(repr(call.path) for call in captured.kept))
            error.args = (f"{error}\nOr pass fallback=True, which leaves only {kept} in Python.",)
        elif paths is not None:
            error.args = (f"{error}\nNo part around that line can stay in Python by itself.",)
        raise


def _capture_around(
    model: nn.Module, inputs: Inputs, named: Sequence[Raw], error: CaptureError, seconds: float
) -> Capture | None:
    """Leaves in Python what is named, and then for each line that fails the smallest part that mends it."""
    kept, choices = list[Raw](), [[*named]] if named else [[part] for part in error.parts]
    deadline = time.process_time() + seconds
    while choices and len(kept) < _MOST_KEPT and time.process_time() < deadline:
        parts = choices.pop(0)
        try:
            with with_stand_ins(model, inputs, [*kept, *parts]) as (partly, stand_ins):
                numpy = not all(isinstance(part, str) for part in (*kept, *parts))
                captured = _capture(model, partly, dataclasses.replace(inputs, traces_numpy=numpy))
            return dataclasses.replace(
                captured, kept=tuple(c for each in stand_ins for c in each.calls.values())
            )
        except (CaptureError, InputError) as next_error:
            further = [part for part in getattr(next_error, "parts", ()) if part not in (*kept, *parts)]
            is_further_on = further and str(next_error).splitlines()[0] != str(error).splitlines()[0]
            if isinstance(next_error, CaptureError) and further and (is_further_on or parts == named):
                kept, choices, error = [*kept, *parts], [[part] for part in further], next_error
            elif parts == named:
                raise
    return None


def _capture(reference: nn.Module, model: nn.Module, inputs: Inputs) -> Capture:
    """NumPy is traced only if the model needs that, since its results are then no plain numbers."""
    try:
        return _capture_with_loops(reference, model, inputs)
    except CaptureError as error:
        if not re.search(r"\b(np|numpy|from_numpy|ndarray|ufunc|TracedArray)\b", str(error)):
            raise
    return _capture_with_loops(reference, model, dataclasses.replace(inputs, traces_numpy=True))


def _capture_with_loops(reference: nn.Module, model: nn.Module, inputs: Inputs) -> Capture:
    try:
        return _capture_once(reference, model, inputs)
    except NotRolled as error:  # It has shown only in the finished graph.
        why = f"\nA loop cannot be one in the engine, as {error}"
    try:
        return _capture_once(reference, model, dataclasses.replace(inputs, rolls_loops=False))
    except CaptureError as error:
        error.args = (f"{error}{why}",)
        raise


def _capture_once(reference: nn.Module, model: nn.Module, inputs: Inputs) -> Capture:
    traced, inputs = for_every_call(
        model, inputs, functools.partial(_checked_trace, model), _normalized_trace
    )
    wrapper = traced.wrapper
    _allow_promotion(wrapper, inputs)
    _allow_restated_defaults(model, inputs, traced)
    messages = add_checks(traced.module.graph, wrapper.found.guards, wrapper.found.assumed)
    module, written = normalize(traced.module)
    give_examples(module.graph, inputs)
    outputs, names = wrapper.found.outputs, list(inputs.tensors)
    if not outputs:
        raise CaptureError("The model returns no tensor, so there is nothing to convert.")
    writes = [
        Port(unique(f"{names[i]}_written", {*names, *outputs}), role=Role.WRITE, target=names[i])
        for i in written
    ]
    checks = check_ports(messages, [*names, *outputs, *inputs.axes])
    signature = Signature(
        tuple(Port(name, role=Role.ARGUMENT) for name in names),
        (*(Port(name, role=Role.RESULT) for name in outputs), *checks, *writes),
    )
    if inputs.state:
        signature, inputs = without_unread(module.graph, signature, inputs)
    fit_to_memory(module, inputs, wrapper.found.guards)
    for change in traced.effects.lasting:
        change.set(change.after)
    return Capture(
        module,
        signature,
        module,
        reference,
        inputs,
        wrapper.found.guards,
        frozenset(wrapper.found.weights_read),
        changing=frozenset((*inputs.state, *(change.name for change in traced.effects.changes))),
    )


def _allow_promotion(wrapper: Wrapper, inputs: Inputs) -> None:
    trees = inputs.calling.tensor_trees()
    for node, name in wrapper.found.inputs_by_node.items():
        if name in trees and "number" not in trees[name] and promotes(node):
            trees[name]["promotes"] = True


@dataclasses.dataclass
class _Traced:
    wrapper: Wrapper
    module: fx.GraphModule
    effects: Effects


def _checked_trace(model: nn.Module, inputs: Inputs) -> _Traced:
    wrapper, module = trace_with_aids(model, inputs)
    with saying_why_not_rolled(wrapper.aids.loops):
        wrapper.found.guards.check_still_dynamic()
    if wrapper.found.asks_layout and _layout_matters(model, inputs, wrapper, module):
        for name, (place, *_) in wrapper.found.asks_layout.items():
            inputs.calling.require_contiguous(name, place)
    return _Traced(wrapper, module, wrapper.found.effects)


def _layout_matters(model: nn.Module, inputs: Inputs, wrapper: Wrapper, module: fx.GraphModule) -> bool:
    """Whether the model computes something else when it is told that its tensors are not contiguous.

    Most that ask only go on to call `contiguous`, and so take inputs of any layout.
    """
    lines = frozenset().union(*wrapper.found.asks_layout.values())
    try:
        return any(
            _computation(
                trace_with(model, dataclasses.replace(inputs, calling=copy.deepcopy(inputs.calling)), aids)[1]
            )
            != _computation(module)
            for denied in {lines, *(frozenset([line]) for line in lines)}
            for aids in [dataclasses.replace(wrapper.aids, not_contiguous=denied)]
        )
    except ConversionError:
        return True


def _allow_restated_defaults(model: nn.Module, inputs: Inputs, traced: _Traced) -> None:
    """Accept the defaults of what `forward` hands its `**kwargs` to, if a trace with them is the same."""
    calling, plain = inputs.calling, functools.cache(lambda: _computation(traced.module))
    for defaults in handed_on(model):
        defaults = {n: v for n, v in defaults.items() if n not in (*calling.arguments, *calling.defaults)}
        trial = copy.deepcopy(calling)
        trial.arguments |= {name: {"kind": "value", "value": value} for name, value in defaults.items()}
        with contextlib.suppress(ConversionError):
            module = (
                defaults
                and trace_with(model, dataclasses.replace(inputs, calling=trial), traced.wrapper.aids)[1]
            )
            if module and _computation(module) == plain() and trial.result == calling.result:
                calling.defaults |= defaults


def _computation(module: fx.GraphModule) -> list[str]:
    """The graph's steps as text, but for those that only make a tensor contiguous."""
    numbers, steps = dict[fx.Node, int](), list[str]()
    for node in module.graph.nodes:
        if called(node) in ("alias", "contiguous"):
            numbers[node] = numbers[node.args[0]]
            continue
        numbers[node], operands = len(steps), fx.map_arg((node.args, node.kwargs), lambda n: [numbers[n]])
        small = is_constant(node) and val(node).numel() <= 1024
        steps.append(f"{node.target}{operands}{attribute(node).tolist() if small else ''}")
    return steps


def _normalized_trace(first: _Traced, model: nn.Module, inputs: Inputs) -> tuple[fx.GraphModule, Guards]:
    wrapper, module = trace_with_aids(model, inputs)
    model.proof.calls, model.proof.claims = wrapper.found.calls  # and not those of a trace that was given up
    left_out = {line for line, axes in wrapper.found.guards.left_out().items() if not model.by_example(axes)}
    if not left_out <= first.wrapper.found.guards.left_out().keys():
        raise CaptureError("A later call takes a path that cannot be joined to the others.")
    return normalize(module)[0], wrapper.found.guards
