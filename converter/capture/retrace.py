"""Traces a model as plainly as possible, and again with more `Aids` whenever a trace shows a need for one.

The aids are: following branches on values, following each value of a size, builtins that keep a size
dynamic, real digits in a size's text, and rolled loops. Each costs time, so none is on at first.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import fx, nn

from ..core.errors import CaptureError, ConversionError
from ..ir.compat import patches
from ..ir.extensions import substitutes
from .diagnostics.explain import DataDependent, explain
from .effects.snapshot import Heap
from .inputs.spec import Inputs
from .loops.plans import Loops, NotRolled, Replan
from .loops.rewriting import rewritten
from .loops.rolling import Tools
from .make_fx.fake_trace import fake_trace
from .make_fx.source_location import is_the_users
from .model.clone import private_copy
from .model.identity import running
from .model.torchscript import functions_interpreted
from .overrides.numpy_arrays import numpy_globals
from .tracer.symbolic_builtins import model_globals
from .tracer.wrapper import Aids, Wrapper

#: How often one trace may start again for its loops.
_MOST_PLANS = 200


def trace_with_aids(model: nn.Module, inputs: Inputs) -> tuple[Wrapper, fx.GraphModule]:
    aids = Aids(loops=Loops(inputs.rolls_loops))
    with saying_why_not_rolled(aids.loops):
        try:
            wrapper, module = trace_with(model, inputs, aids)
        except DataDependent:
            wrapper, module = trace_with(model, inputs, dataclasses.replace(aids, values=True, counting=True))
    # If a trace with patched builtins fails, the one before stands, and is reported as fixing the size.
    with contextlib.suppress(CaptureError):
        while (
            more := {*filter(is_the_users, (p.file for p in wrapper.found.guards.fixing))}
            - wrapper.aids.files
        ):
            wider = dataclasses.replace(wrapper.aids, files=wrapper.aids.files | more)
            wrapper, module = trace_with(model, inputs, wider)
    if wrapper.found.guards.countable and not wrapper.aids.counting:
        with contextlib.suppress(CaptureError):
            return trace_with(model, inputs, dataclasses.replace(wrapper.aids, counting=True))
    return wrapper, module


@contextlib.contextmanager
def saying_why_not_rolled(loops: Loops) -> Iterator[None]:
    try:
        yield
    except CaptureError as error:
        error.args = (f"{error}{loops.reasons()}",)
        raise


def trace_with(model: nn.Module, inputs: Inputs, aids: Aids) -> tuple[Wrapper, fx.GraphModule]:
    """Starts again whenever it learns something about a loop. One that fails the trace is given up."""
    loops = aids.loops
    for _ in range(_MOST_PLANS):
        loops.rolled.clear()
        aids = dataclasses.replace(aids, files=aids.files | {site.file for site in loops.sites})
        try:
            return _trace_once(model, inputs, aids)
        except Replan:
            aids = dataclasses.replace(aids, values=aids.values or bool(loops.sites or loops.rolled))
        except CaptureError as error:
            if not loops.rolled:
                raise
            loops.refuse(loops.rolled[-1], f"its trace then fails: {' '.join(str(error).splitlines()[:2])}")
    raise NotRolled("too much differs from one of its runs to the next")


def _trace_once(model: nn.Module, inputs: Inputs, aids: Aids) -> tuple[Wrapper, fx.GraphModule]:
    """Where the model turns out to use the text of a size, it is traced again with real digits there."""
    from_zero = any(extent.min == 0 for extent in inputs.axes.values())
    with running(private_copy(model)) as (traced, in_place):
        functions = Heap(traced).functions
        codes = {
            f: code for f in functions if aids.loops.sites and (code := rewritten(f, aids.loops.sites, Tools))
        }
        wrapper, failure = Wrapper(traced, inputs, aids), None
        names = [
            *model_globals(functions, aids.files),
            *(numpy_globals(functions) if inputs.traces_numpy else ()),
        ]
        try:
            with (
                patches.tracing(substitutes(), names),
                patches.code_replaced(codes),
                functions_interpreted(),
                patches.sizes_from_zero() if from_zero else contextlib.nullcontext(),
            ):
                module = fake_trace(wrapper, inputs, in_place)
        except Exception as error:
            failure = error
    if used := wrapper.found.texts_used() - aids.texts:
        return _trace_once(model, inputs, dataclasses.replace(aids, texts=aids.texts | used))
    if failure is None:
        return wrapper, module
    raise (
        failure if isinstance(failure, (ConversionError, Replan)) else explain(failure, traced, model, inputs)
    ) from None
