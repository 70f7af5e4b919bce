"""Checks, before a model is exported with `pad=`, that padding changes none of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..core.aliases import Raw
from ..core.errors import DeviceError, InputError
from ..core.program import Method, Program
from ..core.report import Report
from ..runtime.common.input_checks import check_names
from ..runtime.portable import answers
from ..runtime.portable.anywhere import must_simulate, running
from ..runtime.serialization.atomic_io import PathLike
from . import text
from .padding import Arrays, Joiner
from .settings import Settings

#: How far padding may move a result, relative to its size plus the typical size, by the coarsest format.
_ROUNDING = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}


def check_padding(
    program: Program, folder: PathLike, settings: Settings, examples: Sequence[Mapping[str, Raw]]
) -> None:
    method, report = program.main, Report.from_dict(program.metadata.report)
    for example in examples:
        check_names(method.arguments, example)
    calls = [{name: np.asarray(value) for name, value in example.items()} for example in examples]
    if not calls and settings.tokenizer:
        span, tokenizer = (
            method.axes[str(method.arguments[0].shape[1])],
            text.Tokenizer(settings.tokenizer, method),
        )
        calls = [tokenizer.encode([sentence]) for sentence in text.SENTENCES]
        calls = [call for call in calls if span.min <= next(iter(call.values())).shape[1] <= span.max]
    if not calls and (saved := program.constants.answers.get("forward")):
        calls = [
            {p.name: call.inputs[p.name] for p in method.arguments} for call in answers.loads(saved).calls
        ]
    try:
        simulated = must_simulate(program, folder)
    except DeviceError as error:
        raise DeviceError(
            f"Export must run the model, to check that padding changes no result. {error}"
        ) from None
    with running(program, simulated) as run:
        format = "bf16" if report.quantized else report.float_format or "fp16"
        _compare(method, Joiner(method, settings.pad), run, calls, format)


def _compare(
    method: Method, padding: Joiner, run: Callable[[Arrays], Arrays], examples: Sequence[Arrays], format: str
) -> None:
    """Raise if an example gives other results once it is padded, a little or by much."""
    spans, compared = {axis: method.axes[axis] for axis in padding.axes}, False
    for example in examples:
        own, alone = padding.sizes(example), run(example)
        a_little = {axis: min(own[axis] + span.step, span.max) for axis, span in spans.items()}
        much = {axis: min(4 * own[axis] + 16 * span.step, span.max) for axis, span in spans.items()}
        for sizes in [a_little, much][: 1 + (a_little != much)]:
            if any(sizes[axis] > own[axis] for axis in spans):
                _require_same(padding.run_at(run, [example], sizes)[0], alone, sizes, _ROUNDING[format])
                compared = True
    if not compared:
        raise InputError(
            "Export checks that padding changes no result, which takes real inputs that are shorter than "
            "the longest. Give some with examples= (--example FILE.npz), or convert with portable=True."
        )


def _require_same(padded: Arrays, alone: Arrays, sizes: Mapping[str, int], limit: float) -> None:
    for name, got in padded.items():
        want = alone[name]
        typical = float(np.abs(want[np.isfinite(want)].astype(np.float64)).sum()) / max(want.size, 1)
        allowed = limit * (want.dtype.kind == "f")
        if got.shape != want.shape or not np.allclose(got, want, allowed, allowed * typical, equal_nan=True):
            to = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
            raise InputError(
                f"Padding to {to} changes {name!r}, so a request's answer would depend on the others in its "
                "batch. Give the model a mask and pad that with 0, leave that output out, or do not pad."
            )
