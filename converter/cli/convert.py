"""`to-trt convert`, `check` and `bench`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ..core.aliases import Json, Raw
from ..core.errors import InputError
from ..core.gpu import read_targets
from ..runtime.portable import engine_file
from ..runtime.portable.rebuild import rebuilt
from ..runtime.serialization import store
from . import options
from .timing import time_folder


class _Result(Protocol):
    def to_dict(self) -> dict[str, Json]: ...


_Run = Callable[[argparse.Namespace, dict[str, Raw]], _Result]


def register(subparsers: options.Commands) -> None:
    def command(name: str, summary: str, run: _Run) -> argparse.ArgumentParser:
        parser = options.add_command(subparsers, name, summary, f"{summary[0].upper()}{summary[1:]}.")
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.set_defaults(run=lambda args: _show(run, args))
        return parser

    parser = command("convert", "build an engine, check it against PyTorch and print the report", _convert)
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        help="save model.plan and model.json here, or name an .engine file for Ultralytics",
    )
    parser.add_argument("--simulation", action="store_true", help="also save what `simulate` needs")
    command("check", "list everything that would not convert, without building", _check)
    parser = command(
        "bench", "convert, then measure the engine beside PyTorch; or time a saved folder", _bench
    )
    parser.add_argument(
        "--warmup", type=int, default=20, metavar="N", help="calls before timing (default 20)"
    )
    parser.add_argument("--runs", type=int, default=200, metavar="N", help="timed calls (default 200)")


def _show(run: _Run, args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # what the user's model prints must not spoil the JSON
        result = run(args, options.read_options(args))
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    return 0 if getattr(result, "ok", True) else 1


def _convert(args: argparse.Namespace, given: dict[str, Raw]) -> _Result:
    path = Path(args.output).expanduser() if args.output else None
    if path and path.is_file() and not engine_file.is_named(path):
        raise InputError(f"Cannot save to {args.output}: it is a file. Give a folder.")
    model, input_shape, metadata = options.read_model(args)
    if path and engine_file.is_named(path) and "ultralytics" not in metadata:
        raise InputError("An .engine file is for a checkpoint of Ultralytics. Give this model a folder.")

    from ..api.functions import to_trt

    converted = to_trt(model, input_shape, **given)
    program = converted._loaded.program
    program = program.with_metadata(**{name: value for name, value in metadata.items() if value})
    if path and engine_file.is_named(path):
        bare = engine_file.stripped(program)
        if program.main.assumptions:
            bare = rebuilt(bare, backend=bare.engines[0].backend, target=read_targets(given.get("target")))[0]
        engine_file.write(bare, path)
    elif path:
        store.save_converted(program, path, args.simulation)
    print(f"Saved to {args.output}" if path else "Not saved: pass -o DIR to keep the engine.")
    return converted.report


def _check(args: argparse.Namespace, given: dict[str, Raw]) -> _Result:
    model, input_shape, _ = options.read_model(args)

    from ..api.functions import check

    return check(model, input_shape, **given)


def _bench(args: argparse.Namespace, given: dict[str, Raw]) -> _Result:
    if options.is_saved(args, "--json", "--warmup", "--runs"):
        return time_folder(args.model, args.warmup, args.runs)
    model, input_shape, _ = options.read_model(args)

    from ..api.benchmarking import benchmark

    return benchmark(model, input_shape, warmup=args.warmup, runs=args.runs, **given)
