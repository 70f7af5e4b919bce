"""Applies the precision options to a captured model: what to measure, on which inputs, and in what order."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import fx, nn

from ...capture import Capture, Inputs, formats_in
from ...core import progress
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.options import QUANTIZED, Options
from ...ir import meta
from ...ir.graph import HALF_DTYPES, copy_module, finish, origin
from ..named import is_named
from . import calibration, probe, tuning
from .assign import DTYPES, NAMES, Pins, assign, set_io_dtype
from .ops import is_quantized
from .ranges import Ranges
from .scheme import Observed, Scheme


def resolve(options: Options, model: Raw) -> Options:
    """The options with "auto" replaced by the precision of the model's weights, and with their formats."""
    if isinstance(model, nn.Module) and (formats := formats_in(model)):
        options = dataclasses.replace(options, own_formats=tuple(sorted(formats)))
    if options.precision != "auto":
        return options
    return dataclasses.replace(options, precision=NAMES[_own_dtype(model)])


def _own_dtype(model: Raw) -> torch.dtype:
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for parameter in model.parameters() if isinstance(model, nn.Module) else ():
        if parameter.dtype in NAMES and not nn.parameter.is_lazy(parameter):
            counts[parameter.dtype] += parameter.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def apply_precision(captured: Capture, options: Options) -> Capture:
    """The folded graph in the precision of `options`.

    `captured.inputs` takes on the `io_dtype`, and the first calibration sample where it has no example.
    """
    options, own = resolve(options, captured.model), _own_dtype(captured.model)
    module = captured.graph
    format = options.precision if options.precision in QUANTIZED else None
    if format and options.calibration is None and not is_quantized(module):
        raise InputError(
            f"precision={format!r} needs calibration data to choose its scales. Pass calibration= "
            "(--calibration) with a few hundred real inputs, or use weight_only='int8', which needs none."
        )
    dtype = DTYPES.get(options.precision, torch.bfloat16 if own is torch.bfloat16 else torch.float16)
    choices = (options.module_precision, options.weight_only, options.io_dtype, options.calibration)
    if dtype is own is torch.float32 and all(choice is None for choice in choices):
        return captured

    module = copy_module(module)
    given, tuned = dict(options.module_precision or {}), dict[str, str]()
    pins = _pins(given, captured)
    floats_in = functools.partial(
        assign,
        dtype=None if dtype is own is torch.float32 else dtype,
        half_model=own in HALF_DTYPES,
        signature=captured.signature,
        state=captured.inputs.state_names,
        io_dtype=DTYPES.get(options.io_dtype or ""),
    )
    scheme = Scheme(
        weights=options.weight_only or (format if options.calibration is not None else None),
        activations=bool(format),
        named=lambda node: is_named(node, captured.model, options.fallback or ()),
    )

    seen = Observed(Ranges())
    if options.calibration is not None:
        samples = _remembering_first(calibration.stream(options.calibration, captured), captured.inputs)
        if format or options.tune or scheme.weights == "int4" or dtype is torch.float16:
            seen = scheme.observe(module, samples, pins)
        else:
            next(samples)
    elif dtype is torch.float16:
        with progress.step("Measuring ranges"):
            seen = Observed(probe.example_ranges(module, captured))

    held_out = seen.held_out
    if options.tune:
        assert options.max_error is not None
        trial = copy_module(module)
        moved = seen.moved(dict(zip(module.graph.nodes, trial.graph.nodes)))
        floats_in(trial.graph, pins=pins, ranges=moved.ranges)
        scheme.apply(trial.graph, moved, pins)
        ranking, held_out = tuning.divide(seen.samples, held_out)
        measure = functools.partial(tuning.outputs_distance, captured, options.metric)
        chosen = tuning.modules_to_pin(finish(trial), ranking, held_out, options.max_error, measure)
        tuned = given | {path: _unquantized(trial.graph, path, dtype) for path in chosen}
        pins = _pins(tuned, captured)
    graph = module.graph
    floats_in(graph, pins=pins, ranges=seen.ranges)
    if scheme.weights:
        scheme.apply(graph, seen, pins)
        scheme.warn_of_reach(graph, pins)
    if options.io_dtype:
        state = [*captured.inputs.state_names, *captured.inputs.calling.numbers]
        set_io_dtype(graph, DTYPES[options.io_dtype], captured.signature, state)
        for name, spec in captured.inputs.tensors.items():
            spec.dtype = DTYPES[options.io_dtype] if spec.dtype in NAMES and name not in state else spec.dtype
    return dataclasses.replace(captured, graph=finish(module), pins=tuned, held_out=held_out)


def _unquantized(graph: fx.Graph, path: str, dtype: torch.dtype) -> str:
    """The precision for a pin, which would also take the protection from what needs fp32."""
    protected = any(meta.KEPT.on(node) and tuning.covers(path, origin(node).module) for node in graph.nodes)
    return "fp32" if protected else NAMES[dtype]


def _pins(given: Mapping[str, str], captured: Capture) -> Pins:
    """A pin covers a module and all within it. The innermost wins, then a full name, then the last."""
    names = {name for name, _ in captured.model.named_modules(remove_duplicate=False)}
    names |= {origin(node).module for node in captured.traced.graph.nodes}

    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatch.fnmatchcase(name, pattern)

    for pattern in given:
        if not any(matches(name, pattern) for name in names):
            close = " or ".join(map(repr, difflib.get_close_matches(pattern, names)))
            hint = f"Did you mean {close}?" if close else "Use a name from model.named_modules()."
            raise InputError(f"module_precision names {pattern!r}, which is no module of the model. {hint}")

    @functools.cache
    def pinned(path: str) -> torch.dtype | None:
        parts = path.split(".") if path else []
        enclosing = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        # "encoder.*" matches all that is within "encoder.0" too, but counts where it first matches.
        ranked = [
            (min(depths), pattern in names, order, precision)
            for order, (pattern, precision) in enumerate(given.items())
            if (depths := [depth for depth, name in enumerate(enclosing) if matches(name, pattern)])
        ]
        return DTYPES[max(ranked)[-1]] if ranked else None

    return pinned


def _remembering_first(samples: Iterator[dict[str, torch.Tensor]], inputs: Inputs) -> Iterator[tuning.Sample]:
    """Verification should see real values too: random ones lie outside the calibrated ranges."""
    for sample in samples:
        for name, spec in inputs.tensors.items():
            if spec.example is None:
                spec.example = sample[name].clone()
        yield list(sample.values())
