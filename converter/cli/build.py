"""`to-trt build` and `verify`: a portable model on its target. Neither needs torch."""

from __future__ import annotations

import argparse

from ..core.options import BACKENDS
from .options import Commands

_FOLDER = "a folder written by `to-trt convert --portable`"


def register(subparsers: Commands) -> None:
    summary = "build a portable model for this GPU, or for --target, and check it"
    parser = subparsers.add_parser("build", help=summary, description=f"B{summary[1:]}.")
    add = parser.add_argument
    add("folder", metavar="DIR", help=_FOLDER)
    add("-o", "--output", metavar="DIR", help="save it here (default: in its place)")
    add(
        "--target",
        metavar="SM",
        help="the GPUs that TensorRT-RTX builds for, such as sm86 (default: this one)",
    )
    add("--backend", default="auto", help=f"{', '.join(BACKENDS)} (default: standard TensorRT where usable)")
    for name in ("memory", "gpu"):
        add(f"--{name}-budget", metavar="SIZE", help="prove this in place of the conversion's")
    parser.set_defaults(run=_build)

    summary = "run a portable model's saved inputs, and compare with its saved answers"
    parser = subparsers.add_parser("verify", help=summary, description=f"R{summary[1:]}.")
    parser.add_argument("folder", metavar="DIR", help=_FOLDER)
    parser.set_defaults(run=_verify)


def _build(args: argparse.Namespace) -> int:
    from ..runtime import build

    options = {name: getattr(args, name) for name in ("target", "backend", "memory_budget", "gpu_budget")}
    print(build(args.folder, args.output, **options))
    return 0


def _verify(args: argparse.Namespace) -> int:
    from ..runtime import verify

    print(verify(args.folder))
    return 0
