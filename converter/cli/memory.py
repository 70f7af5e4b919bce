"""`to-trt memory`: activation memory along the network, before splitting and after."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
from pathlib import Path

from ..core import text
from ..core.errors import InputError
from ..core.report import Memory, Report, Step
from . import options, plots

_ROWS, _WIDTH = 40, 50
_NO_LIMIT = 2**62


def register(subparsers: options.Commands) -> None:
    summary = "draw activation memory along the network, before and after splitting for --memory-budget"
    parser = options.add_command(subparsers, "memory", summary, f"Build the engine, and {summary}.")
    plots.add_flag(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    given = {"memory_budget": _NO_LIMIT, **options.read_options(args), "verify": False}
    if given.get("gpu_budget"):
        raise InputError("This draws the activations of one engine. Give --memory-budget, not --gpu-budget.")
    path = args.plot and plots.checked_path(args.plot)
    with contextlib.redirect_stdout(sys.stderr):
        model, input_shape, _ = options.read_model(args)

        from ..api.functions import to_trt

        report = to_trt(model, input_shape, **given).report
    assert report.memory is not None
    print(chart(report, report.memory))
    if path:
        _plot(report.memory, path)
    return 0


def chart(report: Report, memory: Memory) -> str:
    """A bar for each layer, or in a long network for the highest of each few."""
    each = math.ceil(len(memory.steps) / _ROWS) or 1
    groups = [memory.steps[i : i + each] for i in range(0, len(memory.steps), each)]
    steps = [
        Step(
            max(group, key=lambda s: s.before).layer,
            max(s.before for s in group),
            max(s.after for s in group),
        )
        for group in groups
    ]
    scale = _WIDTH / max([1, *(max(step.before, step.after) for step in steps)])
    rows = [["layer", "before", "after", "# in use    . saved"]]
    for step in steps:
        bar = ("#" * math.ceil(step.after * scale)).ljust(math.ceil(step.before * scale), ".")
        rows.append([step.layer, text.memory(step.before), text.memory(step.after), bar])
    built = f"The bars are estimates. The builder reports {text.memory(memory.before)}"
    if report.splits:
        built += f" before and {text.memory(memory.after)} after, for {report.extra_flops:.1%} more FLOPs"
    return "\n".join([*text.table(rows), "", f"{built}.", *map(str, report.splits)])


def _plot(memory: Memory, path: Path) -> None:
    with plots.drawing(path, height=4.5) as axes:
        for which in ("before", "after"):
            sizes = [getattr(step, which) / 2**20 for step in memory.steps]
            label = f"{which}: {text.memory(getattr(memory, which))} built"
            axes.stairs(sizes, fill=True, alpha=0.6, label=label)
        if memory.budget != _NO_LIMIT:
            axes.axhline(memory.budget / 2**20, color="black", linestyle="--", label="budget")
        ticks = range(0, len(memory.steps), math.ceil(len(memory.steps) / _ROWS) or 1)
        names = [memory.steps[i].layer for i in ticks]
        axes.set_xticks([i + 0.5 for i in ticks], names, rotation=90, fontsize="small", parse_math=False)
        axes.set_ylabel("estimated activation memory, MiB")
        axes.legend()
