"""`to-trt profile`: the work that each module gives the GPU."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path

from ..core.kernels import KernelProfile
from . import options, plots

#: A plot has this many of the costliest modules.
_BARS = 30


def register(subparsers: options.Commands) -> None:
    summary = "list each module's kernels: launches, bytes and arithmetic, and on a GPU their times"
    description = f"Convert a model, or open a saved folder given as MODEL, and {summary}."
    parser = options.add_command(subparsers, "profile", summary, description)
    parser.add_argument("--json", action="store_true", help="print JSON, with every kernel")
    plots.add_flag(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    path = args.plot and plots.checked_path(args.plot)
    with contextlib.redirect_stdout(sys.stderr):  # what the user's model prints must not spoil the JSON
        result = _of_folder(args) if options.is_saved(args, "--json", "--plot") else _of_model(args)
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    if path:
        _plot(result, path)
    return 0


def _of_folder(args: argparse.Namespace) -> KernelProfile:
    from ..api.functions import load
    from ..api.profiling import profile

    return profile(load(args.model)._loaded.program)


def _of_model(args: argparse.Namespace) -> KernelProfile:
    given = {**options.read_options(args), "verify": False}
    model, input_shape, _ = options.read_model(args)

    from ..api.profiling import profile_conversion

    return profile_conversion(model, input_shape, **given)


def _plot(result: KernelProfile, path: Path) -> None:
    costs, timed = result.modules[:_BARS], result.gpu is not None
    with plots.drawing(path, height=1.2 + 0.22 * len(costs)) as axes:
        bars = axes.barh(range(len(costs)), [(c.ms or 0) if timed else c.bytes / 2**20 for c in costs])
        axes.bar_label(bars, [f" {cost.launches}" for cost in costs], fontsize="small")
        axes.set_yticks(
            range(len(costs)), [cost.module for cost in costs], fontsize="small", parse_math=False
        )
        axes.invert_yaxis()
        unit = f"ms on {result.gpu}" if timed else "MiB read and written"
        axes.set_xlabel(f"{unit}; beside each bar, its launches")
        axes.set_title(result.title, fontsize="medium", parse_math=False)
