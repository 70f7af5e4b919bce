"""From a module to a graph of plain ATen operators and real weights, in one trace on the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from ..core.errors import CaptureError, ConversionError
from ..core.ports import Port, Role
from ..core.text import unique
from ..ir.compat import patches, private
from ..ir.extensions import substitutes
from ..ir.graph import without_autocast
from ..ir.guards import Guards
from ..ir.signature import Signature, check_ports
from .diagnostics.explain import DataDependent, explain
from .effects.lift_state import for_every_call, without_unread
from .effects.side_effects import Effects, check_within_copy
from .inputs.examples import give_examples
from .inputs.parse import read_inputs
from .inputs.spec import Inputs
from .make_fx.fake_trace import fake_trace
from .model.clone import private_copy
from .model.torchscript import as_python, functions_interpreted
from .normalize.pipeline import normalize
from .normalize.runtime_asserts import add_checks
from .result import Capture
from .tracer.leaf_modules import with_stand_ins
from .tracer.symbolic_builtins import files_to_patch, symbolic_globals
from .tracer.wrapper import Aids, Wrapper


@without_autocast()
def capture(
    model: nn.Module, input_shape: Any, named: Callable[[nn.Module], list[str]] | None = None
) -> Capture:
    """Trace `model`, which is left as it is. The modules that are `named` are not traced, if that fails."""
    model = as_python(model)
    inputs = read_inputs(model if (inner := private.compiled_module(model)) is None else inner, input_shape)
    original, model = model, private_copy(model, announce=True)
    try:
        return _capture(original, model, model, inputs)
    except CaptureError:
        if named is None or not (paths := named(original)):
            raise
    partly, stand_ins = with_stand_ins(model, inputs, paths)
    captured = _capture(original, model, partly, inputs)
    return dataclasses.replace(captured, kept=tuple(c for each in stand_ins for c in each.calls.values()))


def _capture(original: nn.Module, reference: nn.Module, model: nn.Module, inputs: Inputs) -> Capture:
    traced, inputs = for_every_call(
        model, inputs, functools.partial(_checked_trace, original, model), _normalized_trace
    )
    wrapper = traced.wrapper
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
    )


@dataclasses.dataclass
class _Traced:
    wrapper: Wrapper
    module: fx.GraphModule
    effects: Effects


def _checked_trace(original: nn.Module, model: nn.Module, inputs: Inputs) -> _Traced:
    wrapper, module = _trace(model, inputs)
    check_within_copy(original, wrapper.found.effects)
    wrapper.found.guards.check_still_dynamic()
    return _Traced(wrapper, module, wrapper.found.effects)


def _normalized_trace(first: _Traced, model: nn.Module, inputs: Inputs) -> tuple[fx.GraphModule, Guards]:
    wrapper, module = _trace(model, inputs)
    left_out = {line for line, axes in wrapper.found.guards.left_out().items() if not model.by_example(axes)}
    if not left_out <= first.wrapper.found.guards.left_out().keys():
        raise CaptureError("A later call takes a path that cannot be joined to the others.")
    return normalize(module)[0], wrapper.found.guards


def _trace(model: nn.Module, inputs: Inputs) -> tuple[Wrapper, fx.GraphModule]:
    aids = Aids()
    try:
        wrapper, module = _trace_with(model, inputs, aids)
    except DataDependent:
        aids = Aids(values=True, counting=True)
        wrapper, module = _trace_with(model, inputs, aids)
    # If a trace with patched builtins fails, the one before stands, and is reported as fixing the size.
    with contextlib.suppress(CaptureError):
        while more := files_to_patch(wrapper.found.guards.fixing) - aids.files:
            wider = dataclasses.replace(aids, files=aids.files | more)
            (wrapper, module), aids = _trace_with(model, inputs, wider), wider
    if wrapper.found.guards.countable and not aids.counting:
        with contextlib.suppress(CaptureError):
            return _trace_with(model, inputs, dataclasses.replace(aids, counting=True))
    return wrapper, module


def _trace_with(model: nn.Module, inputs: Inputs, aids: Aids) -> tuple[Wrapper, fx.GraphModule]:
    wrapper = Wrapper(private_copy(model), inputs, aids)
    from_zero = any(extent.min == 0 for extent in inputs.axes.values())
    try:
        with (
            patches.tracing(substitutes(), symbolic_globals(aids.files)),
            functions_interpreted(),
            patches.sizes_from_zero() if from_zero else contextlib.nullcontext(),
        ):
            return wrapper, fake_trace(wrapper, inputs)
    except ConversionError:
        raise
    except Exception as error:
        raise explain(error, wrapper.model, inputs) from None
