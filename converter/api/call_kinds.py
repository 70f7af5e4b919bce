"""Recorded calls that differ in structure, as the methods of one program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..capture import Recording
from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.options import Options
from ..core.program import Constants, Program
from ..core.report import Report


def each_kind(input_shape: Raw, options: Options) -> list[tuple[Raw, Options]]:
    """What to convert. Calls that also serve for calibration do so for their own kind."""
    if not isinstance(input_shape, Recording) or len(kinds := input_shape.kinds) == 1:
        return [(input_shape, options)]
    if options.gpu_budget is not None or options.calibration not in (None, input_shape):
        raise InputError(
            f"The recorded calls are of {len(kinds)} kinds, so they take no gpu_budget=, and no other "
            "calibration= than themselves. Record and convert each kind by itself."
        )
    own = options.calibration is not None
    return [(kind, dataclasses.replace(options, calibration=kind if own else None)) for kind in kinds]


def convert(
    route: Callable[[Raw, Raw, Options], Program], model: Raw, input_shape: Raw, options: Options
) -> Program:
    first, *others = (route(model, *kind) for kind in each_kind(input_shape, options))
    if not others:
        return first
    programs = {"forward": first, **{f"forward_{index}": each for index, each in enumerate(others, 1)}}
    if any(each.constants.initial for each in programs.values()):
        raise InputError(
            "A model that keeps state takes one kind of call. Record and convert each kind by itself."
        )
    methods = {name: each.main for name, each in programs.items()}
    reports = [Report.from_dict(each.metadata.report) for each in programs.values()]
    checks = [report.verification for report in reports if report.verification]
    report = dataclasses.replace(
        reports[0],
        inputs=tuple(f"kind {i}: {', '.join(report.inputs)}" for i, report in enumerate(reports)),
        call_kinds=len(reports),
        verification=max(checks, key=lambda each: (bool(each.unchecked), each.error), default=None),
        seconds=sum(report.seconds for report in reports),
        saved_calls=sum(report.saved_calls for report in reports),
        **Program(methods).builder_figures(),
    )
    weights, answers = (
        {name: data for name, each in programs.items() for data in getattr(each.constants, part).values()}
        for part in ("weights", "answers")
    )
    swappable = {name for method in methods.values() for name in method.swappable}
    program = Program(methods, Constants(weights=weights, answers=answers), first.metadata)
    return program.with_metadata(
        report=report.to_dict(),
        built_in={name: digest for name, digest in first.metadata.built_in.items() if name not in swappable},
        held=tuple({name for each in programs.values() for name in each.metadata.held}),
        changing=tuple({name for each in programs.values() for name in each.metadata.changing}),
    )
